"""What a program costs, and into how many parts its edges are cut. The figures are for one core with AVX2."""

import math
from collections.abc import Sequence

from jgather._backends.cpu.programs.graph import FOLDS, RowLoop, bits, is_float
from jgather._backends.cpu.programs.instructions import SCATTERS, Instruction
from jgather._backends.cpu.programs.row_loops import lanes_per_edge, with_loops
from jgather._backends.cpu.programs.sinks import Output

# Nanoseconds for one float32 of one edge.
_SIMPLE = 0.075
_FROM_C_LIBRARY = "tan asin acos atan sinh cosh asinh acosh atanh cbrt atan2"
_NANOSECONDS = {
    **dict.fromkeys(
        ("div", "rem_nearest", "rem_floor", "sqrt", "scale", "max", "min", "to_float16", "from_float16"), 0.15
    ),
    **dict.fromkeys(("rem", "exp", "expm1", "log", "population_count", "clz"), 0.6),
    **dict.fromkeys(("log1p", "tanh"), 0.9),
    **dict.fromkeys(("sin", "cos"), 1.5),
    **dict.fromkeys(_FROM_C_LIBRARY.split(), 15.0),
    **dict.fromkeys(("erf", "erfc", "pow"), 4.0),
    "erf_inv": 100.0,
}
_INTEGER_DIVISION = 1.0
_MOVES = {
    "read": (0.1, 0.15),
    "gather": (0.4, 0.12),
    "store": (0.1, 0.25),
    "scatter": (0.5, 0.2),
}  # A row, a column.
_SCALED_TERM = (0.7, 0.08)  # Likewise.
_TURNED_COLUMN = 0.1  # From a register into rows, once for all the scaled terms.
_ROW_MOVES = {
    "spread": (0.3, 0.03),
    **dict.fromkeys(FOLDS, (3.0, 0.03)),
    **dict.fromkeys(("read_row", "gather_row", "store_row"), (2.0, 0.13)),
    "scatter_row": (2.0, 0.25),
}  # A piece of a row, a column.
_MULTIPLY_AND_ADD = 0.03

# Nanoseconds to clear a byte of a part's own output and to merge it, and the same if it must first be mapped.
_COPY_BYTE, _FRESH_COPY_BYTE = 0.08, 0.25
_SMALLEST_PART = 30_000  # Nanoseconds. Less is not worth waking a thread for.
# For each number of parts, the share of the work that their copies may cost. Few machines gain from the most.
_PARTS = {4: 0.1, 8: 0.1, 16: 0.14, 32: 0.05, 64: 0.04}
_LARGEST_COPY = 2**21  # Bytes, for more than two parts.
_COPIES_ON_TWO_CORES = 3


def nanoseconds_per_edge(code: Sequence[Instruction]) -> float:
    return sum(
        (_along_rows(x, loop) if loop else _nanoseconds(x)) * (2 if bits(x.type) == 64 else 1)
        for x, loop in with_loops(code)
        if x.name != "along_rows"
    )


def _along_rows(instruction: Instruction, loop: RowLoop) -> float:
    if instruction.name not in _ROW_MOVES:
        return _nanoseconds(instruction) * lanes_per_edge(loop.length, loop.stride)
    piece, column = _ROW_MOVES[instruction.name]
    return max(instruction.id_count, 1) * (
        piece * math.ceil(loop.length / loop.stride) + column * loop.length
    )


def _nanoseconds(instruction: Instruction) -> float:
    name, type, _, _, columns = instruction
    if columns is None:
        return (
            _INTEGER_DIVISION
            if name in ("div", "rem") and not is_float(type)
            else _NANOSECONDS.get(name, _SIMPLE)
        )
    if name == "scatter_scaled":
        row, column = _SCALED_TERM
        term = row + column * instruction.column_count
        return _TURNED_COLUMN * instruction.column_count + columns.factors * term
    if columns.factors:
        return _MULTIPLY_AND_ADD * columns.factors * instruction.column_count
    row, column = _MOVES["scatter" if name in SCATTERS else name]
    return row + column * instruction.column_count


def threads(count: int, code: Sequence[Instruction]) -> int:
    """The most that are worth waking."""
    return int(min(max(count * nanoseconds_per_edge(code) // _SMALLEST_PART, 1), max(_PARTS)))


def parts(count: int, code: Sequence[Instruction], outputs: Sequence[Output], groups: int) -> int:
    """Into how many parts to cut each group of edges. Each has its own copy of every output that is reduced.

    The bits follow from the number of parts, so it must not depend on the machine.
    """
    work, copy_bytes = count / groups * nanoseconds_per_edge(code), _copy_bytes(outputs)

    def is_affordable(parts: int) -> bool:
        if parts == 2 and groups in (1, 3):  # Or else one of two cores would have far more work.
            return _FRESH_COPY_BYTE * copy_bytes < work
        share = next((share for most, share in _PARTS.items() if parts * groups <= most), -1)
        return copy_bytes <= _LARGEST_COPY and _COPY_BYTE * (parts - 1) * copy_bytes <= share * work

    return max((n for n in (2, *_PARTS) if n * _SMALLEST_PART <= work and is_affordable(n)), default=1)


def scratch_bytes(parts: int, outputs: Sequence[Output], groups: int) -> int:
    """Roughly, and on two cores, so that no choice depends on the machine."""
    return min(groups * (parts - 1), _COPIES_ON_TWO_CORES) * _copy_bytes(outputs)


def _copy_bytes(outputs: Sequence[Output]) -> int:
    return sum(x.bytes for x in outputs if x.reducer)
