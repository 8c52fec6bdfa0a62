"""Moves work out of an id and into the instruction that uses it, which clips, drops and adds an offset.

The corners of a cell, or the channels of a pixel, then share one id.
"""

from jgather._backends.cpu.programs.simplifying import SimplifyingGraph

_DEEPEST_OFFSET = 12  # Operations between an id and a constant in it.


def for_gather(graph: SimplifyingGraph, id: int, rows: int) -> tuple[int, int]:
    """An id and a constant number of rows after it."""
    name, type, operands, _ = graph.nodes[id]
    limit = graph.value(operands[1], type) if name in ("max", "min") and type == "int32" else None
    if limit is not None and (limit <= 0 if name == "max" else limit >= rows - 1):
        return for_gather(graph, operands[0], rows)
    return _with_offset(graph, id, rows)


def for_scatter(graph: SimplifyingGraph, id: int, rows: int) -> tuple[int, int]:
    """An id and a constant number of rows after it. A negative id is still dropped."""
    name, _, operands, _ = graph.nodes[id]
    if name == "select" and (graph.value(operands[2], "int32") or 0) < 0:
        base, offset = _with_offset(graph, operands[1], rows)
        return graph.apply("select", "int32", operands[0], base, operands[2]), offset
    return _with_offset(graph, id, rows)


def _with_offset(graph: SimplifyingGraph, id: int, rows: int) -> tuple[int, int]:
    least, greatest = graph.bounds(id, "int32")
    if least >= 0 and greatest < rows:
        base, offset = _without_constant(graph, id, _DEEPEST_OFFSET)
        if 0 <= offset <= least:
            return graph.bound(base, "int32", least - offset, greatest - offset), offset
    return id, 0


def _without_constant(graph: SimplifyingGraph, position: int, depth: int) -> tuple[int, int]:
    """A node and a number whose sum is this node, even where the arithmetic wraps."""
    if (value := graph.value(position, "int32")) is not None:
        return graph.false, value
    name, type, operands, _ = graph.nodes[position]
    if depth == 0 or type != "int32":
        return position, 0
    if name == "add":
        (a, first), (b, second) = (_without_constant(graph, x, depth - 1) for x in operands)
        return graph.apply("add", type, a, b), first + second
    if name == "mul" and (factor := graph.value(operands[1], type)) is not None:
        a, constant = _without_constant(graph, operands[0], depth - 1)
        return graph.apply("mul", type, a, operands[1]), constant * factor
    return position, 0
