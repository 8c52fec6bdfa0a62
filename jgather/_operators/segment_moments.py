"""The moments of segments, on the pair.

They are a centre, the mean's offset from it, the sum of squared deviations, and the count. A sum of the rows
themselves would drift by more than a small spread, so here the centre is a member of the segment.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgather._base import sharding
from jgather._base.canonical import Layout, positions
from jgather._operators import reductions
from jgather._operators.segmented import Segments
from jgather._primitives import pair

_Terms = Callable[[jax.Array, Segments], jax.Array]  # From some rows, and their ids.

# An odd multiplier permutes the int32s, and its inverse undoes that. This one is 2**32 over the golden ratio.
_SHUFFLE, _UNSHUFFLE = np.int32(-1640531527), np.int32(pow(-1640531527, -1, 2**32))
_CHUNK_ELEMENTS = 2**16


def of_rows(values: jax.Array, segments: Segments, in_chunks: bool = False) -> list[jax.Array]:
    add_up = _sum_in_chunks if in_chunks else _sum_at_once
    members = _any_member(values, segments)
    counts = reductions.counts(members, segments.ids, segments.plan).astype(values.dtype)

    def distances(rows: jax.Array, own: Segments) -> jax.Array:
        return rows - own.read(members, rows)

    offsets = add_up(distances, values, segments) / jnp.maximum(counts, 1)
    squares = add_up(
        lambda rows, own: (distances(rows, own) - own.read(offsets, rows)) ** 2, values, segments
    )
    return [members, offsets, squares, counts]


def merged(moments: Sequence[jax.Array], across: tuple[str, ...]) -> list[jax.Array]:
    """The moments of the rows of all the devices along these mesh axes."""
    own_centres, own_offsets, squares, counts = moments
    has_rows, total = counts > 0, lax.psum(counts, across)
    centres = jnp.where(total > 0, lax.pmax(jnp.where(has_rows, own_centres, -np.inf), across), 0)
    own_offsets = jnp.where(has_rows, own_centres - centres + own_offsets, 0)
    offsets = lax.psum(counts * own_offsets, across) / jnp.maximum(total, 1)
    squares = lax.psum(squares + counts * jnp.where(has_rows, own_offsets - offsets, 0) ** 2, across)
    return [centres, offsets, squares, total]


def as_floats(values: jax.Array, segments: Segments, dtype: np.dtype) -> jax.Array:
    """With the same spread. Integers that `dtype` might round become their distances from a member."""
    if jnp.issubdtype(values.dtype, jnp.floating) or values.dtype.itemsize < dtype.itemsize:
        return values.astype(dtype)
    members = segments.read(_any_member(values, segments), values)
    gaps = (jnp.maximum(values, members) - jnp.minimum(values, members)).view(f"u{values.dtype.itemsize}")
    return jnp.where(values < members, -gaps.astype(dtype), gaps.astype(dtype))


def _any_member(values: jax.Array, segments: Segments) -> jax.Array:
    """A row of each segment, or zeros if it has none. The first or the last would often be an outlier."""
    layout, plan = Layout(segments.shape, segments.ids.shape, 0), segments.plan.for_bookkeeping()
    table = segments.table(values, 0, values.dtype)
    if layout.is_empty:
        return table
    start = sharding.full_like(table, np.iinfo(np.int32).min, np.int32, layout.slots_shape)
    keys = sharding.reshard_like(positions(layout) * _SHUFFLE, segments.ids[..., 0])
    number = pair.scatter(start, segments.ids, keys, plan, "max") * _UNSHUFFLE
    digits = []
    for length in reversed(layout.lookups_shape[1:]):
        number, digit = jnp.divmod(number, jnp.asarray(length, np.int32))
        digits.append(digit)
    place = jnp.stack([number, *reversed(digits)], -1)
    members = pair.gather(jnp.atleast_1d(values), place, replace(plan, in_bounds=False, stands_alone=False))
    return sharding.reshard_like(members, table)


def _sum_at_once(terms: _Terms, values: jax.Array, segments: Segments) -> jax.Array:
    return segments.sum(terms(values, segments), values.dtype)


def _sum_in_chunks(terms: _Terms, values: jax.Array, segments: Segments) -> jax.Array:
    """For one list of rows. XLA stores a scatter's terms on a CPU, and a chunk's stay in the cache."""
    size = max(_CHUNK_ELEMENTS // values.shape[1], 1)
    chunks, rest = divmod(len(values), size)

    def add(first: Any, length: int, totals: jax.Array) -> jax.Array:
        rows, ids = (lax.dynamic_slice_in_dim(x, first, length) for x in (values, segments.ids))
        return pair.scatter(totals, ids, terms(rows, replace(segments, ids=ids)), segments.plan)

    zeros = segments.table(values, 0, values.dtype)
    totals = lax.fori_loop(0, chunks, lambda chunk, totals: add(chunk * size, size, totals), zeros)
    return add(chunks * size, rest, totals)
