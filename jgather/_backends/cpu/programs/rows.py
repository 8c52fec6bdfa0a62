"""Wide rows, held so that one node stands for many columns, and the kernel's vectors run along them.

An array of nodes keeps its shape, so rearrangements need to know nothing of this. A negative entry names a
node that is a whole row, and one column of it. What would take a row apart raises `UnevenError`, and the loop
is then translated number by number.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from jgather._backends.cpu.programs import elementwise, reducing
from jgather._backends.cpu.programs.elementwise import Numbers, each
from jgather._backends.cpu.programs.graph import SHARED, Node, aval_of, unsigned
from jgather._backends.cpu.programs.simplifying import SimplifyingGraph
from jgather._jaxpr.walking import descendants

_WIDE = 384  # Narrower values are quicker number by number, as their registers stay in the cache.
_WIDE_IF_FAR, _FAR_BYTES = 128, 2**22  # Unless their table is so large that fetching whole rows matters more.
_SHORTEST, _LONGEST = 32, 2**20
_NARROW = 16  # An axis that is no longer than this has no say in the rows' length.
_MOST_PRODUCTS = 4  # For each number of an edge's largest operand or result. With more, `matmul` is quicker.
_FOLDS = {"sum": "sum_row", "max": "max_row", "min": "min_row", "or": "max_row", "and": "min_row"}


class UnevenError(Exception):
    """The columns of a row would not all be treated alike."""


def common_length(body: Jaxpr, streamed: int) -> int | None:
    """The longest row into which every wide value of an edge can be cut, if such rows would gain."""
    lengths = {_last_length(aval_of(x).shape) for x in descendants(body.eqns, body.invars[: 1 + streamed])}
    length = math.gcd(*(n for n in lengths if n > _NARROW))
    tables = map(aval_of, body.invars[1 + streamed :])
    is_far = any(x.size * x.dtype.itemsize > _FAR_BYTES and _last_length(x.shape) > _NARROW for x in tables)
    is_wide = max(lengths) >= (_WIDE_IF_FAR if is_far else _WIDE)
    return length if is_wide and _SHORTEST <= length <= _LONGEST else None


def _last_length(shape: Sequence[int]) -> int:
    return next((n for n in reversed(shape) if n != 1), 1)


def has_rows(*arrays: np.ndarray) -> bool:
    return any(x.size and x.min() < 0 for x in arrays)


def require_numbers(*arrays: np.ndarray) -> None:
    if has_rows(*arrays):
        raise UnevenError


class Rows:
    def __init__(self, graph: SimplifyingGraph, length: int) -> None:
        self._graph, self.length = graph, length

    def suit(self, shape: Sequence[int]) -> bool:
        return math.prod(shape) > 0 and _last_length(shape) % self.length == 0

    def of(self, nodes: Sequence[int]) -> np.ndarray:
        """The columns of these rows, end to end."""
        return self._entries(np.array(nodes, np.int64)[:, None], np.arange(self.length)).ravel()

    def are_whole(self, x: np.ndarray) -> bool:
        """Whether the array is rows end to end, each a node or a repeated number."""
        if not x.size or x.size % self.length:
            return False
        nodes, columns = self._decoded(x.reshape(-1, self.length))
        is_even = (columns == np.arange(self.length)).all(1) | (columns < 0).all(1)
        return bool(is_even.all() and (nodes == nodes[:, :1]).all())

    def nodes(self, x: np.ndarray, on: Numbers) -> list[int]:
        """The opposite of `of`."""
        if not self.are_whole(x):
            raise UnevenError
        nodes, columns = (part.tolist() for part in self._decoded(x.reshape(-1, self.length)[:, 0]))
        return [self._spread(node, on) if c < 0 else node for node, c in zip(nodes, columns, strict=True)]

    def translate(self, eqn: JaxprEqn, operands: Sequence[np.ndarray], is_shared: Sequence[bool]) -> Any:
        """An equation that does more than rearrange."""
        name = eqn.primitive.name
        sources = [Numbers(self._graph, aval_of(x).dtype) for x in eqn.invars]
        result = aval_of(eqn.outvars[0])
        on = Numbers(self._graph, result.dtype)
        if name in elementwise.PRIMITIVES:
            return self.across(lambda *xs: elementwise.translate(self._graph, eqn, *xs), operands, sources)
        if name in reducing.REDUCTIONS:
            axes = eqn.params["axes"]
            terms = np.moveaxis(operands[0], axes, range(-len(axes), 0)).reshape(*result.shape, -1)
            return self.reduce(reducing.REDUCTIONS[name], on, terms)
        if name != "dot_general":
            raise UnevenError
        left, right = (
            reducing.as_matrices(self.cast(x, sources[side], on), reducing.product_axes(eqn, side))
            for side, x in enumerate(operands)
        )
        largest = max(result.size, *(x.size * (not s) for x, s in zip(operands, is_shared, strict=True)))
        return self.products(on, left, right, largest).reshape(result.shape)

    def across(
        self, function: Callable[..., np.ndarray], operands: Sequence[np.ndarray], types: Sequence[Numbers]
    ) -> np.ndarray:
        """Applies a function of arrays of nodes that works place by place, once for each row."""
        arrays = np.broadcast_arrays(*operands)
        nodes, columns = self._decoded(np.stack([x.ravel() for x in arrays]))
        column = columns.max(0)
        if ((columns >= 0) & (columns != column)).any():
            raise UnevenError
        keys = np.concatenate([nodes, columns >= 0])
        is_first = np.concatenate([[True], (keys[:, 1:] != keys[:, :-1]).any(0)])
        firsts, are_numbers, is_row = nodes[:, is_first], columns[:, is_first] < 0, column[is_first] >= 0
        if len({*map(tuple, firsts[:, is_row].T.tolist())}) * self.length > (column >= 0).sum():
            raise UnevenError
        for own, needs_spread, on in zip(firsts, are_numbers & is_row, types, strict=True):
            own[needs_spread] = [self._spread(x, on) for x in own[needs_spread].tolist()]
        results = function(*firsts)[np.cumsum(is_first) - 1]
        return np.where(column < 0, results, self._entries(results, column)).reshape(arrays[0].shape)

    def cast(self, x: np.ndarray, source: Numbers, target: Numbers) -> np.ndarray:
        return self.across(lambda nodes: elementwise.cast(nodes, source, target), [x], [source])

    def reduce(self, reducer: str, on: Numbers, terms: np.ndarray) -> np.ndarray:
        """Over the last axis, which runs either across rows or along them."""
        columns = self._decoded(terms)[1]
        if ((columns < 0) | (columns == columns.max(-1, keepdims=True))).all():

            def combined(*arrays: np.ndarray) -> np.ndarray:
                return each(lambda *own: reducing.reduce(reducer, on, own), *arrays)

            return self.across(combined, list(np.moveaxis(terms, -1, 0)), [on] * terms.shape[-1])
        if reducer not in _FOLDS or (reducer in ("and", "or")) != on.is_bool:
            raise UnevenError
        lines = terms.reshape(-1, terms.shape[-1])
        rows = (reducing.reduce(reducer, on, self.nodes(line, on)) for line in lines)
        folded = [on.wrapped(self._graph.add(Node(_FOLDS[reducer], on.type, (row,)))) for row in rows]
        return np.array(folded, np.int64).reshape(terms.shape[:-1])

    def products(self, on: Numbers, left: np.ndarray, right: np.ndarray, largest: int) -> np.ndarray:
        """As `reducing.products`. `largest` is the size of the largest value that varies with the edge."""
        if on.is_bool or left.size * right.shape[1] > _MOST_PRODUCTS * largest:
            raise UnevenError
        multiply = elementwise.formula("mul", on)
        terms = self.across(lambda a, b: each(multiply, a, b), [left[:, :, None], right[:, None]], [on, on])
        return self.reduce("sum", on, terms)

    def _entries(self, nodes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return -1 - (nodes * self.length + columns)

    def _decoded(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Nodes and columns. A single number's column is -1."""
        nodes, columns = np.divmod(-1 - x, self.length)
        return np.where(x < 0, nodes, x), np.where(x < 0, columns, -1)

    def _spread(self, node: int, on: Numbers) -> int:
        if self._graph.nodes[node].name in SHARED:
            return node
        return self._graph.add(Node("spread", unsigned(on.type), (node,)))
