"""What a program costs, and into how many parts its edges are cut. The figures are for one core with AVX2."""

from collections.abc import Sequence

from jgather._backends.cpu.programs.graph import bits, is_float
from jgather._backends.cpu.programs.instructions import SCATTERS, Instruction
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
_MULTIPLY_AND_ADD = 0.03

_COPY_BYTE = 0.25  # Nanoseconds to map and clear a byte of a part's own output, and to merge it.
_SMALLEST_PART = 30_000  # Nanoseconds. Less is not worth waking a thread for.
_PARTS = (2, 4, 8, 16, 32, 64)
_NEGLIGIBLE_BYTES = 2**20


def nanoseconds_per_edge(code: Sequence[Instruction]) -> float:
    return sum(_nanoseconds(x) * (2 if bits(x.type) == 64 else 1) for x in code)


def _nanoseconds(instruction: Instruction) -> float:
    name, type, _, _, columns = instruction
    if columns is None:
        return (
            _INTEGER_DIVISION
            if name in ("div", "rem") and not is_float(type)
            else _NANOSECONDS.get(name, _SIMPLE)
        )
    if columns.factors:
        return _MULTIPLY_AND_ADD * columns.factors * instruction.column_count
    row, column = _MOVES["scatter" if name in SCATTERS else name]
    return row + column * instruction.column_count


def parts(count: int, code: Sequence[Instruction], outputs: Sequence[Output]) -> int:
    """Into how many parts to cut the edges. Each has its own copy of every output that is reduced.

    The bits follow from the number of parts, so it must not depend on the machine.
    """
    work, copy_bytes = count * nanoseconds_per_edge(code), sum(x.bytes for x in outputs if x.reducer)
    term_bytes = 4 * count * sum(x.column_count for x in code if x.name in (*SCATTERS, "contract"))

    def is_affordable(parts: int) -> bool:
        """Few machines have threads for many copies, so those must be cheap without them."""
        spare_bytes = (parts - 1) * copy_bytes
        if parts == 2:
            return _COPY_BYTE * spare_bytes < work
        is_small = spare_bytes <= max(term_bytes / 6, _NEGLIGIBLE_BYTES)  # XLA would store the terms.
        return is_small and _COPY_BYTE * spare_bytes <= work / (4 * parts**0.5)

    return max((n for n in _PARTS if n * _SMALLEST_PART <= work and is_affordable(n)), default=1)
