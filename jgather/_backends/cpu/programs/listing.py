"""A program's instructions as text, for `explain`."""

from collections.abc import Iterator, Sequence

import numpy as np

from jgather._backends.cpu.programs.graph import Columns, Node, RowLoop, bits
from jgather._backends.cpu.programs.instructions import Instruction
from jgather._backends.cpu.programs.row_loops import with_loops
from jgather._backends.cpu.programs.sinks import Output

_LARGEST_SHOWN = 1e30  # Of the floats that bits without a type are taken for.


def lines(code: Sequence[Instruction], outputs: Sequence[Output], uniforms: Sequence[Node]) -> Iterator[str]:
    for instruction, loop in with_loops(code):
        name, type, results, operands, columns = instruction
        if isinstance(columns, RowLoop):
            yield f"along rows of {columns.length}:"
            continue
        ids = instruction.id_count
        words = [
            f"r{x}"
            if x >= 0
            else _uniform(uniforms[-1 - x], "int32" if n < ids else _type_of(instruction, n))
            for n, x in enumerate(operands)
        ]
        if isinstance(columns, Columns):
            row = " ".join(words[:ids]) or (":" if columns.factors else "edge")
            end = columns.first + (loop.length if loop else instruction.column_count)
            words[:ids] = [f"{'in' if results else 'out'}{columns.array}[{row}, {columns.first}:{end}]"]
            if name in ("scatter", "scatter_row", "scatter_scaled"):
                name = f"{name}_{outputs[columns.array].reducer}"
        assigned = [*(f"r{x}" for x in results), "="] if results else []
        yield "  " * bool(loop) + " ".join([*assigned, f"{name}.{type}", *words])


def _type_of(instruction: Instruction, place: int) -> str | None:
    """Of an operand. None where the instruction moves bits, whatever they mean."""
    if instruction.name == "scale":
        return "float64"
    if instruction.name == "copy" or (instruction.name.startswith("select_") and place >= 2):
        return None
    return None if instruction.name.startswith("bit_") and instruction.type[0] == "u" else instruction.type


def _uniform(node: Node, type: str | None) -> str:
    if node.name == "uniform":
        return f"in{node.detail.array}[{node.detail.first}]"
    pattern = np.array(node.detail, node.type)
    if type and bits(type) == bits(node.type):
        return str(pattern.view(type))
    # Only the size of the bits can tell what they are: as floats, integers and masks are tiny, huge or NaN.
    integer, real = (pattern.view(f"{kind}{bits(node.type)}") for kind in ("int", "float"))
    if 1 / _LARGEST_SHOWN < abs(real) < _LARGEST_SHOWN or np.isinf(real):
        return str(real)
    return str(integer) if abs(int(integer)) < 2**24 else hex(node.detail)
