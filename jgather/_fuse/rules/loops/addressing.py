"""How one edge finds its part of an array in memory: always as whole rows of a table with two axes."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jgather._base.loops import take_rows
from jgather._fuse.analysis.axes import Axes, Dims, flat, size
from jgather._fuse.analysis.counters import counted_axes
from jgather._fuse.analysis.edge_regions import EdgeRegion
from jgather._fuse.graph import Graph
from jgather._jaxpr.access import windows_of


def shape_on_an_edge(shape: Sequence[int], dims: Dims) -> tuple[int, ...]:
    return tuple(1 if dim else length for length, dim in zip(shape, dims, strict=True))


class Position:
    """An edge's place along any of the edges' axes."""

    def __init__(self, edge: jax.Array, axes: Axes) -> None:
        self._edge, self._axes = edge, axes

    def along(self, axes: Axes) -> jax.Array:
        """Counted through them in row-major order."""
        runs: list[list[int]] = []
        for number in map(self._axes.index, flat([axes])):
            if runs and runs[-1][1] == number:
                runs[-1][1] += 1
            else:
                runs.append([number, number + 1])
        return _linear([(self._run(start, end), size(self._axes[start:end])) for start, end in runs], ())

    def _run(self, start: int, end: int) -> jax.Array:
        place = lax.div(self._edge, np.int32(size(self._axes[end:]))) if self._axes[end:] else self._edge
        return lax.rem(place, np.int32(size(self._axes[start:end]))) if start else place


def _linear(places: Sequence[tuple[jax.Array, int]], shape: Sequence[int]) -> jax.Array:
    """The row-major number of a place, from where it is on each axis and that axis's length."""
    number = places[0][0] if places else jnp.zeros((), np.int32)
    for place, length in places[1:]:
        number = number * np.int32(length) + place
    return jnp.broadcast_to(number, tuple(shape))


class Table(NamedTuple):
    """An array, transposed and then reshaped to rows."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    leading: int  # How many of the transposed axes choose the row.
    is_copied: bool = False  # The program holds it in another order.

    @property
    def rows_shape(self) -> tuple[int, int]:
        shape = [self.shape[axis] for axis in self.order]
        return math.prod(shape[: self.leading]), math.prod(shape[self.leading :])

    def to_rows(self, array: jax.Array) -> jax.Array:
        return array.transpose(self.order).reshape(self.rows_shape)

    def from_rows(self, rows: jax.Array) -> jax.Array:
        return rows.reshape([self.shape[axis] for axis in self.order]).transpose(np.argsort(self.order))


def table_by_position(shape: tuple[int, ...], dims: Dims) -> Table:
    """For an operand with some of the edges' axes, anywhere among its own."""
    return Table(shape, tuple(range(len(shape))), max(axis for axis, dim in enumerate(dims) if dim) + 1)


def read_by_position(rows: jax.Array, table: Table, dims: Dims, position: Position) -> jax.Array:
    own = shape_on_an_edge(table.shape, dims)
    ids_shape = own[: table.leading]
    places = [
        (position.along(dim) if dim else lax.broadcasted_iota(np.int32, ids_shape, axis), table.shape[axis])
        for axis, dim in enumerate(dims[: table.leading])
        if table.shape[axis] > 1
    ]
    return take_rows(rows, _linear(places, ids_shape)).reshape(own)


def groups_along(dims: Sequence[Axes], edges: Axes) -> int:
    """How many groups of consecutive edges have their own rows, in a table that counts through `dims`."""
    pairs = zip(flat(dims[:1]), edges, strict=False)
    return size(own for own, _ in itertools.takewhile(lambda pair: pair[0] is pair[1], pairs))


def _order_in_memory(graph: Graph, eqn: Any) -> list[int]:
    """Of a table's axes. A transpose before a gather or after a scatter is undone for free."""
    if eqn.primitive.name == "gather":
        maker = graph.maker(eqn.invars[0])
        if maker and maker.primitive.name == "transpose":
            return np.argsort(maker.params["permutation"]).tolist()
    elif graph.is_used_once(eqn.outvars[0]):
        (user,) = graph.users[eqn.outvars[0]]
        if user.primitive.name == "transpose":
            return list(user.params["permutation"])
    return list(range(eqn.invars[0].aval.ndim))


def _axes_in_step(graph: Graph, eqn: JaxprEqn) -> dict[int, int]:
    """The table's axes that run in step with an axis of the values, each with that axis."""
    windows = windows_of(eqn)
    spanned = {
        axis: own
        for axis, own in (windows.sliced | windows.batches).items()
        if axis not in windows.components and windows.values[own] == windows.table[axis]
    }
    return spanned | counted_axes(graph, eqn)


