"""Reshapes a canonical call to the four axes that kernels take. The table and values are never moved."""

import math

import jax
import jax.numpy as jnp

from jgather._backends.problem import Combine, Problem
from jgather._base.canonical import Layout, Plan, components_from_start, in_range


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
        stands_alone=plan.stands_alone,
    )


def flatten_ids(ids: jax.Array, layout: Layout, plan: Plan, problem: Problem) -> jax.Array:
    """Row numbers in the problem's `ids_shape`. Plain int32 ids pass through without a copy."""
    rows = ids[..., 0] if layout.depth == 1 else row_numbers(ids, layout, plan, -1)
    batch_rank, per_column = _id_extent(layout)
    spread = layout.values_shape[:batch_rank] + rows.shape[batch_rank:]
    return jnp.broadcast_to(rows, layout.values_shape if per_column else spread).reshape(problem.ids_shape)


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
