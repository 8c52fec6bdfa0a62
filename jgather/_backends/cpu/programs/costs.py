"""What a program costs, and into how many parts its edges are cut. The figures are for one core with AVX2."""

from collections.abc import Sequence

from jgather._backends.cpu.programs.graph import bits, is_float
from jgather._backends.cpu.programs.instructions import Instruction
from jgather._backends.cpu.programs.sinks import Output

# Nanoseconds for one float32 of one edge.
_SIMPLE = 0.06
_FROM_C_LIBRARY = "tan asin acos atan sinh cosh asinh acosh atanh cbrt erf erfc atan2 pow"
_NANOSECONDS = {
    **dict.fromkeys(("div", "sqrt", "scale", "max", "min", "to_float16", "from_float16"), 0.15),
    **dict.fromkeys(("rem", "exp", "expm1", "log", "population_count", "clz"), 0.6),
    **dict.fromkeys(("log1p", "tanh"), 0.9),
    **dict.fromkeys(("sin", "cos"), 1.5),
    **dict.fromkeys(_FROM_C_LIBRARY.split(), 15.0),
    "erf_inv": 100.0,
}
_INTEGER_DIVISION = 1.0
_MOVES = {
    "read": (0.1, 0.15),
    "gather": (0.4, 0.12),
    "store": (0.1, 0.25),
    "scatter": (0.5, 0.2),
}  # A row, a column.
_MULTIPLY_AND_ADD = 0.025

_COPY_BYTE = 0.1  # Nanoseconds to clear a byte of a part's own output, and to merge it.
_SMALLEST_PART = 30_000  # Nanoseconds. Less is not worth waking a thread for.
_MAX_PARTS = 64


def nanoseconds_per_edge(code: Sequence[Instruction]) -> float:
    return sum(_nanoseconds(x) * (2 if bits(x.type) == 64 else 1) for x in code)


def _nanoseconds(instruction: Instruction) -> float:
    name, type, results, operands, columns = instruction
    if columns is None:
        return (
            _INTEGER_DIVISION
            if name in ("div", "rem") and not is_float(type)
            else _NANOSECONDS.get(name, _SIMPLE)
        )
    count = len(results) or len(operands) - columns.factors - (name == "scatter")
    if columns.factors:
        return _MULTIPLY_AND_ADD * columns.factors * count
    row, column = _MOVES[name]
    return row + column * count


def parts(count: int, code: Sequence[Instruction], registers: int, outputs: Sequence[Output]) -> int:
    """Into how many parts to cut the edges. Each has its own copy of every output that is reduced.

    The bits follow from the number of parts, so it must not depend on the machine.
    """
    work, copy_bytes = count * nanoseconds_per_edge(code), sum(x.bytes for x in outputs if x.reducer) + 1
    # A second thread repays a dear copy. Further copies must be cheap even with no threads for them, and
    # small beside the arrays that XLA would keep for the registers.
    spare_bytes = min(0.05 * work / _COPY_BYTE, count * registers / 3)
    affordable = max(2 if copy_bytes * _COPY_BYTE < work else 1, 1 + spare_bytes / copy_bytes)
    return 2 ** (int(max(min(work / _SMALLEST_PART, affordable, _MAX_PARTS), 1)).bit_length() - 1)
