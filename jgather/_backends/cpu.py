"""The CPU kernels: which problems they take, where they beat XLA, and the call itself."""

import ctypes
import math
import os

import jax
import jax.numpy as jnp
import numpy as np

from jgather._backends import library
from jgather._backends.problem import Problem

_INTERFACE = 1
_HANDLER = "jgather_cpu"
BAG_HANDLER = "jgather_cpu_bags"

# In the order of the enums in kernels/cpu/problem.h.
_OPERATIONS = ("gather", "set", "sum", "prod", "max", "min")
DTYPES = ("bytes", "float32", "float64", "bfloat16", "float16", "int32")
_STARTS = ("zeros", "table", "in place")

# The kernels number rows and lookups in 32 bits, and elements in 64.
_MAX_ROWS = 2**31 - 1

_TINY_ELEMENTS = 2**14
_TINY_LOOKUPS = 1024  # No more than this many terms, so that XLA's plain sum cannot drift.
_ROWS_PER_RARE_LOOKUP = 4
_ROWS_PER_RARE_FLOAT16_LOOKUP = 10  # XLA must first merge the repeats in float32.


def load() -> ctypes.CDLL | str:
    """The kernel library, or why there is none."""
    return library.load("libjgather_cpu", "cpu", _INTERFACE, (_HANDLER, BAG_HANDLER))


def refusal(problem: Problem) -> str | None:
    """Why no kernel can run `problem` on this machine, if none can."""
    if isinstance(reason := load(), str):
        return reason
    columns = problem.width if problem.per_column else 1
    if problem.batch * problem.outer * max(problem.rows, problem.lookups) * columns > _MAX_ROWS:
        return "the CPU kernels take fewer than 2**31 rows and lookups in all"
    if not _has_loops(problem):
        return f"there is no CPU kernel for {problem.operation} on {problem.values_dtype}"
    return None


def drawback(problem: Problem) -> str | None:
    """Why `backend="auto"` should leave a runnable `problem` to XLA, if it should."""
    if problem.operation == "gather":
        return "XLA fuses a gather with the operations around it"
    if problem.onto_zeros and _has_rare_lookups(problem):
        return "with few lookups beside the rows, XLA adds in place to the other terms of a gradient"
    # To let the last update win, or to round once, XLA needs several passes.
    takes_one_pass = problem.operation != "set" and problem.table_dtype.itemsize >= 4
    if (
        takes_one_pass
        and problem.lookups <= _TINY_LOOKUPS
        and math.prod(problem.values_shape) <= _TINY_ELEMENTS
    ):
        return "so few updates cost less than the fusion that a kernel would prevent"
    return None


def run(problem: Problem, table: jax.Array, ids: jax.Array, values: jax.Array) -> jax.Array:
    """The result of `problem`. For a gather, `values` is the scalar fill value."""
    shape = problem.values_shape if problem.operation == "gather" else table.shape
    fields, start = _fields(problem), _start(problem)
    results = (
        jax.ShapeDtypeStruct(shape, problem.table_dtype),
        jax.ShapeDtypeStruct((scratch_bytes(_HANDLER, fields),), np.uint8),
    )
    call = jax.ffi.ffi_call(_HANDLER, results, input_output_aliases={2: 0} if start == "in place" else None)
    operands = (ids, values) if start == "zeros" else (ids, values, table)
    return call(*operands, problem=fields)[0]


def _has_rare_lookups(problem: Problem) -> bool:
    if problem.table_dtype == jnp.bfloat16:
        return False  # XLA widens the whole table for any scatter into it.
    rows_per_lookup = (
        _ROWS_PER_RARE_FLOAT16_LOOKUP if problem.table_dtype == np.float16 else _ROWS_PER_RARE_LOOKUP
    )
    # XLA transposes the table to scatter along an inner axis, so there the lookups must be rarer still.
    return problem.lookups * rows_per_lookup * (1 if problem.outer == 1 else 2) <= problem.rows


def _only_copies(problem: Problem) -> bool:
    return problem.operation in ("gather", "set")


def _has_loops(problem: Problem) -> bool:
    dtype = problem.table_dtype
    if _only_copies(problem):
        # XLA may pack elements that are narrower than a byte.
        is_whole_bytes = jnp.issubdtype(dtype, np.number) and jax.dtypes.itemsize_bits(dtype) >= 8
        return is_whole_bytes or dtype == np.bool_
    return {dtype.name, problem.values_dtype.name} <= set(DTYPES) and scratch_bytes(
        _HANDLER, _fields(problem)
    ) >= 0


def _start(problem: Problem) -> str:
    if problem.operation == "sum" and problem.onto_zeros:
        return "zeros"
    # To update a table that is still needed, XLA first copies it, on one thread. Reading it in the kernel
    # is several times faster, but wastes a pass over a table that could have been overwritten.
    return "in place" if problem.operation != "gather" and 2 * problem.lookups < problem.rows else "table"


def _fields(problem: Problem) -> np.ndarray:
    """The `Problem` of kernels/cpu/problem.h."""
    dtypes = (problem.table_dtype, problem.values_dtype)
    fields = (
        _OPERATIONS.index(problem.operation),
        *(DTYPES.index("bytes" if _only_copies(problem) else dtype.name) for dtype in dtypes),
        problem.table_dtype.itemsize,
        problem.batch,
        problem.outer,
        problem.rows,
        problem.lookups,
        problem.width,
        problem.per_column,
        problem.wrap_negative,
        _STARTS.index(_start(problem)),
        usable_cores(),
    )
    return np.array(fields, np.int64)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def scratch_bytes(handler: str, fields: np.ndarray) -> int:
    """What `handler` needs; negative if the library has no loops for the operation and its types."""
    kernels = load()
    assert not isinstance(kernels, str), kernels
    measure = getattr(kernels, f"{handler}_scratch_bytes")
    measure.restype = ctypes.c_int64
    return measure(fields.ctypes)
