"""The rows that one scatter of a backward pass adds to a table's gradient."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jgather._base.canonical import Layout, Plan, Shape, count_from_start, in_range
from jgather._base.dtypes import accumulator
from jgather._base.sharding import whole
from jgather._jaxpr.access import Access
from jgather._primitives import edges, pair
from jgather.sparse._merging import Addends, addends_of, each_row_once


def of_scatter(shape: Shape, ids: jax.Array, values: jax.Array, plan: Plan) -> Addends:
    """For the transpose of a gather that indexes the leading axis."""
    layout = Layout(shape, ids.shape, axis=0)
    ids, values = whole(ids), whole(values)
    is_read = in_range(ids, layout.sizes, plan)
    ids = count_from_start(ids, layout.sizes, plan)
    rows = jnp.where(is_read, ids[..., 0], shape[0])
    if layout.depth == 1 and not layout.batch_axes:
        return addends_of(rows, values, shape)

    # Each lookup read a part of a row. It gets a row of zeros to itself, unless the table is smaller.
    if rows.size < shape[0]:
        ids = ids.at[..., 0].set(lax.iota(ids.dtype, rows.size).reshape(rows.shape))
    else:
        rows = each_row_once(rows, shape[0])
    zeros = jnp.zeros((rows.size, *shape[1:]), accumulator(values.dtype))
    plan = dataclasses.replace(plan, wrap_negative=False)
    return addends_of(rows, pair.sum_onto_zeros(zeros, ids, values, plan), shape)


def of_edge_sum(call: edges.EdgeCall) -> Addends:
    """For the transpose of a bag or a dot: each edge's term, as a sum with a row for each edge."""
    source, target = call.edges.source, call.edges.target
    rows = jnp.where(
        target.names_a_row(call.rows_of("target")), target.from_start(call.rows_of("target")), -1
    )
    if source.has_index:
        marks = jnp.ones((*call.source.shape[: source.rank], 1), call.wide)
        has_source = _for_each_edge(dataclasses.replace(call, source=marks, weights=None), None)[..., 0] > 0
        rows = jnp.where(has_source, whole(rows), -1)
    return addends_of(rows, _for_each_edge(call, call.edges.mask), call.result.shape)


def _for_each_edge(call: edges.EdgeCall, mask: jax.Array | None) -> jax.Array:
    shape = (*call.edges.shape, *call.row_shape)
    own_rows = dataclasses.replace(
        call.edges, target=edges.End(tuple(range(len(call.edges.shape)))), mask=mask
    )
    like = edges.ArrayType(shape, call.wide, ((),) * len(shape))
    # On XLA, which fuses these terms with their uses.
    plan = dataclasses.replace(call.plan, backend="xla")
    return edges.edge_sum(call.source, call.weights, own_rows, like, plan)


def of_lax_scatter(access: Access | None, indices: jax.Array, values: jax.Array) -> Addends | None:
    """For the transpose of `table[ids]` or `jnp.take`. None unless it adds whole rows."""
    if access is None or not access.takes_leading_rows:
        return None
    return addends_of(access.rows(whole(indices)), values, access.shape)


def of_row_slices(shape: Shape, starts: jax.Array, values: jax.Array) -> Addends | None:
    """For the transpose of `table[i]` with a scalar, mapped or not: a slice, which clamps its start."""
    if values.shape != (*starts.shape, 1, *shape[1:]):
        return None
    return addends_of(jnp.clip(_widen(starts), 0, shape[0] - 1), values, shape)


def _widen(ids: jax.Array) -> jax.Array:
    return ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
