"""Scatters of updates that broadcast, done without writing the broadcast out."""

import math

import jax
import jax.numpy as jnp

from jgather._backends import flat
from jgather._base import sharding
from jgather._base.canonical import Layout, Plan
from jgather._base.edges import Edges, End
from jgather._base.limits import MAX_ROWS
from jgather._operators import lookup, reductions
from jgather._primitives import edges

_FEW_ELEMENTS = 2**14
_NARROW_WIDTH = 4  # Up to here a row is little larger than its id, and the pair's kernels are faster.


def reduce_into(
    table: jax.Array,
    ids: jax.Array,
    updates: jax.Array,
    plan: Plan,
    reduce: reductions.Reduce,
    include_self: bool,
) -> jax.Array:
    """`reductions.reduce_into`, for `updates` that broadcast to the values' shape."""
    layout = Layout(table.shape, ids.shape, plan.axis)
    if _is_worth_saving(table, ids, updates, layout):
        updates = jnp.expand_dims(updates, range(len(layout.values_shape) - updates.ndim))
        is_shared = all(updates.shape[axis] == 1 for axis in layout.lookup_axes)
        if reduce == "set" and is_shared and not reductions.has_few_lookups(layout):
            return _set_named_rows(table, ids, updates, layout, plan)
        if reduce == "sum" and include_self and _suits_edges(table, layout, plan):
            return _sum_along_edges(table, ids, updates, layout, plan)
    values = lookup.spread(updates, layout.values_shape)
    return reductions.reduce_into(table, ids, values, plan, reduce, include_self)


def _is_worth_saving(table: jax.Array, ids: jax.Array, updates: jax.Array, layout: Layout) -> bool:
    mesh = sharding.mesh_of(table, ids, updates)
    if not layout.is_static or layout.is_empty or mesh.explicit_axes or mesh.auto_axes:
        return False
    size = math.prod(layout.values_shape)
    return size > max(updates.size, _FEW_ELEMENTS, _NARROW_WIDTH * math.prod(ids.shape[:-1]))


def _set_named_rows(
    table: jax.Array, ids: jax.Array, updates: jax.Array, layout: Layout, plan: Plan
) -> jax.Array:
    """All lookups write the same row, so it matters only which rows they name."""
    axes = layout.lookup_axes
    row = updates.reshape(*updates.shape[: axes.start], *[1] * layout.depth, *updates.shape[axes.stop :])
    return sharding.select(reductions.counts(table, ids, plan) == 0, table, lookup.spread(row, table.shape))


def _suits_edges(table: jax.Array, layout: Layout, plan: Plan) -> bool:
    """Edges take whole rows of floats, and lack some of the kernels that `backend="native"` promises."""
    has_whole_rows = [t for t, _ in layout.batch_axes] == list(range(layout.axis))
    is_float = jnp.issubdtype(table.dtype, jnp.floating) and table.dtype.itemsize > 1
    return has_whole_rows and is_float and math.prod(layout.sizes) <= MAX_ROWS and plan.backend != "native"


def _sum_along_edges(
    table: jax.Array, ids: jax.Array, updates: jax.Array, layout: Layout, plan: Plan
) -> jax.Array:
    """Each lookup is an edge from its row of the updates, which many share, to its row of the table."""
    batch, row = table.shape[: layout.axis], table.shape[layout.indexed_axes.stop :]
    shape = ids.shape[: layout.lookup_axes.stop]
    target = End(tuple(range(layout.axis)), flat.row_numbers(ids, layout, plan, -1).reshape(shape))
    if updates.shape[: len(shape)] != shape:
        axes, weights = tuple(axis for axis in range(len(shape)) if updates.shape[axis] != 1), None
        own = tuple(shape[axis] for axis in axes)
        source = lookup.spread(updates.reshape(*own, *updates.shape[len(shape) :]), (*own, *row))
    else:  # Only the row broadcasts.
        axes, source, weights = (), jnp.ones(row, table.dtype), updates
    start = table.reshape(*batch, -1, *row)
    return edges.edge_sum(source, weights, Edges(shape, End(axes), target), start, plan, start).reshape(
        table.shape
    )
