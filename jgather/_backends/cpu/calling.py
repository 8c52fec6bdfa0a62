"""Loads the CPU library and calls its handlers. Every family of kernels goes through here."""

import ctypes
import functools
import math
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jgather._backends import exporting, library

INTERFACE = 3
PAIR, HOT_SUMS, EDGES, ROWS, GRIDS, STATISTICS, PROGRAMS, BLANKS = HANDLERS = (
    "jgather_cpu",
    "jgather_cpu_hot_rows",
    "jgather_cpu_edges",
    "jgather_cpu_rows",
    "jgather_cpu_grids",
    "jgather_cpu_statistics",
    "jgather_cpu_programs",
    "jgather_cpu_blanks",
)

# In the order of the enums in kernels/cpu/common/types.h.
OPERATIONS = ("gather", "set", "sum", "prod", "max", "min", "dot", "winners")
DTYPES = ("bytes", "float32", "float64", "bfloat16", "float16", "int32", "int8", "uint8")
STARTS = ("zeros", "table", "in place")

MOST_PLAIN_ADDITIONS = 4096  # A float32 sum of so few, taken one by one, stays within about 1e-4.

# Lookups and elements. XLA hands a larger program to another thread, which takes longer than the work.
_TINY_ALONE = (256, 2**10)

_WIDEST_ODD_ROW = 15

_THREADS_OF_THE_HOST = 0  # As `max_threads`, for a program that will run on another machine.

Fields = dict[str, int]  # A handler's static arguments, by their names in its C++ problem.


_LIBRARY = library.Library("libjgather_cpu", "cpu", INTERFACE, HANDLERS)
_LIBRARY.preload()


def load() -> ctypes.CDLL | str:
    """The kernel library, or why there is none."""
    return _LIBRARY.load_or_warn()


def misfit(interface: int, fields: dict[str, list[str]]) -> str | None:
    """Why a stored program that sends these fields to each handler cannot call this library, if it cannot."""
    if isinstance(reason := _LIBRARY.load(), str):
        return reason
    remedy = "export it again, or install the jgather that saved it"
    if interface != INTERFACE:
        return f"they have interface {interface}, and this jgather's have {INTERFACE}; {remedy}"
    for handler, names in fields.items():
        if handler not in HANDLERS:
            return f"this jgather has no kernel {handler}; {remedy}"
        # Fields that were added after `max_threads` may be left out, as may an edge program's later opcodes.
        is_complete = handler in (PROGRAMS, BLANKS) or "max_threads" in names
        if not is_complete or names != field_names(handler)[: len(names)]:
            return f"this jgather's kernel {handler} takes other arguments; {remedy}"
    return None


def is_tiny(lookups: int, elements: int, limits: tuple[int, int], stands_alone: bool) -> bool:
    """Whether a call would cost less than the fusion that a kernel prevents, given its family's `limits`."""
    most_lookups, most_elements = _TINY_ALONE if stands_alone else limits
    return lookups <= most_lookups and elements <= most_elements


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def scratch_bytes(handler: str, fields: Fields) -> int:
    """What `handler` needs; negative if the library has no loops for the operation and its types."""
    measure = getattr(_loaded(), f"{handler}_scratch_bytes")
    measure.restype = ctypes.c_int64
    return measure(_packed(handler, fields).ctypes)


def call(
    handler: str, fields: Fields, operands: Sequence[jax.Array], result: Any, overwrites_last: bool = False
) -> jax.Array:
    """Runs `handler` for a result with the shape and dtype of `result`."""
    if overwrites_last:
        return call_for_all(handler, fields, operands, [result], [len(operands) - 1])[0]
    return call_for_all(handler, fields, operands, [_as_xla_reads_best(result)], [])[0].reshape(result.shape)


def _as_xla_reads_best(result: Any) -> jax.ShapeDtypeStruct:
    """On short rows of an odd width, XLA's arithmetic is up to seven times as quick behind a reshape."""
    width = result.shape[-1] if len(result.shape) > 1 else 1
    is_odd = width <= _WIDEST_ODD_ROW and width & (width - 1)  # Not a power of two.
    return jax.ShapeDtypeStruct((math.prod(result.shape),) if is_odd else result.shape, result.dtype)


def call_for_all(
    handler: str,
    fields: Fields,
    operands: Sequence[jax.Array],
    results: Sequence[Any],
    overwritten: Sequence[int],
) -> Sequence[jax.Array]:
    """For a handler with several results, of which the first take the places of `overwritten` operands."""
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    scratch = jax.ShapeDtypeStruct((scratch_bytes(handler, fields),), np.uint8)
    aliases = {operand: result for result, operand in enumerate(overwritten)}
    function = jax.ffi.ffi_call(handler, (*types, scratch), input_output_aliases=aliases or None)
    problem = _packed(handler, fields)
    if exporting.part.value == "kernels":
        problem[field_names(handler).index("max_threads")] = _THREADS_OF_THE_HOST
    return function(*operands, problem=problem)[:-1]


def threads_for(tasks: int) -> int:
    """How many threads an edge program has scratch for. An exported one may meet any machine."""
    return tasks if exporting.part.value == "kernels" else min(tasks, usable_cores())


def call_program(
    words: np.ndarray,
    operands: Sequence[jax.Array],
    results: Sequence[Any],
    aliases: dict[int, int] | None = None,
) -> list[jax.Array]:
    """Runs an edge program, which names its own arrays. The handler says what is wrong with a bad one."""
    measure = getattr(_loaded(), f"{PROGRAMS}_scratch_bytes")
    measure.restype = ctypes.c_int64
    scratch = jax.ShapeDtypeStruct((max(measure(words.ctypes, ctypes.c_int64(len(words))), 1),), np.uint8)
    function = jax.ffi.ffi_call(PROGRAMS, (*results, scratch), input_output_aliases=aliases)
    return list(function(*operands, program=words))[:-1]


def blanks(types: Sequence[Any], awaited: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Arrays for a loop to fill, which hold anything until then, and take no memory before `awaited` is made.

    XLA would fill one array with zeros at the program's start, and copy it for each.
    """
    return jax.ffi.ffi_call(BLANKS, types)(*awaited)


def _loaded() -> ctypes.CDLL:
    kernels = load()
    assert not isinstance(kernels, str), kernels
    return kernels


def _packed(handler: str, fields: Fields) -> np.ndarray:
    fields = {"max_threads": usable_cores()} | fields
    return np.array([fields[name] for name in field_names(handler)], np.int64)


@functools.cache
def field_names(handler: str) -> list[str]:
    """In the order in which the library declares them."""
    declarations = getattr(_loaded(), f"{handler}_fields")
    declarations.restype = ctypes.c_char_p
    return re.findall(r"(\w+);", declarations().decode())
