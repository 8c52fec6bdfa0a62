"""The operator `gather_dot`."""

from dataclasses import replace
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jgather._base import arguments, dtypes, sharding
from jgather._base.canonical import Backend, Plan, Shape, is_static
from jgather._base.sharding import ArrayType, OutSharding
from jgather._operators import lookup
from jgather._operators.eager import compiled_when_eager
from jgather._operators.indices.parsing import IndexLike, as_indices
from jgather._operators.indices.policy import Mode, Policy
from jgather._primitives import pair
from jgather._primitives.edges import Edges, End, edge_dot

_NAME = "gather_dot"


@compiled_when_eager("a", "a_indices", "b", "b_indices")
def gather_dot(
    a: ArrayLike,
    a_indices: IndexLike,
    b: ArrayLike,
    b_indices: IndexLike,
    *,
    dtype: DTypeLike | None = None,
    mode: Mode = None,
    padding_index: int | None = None,
    wrap_negative: bool = True,
    deterministic: bool = False,
    backend: Backend = "auto",
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Multiplies looked-up rows: `out = (a[a_indices] * b[b_indices]).sum(-1)`.

    The two index arrays broadcast against each other. A row's axes before its last are kept, as heads, so the
    result's shape is the indices' and then `a.shape[1:-1]`. It avoids storing the looked-up rows, in the
    gradients too.

    >>> words = jnp.array([[1.0, 0.0], [1.0, 2.0], [0.0, 4.0]])
    >>> jgather.gather_dot(words, [[1], [2]], words, [[0, 2], [2, -1]], padding_index=-1).tolist()
    [[1.0, 8.0], [16.0, 0.0]]

    This scores links, negative samples and attention over a graph's edges. It is DGL's `u_dot_v`, and the
    sampled matrix product of sparse libraries.

    Args:
        a: An array `[rows, *heads, width]`.
        a_indices: Rows of `a`: integers of any width, as an array or nested lists.
        b: An array with any number of rows, whose other axes broadcast against those of `a`.
        b_indices: Rows of `b`.
        dtype: The result's; by default what `a * b` would have. The sum is at least that wide, and half
            precision is summed in float32 and rounded once.
        mode: As in `gather`, for both index arrays. Under `None`, a pair with a traced bad index gives NaN,
            and under `"fill"` it gives 0. Such a pair has no gradient.
        padding_index: A pair with this value in either index, before any wrapping, gives 0.
        wrap_negative: Whether -1 is the last row. If not, it is out of range.
        deterministic: Whether gradients must have the same bits on every run. On a CPU they always have.
        backend: As in `gather_reduce`.
        out_sharding: The result's sharding on a mesh. By default it is split like the indices.

    Raises:
        IndexError: A known index is out of range, and `mode` is `None` or `"raise"`.
        ValueError: A shape or an option breaks a rule above.
        TypeError: The indices are not integers, or `dtype` cannot hold the kind of number in `a` or `b`.
    """
    policy = Policy.parse(_NAME, mode, padding_index, wrap_negative)
    a, b = arguments.array(_NAME, "a", a), arguments.array(_NAME, "b", b)
    a_indices, b_indices = (
        as_indices(_NAME, a_indices, "a_indices", a=a, b=b),
        as_indices(_NAME, b_indices, "b_indices", b=b),
    )
    if a.ndim < 2 or a.ndim != b.ndim:
        raise ValueError(
            f"{_NAME}: a and b must both be [rows, *heads, width], with the same number of axes; got shapes "
            f"{a.shape} and {b.shape}. For one number in each row, pass a[:, None]."
        )
    row = _broadcast("the rows of a and b", a.shape[1:], b.shape[1:])
    shape = _broadcast("a_indices and b_indices", a_indices.shape, b_indices.shape)
    dtype = arguments.result_dtype(_NAME, dtype, a.dtype, b.dtype)
    if dtype == np.bool_:
        raise TypeError(f"{_NAME}: a and b are bool. Pass dtype=int to count where both are true.")
    (a_end, a_plan), (b_end, b_plan) = (
        lookup.resolve_rows(x, indices, policy, deterministic, backend)
        for x, indices in ((a, a_indices), (b, b_indices))
    )
    poisons = policy.reports_bad_indices and not (a_plan.in_bounds and b_plan.in_bounds)
    result = _dot(a, a_end, b, b_end, shape, row, dtype, poisons, a_plan)
    chex.assert_shape(result, (*shape, *row[:-1]))
    return sharding.place(result, out_sharding, _NAME)


def _broadcast(what: str, first: Shape, second: Shape) -> Shape:
    try:
        return jnp.broadcast_shapes(first, second)
    except ValueError:
        raise ValueError(
            f"{_NAME}: {what} must broadcast together, but have shapes {first} and {second}."
        ) from None


@partial(jax.jit, static_argnums=(4, 5, 6, 7, 8), inline=True)
def _dot(
    a: jax.Array,
    a_end: End,
    b: jax.Array,
    b_end: End,
    shape: Shape,
    row: Shape,
    dtype: Any,
    poisons: bool,
    plan: Plan,
) -> jax.Array:
    with sharding.on_one_mesh(a, b, a_end.ids, b_end.ids) as (a, b, a_ids, b_ids):
        a_end, b_end = replace(a_end, ids=a_ids), replace(b_end, ids=b_ids)
        # A pair's rows must meet on one device, and a table that is split by rows never moves.
        a_is_split, b_is_split = (bool(sharding.spec_of(x)[0]) for x in (a, b))
        if b_is_split and (a_is_split or _has_more_rows_than_lookups(a, a_end)):
            a, a_end = _looked_up_everywhere(a, a_end, plan)
        elif a_is_split and _has_more_rows_than_lookups(b, b_end):
            b, b_end = _looked_up_everywhere(b, b_end, plan)
        a, b = (lookup.spread(x, (x.shape[0], *row)) for x in (a, b))
        a_end, b_end = (_broadcast_end(end, shape) for end in (a_end, b_end))
        whole_edges, whole_heads = ((),) * len(shape), ((),) * (len(row) - 1)
        like_ids = [(*sharding.spec_of(end.ids), *whole_heads) for end in (a_end, b_end)]
        spec = sharding.merged_spec(
            [*like_ids, *((*whole_edges, *sharding.spec_of(x)[1:-1]) for x in (a, b))]
        )
        dots = edge_dot(a, b, Edges(shape, a_end, b_end), ArrayType((*shape, *row[:-1]), dtype, spec), plan)
        if not poisons:
            return dots
        a_end, b_end = (
            replace(end, ids=sharding.reshard(end.ids, spec[: len(shape)], sharding.mesh_of(dots)))
            for end in (a_end, b_end)
        )
        is_fine = (
            (a_end.names_a_row(a.shape[0]) & b_end.names_a_row(b.shape[0]))
            | a_end.is_padding()
            | b_end.is_padding()
        )
        return sharding.select(
            jnp.expand_dims(is_fine, range(len(shape), dots.ndim)), dots, dtypes.poison(dtype)
        )


def _broadcast_end(end: End, shape: Shape) -> End:
    varying = (axis for axis, length in enumerate(reversed(end.ids.shape)) if length != 1)
    return replace(end, ids=jnp.broadcast_to(end.ids, shape), constant_axes=next(varying, len(shape)))


def _has_more_rows_than_lookups(table: jax.Array, end: End) -> bool:
    return is_static((*table.shape, *end.ids.shape)) and len(table) > end.ids.size


def _looked_up_everywhere(table: jax.Array, end: End, plan: Plan) -> tuple[jax.Array, End]:
    """A table of only the rows that are looked up, whole on every device, and the end that reads it."""
    ids, rows = sharding.whole(end.ids), table.shape[0]
    tuples = jnp.expand_dims(ids.ravel(), range(1, table.ndim + 1))
    places = jax.lax.iota(ids.dtype, ids.size).reshape(ids.shape)
    renumbered = replace(end, ids=ids).renumbered(rows, places)
    looked_up = pair.gather(table, tuples, replace(plan, in_bounds=True))
    return looked_up, replace(renumbered, ids=sharding.reshard_like(renumbered.ids, end.ids))
