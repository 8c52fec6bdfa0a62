"""An identity that makes the gradients of one product become ready together.

Each of them reads the other's table. Unless both are known to finish before either table is updated, XLA
copies a donated table to be safe. Tangents pass through here, so that its transpose joins the gradients.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, partial_eval

from jgather._backends.site import Site
from jgather._primitives.compiling import lower_through

together_p = Primitive("jgather_together")
together_p.multiple_results = True
together_p.def_impl(lambda *arrays: arrays)
together_p.def_abstract_eval(lambda *types: types)


def together(*arrays: Any) -> list[Any]:
    """The same arrays. Symbolic zeros pass by."""
    present = [x for x in arrays if type(x) is not ad.Zero]
    joined = iter(together_p.bind(*present) if len(present) > 1 else present)
    return [x if type(x) is ad.Zero else next(joined) for x in arrays]


def _in_program(*arrays: jax.Array, site: Site) -> list[jax.Array]:
    # A gradient with other terms must stay free to be added to them in place.
    updated = site.surroundings.overwritten - site.surroundings.summed
    if site.platform != "cpu" or site.devices > 1 or site.for_export or any(0 in x.shape for x in arrays):
        return list(arrays)
    # No number is both, but XLA finds that out only after it has placed its copies. It drops barriers before.
    firsts = [x[(0,) * x.ndim].real for x in arrays]
    never = jnp.stack([(first > 1) & (first < -1) for first in firsts]).any()
    return [jnp.where(never, 0, x) if x.shape in updated else x for x in arrays]


def _transpose(cotangents: Sequence[Any], *arrays: Any) -> list[Any]:
    return together(
        *(
            c if ad.is_undefined_primal(x) else ad.Zero(jax.typeof(x))
            for c, x in zip(cotangents, arrays, strict=True)
        )
    )


def _drop_unused(is_used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # jax 0.12 passes the live inputs before it.
    invars, outvars = (
        [x for x, used in zip(xs, is_used, strict=True) if used] for xs in (eqn.invars, eqn.outvars)
    )
    return is_used, eqn.replace(invars=invars, outvars=outvars) if outvars else None


def _batch(_: Any, arrays: Sequence[jax.Array], mapped: Sequence[Any]) -> tuple[Any, Any]:
    return together(*arrays), mapped


lower_through(together_p, _in_program)
ad.primitive_jvps[together_p] = lambda primals, tangents: (together(*primals), together(*tangents))
ad.primitive_transposes[together_p] = _transpose
batching.fancy_primitive_batchers[together_p] = _batch
partial_eval.dce_rules[together_p] = _drop_unused
