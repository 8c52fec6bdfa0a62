"""The one form to which every gather and scatter reduces.

    table    [*before, *indexed, *after]
    values   [*before, *lookups, *after]
    ids      [*before, *lookups, *after, len(indexed)]

On a `before` or `after` axis the ids have either the table's length, which makes it a batch axis (each
position has its own ids), or length 1, which makes it a window axis (all positions share them). So no
operator has to flatten or transpose its data, and a mask made from the ids broadcasts against the values.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import chex
import jax
import jax.numpy as jnp

from jgather._base.limits import MAX_COUNT

Shape = tuple[Any, ...]  # Lengths are ints, or symbolic under `jax.export`.
Backend = Literal["auto", "xla", "native"]
# A gradient's values have only just been computed. A step, such as the sum in a mean, is added to no other.
Purpose = Literal["result", "gradient", "step"]


class MayWrap(Protocol):
    """A plan, or an end of edges."""

    @property
    def wrap_negative(self) -> bool: ...


@dataclass(frozen=True)
class Plan:
    """The static part of a canonical call. An id out of range reads the fill value and updates nothing."""

    operator: str  # The public name, for error messages.
    axis: int  # The first indexed axis.
    wrap_negative: bool = False
    in_bounds: bool = False  # Promises that no id is out of range, so that a read needs no mask.
    deterministic: bool = False
    backend: Backend = "auto"
    # Promises that no id repeats, or that their values are equal, so that "set" need not look for the last.
    repeats: Literal["any", "equal", "none"] = "any"
    is_checked: bool = False  # The ids were known and good, so only padding is out of range.
    # Said by a caller that sees the whole program, and affects only speed: the result is stored as it is, and
    # no operand may be overwritten. Otherwise the back ends allow for loops, fusion and updates in place.
    stands_alone: bool = False
    purpose: Purpose = "result"  # Of a scatter, and for speed alone too.

    def for_bookkeeping(self) -> "Plan":
        """For side work such as counting, where the lack of a kernel is no error."""
        return replace(self, backend="xla" if self.backend == "xla" else "auto", purpose="step")


@dataclass(frozen=True)
class Layout:
    """Which axis of a canonical call plays which part."""

    table_shape: Shape
    ids_shape: Shape
    axis: int

    @property
    def depth(self) -> int:
        return self.ids_shape[-1]

    @property
    def indexed_axes(self) -> range:
        return range(self.axis, self.axis + self.depth)

    @property
    def lookup_axes(self) -> range:
        after = len(self.table_shape) - self.indexed_axes.stop
        return range(self.axis, len(self.ids_shape) - 1 - after)

    @property
    def sizes(self) -> Shape:
        return self.table_shape[self.axis : self.indexed_axes.stop]

    @property
    def lookups_shape(self) -> Shape:
        return self.ids_shape[self.axis : self.lookup_axes.stop]

    @property
    def values_shape(self) -> Shape:
        before, after = self.table_shape[: self.axis], self.table_shape[self.indexed_axes.stop :]
        return (*before, *self.lookups_shape, *after)

    @property
    def slots_shape(self) -> Shape:
        """The table's shape without its windows: one entry for each place that an id can name."""
        return (*self.ids_shape[: self.axis], *self.sizes, *self.ids_shape[self.lookup_axes.stop : -1])

    @property
    def shared_axes(self) -> list[tuple[int, int]]:
        """The `before` and `after` axes, each as its place in the table and in the values."""
        shift = len(self.lookup_axes) - self.depth
        axes = (axis for axis in range(len(self.table_shape)) if axis not in self.indexed_axes)
        return [(axis, axis if axis < self.axis else axis + shift) for axis in axes]

    @property
    def batch_axes(self) -> list[tuple[int, int]]:
        return [(t, v) for t, v in self.shared_axes if self.ids_shape[v] != 1]

    @property
    def window_axes(self) -> list[tuple[int, int]]:
        return [(t, v) for t, v in self.shared_axes if self.ids_shape[v] == 1]

    @property
    def is_empty(self) -> bool:
        """Whether no element is read or updated, whatever the ids hold."""
        return 0 in self.table_shape or 0 in self.ids_shape

    @property
    def is_static(self) -> bool:
        return is_static((*self.table_shape, *self.ids_shape))


def is_static(shape: Shape) -> bool:
    return not any(jax.export.is_symbolic_dim(length) for length in shape)


def assert_canonical(table: Any, ids: Any, axis: int) -> Layout:
    layout = Layout(table.shape, ids.shape, axis)
    expected = list(layout.values_shape)
    for _, window in layout.window_axes:
        expected[window] = 1
    chex.assert_shape(ids, (*expected, layout.depth))
    return layout


def size_vector(sizes: Shape, like: jax.Array) -> jax.Array:
    """`sizes`, ready to meet the tuples in the last axis of `like`."""
    vector = jnp.stack([jnp.asarray(size, like.dtype) for size in sizes])
    return jnp.expand_dims(vector, range(like.ndim - 1))


def components_from_start(ids: jax.Array, sizes: Shape, plan: MayWrap | None) -> list[jax.Array]:
    """The ids for each indexed axis, with negative ones wrapped once if there is a plan that wraps them.

    Working on each component apart lets XLA read it where it was made, before it was stacked into tuples.
    """
    components = [jax.lax.index_in_dim(ids, axis, -1, keepdims=False) for axis in range(len(sizes))]
    if not (plan and plan.wrap_negative):
        return components
    pairs = zip(components, sizes, strict=True)
    return [jnp.where(x < 0, x + jnp.asarray(size, ids.dtype), x) for x, size in pairs]


def count_from_start(ids: jax.Array, sizes: Shape, plan: MayWrap) -> jax.Array:
    """The ids with negative ones wrapped once, if the plan wraps them. Bad ids stay out of range."""
    return jnp.stack(components_from_start(ids, sizes, plan), axis=-1) if plan.wrap_negative else ids


def in_range(ids: jax.Array, sizes: Shape, plan: MayWrap | None = None) -> jax.Array:
    """Which tuples name a place in the table, each component on its own axis. Only a plan wraps them."""
    pairs = zip(components_from_start(ids, sizes, plan), sizes, strict=True)
    return functools.reduce(jnp.logical_and, ((x >= 0) & (x < jnp.asarray(n, ids.dtype)) for x, n in pairs))


def positions(layout: Layout) -> jax.Array:
    """Each lookup's number in row-major order, shaped like the ids without their last axis."""
    count = math.prod(layout.lookups_shape)
    if is_static((count,)) and count > MAX_COUNT:
        raise ValueError(f"cannot order {count} lookups: the limit is 2**31 - 1. Split the call.")
    shape = layout.ids_shape[:-1]
    numbers = jax.lax.iota(jnp.int32, count).reshape(layout.lookups_shape)
    return jax.lax.broadcast_in_dim(numbers, shape, layout.lookup_axes)
