"""Turns a loop's body into a graph, by running it on arrays of nodes.

An equation that does not depend on the edge is left to XLA, which runs it once, before the kernel.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jgather._backends.cpu.programs import addressing, elementwise, indexing, rearranging, reducing
from jgather._backends.cpu.programs.elementwise import Numbers, cast, each
from jgather._backends.cpu.programs.graph import (
    SHARED,
    Columns,
    Node,
    Refusal,
    aval_of,
    lane_type,
    require_room,
)
from jgather._backends.cpu.programs.rows import Rows, UnevenError, has_rows, require_numbers
from jgather._backends.cpu.programs.simplifying import SimplifyingGraph
from jgather._base.dtypes import is_half
from jgather._base.limits import MAX_COUNT
from jgather._base.loops import Loop

_RULES: dict[str, Any] = {
    name: module.translate
    for module in (elementwise, rearranging, reducing, indexing)
    for name in module.PRIMITIVES
}
_SMALLEST_MATRIX = 32  # Numbers. With fewer, a product is as quick one multiplication at a time.
_LARGEST_MOVED = 4096  # Numbers of a shared value that are followed through a rearrangement.


def why_unsupported(eqn: JaxprEqn) -> str | None:
    """Why no edge program can hold this equation, whatever its shapes, if none can."""
    name = eqn.primitive.name
    if name not in _RULES and name != "iota":
        return f"edge programs have no instruction for {name}"
    dtypes = [getattr(aval_of(x), "dtype", None) for x in (*eqn.invars, *eqn.outvars)]
    for dtype in dtypes:
        if dtype is None or lane_type(dtype) is None:
            return f"edge programs cannot run {name} on {dtype}"
    first: Any = dtypes[0] if dtypes else None
    if name == "bitcast_convert_type" and first.itemsize != eqn.params["new_dtype"].itemsize:
        return "edge programs cannot run a bitcast_convert_type between widths"
    if name == "nextafter" and is_half(first):
        return f"edge programs cannot run nextafter on {first}"
    if name == "scatter" and eqn.params["update_jaxpr"] is not None:
        return "edge programs cannot run a scatter that applies a function"
    if name == "dot_general" and isinstance(
        eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset
    ):
        return "edge programs cannot run a dot_general that names its algorithm"
    return None


class Input(NamedTuple):
    """An array that the kernel reads: an operand of the loop, or what XLA computes from whole operands."""

    var: Var
    dtype: np.dtype  # A bool that is given as uint32 becomes a mask.
    axes: tuple[int, ...] | None = None  # A transposition.


class Body:
    def __init__(self, loop: Loop, row_length: int | None, groups: int) -> None:
        self.groups = groups
        self.graph = SimplifyingGraph()
        self.rows = Rows(self.graph, row_length) if row_length else None
        self.inputs: dict[Input, int] = {}
        self.shared_eqns: list[JaxprEqn] = []  # Those that do not depend on the edge.
        edge, *operands = loop.body.invars
        self._edge = self.graph.bound(self.graph.add(Node("edge", "int32")), "int32", 0, loop.count - 1)
        self._count = loop.count
        self._nodes: dict[Var, np.ndarray] = {edge: np.full(aval_of(edge).shape, self._edge)}
        self._streamed = set(operands[: loop.streamed])
        self._shared: dict[Var, JaxprEqn | None] = dict.fromkeys(operands[loop.streamed :])
        self._constants: set[Var] = set()  # The shared values that depend on no operand.
        for eqn in loop.body.eqns:
            variables = [x for x in eqn.invars if isinstance(x, Var)]
            if all(x in self._shared for x in variables):
                self.shared_eqns.append(eqn)
                self._shared.update(dict.fromkeys(eqn.outvars, eqn))
                if self._constants.issuperset(variables):
                    self._constants.update(eqn.outvars)
            else:
                self._nodes.update(zip(eqn.outvars, self._translated(eqn), strict=True))

    def within_group(self, id: int, rows: int) -> int:
        """Counts an id from the first of the rows of its edge's group, which has so many."""
        graph = self.graph
        group = graph.apply("div", "int32", self._edge, graph.constant(self._count // self.groups, "int32"))
        return graph.apply(
            "sub", "int32", id, graph.apply("mul", "int32", group, graph.constant(rows, "int32"))
        )

    def nodes(self, atom: Any) -> np.ndarray:
        """A node for each number of a variable or a literal."""
        on = self.numbers(atom)
        if isinstance(atom, Literal):
            values = np.asarray(atom.val).astype(on.dtype)
            return np.array([on.constant(x) for x in values.ravel()], np.int64).reshape(values.shape)
        if atom not in self._nodes:
            shape = aval_of(atom).shape
            self._require_room(shape)
            nodes = (
                self._row(atom, math.prod(shape), self._edge, self._is_wide(shape))
                if atom in self._streamed
                else self._uniforms(atom)
            )
            self._nodes[atom] = np.asarray(nodes, np.int64).reshape(shape)
        return self._nodes[atom]

    def numbers(self, atom: Any) -> Numbers:
        if lane_type(dtype := aval_of(atom).dtype) is None:
            raise Refusal(f"edge programs cannot hold {dtype}")
        return Numbers(self.graph, dtype)

    def _is_wide(self, shape: Sequence[int]) -> bool:
        return self.rows is not None and self.rows.suit(shape)

    def _require_room(self, shape: Sequence[int]) -> None:
        require_room(math.prod(shape) // (self.rows.length if self.rows and self._is_wide(shape) else 1))

    def _translated(self, eqn: JaxprEqn) -> list[np.ndarray]:
        if reason := why_unsupported(eqn):
            raise Refusal(reason)
        name, avals = eqn.primitive.name, [aval_of(x) for x in eqn.outvars]
        for aval in avals:
            self._require_room(aval.shape)
        if not any(x.size for x in avals):
            return [np.zeros(x.shape, np.int64) for x in avals]
        if name == "iota":
            numbers = np.indices(avals[0].shape)[eqn.params["dimension"]].astype(avals[0].dtype)
            return [np.vectorize(self.numbers(eqn.outvars[0]).constant, [np.int64])(numbers)]
        if name in indexing.READS and self._is_array(eqn.invars[0]) and eqn.outvars[0] not in self._constants:
            return [self._looked_up(eqn)]
        if self.rows and name not in rearranging.PRIMITIVES:
            is_wide = name in (*elementwise.PRIMITIVES, "dot_general") and self._is_wide(avals[0].shape)
            if is_wide or has_rows(*(self.nodes(x) for x in eqn.invars if not self._is_matrix(eqn, x))):
                is_shared = list(map(self._is_array, eqn.invars))
                return [self.rows.translate(eqn, list(map(self.nodes, eqn.invars)), is_shared)]
        if name == "dot_general" and (product := self._matrix_product(eqn)) is not None:
            return [product]
        results = _RULES[name](self.graph, eqn, *map(self.nodes, eqn.invars))
        return [np.asarray(x) for x in (results if eqn.primitive.multiple_results else [results])]

    def _is_array(self, atom: Any) -> bool:
        """Whether the kernel can be given a value whole."""
        return isinstance(atom, Var) and atom in self._shared and aval_of(atom).size > 0

    def _is_matrix(self, eqn: JaxprEqn, atom: Any) -> bool:
        """Whether a product can leave this operand in memory."""
        is_large = eqn.primitive.name == "dot_general" and aval_of(atom).size >= _SMALLEST_MATRIX
        return is_large and self._is_array(atom) and self.numbers(eqn.outvars[0]).is_float

    def _input(self, var: Var, dtype: Any, axes: tuple[int, ...] | None = None) -> int:
        return self.inputs.setdefault(Input(var, np.dtype(dtype), axes), len(self.inputs))

    def _uniforms(self, var: Var) -> Any:
        """Constants and broadcasts stay in sight, since they make many numbers one node."""
        eqn, is_wide = self._shared[var], self._is_wide(aval_of(var).shape)
        is_followed = eqn and (
            eqn.primitive.name in rearranging.PRIMITIVES or (var in self._constants and not is_wide)
        )
        if (
            eqn
            and is_followed
            and not why_unsupported(eqn)
            and all(aval_of(x).size <= _LARGEST_MOVED for x in eqn.invars)
        ):
            with contextlib.suppress(UnevenError):
                nodes = self._translated(eqn)[eqn.outvars.index(var)]
                if self.rows and is_wide:
                    if self.rows.are_whole(nodes):
                        return nodes
                elif all(x >= 0 and self.graph.nodes[x].name in SHARED for x in nodes.flat):
                    return nodes
        on, size = self.numbers(var), aval_of(var).size
        if is_wide:
            return self._row(var, size, self.graph.false, is_wide)
        array = self._input(var, on.type)
        return [self.graph.add(Node("uniform", on.type, (), Columns(array, size, i))) for i in range(size)]

    def _row(self, var: Var, width: int, id: int, is_wide: bool = False) -> Any:
        on = self.numbers(var)
        array, type = self._input(var, on.dtype), memory_type(on.dtype)
        rows = self._count if var in self._streamed else aval_of(var).size // max(width, 1)
        id, offset = addressing.for_gather(self.graph, id, rows)
        is_own_row = id == self._edge and offset + self._count <= rows
        name, operands = ("read", ()) if is_own_row else ("gather", (id,))

        def columns(name: str, step: int) -> list[int]:
            places = (Columns(array, width, offset * width + i) for i in range(0, width, step))
            return [on.from_memory(self.graph.add(Node(name, type, operands, place))) for place in places]

        if self.rows and is_wide:
            return self.rows.of(columns(f"{name}_row", self.rows.length))
        return columns(name, 1)

    def _looked_up(self, eqn: JaxprEqn) -> np.ndarray:
        table: Any = eqn.invars[0]
        indices, shape = [self.nodes(x) for x in eqn.invars[1:]], aval_of(table).shape
        require_numbers(*indices)
        if _takes_rows(eqn) and shape[0] <= MAX_COUNT:
            ids = indices[0].ravel().tolist()
            return np.array([self._row(table, shape[1], id, self._is_wide(shape[1:])) for id in ids]).reshape(
                aval_of(eqn.outvars[0]).shape
            )
        if math.prod(shape) > MAX_COUNT:
            raise Refusal(f"{eqn.primitive.name} would need ids past 2**31")
        ids32 = Numbers(self.graph, np.int32)

        def element(start: int, offset: int) -> int:
            return self._row(table, 1, ids32("add", start, ids32.constant(offset)))[0]

        return indexing.read(self.graph, eqn, element, indices)

    def _matrix_product(self, eqn: JaxprEqn) -> np.ndarray | None:
        """A product with a shared matrix, which stays in memory."""
        on = self.numbers(eqn.outvars[0])
        side = int(self._is_array(eqn.invars[1]))
        matrix: Any = eqn.invars[side]
        if not self._is_matrix(eqn, matrix):
            return None
        batch, free, contracted = reducing.product_axes(eqn, side)
        other = eqn.invars[1 - side]
        rows = cast(self.nodes(other), self.numbers(other), Numbers(self.graph, on.type))
        rows = reducing.as_matrices(rows, reducing.product_axes(eqn, 1 - side))
        depth = rows.shape[2]
        array, width = (
            self._input(matrix, on.type, (*contracted, *batch, *free)),
            aval_of(matrix).size // depth,
        )
        columns = np.arange(width).reshape(len(rows), 1, -1)
        lines = [tuple(row) for row in rows.reshape(-1, depth).tolist()]

        def entry(line: int, column: int) -> int:
            return self.graph.add(Node("matmul", on.type, lines[line], Columns(array, width, column, depth)))

        result = each(entry, np.arange(len(lines)).reshape(len(rows), -1, 1), columns)
        return (result if side else result.swapaxes(1, 2)).reshape(aval_of(eqn.outvars[0]).shape)


def memory_type(dtype: np.dtype) -> str:
    """The type as which the kernel moves a dtype."""
    return f"uint{8 * dtype.itemsize}" if dtype.itemsize < 4 else dtype.name


def _takes_rows(eqn: JaxprEqn) -> bool:
    """Whether an equation is that of `loops.take_rows`."""
    if eqn.primitive.name != "gather":
        return False
    table, ids = map(aval_of, eqn.invars)
    return (
        (table.ndim, ids.dtype) == (2, np.int32)
        and eqn.params["dimension_numbers"] == lax.GatherDimensionNumbers((ids.ndim - 1,), (0,), (0,))
        and tuple(eqn.params["slice_sizes"]) == (1, table.shape[1])
        and eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
    )
