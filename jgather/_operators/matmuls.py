"""The operator `gather_matmul`."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jgather._base import arguments, dtypes, sharding
from jgather._base.canonical import Backend, Plan, Shape
from jgather._base.sharding import OutSharding
from jgather._operators import lookup
from jgather._operators.eager import compiled_when_eager
from jgather._operators.indices.parsing import IndexLike, as_indices
from jgather._operators.indices.policy import Mode, Policy
from jgather._primitives.edges import End
from jgather._primitives.matmuls import grouped_product

_NAME = "gather_matmul"


@compiled_when_eager("x", "matrices", "indices")
def gather_matmul(
    x: ArrayLike,
    matrices: ArrayLike,
    indices: IndexLike,
    *,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    mode: Mode = None,
    padding_index: int | None = None,
    wrap_negative: bool = True,
    deterministic: bool = False,
    backend: Backend = "auto",
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Multiplies each row by a matrix that it looks up: `out[i] = x[i] @ matrices[indices[i]]`.

    `i` stands for any number of axes, in which `x` and `indices` broadcast against each other. The indices
    may come in any order. Neither the result nor its gradients store a matrix for each lookup, except where
    that takes little room.

    >>> experts = jnp.array([[[1.0, 0.0], [0.0, 1.0]], [[0.0, 10.0], [10.0, 0.0]]])
    >>> tokens = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    >>> jgather.gather_matmul(tokens, experts, [1, 0, -1], padding_index=-1).tolist()
    [[20.0, 10.0], [3.0, 4.0], [0.0, 0.0]]

    This applies experts, adapters, or a matrix for each relation in a graph. It is DGL's `gather_mm` and
    `einsum("ek,ekn->en", x, matrices[indices])`. Unlike `lax.ragged_dot`, it needs no sorted rows.

    Args:
        x: An array `[*lookups, k]`.
        matrices: An array `[count, k, n]`.
        indices: Integers `[*lookups]` of any width, as an array or nested lists.
        dtype: The result's; by default what `x * matrices` would have. The sums are at least that wide, and
            half precision is summed in float32 and rounded once.
        precision: As in `jnp.matmul`. It matters only on an accelerator.
        mode: As in `gather`. Under `None`, a traced bad index gives NaN, and under `"fill"` it gives zeros.
            Such a lookup has no gradient.
        padding_index: An index with this value, before any wrapping, gives zeros, whatever its `x` holds.
        wrap_negative: Whether -1 is the last matrix. If not, it is out of range.
        deterministic: Whether gradients must have the same bits on every run. On a CPU they always have.
        backend: As in `gather_reduce`. The dense products of rows that share a matrix are always XLA's.
        out_sharding: The result's sharding on a mesh. By default it is split like `x`, and its last axis
            like that of `matrices`.

    Raises:
        IndexError: A known index is out of range, and `mode` is `None` or `"raise"`.
        ValueError: A shape or an option breaks a rule above.
        TypeError: The indices are not integers, or `dtype` cannot hold the kind of number in the arrays.
    """
    policy = Policy.parse(_NAME, mode, padding_index, wrap_negative)
    x, matrices = arguments.array(_NAME, "x", x), arguments.array(_NAME, "matrices", matrices)
    indices = as_indices(_NAME, indices, matrices=matrices, x=x)
    shape = _shape_of_lookups(x.shape, matrices.shape, indices.shape)
    dtype = arguments.result_dtype(_NAME, dtype, x.dtype, matrices.dtype)
    if dtype == np.bool_:
        raise TypeError(f"{_NAME}: x and matrices are bool. Pass dtype=int to count where both are true.")
    end, plan = lookup.resolve_rows(matrices, indices, policy, deterministic, backend)
    poisons = policy.reports_bad_indices and not (plan.in_bounds or plan.is_checked)
    result = _multiply(x, matrices, end, shape, dtype, _checked_precision(precision), poisons, plan)
    return sharding.place(result, out_sharding, _NAME)


def _shape_of_lookups(x: Shape, matrices: Shape, indices: Shape) -> Shape:
    if len(matrices) != 3 or not x or x[-1] != matrices[1]:
        raise ValueError(
            f"{_NAME}: x must be [*lookups, k] and matrices [count, k, n]; got shapes {x} and {matrices}. "
            "For matrices stored as [count, n, k], pass matrices.mT."
        )
    try:
        return jnp.broadcast_shapes(x[:-1], indices)
    except ValueError:
        raise ValueError(
            f"{_NAME}: indices must broadcast against x without its last axis, but they have shapes "
            f"{indices} and {x}. For several matrices for each row, pass x[..., None, :]."
        ) from None


def _checked_precision(precision: Any) -> Any:
    """JAX's default is read now, since its context may have ended when the call is lowered."""
    precision = jax.config.jax_default_matmul_precision if precision is None else precision  # type: ignore[attr-defined]
    try:
        if precision is not None:
            jax.eval_shape(partial(jnp.matmul, precision=precision), *[np.ones((1, 1), np.float32)] * 2)
    except ValueError as error:
        raise ValueError(f"{_NAME}: {error}") from None
    return precision


@partial(jax.jit, static_argnums=(3, 4, 5, 6, 7), inline=True)
def _multiply(
    x: jax.Array,
    matrices: jax.Array,
    end: End,
    shape: Shape,
    dtype: Any,
    precision: Any,
    poisons: bool,
    plan: Plan,
) -> jax.Array:
    with sharding.on_one_mesh(x, matrices, end.ids) as (x, matrices, ids):
        end, count = replace(end, ids=ids), matrices.shape[0]
        x, ids = lookup.spread(x, (*shape, x.shape[-1])), jnp.broadcast_to(end.from_start(count), shape)
        products = grouped_product(x, matrices, ids, dtype, plan, precision=precision)
        if not poisons:
            return products
        is_fine = jnp.broadcast_to(end.names_a_row(count) | end.is_padding(), shape)
        return sharding.select(is_fine[..., None], products, dtypes.poison(dtype))