def axis_of_examples(graph: Graph, eqn: JaxprEqn) -> int | None:
    """The values' axis along which each place has its own block of the table, as under `vmap`."""
    lengths = windows_of(eqn).table
    outermost = next((axis for axis in _order_in_memory(graph, eqn) if lengths[axis] > 1), -1)
    return _axes_in_step(graph, eqn).get(outermost)


class Lookup:
    """One of a region's gathers or scatters, with any dimension numbers."""

    def __init__(self, region: EdgeRegion, eqn: JaxprEqn) -> None:
        self._windows, self._dims = (windows := windows_of(eqn)), (dims := region.dims[eqn][2])
        self._graph, self._eqn = region.graph, eqn
        self._reads = eqn.primitive.name == "gather"
        self.shape = shape_on_an_edge(windows.values, dims)
        every = _order_in_memory(region.graph, eqn)
        whole = [a for a in every if windows.length(a) == windows.table[a] and not self._varies(a)]
        # A small table is transposed so that its rows are as wide as can be.
        is_small = 2 * math.prod(windows.table) <= math.prod(windows.values)
        row = whole if is_small else [a for a in whole if set(whole).issuperset(every[every.index(a) :])]
        order = (*(axis for axis in every if axis not in row), *row)
        new, old = ([axis for axis in own if windows.table[axis] > 1] for own in (order, every))
        self.table = Table(windows.table, order, len(every) - len(row), new != old)
        self._row = [windows.sliced[axis] for axis in row if axis in windows.sliced]
        self._others = [axis for axis in range(len(self.shape)) if axis not in self._row]

    def _varies(self, axis: int) -> bool:
        own = (self._windows.sliced | self._windows.batches).get(axis)
        return own is not None and bool(self._dims[own])

    @property
    def row_dims(self) -> list[Axes]:
        """The edges' axes that alone choose the place on each axis of the rows, if any do."""
        places = _axes_in_step(self._graph, self._eqn)
        return [
            self._dims[places[axis]] if axis in places else ()
            for axis in self.table.order[: self.table.leading]
            if self._windows.table[axis] > 1
        ]

    @property
    def ids_shape(self) -> list[int]:
        return [self.shape[axis] for axis in self._others]

    def read(self, rows: jax.Array, indices: jax.Array, position: Position, fill: Any) -> jax.Array:
        ids, is_named = self._ids(indices, position)
        found = take_rows(rows, ids)
        if is_named is not None:
            found = jnp.where(is_named[..., None], found, fill)
        order = self._others + self._row
        return found.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))

    def written(self, indices: jax.Array, values: jax.Array, position: Position) -> list[jax.Array]:
        """Flat ids, which are out of range where the scatter drops a row, and their rows."""
        ids, is_named = self._ids(indices, position)
        ids = ids if is_named is None else jnp.where(is_named, ids, np.int32(-1))
        return [ids.ravel(), values.transpose(self._others + self._row).reshape(ids.size, -1)]

    def _ids(self, indices: jax.Array, position: Position) -> tuple[jax.Array, jax.Array | None]:
        windows = self._windows
        spread = [self.shape[axis] if axis in windows.lookups else 1 for axis in self._others]
        indices = indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices
        leading = [axis for axis in self.table.order[: self.table.leading] if windows.table[axis] > 1]
        is_direct = (
            leading == list(windows.components) and len(leading) == 1 and windows.length(leading[0]) == 1
        )
        if is_direct and indices.dtype == np.int32 and windows.clamps == self._reads:
            # A loop's own reads clamp and its own writes drop.
            return jnp.broadcast_to(indices.reshape(spread), self.ids_shape), None
        starts, tests = {}, []
        counted = counted_axes(self._graph, self._eqn)
        for number, axis in enumerate(windows.components):
            if axis in counted:
                continue
            start = lax.index_in_dim(indices, number, indices.ndim - 1).reshape(spread)
            last = min(windows.table[axis] - windows.length(axis), np.iinfo(start.dtype).max)
            nearest = lax.clamp(start.dtype.type(0), start, start.dtype.type(last))
            starts[axis] = nearest.astype(np.int32)
            tests.append(nearest == start)
        places = []
        for axis in leading:
            own = (windows.sliced | windows.batches | counted).get(axis)
            parts = [starts[axis]] if axis in starts else []
            if own is not None and self._dims[own]:
                parts.append(position.along(self._dims[own]))
            elif own is not None and self.shape[own] > 1:
                parts.append(lax.broadcasted_iota(np.int32, self.ids_shape, self._others.index(own)))
            places.append(
                (sum(parts[1:], parts[0]) if parts else jnp.zeros((), np.int32), windows.table[axis])
            )
        is_named = None if windows.clamps or not tests else functools.reduce(jnp.logical_and, tests)
        return _linear(places, self.ids_shape), is_named
