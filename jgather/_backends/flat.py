"""Reshapes a canonical call to the four axes that kernels take. The table and values are never moved."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jgather._backends.problem import Combine, Problem
from jgather._base.canonical import Layout, Plan, Shape, components_from_start, in_range


def describe(
    table: jax.Array,
    ids: jax.Array,
    values: jax.Array,
    plan: Plan,
    combine: Combine | None,
    onto_zeros: bool = False,
) -> Problem:
    """The problem that a scatter poses, or with no `combine` a gather. Shapes are static and not empty."""
    layout = Layout(table.shape, ids.shape, plan.axis)
    batch_rank, per_column = _id_extent(layout)
    return Problem(
        operation=combine or "gather",
        table_dtype=table.dtype,
        values_dtype=values.dtype,
        batch=math.prod(table.shape[:batch_rank]),
        outer=math.prod(table.shape[batch_rank : plan.axis]),
        rows=math.prod(layout.sizes),
        lookups=math.prod(layout.lookups_shape),
        width=math.prod(table.shape[layout.indexed_axes.stop :]),
        per_column=per_column,
        wrap_negative=plan.wrap_negative and layout.depth == 1,
        onto_zeros=onto_zeros,
        deterministic=plan.deterministic,
        reads_scalar_fill=combine is None and not plan.in_bounds and values.ndim == 0,
        has_many_fills=combine is None and values.ndim > 0,
        has_unequal_repeats=plan.repeats == "any",
        stands_alone=plan.stands_alone,
        purpose=plan.purpose,
    )


def flatten_ids(ids: jax.Array, layout: Layout, plan: Plan, problem: Problem) -> jax.Array:
    """Row numbers in the problem's `ids_shape`. Plain int32 ids pass through without a copy."""
    rows = ids[..., 0] if layout.depth == 1 else row_numbers(ids, layout, plan, -1)
    return jnp.broadcast_to(rows, spread_ids_shape(layout)).reshape(problem.ids_shape)


def spread_ids_shape(layout: Layout) -> Shape:
    """The problem's `ids_shape`, with the axes of the values."""
    batch_rank, per_column = _id_extent(layout)
    return (
        layout.values_shape
        if per_column
        else layout.values_shape[:batch_rank] + layout.ids_shape[batch_rank:-1]
    )


def add_at_places(table: jax.Array, layout: Layout, places: jax.Array, values: jax.Array) -> jax.Array:
    """Adds each of `values` at a place, counted through all the axes that have ids. -1 is no place."""
    batch_rank, per_column = _id_extent(layout)
    axes = (*range(batch_rank), *range(layout.axis, table.ndim if per_column else layout.indexed_axes.stop))
    window = [length for axis, length in enumerate(table.shape) if axis not in axes]
    tuples = jnp.stack(jnp.unravel_index(places, [table.shape[axis] for axis in axes]), -1)
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, 1 + len(window))), axes, axes)
    values = values.reshape(-1, *window).astype(table.dtype)
    return lax.scatter_add(table, jnp.where(places[:, None] < 0, -1, tuples), values, numbers, mode="drop")


def row_numbers(ids: jax.Array, layout: Layout, plan: Plan, otherwise: int) -> jax.Array:
    """Each tuple's place among the indexed axes in row-major order, and `otherwise` for a bad tuple."""
    rows, *others = components_from_start(ids, layout.sizes, plan)
    for size, component in zip(layout.sizes[1:], others, strict=True):
        rows = rows * size + component
    return jnp.where(in_range(ids, layout.sizes, plan), rows, otherwise)


def _id_extent(layout: Layout) -> tuple[int, bool]:
    """How many leading axes get their own ids, and whether each column does too."""
    batch_axes = [t for t, _ in layout.batch_axes]
    if any(t > layout.axis for t in batch_axes):
        return layout.axis, True
    return max(batch_axes, default=-1) + 1, False
