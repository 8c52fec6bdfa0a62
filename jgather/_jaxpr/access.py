"""What the dimension numbers and the mode of a `lax` gather or scatter mean."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jgather._base.canonical import Shape

_Mode = lax.GatherScatterMode


@dataclass(frozen=True)
class Access:
    """A gather or scatter that takes, along each axis of the table, one place or all of them."""

    shape: Shape  # The table's.
    components: tuple[int, ...]  # The table's axis that each component of an index runs along.
    indexed: tuple[int, ...]  # The table's axes on which the index picks one place.
    shared: tuple[tuple[int, int], ...]  # Its window and batch axes, each with its axis in the values.
    lookups: tuple[int, ...]  # The values' axes along which the indices vary.
    clamps: bool  # A bad index names the nearest place. Otherwise it names none.
    reads: bool

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.indexed)

    @property
    def takes_leading_rows(self) -> bool:
        """Whether the values are `[*lookups, *row]`, from a table `[rows, *row]`."""
        count = len(self.lookups)
        picks_rows = self.indexed[:1] == (0,) and self.row_count == self.shape[0]
        has_batches = any(axis < count for _, axis in self.shared)
        return picks_rows and self.lookups == tuple(range(count)) and not has_batches

    def rows(self, indices: jax.Array) -> jax.Array:
        """The int32 row that each index names, counted over the indexed axes. Out of range for none."""
        if len(self.components) == len(self.indexed) == 1 and indices.dtype == np.int32 and not self.clamps:
            return indices[..., 0]
        rows = jnp.zeros(indices.shape[:-1], np.int32)
        is_named = jnp.ones(rows.shape, bool)
        for axis in sorted(self.components):
            places = self.shape[axis] if axis in self.indexed else 1
            place = self._place(indices[..., self.components.index(axis)], places)
            rows, is_named = rows * places + place, is_named & (place >= 0)
        return rows if self.clamps else jnp.where(is_named, rows, -1)

    def _place(self, ids: jax.Array, places: int) -> jax.Array:
        if ids.dtype.itemsize == 8 and self.reads and not self.clamps:
            # Whether such an id is cut to 32 bits before it is tested depends on the release, so ask JAX.
            numbers = lax.GatherDimensionNumbers((), (0,), (0,))
            every = lax.iota(np.int32, places)
            return lax.gather(every, ids[..., None], numbers, (1,), mode=_Mode.FILL_OR_DROP, fill_value=-1)
        return named_place(ids, places, self.clamps)


def named_place(ids: jax.Array, places: int, clamps: bool = False) -> jax.Array:
    """As int32. An id that is out of range gives -1, unless it is clamped."""
    ids = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids
    nearest = jnp.clip(ids, 0, places - 1)
    return nearest.astype(np.int32) if clamps else jnp.where(nearest == ids, nearest.astype(np.int32), -1)


def is_indexing(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "gather" or eqn.primitive.name.startswith("scatter")


class Windows(NamedTuple):
    """The dimension numbers of any gather or scatter. Its values are what it reads or writes."""

    table: Shape
    values: Shape
    components: tuple[int, ...]  # The table's axis that each component of an index runs along.
    sliced: dict[int, int]  # The table's axes that a window spans, each with its axis in the values.
    batches: dict[int, int]  # The table's axes that run in step with an axis of the values.
    lookups: tuple[int, ...]  # The values' axes along which the indices vary.
    clamps: bool | None  # Whether a bad index names the nearest window, or none. None for an unknown mode.

    def length(self, axis: int) -> int:
        """Of a window, along one of the table's axes."""
        return self.values[self.sliced[axis]] if axis in self.sliced else 1

    @property
    def pieces(self) -> int:
        """Into how many parts a window falls, since some of its axes come before an indexed one."""
        return math.prod(map(self.length, range(max(self.components, default=0))))


def windows_of(eqn: JaxprEqn) -> Windows:
    numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    reads = eqn.primitive.name == "gather"
    if reads:
        windows, dropped = numbers.offset_dims, numbers.collapsed_slice_dims
        components, index_batches = numbers.start_index_map, numbers.start_indices_batching_dims
    else:
        windows, dropped = numbers.update_window_dims, numbers.inserted_window_dims
        components = numbers.scatter_dims_to_operand_dims
        index_batches = numbers.scatter_indices_batching_dims
    table: Any = eqn.invars[0].aval
    values = values_of(eqn).aval
    lookups = tuple(axis for axis in range(values.ndim) if axis not in windows)
    batches = {int(t): lookups[i] for t, i in zip(numbers.operand_batching_dims, index_batches, strict=True)}
    sliced = [axis for axis in range(table.ndim) if axis not in dropped and axis not in batches]
    # A broken promise is treated as XLA treats it: a read is clamped, and a write is dropped.
    clamps = {_Mode.CLIP: True, _Mode.FILL_OR_DROP: False, _Mode.PROMISE_IN_BOUNDS: reads}.get(mode)
    window_of = dict(zip(sliced, map(int, windows), strict=True))
    return Windows(
        table.shape, values.shape, tuple(map(int, components)), window_of, batches, lookups, clamps
    )


def with_windows(eqn: JaxprEqn, windows: Windows) -> JaxprEqn:
    """The gather or scatter with these dimension numbers, for indices that fit them."""
    every = range(len(windows.table))
    numbers = type(eqn.params["dimension_numbers"])(
        tuple(windows.sliced.values()),
        tuple(axis for axis in every if axis not in windows.sliced | windows.batches),
        windows.components,
        tuple(windows.batches),
        tuple(map(windows.lookups.index, windows.batches.values())),
    )
    params = eqn.params | {"dimension_numbers": numbers, "indices_are_sorted": False, "unique_indices": False}
    if eqn.primitive.name == "gather":
        params["slice_sizes"] = tuple(map(windows.length, every))
    return eqn.replace(params=params)


def values_of(eqn: JaxprEqn) -> Any:
    """What a gather reads, or a scatter writes."""
    return eqn.outvars[0] if eqn.primitive.name == "gather" else eqn.invars[2]


def access_of(eqn: JaxprEqn) -> Access | None:
    """None if the equation takes a part of some axis, or has a mode that is not known here."""
    windows = windows_of(eqn)
    if windows.clamps is None:
        return None
    indexed, shared = [], dict(windows.batches)
    for axis, whole in enumerate(windows.table):
        if axis in windows.batches:
            continue
        if axis in windows.components and windows.length(axis) == 1:
            indexed.append(axis)
        elif windows.length(axis) != whole:
            return None
        elif axis in windows.sliced:
            shared[axis] = windows.sliced[axis]
    parts = windows.components, tuple(indexed), tuple(sorted(shared.items())), windows.lookups
    return Access(windows.table, *parts, windows.clamps, eqn.primitive.name == "gather")
