"""The operations that take a body's results to the loop's outputs."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jgather._backends.cpu.programs import addressing, reducing
from jgather._backends.cpu.programs.elementwise import Numbers, cast, each
from jgather._backends.cpu.programs.graph import Columns, Graph, Node, Refusal
from jgather._backends.cpu.programs.instructions import MAX_COLUMNS, pieces
from jgather._backends.cpu.programs.rows import Rows, has_rows, require_numbers
from jgather._backends.cpu.programs.translating import Body, memory_type
from jgather._base import loops
from jgather._base.dtypes import accumulator
from jgather._base.limits import MAX_COUNT

_SMALLEST_CONTRACTION = (2, 8)  # Rows and columns. With fewer, each product is summed on its own.
_FEWEST_SCALED_COLUMNS = 4  # Those of the shortest vector.


class Output(NamedTuple):
    """What the kernel writes, as `[rows, width]` of `type`, and what the loop gives for it."""

    type: str
    reducer: str | None
    rows: int
    width: int
    shape: tuple[int, ...]
    dtype: np.dtype
    is_transposed: bool = False
    is_divided: bool = False  # Among the groups of edges, each of which then has so many `rows`.

    @property
    def is_rounded(self) -> bool:
        return self.type == "float64" and self.dtype == np.float32

    @property
    def bytes(self) -> int:
        return self.rows * self.width * np.dtype(self.type).itemsize


def translate(loop: loops.Loop, body: Body) -> tuple[list[Output], list[Node]]:
    """The outputs, and their writes. Two equal writes both count, so they are not in the graph."""
    outputs: list[Output] = []
    writes: list[Node] = []
    shares = loops.by_sink(loop, loop.body.outvars)
    for array, (sink, taken) in enumerate(zip(loop.sinks, shares, strict=True)):
        if isinstance(sink, loops.Contraction):
            output, nodes = _contraction(body, array, *taken)
        elif isinstance(sink, loops.Store):
            output, nodes = _store(body, array, loop.count, *taken)
        else:
            on, values = body.numbers(taken[-1]), body.nodes(taken[-1])
            if isinstance(sink, loops.Total):
                output, nodes = _total(body, on, array, sink.reducer, values)
            else:
                output, nodes = _scatter(body, on, array, sink, body.nodes(taken[0]), values)
        outputs.append(output)
        writes += nodes
    return outputs, writes


def _rows_of(body: Body, values: np.ndarray, width: int) -> Rows | None:
    """If these values, so many to a row of the output, are to be written as rows."""
    if body.rows and width % body.rows.length == 0 and body.rows.are_whole(values):
        return body.rows
    require_numbers(values)
    return None


def _store(body: Body, array: int, count: int, atom: Any) -> tuple[Output, list[Node]]:
    on, values = body.numbers(atom), body.nodes(atom)
    output = Output(memory_type(on.dtype), None, count, values.size, (count, *values.shape), on.dtype)
    if rows := _rows_of(body, values, values.size):
        places = (Columns(array, values.size, first) for first in range(0, values.size, rows.length))
        pairs = zip(rows.nodes(values, on), places, strict=True)
        return output, [Node("store_row", output.type, (on.to_memory(row),), place) for row, place in pairs]
    row = each(on.to_memory, values).ravel().tolist()
    return output, list(_writes("store", output.type, Columns(array, len(row), 0), (), row, range(len(row))))


def _total(
    body: Body, on: Numbers, array: int, reducer: loops.Reducer, values: np.ndarray
) -> tuple[Output, list[Node]]:
    output, writes = _scatter(
        body, on, array, loops.Scatter(1, reducer), np.array(on.graph.false), values.ravel()
    )
    return output._replace(shape=values.shape), writes


def _scatter(
    body: Body, on: Numbers, array: int, sink: loops.Scatter, ids: np.ndarray, values: np.ndarray
) -> tuple[Output, list[Node]]:
    if sink.row_count > MAX_COUNT:
        raise Refusal("a scatter would need ids past 2**31")
    graph, width = on.graph, values.shape[-1]
    # A sum of bools is their maximum.
    reducer = "max" if on.is_bool and sink.reducer == "sum" else sink.reducer
    dtype = accumulator(on.dtype) if on.is_float and reducer == "sum" else on.dtype
    is_divided = body.groups > 1 and sink.groups % body.groups == 0
    height = sink.row_count // body.groups if is_divided else sink.row_count
    output = Output(on.type, reducer, height, width, (sink.row_count, width), dtype, is_divided=is_divided)

    def placed(id: int) -> int:
        return body.within_group(id, height) if is_divided else id

    require_numbers(ids)
    if rows := _rows_of(body, values, width):
        values = np.array(rows.nodes(values, on))
    terms_of: dict[int, list[list[int]]] = {}
    for id, row in zip(
        ids.ravel().tolist(), values.reshape(ids.size, -1 if rows else width).tolist(), strict=True
    ):
        terms_of.setdefault(id, []).append(row)
    reduced = {
        id: [reducing.reduce(reducer, on, terms) for terms in zip(*own, strict=True)]
        for id, own in terms_of.items()
    }
    if rows:
        # One instruction takes all the terms for some columns, which fixes their order.
        return output, [
            Node(
                "scatter_row",
                on.type,
                (*map(placed, reduced), *terms),
                Columns(array, width, n * rows.length),
            )
            for n, terms in enumerate(zip(*reduced.values(), strict=True))
        ]
    writes: list[Node] = []
    left = {
        id: [i for i, x in enumerate(row) if reducer != "sum" or graph.value(x, on.type) != 0]
        for id, row in reduced.items()
    }
    if (reducer, on.type) == ("sum", "float32"):
        for piece, shared, factors in _scaled_pieces(graph, reduced, width):
            operands = *map(placed, factors), *factors.values(), *shared
            writes.append(
                Node("scatter_scaled", on.type, operands, Columns(array, width, piece.start, len(factors)))
            )
            left |= {id: [i for i in left[id] if i not in piece] for id in factors}
    for id, columns in left.items():
        row = reduced[id]
        base, offset = addressing.for_scatter(graph, id, sink.row_count)
        name, positives = "scatter", [graph.negated(x, "float32") for x in row]
        if (reducer, on.type) == ("sum", "float32") and None not in positives:
            name, row = "scatter_negated", [x for x in positives if x is not None]
        writes += _writes(name, on.type, Columns(array, width, offset * width), (placed(base),), row, columns)
    return output, writes


def _scaled_pieces(
    graph: Graph, rows: dict[int, list[int]], width: int
) -> Iterator[tuple[range, tuple[int, ...], dict[int, int]]]:
    """Columns in which several ids get the same numbers, each times its own factor, as a cell's corners do.

    Gives the columns, the numbers, and each id's factor.
    """
    for piece in (x for x in pieces(range(width)) if len(x) >= _FEWEST_SCALED_COLUMNS):
        factors: dict[tuple[int, ...], dict[int, int]] = {}
        for id, row in rows.items():
            products = [graph.nodes[row[column]] for column in piece]
            if any(x[:2] != ("mul", "float32") for x in products):
                continue
            if common := set.intersection(*(set(x.operands) for x in products)):
                factor = min(common)
                shared = tuple(x.operands[x.operands[0] == factor] for x in products)
                factors.setdefault(shared, {})[id] = factor
        yield from ((piece, shared, own) for shared, own in factors.items() if len(own) > 1)


def _contraction(body: Body, array: int, *atoms: Any) -> tuple[Output, list[Node]]:
    on = Numbers(body.graph, accumulator(*(x.aval.dtype for x in atoms)))
    if body.rows and has_rows(*map(body.nodes, atoms)):
        left, right = (body.rows.cast(body.nodes(x), body.numbers(x), on) for x in atoms)
        products = body.rows.products(on, left.T[None], right.T[None], max(left.size, right.size))[0]
        return _total(body, on, array, "sum", products)
    left, right = (cast(body.nodes(x), body.numbers(x), on) for x in atoms)
    shape = left.shape[1], right.shape[1]
    if not on.is_float or min(shape) < _SMALLEST_CONTRACTION[0] or max(shape) < _SMALLEST_CONTRACTION[1]:
        return _total(body, on, array, "sum", reducing.products(on, left.T[None], right.T[None])[0])
    # The kernel's vectors run along the output's rows.
    is_transposed = (
        math.ceil(shape[0] / MAX_COLUMNS) * shape[1] < math.ceil(shape[1] / MAX_COLUMNS) * shape[0]
    )
    left, right = (right, left) if is_transposed else (left, right)
    rows, width = left.shape[1], right.shape[1]
    writes = [
        Node(
            "contract",
            on.type,
            (*factors, *row[first : first + MAX_COLUMNS]),
            Columns(array, width, first, rows),
        )
        for factors, row in zip(left.tolist(), right.tolist(), strict=True)
        for first in range(0, width, MAX_COLUMNS)
    ]
    return Output("float64", "sum", rows, width, shape, on.dtype, is_transposed), writes


def _writes(
    name: str, type: str, start: Columns, id: tuple[int, ...], row: list[int], columns: Iterable[int]
) -> Iterator[Node]:
    for piece in pieces(columns):
        yield Node(
            name, type, (*id, *row[piece.start : piece.stop]), start._replace(first=start.first + piece.start)
        )
