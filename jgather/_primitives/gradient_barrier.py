"""An identity on tangents, whose transpose holds back each gradient of a product until all are computed.

Each gradient reads the other's table. Unless both are known to finish before either table is updated, XLA
copies a donated table to be safe.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, partial_eval

from jgather._backends.site import Site
from jgather._base import ordering, sharding
from jgather._base.canonical import is_static
from jgather._primitives.compiling import lower_through

_SMALL_TABLE = 2**16  # Elements. A copy of so few costs less than the barrier.
_SPARSE_ELEMENTS_PER_TERM = 2

gradient_barrier_p = Primitive("jgather_gradient_barrier")
gradient_barrier_p.multiple_results = True
gradient_barrier_p.def_impl(lambda *arrays, is_transposed: arrays)
gradient_barrier_p.def_abstract_eval(lambda *types, is_transposed: types)


def gradient_barrier(tangents: Sequence[Any], terms: Any) -> list[Any]:
    """The same tangents, for a product of `terms` elements in all. Symbolic zeros pass by.

    A sparse gradient gets no barrier, which would keep XLA from adding it in place to other gradients.
    """
    sizes = [math.prod(x.shape) for x in tangents if type(x) is not ad.Zero]
    if (
        is_static((terms, *sizes))
        and _SMALL_TABLE < max(sizes, default=0) < _SPARSE_ELEMENTS_PER_TERM * terms
    ):
        return _bind(tangents, is_transposed=False)
    return list(tangents)


def _bind(arrays: Sequence[Any], is_transposed: bool) -> list[Any]:
    present = [x for x in arrays if type(x) is not ad.Zero]
    held = iter(gradient_barrier_p.bind(*present, is_transposed=is_transposed) if present[1:] else present)
    return [x if type(x) is ad.Zero else next(held) for x in arrays]


def _lowered(*arrays: jax.Array, is_transposed: bool, site: Site) -> list[jax.Array]:
    is_split = site.devices > 1 or sharding.mesh_of(*arrays).explicit_axes
    is_on_one_cpu = site.platform == "cpu" and not is_split and not site.for_export
    if not (is_transposed and is_on_one_cpu and arrays[1:]) or any(0 in x.shape for x in arrays):
        return list(arrays)
    firsts = [x[(0,) * x.ndim] for x in arrays]
    zero = ordering.zero_after(jnp.asarray(firsts[0] != 0, jnp.int32), firsts)
    return [_touched(x, zero) if x.size > _SMALL_TABLE and x.dtype != jnp.bfloat16 else x for x in arrays]


def _touched(x: jax.Array, zero: jax.Array) -> jax.Array:
    """`x` after a scatter that drops its two updates. XLA would fuse a single one into a pass over `x`.

    It would also widen the whole of a bfloat16 array.
    """
    nowhere = jnp.full(2, zero - 1)
    return x.at[(nowhere,) * x.ndim].set(0, mode="drop", wrap_negative_indices=False)


def _transpose(cotangents: Sequence[Any], *arrays: Any, is_transposed: bool) -> list[Any]:
    pairs = zip(cotangents, arrays, strict=True)
    return _bind(
        [c if ad.is_undefined_primal(x) else ad.Zero(jax.typeof(x)) for c, x in pairs], not is_transposed
    )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, is_transposed: bool) -> tuple[Any, Any]:
    return _bind(primals, is_transposed), _bind(tangents, is_transposed)


def _drop_unused(is_used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # jax 0.12 passes the live inputs before it.
    invars, outvars = (
        [x for x, used in zip(xs, is_used, strict=True) if used] for xs in (eqn.invars, eqn.outvars)
    )
    return is_used, eqn.replace(invars=invars, outvars=outvars) if outvars else None


def _batch(_: Any, arrays: Sequence[jax.Array], mapped: Sequence[Any], *, is_transposed: bool) -> Any:
    return _bind(arrays, is_transposed), mapped


lower_through(gradient_barrier_p, _lowered)
ad.primitive_jvps[gradient_barrier_p] = _jvp
ad.primitive_transposes[gradient_barrier_p] = _transpose
batching.fancy_primitive_batchers[gradient_barrier_p] = _batch
partial_eval.dce_rules[gradient_barrier_p] = _drop_unused
