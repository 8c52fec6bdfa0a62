"""A function of one edge as operations on single numbers, in which equal operations are one node."""

import functools
from typing import Any, NamedTuple

import numpy as np

MAX_NODES = 50_000  # Compiling takes about a second for so many.

SHARED = ("constant", "uniform")  # Nodes that are the same for every edge, and need no instruction.
# Of a loop along wide rows: what brings a row in, what reduces one to a number, and what takes one out.
ROW_SOURCES = ("spread", "read_row", "gather_row")
FOLDS = ("sum_row", "max_row", "min_row")
ROW_WRITES = ("store_row", "scatter_row")


class Refusal(Exception):
    """Why a loop cannot be compiled."""


class Columns(NamedTuple):
    """Where an operation meets an input or an output, seen as rows of `width` numbers."""

    array: int
    width: int
    first: int  # A gather or a scatter may reach past the width, into the rows that follow.
    factors: int = 0  # Of a product: how many of the operands, from the first, meet the matrix's rows.


class RowLoop(NamedTuple):
    """What `along_rows` has in the place of `Columns`."""

    length: int
    stride: int  # The most columns that a register holds of one edge.
    instructions: int


class Node(NamedTuple):
    """An operation. Its value is bits, which each user reads as its own type."""

    name: str  # An instruction of kernels/cpu/programs/instructions.h, "constant" or "uniform".
    type: str  # Of the operands.
    operands: tuple[int, ...] = ()
    detail: Any = None  # A constant's bits, or `Columns`.


class Graph:
    """Nodes are named by their positions, and come after their operands."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._positions: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        position = self._positions.setdefault(node, len(self.nodes))
        if position == len(self.nodes):
            require_room(position)
            self.nodes.append(node)
        return position

    def constant(self, value: Any, type: str) -> int:
        """An integer wraps to fit its type."""
        if is_float(type):
            with np.errstate(over="ignore"):
                value = np.array(value, type).view(unsigned(type))
        return self.add(Node("constant", unsigned(type), (), int(value) % 2 ** bits(type)))

    def value(self, position: int, type: str) -> Any | None:
        """A constant as a Python integer or a NumPy float, and None for any other node."""
        node = self.nodes[position]
        return _read_as(node.detail, type) if node.name == "constant" else None


def require_room(numbers: int) -> None:
    if numbers >= MAX_NODES:
        raise Refusal(f"one edge needs more than {MAX_NODES:,} numbers")


def aval_of(atom: Any) -> Any:
    """A body's values are all arrays, which JAX's annotations do not say."""
    return atom.aval


def is_float(type: str) -> bool:
    return type[0] == "f"


def bits(type: str) -> int:
    return 64 if type[-1] == "4" else 32


def unsigned(type: str) -> str:
    return "uint64" if type[-1] == "4" else "uint32"


def lane_type(dtype: Any) -> str | None:
    """The type in which a register holds `dtype`, if one can. A true bool has all its bits set."""
    return _LANE_TYPES.get(dtype.name)


_LANE_TYPES = {
    **dict.fromkeys(("float32", "float16", "bfloat16"), "float32"),
    **dict.fromkeys(("int32", "int16", "int8"), "int32"),
    **dict.fromkeys(("uint32", "uint16", "uint8", "bool"), "uint32"),
    **{name: name for name in ("float64", "int64", "uint64")},
}


@functools.lru_cache(4096)
def _read_as(pattern: int, type: str) -> Any:
    value = np.array(pattern, unsigned(type)).view(type)[()]
    return value if is_float(type) else int(value)
