"""The CPU kernels of the pair: which problems they take, where they beat XLA, and the call itself."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jgather._backends.cpu import calling
from jgather._backends.cpu.calling import DTYPES
from jgather._backends.problem import Problem
from jgather._backends.site import Site
from jgather._backends.xla import gathers, scatters
from jgather._base.dtypes import is_half
from jgather._base.limits import MAX_COUNT

# Lookups and elements. A loop of XLA's keeps so many in one core's cache from step to step.
_TINY = (calling.MOST_PLAIN_ADDITIONS, 2**18)
_TINY_UPDATE = (256, 2**18)  # XLA rounds a row of the table once for each of its terms.
_MOST_ELEMENTS_IN_A_COMPILED_LOOP = 2**12
# Older ones turn a whole bfloat16 table into float32, for any scatter into it or before a loop that reads it.
_XLA_WIDENS_BFLOAT16 = jax.__version_info__ < (0, 12)
_XLA_COMPILES_LOOPS_OF_SCATTERS = jax.__version_info__ >= (0, 12)
_SMALL_TABLE = 2**18
_SMALL_STEP = 2**13
_NEAR_BYTES = 2**21  # About what one core's cache holds.
_ELEMENTS_THAT_REPAY_THREADS = 2**18
_GATHERS_TO_REPAY_WIDENING = 32  # Each of them costs a kernel the fusion with its neighbours.

# Lookups are rare if a table has so many rows for each. A fresh row is written, and read again for a sum.
_ROWS_PER_RARE_LOOKUP = 1.25
_ROWS_PER_RARE_LOOKUP_IF_SMALL = 0.5  # Under the size for huge pages, a kernel gains little even alone.
# XLA hands the addition of two tables of so many bytes to its threads, which takes as long as a brief sum.
_SHARED_ADDITION, _BRIEF_SUM, _ROWS_PER_RARE_LOOKUP_IF_BRIEF = 2**17, 2**20, 0.18
_ROWS_PER_RARE_FLOAT16_LOOKUP = 3  # The repeats must be merged first.
_HUGE_PAGES_FROM = 2**22  # Bytes, as in kernels/cpu/common/memory.h.
_BYTES_PER_ID = 8  # An id costs XLA as much as a pass over these.
_BYTES_PER_FLOAT16_ID = 64
_VECTORISED_WIDTH = 8

_FEWEST_COPIED_ROWS, _FEWEST_COPIED_ELEMENTS = 8, 640
_FEW_COPIED_ROWS = 512
_WIDE_ROW_BYTES = 65  # More than a cache line.
_FRESH_BYTES = 2**25


def refusal(problem: Problem) -> str | None:
    """Why no kernel can run `problem` on this machine, if none can."""
    if isinstance(reason := calling.load(), str):
        return reason
    columns = problem.width if problem.per_column else 1
    if problem.batch * problem.outer * max(problem.rows, problem.lookups) * columns > MAX_COUNT:
        return "the CPU kernels take fewer than 2**31 rows and lookups in all"
    if not _has_loops(problem):
        return f"there is no CPU kernel for {problem.operation} on {problem.values_dtype}"
    return None


def why_prefer_xla(problem: Problem, site: Site) -> str | None:
    """Why `backend="auto"` should leave a runnable `problem` to XLA, if it should."""
    if problem.operation == "gather":
        if _xla_masks_slowly(problem):
            return None
        if not problem.stands_alone:
            return None if _xla_widens_a_large_table(problem) else "XLA fuses a gather with its neighbours"
        return None if _copies_faster(problem) else "XLA copies such few or narrow rows as quickly"
    may_be_a_term = problem.onto_zeros and not problem.stands_alone and problem.purpose != "step"
    if may_be_a_term and _has_rare_lookups(problem):
        return "with few lookups beside the rows, XLA adds in place to the other terms of a gradient"
    if reason := why_spare_a_call(problem):
        return reason
    if _xla_combines_faster(problem):
        return "XLA compares or multiplies so few numbers, or such short rows, faster"
    # To let the last update win, or to round once, XLA needs several passes.
    finds_the_last = problem.operation == "set" and problem.has_unequal_repeats
    takes_one_pass = not finds_the_last and problem.table_dtype.itemsize >= 4
    elements = math.prod(problem.values_shape)
    is_update = problem.operation == "sum" and problem.table_dtype.kind == "f" and not problem.onto_zeros
    limits = _TINY_UPDATE if is_update else _TINY
    if takes_one_pass and calling.is_tiny(problem.lookups, elements, limits, problem.stands_alone):
        return "so few updates cost less than the fusion that a kernel would prevent"
    return None


def why_spare_a_call(problem: Problem) -> str | None:
    """Why XLA is quicker even if it must compare all the ids with each other, if it is."""
    if problem.stands_alone or math.prod(problem.values_shape) > _MOST_ELEMENTS_IN_A_COMPILED_LOOP:
        return None
    if _XLA_COMPILES_LOOPS_OF_SCATTERS and math.prod(problem.ids_shape) <= scatters.MOST_COMPARED_IDS:
        return "XLA compiles a loop of so few updates into one function, which a kernel would prevent"
    return (
        "one update has no repeats" if problem.lookups == 1 and problem.table_dtype != jnp.bfloat16 else None
    )


def run(problem: Problem, table: jax.Array, ids: jax.Array, values: jax.Array) -> jax.Array:
    """The result of `problem`. For a gather, `values` is the scalar fill value.

    Others keep their shape, since XLA would fuse a reshape with what computes them, and slow that down.
    """
    shape = problem.values_shape if problem.operation == "gather" else table.shape
    start, result = _start(problem), jax.ShapeDtypeStruct(shape, problem.table_dtype)
    operands = (ids, values) if start == "zeros" else (ids, values, table)
    threads = {"max_threads": 1} if _stays_on_one_core(problem) else {}
    return calling.call(calling.PAIR, fields(problem) | threads, operands, result, start == "in place")


def _stays_on_one_core(problem: Problem) -> bool:
    """Values that XLA has just written cost more to share between cores than to add."""
    if problem.operation != "sum" or problem.stands_alone or problem.outer > 1 or problem.per_column:
        return False
    values, table = math.prod(problem.values_shape), math.prod(problem.table_shape)
    is_near = (values + table) * problem.values_dtype.itemsize <= _NEAR_BYTES
    # Where the values may be older, only half precision is quicker than XLA even on one thread.
    return is_near and (problem.purpose == "gradient" or is_half(problem.values_dtype))


def _copies_faster(problem: Problem) -> bool:
    """For a gather that has nothing to fuse with."""
    elements, itemsize = math.prod(problem.values_shape), problem.table_dtype.itemsize
    width = 1 if problem.per_column else problem.width
    lookups = elements // width
    if problem.has_many_fills or lookups < _FEWEST_COPIED_ROWS or elements < _FEWEST_COPIED_ELEMENTS:
        return False
    # XLA hands all but the smallest programs to another thread, which takes longer than a few rows do.
    if lookups <= _FEW_COPIED_ROWS:
        return True
    # A result too large for malloc to keep is mostly page faults, of which huge pages spare the kernel.
    return width * itemsize >= (32 if elements * itemsize >= _FRESH_BYTES else _WIDE_ROW_BYTES)


def _xla_masks_slowly(problem: Problem) -> bool:
    """Only in half precision does the mask cost more than storing the rows would."""
    has_half_rows = is_half(problem.table_dtype) and problem.width > 1
    if gathers.affords_spare_row(problem) or (gathers.clamps(problem) and not problem.stands_alone):
        return False
    return has_half_rows and gathers.mask_is_slow(problem)


def _xla_widens_a_large_table(problem: Problem) -> bool:
    most = max(_SMALL_TABLE, _GATHERS_TO_REPAY_WIDENING * math.prod(problem.values_shape))
    return (
        _XLA_WIDENS_BFLOAT16 and problem.table_dtype == jnp.bfloat16 and math.prod(problem.table_shape) > most
    )


def _xla_combines_faster(problem: Problem) -> bool:
    if problem.operation not in ("max", "min", "prod") or is_half(problem.table_dtype):
        return False
    is_narrow = problem.outer == 1 and (problem.per_column or problem.width <= 2)
    if problem.table_dtype.kind == "i" and is_narrow:
        # The search for the last of equal ids is a step, and on many ids the kernel has proved quicker at it.
        return problem.purpose != "step" or math.prod(problem.values_shape) <= _SMALL_STEP
    # XLA transposes the table to scatter along an inner axis, and copies it if the call stands alone.
    is_copied = problem.outer > 1 or (problem.stands_alone and problem.width > 2)
    elements = max(math.prod(problem.values_shape), is_copied * math.prod(problem.table_shape))
    return not problem.per_column and elements < _ELEMENTS_THAT_REPAY_THREADS


def _has_rare_lookups(problem: Problem) -> bool:
    if problem.table_dtype == jnp.bfloat16:
        return False  # XLA widens the whole table for any scatter into it.
    row_bytes = problem.outer * (1 if problem.per_column else problem.width) * problem.table_dtype.itemsize
    rows_per_lookup, id_bytes = _ROWS_PER_RARE_LOOKUP, _BYTES_PER_ID
    if problem.table_dtype == np.float16:
        rows_per_lookup = _ROWS_PER_RARE_FLOAT16_LOOKUP
        # XLA's pass over rows of a few numbers is slow.
        id_bytes = _BYTES_PER_FLOAT16_ID if problem.width == 1 or problem.width >= _VECTORISED_WIDTH else 0
    elif problem.outer == 1 and row_bytes >= 64 and problem.rows * row_bytes < _HUGE_PAGES_FROM:
        is_brief = (
            math.prod(problem.values_shape) <= _BRIEF_SUM
            and problem.rows * row_bytes >= _SHARED_ADDITION
            and problem.values_dtype == problem.table_dtype  # Or else XLA would store a wider copy.
        )
        rows_per_lookup = _ROWS_PER_RARE_LOOKUP_IF_BRIEF if is_brief else _ROWS_PER_RARE_LOOKUP_IF_SMALL
    # XLA transposes the table to scatter along an inner axis, so there the lookups must be rarer still.
    rows_per_lookup *= 1 if problem.outer == 1 else 4
    return problem.lookups * (rows_per_lookup + id_bytes / row_bytes) <= problem.rows


def _only_copies(problem: Problem) -> bool:
    return problem.operation in ("gather", "set")


def _has_loops(problem: Problem) -> bool:
    dtype = problem.table_dtype
    if _only_copies(problem):
        # XLA may pack elements that are narrower than a byte.
        is_whole_bytes = jnp.issubdtype(dtype, np.number) and jax.dtypes.itemsize_bits(dtype) >= 8
        return is_whole_bytes or dtype == np.bool_
    has_dtypes = {dtype.name, problem.values_dtype.name} <= set(DTYPES)
    return has_dtypes and calling.scratch_bytes(calling.PAIR, fields(problem)) >= 0


def _start(problem: Problem) -> str:
    if problem.operation == "sum" and problem.onto_zeros:
        return "zeros"
    # To update a table that is still needed, XLA first copies it, on one thread. Reading it in the kernel
    # is several times faster, but wastes a pass over a table that could have been overwritten.
    may_overwrite = not problem.stands_alone or 2 * problem.lookups < problem.rows
    return "in place" if problem.operation != "gather" and may_overwrite else "table"


def fields(problem: Problem) -> calling.Fields:
    """The `Problem` of kernels/cpu/scatter/problem.h."""
    return {
        "operation": calling.OPERATIONS.index(problem.operation),
        "table_dtype": DTYPES.index("bytes" if _only_copies(problem) else problem.table_dtype.name),
        "values_dtype": DTYPES.index("bytes" if _only_copies(problem) else problem.values_dtype.name),
        "element_bytes": problem.table_dtype.itemsize,
        "batch": problem.batch,
        "outer": problem.outer,
        "rows": problem.rows,
        "lookups": problem.lookups,
        "width": problem.width,
        "per_column": problem.per_column,
        "wrap_negative": problem.wrap_negative,
        "start": calling.STARTS.index(_start(problem)),
    }
