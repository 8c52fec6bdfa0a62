"""What the dimension numbers and the mode of a `lax` gather or scatter mean."""

import math
from dataclasses import dataclass
from typing import Any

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
        ids = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids
        nearest = jnp.clip(ids, 0, places - 1)
        return (
            nearest.astype(np.int32)
            if self.clamps
            else jnp.where(nearest == ids, nearest.astype(np.int32), -1)
        )


def is_indexing(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "gather" or eqn.primitive.name.startswith("scatter")


def access_of(eqn: JaxprEqn) -> Access | None:
    """None if the equation takes a part of some axis, or has a mode that is not known here."""
    numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    reads = eqn.primitive.name == "gather"
    if reads:
        windows, dropped, components = (
            numbers.offset_dims,
            numbers.collapsed_slice_dims,
            numbers.start_index_map,
        )
        index_batches = numbers.start_indices_batching_dims
    else:
        windows, dropped = numbers.update_window_dims, numbers.inserted_window_dims
        components, index_batches = (
            numbers.scatter_dims_to_operand_dims,
            numbers.scatter_indices_batching_dims,
        )
    if mode not in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS):
        return None
    table: Any = eqn.invars[0].aval
    values: Any = (eqn.outvars[0] if reads else eqn.invars[2]).aval
    lookups = tuple(axis for axis in range(values.ndim) if axis not in windows)
    shared = {int(t): lookups[i] for t, i in zip(numbers.operand_batching_dims, index_batches, strict=True)}
    sliced = [axis for axis in range(table.ndim) if axis not in dropped and axis not in shared]
    window_of = dict(zip(sliced, map(int, windows), strict=True))
    indexed = []
    for axis in (axis for axis in range(table.ndim) if axis not in shared):
        length = values.shape[window_of[axis]] if axis in window_of else 1
        if axis in components and length == 1:
            indexed.append(axis)
        elif length != table.shape[axis]:
            return None
        elif axis in window_of:
            shared[axis] = window_of[axis]
    # A broken promise is treated as XLA treats it: a read is clamped, and a write is dropped.
    clamps = mode == _Mode.CLIP or (reads and mode == _Mode.PROMISE_IN_BOUNDS)
    parts = tuple(map(int, components)), tuple(indexed), tuple(sorted(shared.items())), lookups
    return Access(table.shape, *parts, clamps, reads)
