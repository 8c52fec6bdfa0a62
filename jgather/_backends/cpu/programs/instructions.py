"""Chooses a graph's instructions: drops what no output needs, fuses operations, and groups columns."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jgather._backends.cpu.programs.graph import (
    FOLDS,
    ROW_SOURCES,
    SHARED,
    Columns,
    Graph,
    Node,
    bits,
    is_float,
    unsigned,
)

MAX_COLUMNS = 16  # As in kernels/cpu/programs/steps.h.
_PIECE_LENGTHS = (MAX_COLUMNS, 8, 4, 3, 2, 1)  # Those that have loops of their own.

SCATTERS = ("scatter", "scatter_negated")


class Instruction(NamedTuple):
    """Its results and operands are nodes at first, and registers in the end."""

    name: str
    type: str
    results: tuple[int, ...]
    operands: tuple[int, ...]
    columns: Columns | None = None

    @property
    def id_count(self) -> int:
        """How many of its operands, from the first, are ids."""
        if self.name == "scatter_row":
            return len(self.operands) // 2
        if self.name == "scatter_scaled":
            assert self.columns
            return self.columns.factors
        return int(self.name in ("gather", "gather_row", *SCATTERS))

    @property
    def column_count(self) -> int:
        """How many registers it moves."""
        assert self.columns
        return len(self.results) or len(self.operands) - self.columns.factors - self.id_count


def select(graph: Graph, writes: Sequence[Node]) -> list[Instruction]:
    """In no particular order, except that the writes come last."""
    nodes = _live(graph, writes)
    uses = collections.Counter(x for node in (*nodes.values(), *writes) for x in node.operands)
    _split_into_cells(nodes, uses)
    for position in list(nodes)[::-1]:
        if position in nodes and (fused := _fused(nodes, uses, nodes[position])):
            nodes[position] = fused
    instructions = []
    rows: dict[Node, dict[int, int]] = collections.defaultdict(dict)
    for position, node in nodes.items():
        if node.name in SHARED:
            continue
        if node.detail is None:
            name, operands = _with_squares(node)
            instructions.append(Instruction(name, node.type, (position,), operands))
        elif node.name in ROW_SOURCES:
            instructions.append(Instruction(node.name, node.type, (position,), node.operands, node.detail))
        else:
            rows[node._replace(detail=node.detail._replace(first=0))][node.detail.first] = position
    for (name, type, operands, columns), results in rows.items():
        for piece in pieces(sorted(results)):
            taken = tuple(results[column] for column in piece)
            instructions.append(Instruction(name, type, taken, operands, columns._replace(first=piece.start)))
    instructions += [
        Instruction(name, type, (), operands, columns) for name, type, operands, columns in writes
    ]
    return _with_copies(graph, instructions)


def pieces(columns: Iterable[int]) -> Iterator[range]:
    """Cuts ascending columns into runs that one instruction can move."""
    left = collections.deque(columns)
    while left:
        first = left[0]
        length = next(n for n in _PIECE_LENGTHS if n <= len(left) and left[n - 1] == first + n - 1)
        yield range(first, first + length)
        for _ in range(length):
            left.popleft()


def _live(graph: Graph, writes: Sequence[Node]) -> dict[int, Node]:
    needed = {x for node in writes for x in node.operands}
    for position in reversed(range(len(graph.nodes))):
        if position in needed:
            needed.update(graph.nodes[position].operands)
    return {position: graph.nodes[position] for position in sorted(needed)}


def _split_into_cells(nodes: dict[int, Node], uses: collections.Counter[int]) -> None:
    """A `floor` that only gives a point's cell, and its place in the cell, needs no instruction."""
    users: dict[int, dict[int, Node]] = collections.defaultdict(dict)
    for position, node in nodes.items():
        if node.name in ("to_int32", "sub") and nodes[floor := node.operands[-1]][:2] == ("floor", node.type):
            if node.name == "to_int32":
                users[floor][position] = nodes[floor]._replace(name="floor_to_int32")
            elif node.operands[:1] == nodes[floor].operands:
                users[floor][position] = nodes[floor]._replace(name="fraction")
    for floor, fused in users.items():
        if len(fused) == uses[floor]:
            (point,) = nodes.pop(floor).operands
            uses[point] += sum(x.name == "floor_to_int32" for x in fused.values()) - 1
            nodes.update(fused)


# (The outer operation, the inner, which operand the inner is) and the instruction that does both. It takes
# the inner's operands first, and rounds twice, as they would.
_PAIRS = {
    ("add", "mul", 0): "mul_add",
    ("add", "mul", 1): "mul_add",
    ("sub", "mul", 0): "mul_sub",
    ("sub", "mul", 1): "mul_sub_from",
    **{("add", "add", side): "add_add" for side in (0, 1)},
    **{("mul", inner, side): f"{inner}_mul" for inner in ("mul", "add", "sub") for side in (0, 1)},
    # These wrap an index around a power of two.
    **{("bit_and", inner, 0): name for inner, name in (("add", "add_and"), ("bit_xor", "xor_and"))},
    ("mul", "bit_and", 0): "and_mul",
}


