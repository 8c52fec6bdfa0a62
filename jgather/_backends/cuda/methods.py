"""Which CUDA method suits a sum, and when XLA's scatter suits it better. Plain Python, for any machine."""

from typing import Literal

import jax.numpy as jnp

from jgather._backends.problem import Problem
from jgather._base.limits import MAX_COUNT

Method = Literal["sorted", "few_rows", "shared_tile"]

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_MAX_ELEMENTS = 2**36

# A cache line. Shorter rows waste memory traffic when they are read out of order.
_WIDE_ROW_BYTES = 128
# What the kernels' shared memory holds, and how many lookups a shared tile sums before it needs scratch.
_PRIVATE_ROWS = 64
_TILE_CELLS = 16384
_TILE_LOOKUPS = 8192


def limit_broken(problem: Problem) -> str | None:
    """Why no CUDA method takes `problem`, if none does."""
    if problem.operation != "sum":
        return f"the CUDA kernels only sum, and leave a {problem.operation} to XLA"
    table, values = problem.table_dtype, problem.values_dtype
    if values not in _DTYPES or table not in (values, jnp.float32):
        return f"the CUDA kernels sum float32, bfloat16 and float16, not {values} into {table}"
    rows = problem.batch * problem.outer * max(problem.rows, problem.lookups)
    elements = rows * problem.width
    if problem.per_column and elements > MAX_COUNT:
        return f"with an index for each element, the CUDA kernels take under 2**31 elements, not {elements}"
    if max(rows, problem.width) > MAX_COUNT or elements > _MAX_ELEMENTS:
        return (
            "the CUDA kernels take under 2**31 rows and columns and at most 2**36 elements, "
            f"not {rows} rows of {problem.width}"
        )
    return None


def choose_method(problem: Problem) -> Method:
    """The method for a sum within the limits. All but "shared_tile" give the same bits on every run."""
    is_wide = _has_wide_rows(problem)
    # Past half of the private rows, the loads get too short to keep up with a sort of wide rows.
    most_rows = _PRIVATE_ROWS // 2 if is_wide else _PRIVATE_ROWS
    if problem.rows <= most_rows and problem.lookups >= 4 * problem.rows:
        return "few_rows"
    if problem.deterministic or is_wide or _has_few_lookups(problem):
        return "sorted"
    cells = problem.rows * (1 if problem.per_column else problem.width)
    partials_stay_small = problem.lookups <= _TILE_LOOKUPS or problem.rows <= _TILE_LOOKUPS // 2
    return "shared_tile" if cells <= _TILE_CELLS and partials_stay_small else "sorted"


def xla_advantage(problem: Problem) -> str | None:
    """Why XLA should be at least as fast as the chosen method, if it should."""
    if _has_few_lookups(problem):
        return "the lookups are few beside the rows, and XLA adds them in place"
    if problem.deterministic:
        return None
    if problem.batch * problem.outer * problem.lookups * problem.width < 2**20:
        return "the sum is so small that launches dominate, and XLA needs fewer"
    if choose_method(problem) != "sorted":
        return None
    if not _has_wide_rows(problem):
        return "sorting the indices of narrow rows costs more than XLA's atomics"
    if problem.batch > 1 and problem.values_dtype == jnp.float32:
        return "batched indices seldom collide, and XLA's float32 atomics then match a sort"
    return None


def _has_wide_rows(problem: Problem) -> bool:
    return not problem.per_column and problem.width * problem.values_dtype.itemsize >= _WIDE_ROW_BYTES


def _has_few_lookups(problem: Problem) -> bool:
    return 8 * problem.lookups < problem.rows
