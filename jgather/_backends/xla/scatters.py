"""Scatters in pure `lax` that keep jgather's promises: exact sums, the last update wins, the same bits."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jgather._backends.problem import Combine
from jgather._backends.site import Site
from jgather._backends.xla import indexing
from jgather._base.canonical import Layout, Plan, count_from_start, in_range, positions
from jgather._base.dtypes import accumulator
from jgather._base.runs import merge_lookup_axes, scan_runs, sort_into_runs

_SPARSE_ROWS_PER_LOOKUP = 4  # From here on, work that follows the lookups beats a pass over the table.
_SORT_ROWS_PER_LOOKUP = 1024  # From here on, sorting the lookups beats an int32 for each row.
MOST_COMPARED_IDS = 32  # For so few, comparing every pair beats both.

_ORDER_MATTERS = {"sum": (jnp.add, 0), "prod": (jnp.multiply, 1)}


def scatter(
    table: jax.Array,
    ids: jax.Array,
    values: jax.Array,
    plan: Plan,
    combine: Combine,
    onto_zeros: bool,
    site: Site,
) -> jax.Array:
    """A canonical scatter that is not empty, by the best method for its kind."""
    layout = Layout(table.shape, ids.shape, plan.axis)
    # Reshaping and sorting would make XLA gather a partitioned array onto every device.
    may_regroup = layout.is_static and not site.partitioned
    uses_atomics = site.platform != "cpu"
    ids = count_from_start(ids, layout.sizes, plan)
    is_single = layout.is_static and math.prod(layout.lookups_shape) == 1
    if combine == "set" and (plan.repeats != "any" or is_single):
        return indexing.scatter(table, ids, values, plan.axis, "set", unique=plan.repeats != "equal")
    if combine == "set":
        return _set(table, ids, values, layout, may_regroup)
    if table.dtype == jnp.bool_:
        return indexing.scatter(table, ids, values, plan.axis, "max" if combine in ("sum", "max") else "min")
    if combine not in _ORDER_MATTERS or not jnp.issubdtype(table.dtype, jnp.inexact):
        return indexing.scatter(table, ids, values, plan.axis, combine)
    if plan.deterministic and uses_atomics:
        return _combine_in_sorted_order(table, ids, values, layout, combine)
    wide = (
        table.dtype if is_single and table.dtype == values.dtype == jnp.float16 else accumulator(table.dtype)
    )
    if wide != table.dtype and may_regroup and _is_sparse(layout, site):
        return _merge_repeats_first(table, ids, values, layout, combine, onto_zeros)
    return indexing.scatter(table.astype(wide), ids, values.astype(wide), plan.axis, combine).astype(
        table.dtype
    )


def _rows_per_lookup(layout: Layout) -> float:
    return math.prod(layout.sizes) / math.prod(layout.lookups_shape)


def _is_sparse(layout: Layout, site: Site) -> bool:
    """Whether to widen the lookups and not the table. On an accelerator, memory decides."""
    if site.platform == "cpu":
        return _rows_per_lookup(layout) >= _SPARSE_ROWS_PER_LOOKUP
    return math.prod(layout.values_shape) + math.prod(layout.slots_shape) < math.prod(layout.table_shape)


def sorts(layout: Layout) -> bool:
    """Whether sorting finds equal ids faster than a pass over the rows."""
    return _rows_per_lookup(layout) >= _SORT_ROWS_PER_LOOKUP


def _keep(mask: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.where(mask[..., None], ids, -1)


def last_of_equals(ids: jax.Array, layout: Layout, may_regroup: bool) -> jax.Array:
    """For each lookup, the number of the last one with the same id. Meaningless for a bad id."""
    axis = layout.axis
    if may_regroup and math.prod(ids.shape[:-1]) <= MOST_COMPARED_IDS:
        listed = merge_lookup_axes(ids, layout)
        are_equal = (jnp.expand_dims(listed, axis + 1) == jnp.expand_dims(listed, axis)).all(-1)
        others = lax.broadcasted_iota(jnp.int32, are_equal.shape, axis + 1)
        return jnp.where(are_equal, others, 0).max(axis + 1).reshape(ids.shape[:-1])
    if not may_regroup or not sorts(layout):
        last = indexing.scatter(
            jnp.full(layout.slots_shape, -1, jnp.int32), ids, positions(layout), axis, "max"
        )
        return indexing.gather(last, ids, axis)
    runs = sort_into_runs(merge_lookup_axes(ids, layout), axis)
    place = lax.broadcasted_iota(jnp.int32, runs.order.shape, axis)
    run_end = lax.cummin(jnp.where(runs.is_last, place, place.shape[axis]), axis, reverse=True)
    last = indexing.gather(runs.order, run_end[..., None], axis)
    return indexing.scatter(place, runs.order[..., None], last, axis, "set", unique=True).reshape(
        ids.shape[:-1]
    )


def _set(table: jax.Array, ids: jax.Array, values: jax.Array, layout: Layout, may_regroup: bool) -> jax.Array:
    wins = last_of_equals(ids, layout, may_regroup) == positions(layout)
    return indexing.scatter(table, _keep(wins, ids), values, layout.axis, "set", unique=True)


def _apply_totals(
    table: jax.Array, ids: jax.Array, totals: jax.Array, axis: int, combine: Combine
) -> jax.Array:
    """Combines wide totals into distinct places of the table, rounding once."""
    operation, _ = _ORDER_MATTERS[combine]
    results = operation(indexing.gather(table, ids, axis).astype(totals.dtype), totals)
    return indexing.scatter(table, ids, results.astype(table.dtype), axis, "set", unique=True)


def _merge_repeats_first(
    table: jax.Array, ids: jax.Array, values: jax.Array, layout: Layout, combine: Combine, onto_zeros: bool
) -> jax.Array:
    """Accumulates in a wide buffer the size of the lookups, since widening a large table is ruinous."""
    axis = layout.axis
    ids, values = (merge_lookup_axes(x, layout) for x in (ids, values))
    layout = Layout(table.shape, ids.shape, axis)
    last = last_of_equals(ids, layout, may_regroup=True)
    slots = _keep(in_range(ids, layout.sizes), last[..., None])
    values = values.astype(accumulator(table.dtype))
    starts = jnp.zeros_like(values) if onto_zeros else indexing.gather(table, ids, axis).astype(values.dtype)
    totals = indexing.scatter(starts, slots, values, axis, combine).astype(table.dtype)
    # XLA folds an addition onto zeros into whatever sum follows it, in place.
    last_step: Combine = "sum" if onto_zeros else "set"
    return indexing.scatter(
        table, _keep(last == positions(layout), ids), totals, axis, last_step, unique=True
    )


def _combine_in_sorted_order(
    table: jax.Array, ids: jax.Array, values: jax.Array, layout: Layout, combine: Combine
) -> jax.Array:
    """Needs no atomics, so the bits are the same on every run."""
    axis = layout.axis
    runs = sort_into_runs(merge_lookup_axes(ids, layout), axis)
    values = indexing.gather(merge_lookup_axes(values, layout), runs.order[..., None], axis)
    totals = scan_runs(*_ORDER_MATTERS[combine], values.astype(accumulator(table.dtype)), runs.is_first, axis)
    return _apply_totals(table, _keep(runs.is_last, runs.ids), totals, axis, combine)