def _fused(nodes: dict[int, Node], uses: collections.Counter[int], node: Node) -> Node | None:
    """One instruction for a node and the operands that only it uses, which are removed from `nodes`."""
    if node.name == "select":
        return _fused_select(nodes, uses, node)
    if node.name == "min" and nodes[lower := node.operands[0]][:2] == ("max", node.type) and uses[lower] == 1:
        return Node("clamp", node.type, (*nodes.pop(lower).operands, node.operands[1]))
    if node.name not in ("add", "sub", "mul", "bit_and"):
        return None
    if node.name == "sub" and (remainder := _fused_remainder(nodes, uses, node)):
        return remainder
    inner = [
        nodes[x].name if uses[x] == 1 and is_float(nodes[x].type) == is_float(node.type) else ""
        for x in node.operands
    ]
    if node.name in ("add", "sub") and inner == ["mul", "mul"]:
        return Node(
            f"{node.name}_products", node.type, tuple(y for x in node.operands for y in nodes.pop(x).operands)
        )
    for side in sorted((0, 1), key=lambda side: inner[side] != "mul"):
        if name := _PAIRS.get((node.name, inner[side], side)):
            return Node(name, node.type, (*nodes.pop(node.operands[side]).operands, node.operands[1 - side]))
    return None


def _fused_select(nodes: dict[int, Node], uses: collections.Counter[int], node: Node) -> Node | None:
    mask, if_true, if_false = node.operands
    test, zero = nodes[mask], Node("constant", unsigned(node.type), (), 0)
    if uses[mask] > 1 or test.name not in ("eq", "ne", "lt", "le") or bits(test.type) != bits(node.type):
        return (
            Node("bit_and", "uint32", (mask, if_true))
            if nodes[if_false] == zero and bits(node.type) == 32
            else None
        )
    del nodes[mask]
    if test.name == "ne":
        return Node("select_eq", test.type, (*test.operands, if_false, if_true))
    tested, limit = test.operands
    adds = (
        nodes[if_true][:2] == ("add", test.type) and tested in nodes[if_true].operands and uses[if_true] == 1
    )
    if adds and test.name == "lt" and tested == if_false and nodes[limit] == zero:
        a, b = nodes.pop(if_true).operands
        return Node("wrap", test.type, (tested, b if a == tested else a))
    return Node(f"select_{test.name}", test.type, (*test.operands, if_true, if_false))


def _fused_remainder(nodes: dict[int, Node], uses: collections.Counter[int], node: Node) -> Node | None:
    """`a - b * round(a / b)` is a periodic boundary. As one instruction it costs only its quotient."""
    a, product = node.operands
    factors = nodes[product].operands if nodes[product][:2] == ("mul", node.type) else ()
    for b, whole in zip(factors, factors[::-1], strict=True):
        if name := {"round": "rem_nearest", "floor": "rem_floor"}.get(nodes[whole].name):
            parts = product, whole, *nodes[whole].operands
            quotient = nodes[parts[-1]]
            if any(uses[x] > 1 or nodes[x].type != node.type for x in parts):
                continue
            if quotient == Node("div", node.type, (a, b)):
                fused = Node(name, node.type, (a, b))
                uses.subtract((a, b))
            elif quotient.name == "mul" and quotient.operands[0] == a:  # By a constant's reciprocal.
                fused = Node(f"{name}_by", node.type, (a, b, quotient.operands[1]))
                uses[a] -= 1
            else:
                continue
            for x in parts:
                del nodes[x]
            return fused
    return None


def _with_squares(node: Node) -> tuple[str, tuple[int, ...]]:
    """An operand that is squared need be read only once."""
    name, x = node.name, node.operands
    if is_float(node.type) and name in ("mul", "mul_add", "add_products") and x[0] == x[1]:
        if name != "add_products":
            return name.replace("mul", "square"), x[1:]
        if x[2] == x[3]:
            return "add_squares", x[1:3]
    return name, x


def _with_copies(graph: Graph, instructions: list[Instruction]) -> list[Instruction]:
    """An instruction that meets an array or a row needs a copy of any uniform register but most ids."""
    copies: dict[int, Instruction] = {}

    def in_lanes(position: int) -> int:
        node = graph.nodes[position]
        if node.name not in SHARED:
            return position
        copy = graph.add(Node("copy", node.type, (position,)))
        copies[copy] = Instruction("copy", node.type, (copy,), (position,))
        return copy

    def with_copies(instruction: Instruction) -> Instruction:
        operands = instruction.operands
        kept = 0 if instruction.name in ("gather", "scatter_scaled") else instruction.id_count
        return instruction._replace(operands=(*operands[:kept], *map(in_lanes, operands[kept:])))

    changed = [with_copies(x) if x.columns or x.name in FOLDS else x for x in instructions]
    return [*copies.values(), *changed]
