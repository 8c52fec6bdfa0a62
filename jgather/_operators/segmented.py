"""What the segment functions compute, and their derivatives, in the canonical form."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jgather._base import sharding
from jgather._base.canonical import Layout, Plan, Purpose, Shape, in_range, positions
from jgather._base.dtypes import accumulator, identity
from jgather._operators import reductions
from jgather._primitives import pair

# Each bucket takes a result's memory. With so many rows in it, all take a fraction of the data's.
_BUCKET_ROWS_PER_SEGMENT = 8
# Renumbering the segments pays if there are so many for each row, and so many elements more.
_SEGMENTS_PER_RARE_ROW, _ELEMENTS_TO_NUMBER_A_ROW = 3, 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments:
    """Canonical ids into the first axis of a table of `shape`."""

    ids: jax.Array
    shape: Shape = dataclasses.field(metadata={"static": True})
    plan: Plan = dataclasses.field(metadata={"static": True})
    bucket_size: int | None = dataclasses.field(metadata={"static": True})

    def table(self, values: jax.Array, fill: Any, dtype: Any) -> jax.Array:
        """A constant row for each segment, split over a mesh like the rows of `values`."""
        row_spec = sharding.spec_of(values)[values.ndim + 1 - len(self.shape) :]
        return sharding.reshard(jnp.full(self.shape, fill, dtype), [(), *row_spec], sharding.mesh_of(values))

    def sum(self, values: jax.Array, dtype: Any, purpose: Purpose = "step") -> jax.Array:
        layout, plan = Layout(self.shape, self.ids.shape, 0), dataclasses.replace(self.plan, purpose=purpose)
        size, count = self._buckets(math.prod(layout.lookups_shape))
        if count == 1 or layout.is_empty or not jnp.issubdtype(dtype, jnp.inexact):
            return pair.sum_onto_zeros(self.table(values, 0, dtype), self.ids, values, plan)
        buckets = (positions(layout) // jnp.asarray(size, jnp.int32))[..., None].astype(self.ids.dtype)
        ids = jnp.concatenate([sharding.reshard_like(buckets, self.ids), self.ids], axis=-1)
        zeros = jax.lax.broadcast(self.table(values, 0, accumulator(dtype)), (count,))
        return pair.sum_onto_zeros(zeros, ids, values, plan).sum(0).astype(dtype)

    def _buckets(self, rows: Any) -> tuple[Any, Any]:
        """Their size and their number."""
        if self.bucket_size is None:
            return rows, 1
        size = jax.core.max_dim(self.bucket_size, _BUCKET_ROWS_PER_SEGMENT * self.shape[0])
        return size, jax.core.max_dim((rows + size - 1) // size, 1)

    def read(self, table: jax.Array, like: jax.Array) -> jax.Array:
        """Each row's own segment's entry. The caller masks what a dropped row reads, so that none is here."""
        plan = dataclasses.replace(self.plan, in_bounds=True, stands_alone=False)
        return sharding.reshard_like(pair.gather(table, self.ids, plan), like)


def compute(kind: Any, values: jax.Array, segments: Segments) -> jax.Array:
    dtype, is_inexact = values.dtype, jnp.issubdtype(values.dtype, jnp.inexact)
    if kind in ("softmax", "logsumexp"):
        dtype = dtype if is_inexact else jnp.result_type(float)
        return _of_scores(kind, values.astype(accumulator(dtype)), segments, dtype)
    if kind == "sum":
        return segments.sum(values, dtype, "result")
    if kind == "mean" and is_inexact:
        sums = segments.sum(values, accumulator(dtype))
        divisors = jnp.maximum(reductions.counts(sums, segments.ids, segments.plan), 1)
        return (sums / divisors.astype(sums.dtype)).astype(dtype)
    if kind == "mean":
        zeros = segments.table(values, 0, dtype)
        return reductions.reduce_into(zeros, segments.ids, values, segments.plan, kind, include_self=False)
    start = segments.table(values, identity(kind, dtype), dtype)
    return reductions.combine_into(start, segments.ids, values, None, segments.plan, kind)


def _of_scores(kind: str, scores: jax.Array, segments: Segments, dtype: Any) -> jax.Array:
    """A softmax or a logsumexp. If most segments are empty, only the others get a peak and a sum."""
    place = ("softmax", "logsumexp").index(kind)
    layout = Layout(segments.shape, segments.ids.shape, 0)
    is_sparse = reductions.has_few_lookups(layout, _ELEMENTS_TO_NUMBER_A_ROW, _SEGMENTS_PER_RARE_ROW)
    if not is_sparse or layout.is_empty or sharding.mesh_of(scores, segments.ids).explicit_axes:
        return _softmax_and_logsumexp(scores, segments)[place].astype(dtype)
    empty = segments.table(scores, -jnp.inf, dtype)
    named = reductions.NamedRows(empty, segments.ids, segments.plan)
    scores = named.in_one_axis(scores)
    renumbered = Segments(named.ids, scores.shape, named.plan, None)
    result = _softmax_and_logsumexp(scores, renumbered)[place].astype(dtype)
    return result if kind == "softmax" else named.write(empty, result)


@jax.custom_jvp
def _softmax_and_logsumexp(scores: jax.Array, segments: Segments) -> tuple[jax.Array, jax.Array]:
    """They come together, since the derivative of either needs the softmax."""
    lowest = segments.table(scores, jnp.finfo(scores.dtype).min, scores.dtype)  # So that no peak is -inf.
    peaks = pair.scatter(lowest, segments.ids, scores, segments.plan, "max")
    own_peaks = segments.read(peaks, scores)
    terms = jnp.exp(jnp.where(scores == own_peaks, 0, scores - own_peaks))  # Not inf - inf.
    sums = segments.sum(terms, terms.dtype)
    # A peak adds 1, so only a segment of zeros sums to less.
    totals = segments.read(jnp.maximum(sums, 1), terms)
    # Masked before the division, whose result XLA stores.
    is_kept = in_range(segments.ids, segments.shape[:1])
    return sharding.select(is_kept, terms, 0) / sharding.select(is_kept, totals, 1), peaks + jnp.log(sums)


@_softmax_and_logsumexp.defjvp
def _softmax_and_logsumexp_jvp(primals: Any, tangents: Any) -> Any:
    """Needs only the softmax, and one sum in either direction."""
    results, segments = _softmax_and_logsumexp(*primals), primals[1]
    shares = results[0]
    tangent = _where_shared(shares, tangents[0])
    means = segments.sum(shares * tangent, shares.dtype)
    return results, (_where_shared(shares, shares * (tangent - segments.read(means, shares))), means)


def _where_shared(shares: jax.Array, tangent: jax.Array) -> jax.Array:
    """A share of 0 must stop an inf or a NaN too, such as the derivative of `log(share)`."""
    return sharding.select(shares != 0, tangent, 0)
