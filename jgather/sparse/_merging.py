"""Lists of rows with repeats, and how they become one row for each id."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgather._base.canonical import Plan, Shape
from jgather._base.dtypes import accumulator
from jgather._base.sharding import whole
from jgather._primitives import pair


class Addends(NamedTuple):
    """`values[i]` is to be added to row `ids[i]`. Ids may repeat, and the table's length means no row.

    Both are whole on every device, and the values are in the accumulator's dtype.
    """

    ids: jax.Array
    values: jax.Array


def addends_of(ids: jax.Array, values: jax.Array, shape: Shape) -> Addends:
    """From ids of any shape and their rows. Negative ids, and those past the end, name no row."""
    ids, values = whole(ids).ravel(), whole(values).reshape(ids.size, *shape[1:])
    ids = jnp.where((ids >= 0) & (ids < shape[0]), ids, shape[0]).astype(jnp.int32)
    return Addends(ids, values.astype(accumulator(values.dtype)))


def concatenate(lists: Sequence[Addends], table: Any) -> Addends:
    """One list, for a table with the shape and dtype of `table`."""
    wide = accumulator(table.dtype)
    ids = [jnp.zeros(0, jnp.int32), *(part.ids for part in lists)]
    values = [jnp.zeros((0, *table.shape[1:]), wide), *(part.values.astype(wide) for part in lists)]
    return Addends(jnp.concatenate(ids), jnp.concatenate(values))


@partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def merge(
    addends: Addends, rows: int, capacity: int | None, plan: Plan
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The first `capacity` distinct ids in rising order, their sums, and how many distinct ids there are.

    By default there is room for all of them. There are never more slots than rows.
    """
    ids, values = addends
    capacity = min(ids.size if capacity is None else capacity, rows)
    has_many_repeats = ids.size >= rows
    # XLA sorts a lone array several times faster than ids with their positions, so those are searched for.
    ordered = each_row_once(ids, rows) if has_many_repeats else lax.sort(ids, is_stable=False)
    is_new = (ordered != jnp.roll(ordered, 1)) | (lax.iota(jnp.int32, ordered.size) == 0)
    is_new &= ordered < rows
    places = jnp.where(is_new, jnp.cumsum(is_new, dtype=jnp.int32) - 1, capacity)
    distinct = jnp.full(capacity, rows, jnp.int32)
    sums = jnp.zeros((capacity, *values.shape[1:]), values.dtype)
    if capacity and ids.size:
        distinct = distinct.at[places].min(ordered, mode="drop")
        slots = places[ids] if has_many_repeats else jnp.searchsorted(distinct, ids, method="scan_unrolled")
        slots = jnp.where(ids < rows, slots, capacity).reshape(-1, *[1] * values.ndim)
        sums = pair.sum_onto_zeros(sums, slots, values, plan)
    return distinct, sums, is_new.sum(dtype=jnp.int32)


def each_row_once(ids: jax.Array, rows: int) -> jax.Array:
    """For each row, its id if `ids` holds it, and otherwise `rows`."""
    return jnp.full(rows, rows, ids.dtype).at[ids].min(ids, mode="drop")
