"""Gathers in pure `lax` that read the fill value at a bad id."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jgather._backends import flat
from jgather._backends.problem import Problem
from jgather._backends.site import Site
from jgather._backends.xla import indexing
from jgather._base.canonical import Layout, Plan, components_from_start, count_from_start, in_range
from jgather._base.dtypes import is_half
from jgather._base.limits import MAX_ROWS

_LOOKUPS_PER_COPIED_ROW = 4
_NARROW_WIDTH = 32
# XLA computes slowly on stored rows of these widths, so it had better fuse their lookups.
_CLAMPED_WIDTHS = {"float16": range(1, 8), "bfloat16": (1, 2, 3, 5)}
_SMALL_TABLE = 2**16
_FEW_LOOKUPS, _FEW_HALF_LOOKUPS = 4096, 256


def gather(table: jax.Array, ids: jax.Array, fill: jax.Array, plan: Plan, site: Site) -> jax.Array:
    """A canonical gather that is not empty, by the best method for its kind."""
    layout = Layout(table.shape, ids.shape, plan.axis)
    if site.platform == "cpu" and layout.is_static and not site.partitioned:
        problem = flat.describe(table, ids, fill, plan, None)
        if mask_is_slow(problem) and affords_spare_row(problem):
            return _with_spare_row(table, ids, fill, layout, plan, problem.rows)
        if clamps(problem):
            return _clamped_as_bits(table, ids, fill, layout, plan, problem.rows)
        if table.dtype == jnp.bfloat16 and not plan.in_bounds:
            return _masked_as_bits(table, ids, fill, layout, plan)
    values = indexing.gather(table, count_from_start(ids, layout.sizes, plan), plan.axis)
    return values if plan.in_bounds else jnp.where(in_range(ids, layout.sizes, plan), values, fill)


def mask_is_slow(problem: Problem) -> bool:
    """On a CPU, masking narrow rows keeps XLA from moving each as one vector: up to five times slower."""
    is_narrow = problem.width <= _NARROW_WIDTH and not problem.per_column
    few = _FEW_HALF_LOOKUPS if is_half(problem.table_dtype) else _FEW_LOOKUPS
    return problem.reads_scalar_fill and is_narrow and problem.outer * problem.lookups > few


def affords_spare_row(problem: Problem) -> bool:
    if problem.outer > 1 and problem.width == 1:
        return False  # XLA pads a last axis slowly, and one mask serves all its columns.
    elements = math.prod(problem.table_shape)
    # The mask costs the narrowest rows so little that only the copy of a small table repays itself.
    gains_little = problem.width < min(problem.table_dtype.itemsize, 4)
    most_elements = _SMALL_TABLE if gains_little else MAX_ROWS // 2
    return problem.rows * _LOOKUPS_PER_COPIED_ROW <= problem.lookups and elements <= most_elements


def clamps(problem: Problem) -> bool:
    """Whether a mask is slow, and rows are so short that XLA gains by taking several in one vector."""
    is_short = problem.width in _CLAMPED_WIDTHS.get(problem.table_dtype.name, ())
    return is_short and mask_is_slow(problem) and problem.rows <= MAX_ROWS


def _masked_as_bits(
    table: jax.Array, ids: jax.Array, fill: jax.Array, layout: Layout, plan: Plan
) -> jax.Array:
    """XLA selects bfloat16 in float32, and rounds each element back."""
    # Before a loop, it would make a copy of the table's bits.
    table = table.view(jnp.uint16) if table.size <= _SMALL_TABLE else table
    bits = indexing.gather(table, count_from_start(ids, layout.sizes, plan), plan.axis).view(jnp.uint16)
    return jnp.where(in_range(ids, layout.sizes, plan), bits, fill.view(jnp.uint16)).view(jnp.bfloat16)


def _clamped_as_bits(
    table: jax.Array, ids: jax.Array, fill: jax.Array, layout: Layout, plan: Plan, rows: int
) -> jax.Array:
    """Clamps a bad id's bits to the fill value's. Any comparison would become a branch for each element."""
    if layout.depth == 1:
        (numbers,) = components_from_start(ids, layout.sizes, plan)
    else:
        numbers = flat.row_numbers(ids, layout, plan, -1)
    ones_if_good = (((numbers - rows) & ~numbers) >> jnp.iinfo(numbers.dtype).bits - 1).astype(jnp.uint16)
    low, high = fill.view(jnp.uint16) & ~ones_if_good, fill.view(jnp.uint16) | ones_if_good
    bits = indexing.gather(table, count_from_start(ids, layout.sizes, plan), plan.axis).view(jnp.uint16)
    return jnp.maximum(jnp.minimum(bits, high), low).view(table.dtype)


def _with_spare_row(
    table: jax.Array, ids: jax.Array, fill: jax.Array, layout: Layout, plan: Plan, rows: int
) -> jax.Array:
    """Needs no mask: bad ids read one more row, which holds the fill value, in a copy of the table."""
    axis, dtype = layout.axis, table.dtype
    table = table.reshape(*table.shape[:axis], rows, *table.shape[layout.indexed_axes.stop :])
    if dtype == jnp.bfloat16:  # XLA would widen the copy.
        table, fill = table.view(jnp.uint16), fill.view(jnp.uint16)
    padded = lax.pad(table, fill, [(0, int(other == axis), 0) for other in range(table.ndim)])
    # This changes nothing, but XLA cannot fuse a scatter. It would turn a bare `pad` back into a mask.
    padded = padded.ravel().at[jnp.array([-1, -1])].set(fill).reshape(padded.shape)
    return indexing.gather(padded.view(dtype), flat.row_numbers(ids, layout, plan, rows)[..., None], axis)
