"""Folds an edge call's batch axes away, which leaves back ends one table at each end.

The edges are then `[edges]`, or `[groups, run]` if one end has a row for each group. An end has ids, offsets
(only for `[edges]`), or no index and a prefix of the edges' axes. An array without batch axes is untouched.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jgather._backends.xla import indexing
from jgather._base.canonical import Shape
from jgather._base.edges import EdgeCall, Edges, End
from jgather._base.limits import id_dtype


class EdgeProblem(NamedTuple):
    """What edge kernels are asked to do."""

    call: EdgeCall  # Flat, not empty, and with static shapes.

    @property
    def rows(self) -> int:
        return max(self.call.all_rows_of("source"), self.call.all_rows_of("target"))


def flatten(call: EdgeCall) -> EdgeCall:
    given = call.edges.shape
    ends = (call.edges.target, call.edges.source)
    cut = next((len(end.axes) for end in ends if _is_prefix(end) and 0 < len(end.axes) < len(given)), None)
    shape = (math.prod(given),) if cut is None else (math.prod(given[:cut]), math.prod(given[cut:]))

    def flat_end(role: Any) -> tuple[End, Shape]:
        """The end, and the shape of its array."""
        end = getattr(call.edges, role)
        leading, row = call.shape_of(role)[: end.rank], call.shape_of(role)[end.rank :]
        if _is_prefix(end) and len(end.axes) in (0, cut, len(given)):
            rank = 0 if not end.axes else 1 if len(end.axes) == cut else len(shape)
            return End(tuple(range(rank))), (*shape[:rank], *row)
        if end.offsets is None or len(given) > 1:
            end = _into_stacked_rows(call, with_ids(end, given), leading)
            end = replace(end, ids=end.ids.reshape(shape))
        return end, (math.prod(leading), *row)

    def per_edge(own: Shape) -> Shape:
        return (*shape, *own[len(given) :])

    (source, source_shape), (target, target_shape) = flat_end("source"), flat_end("target")
    result_shape = target_shape if call.result_role == "target" else per_edge(call.result.shape)
    mask, weights = (
        None if x is None else x.reshape(per_edge(x.shape)) for x in (call.edges.mask, call.weights)
    )
    return replace(
        call,
        result=call.result._replace(shape=result_shape, spec=((),) * len(result_shape)),
        edges=Edges(shape, source, target, mask),
        source=call.source.reshape(source_shape),
        weights=weights,
        target=None if call.target is None else call.target.reshape(target_shape),
    )


def with_ids(end: End, edges: Shape) -> End:
    """The same end without offsets."""
    if end.offsets is None:
        return end
    last = len(edges) - 1
    starts = lax.cummax(jnp.maximum(end.offsets, 0), last)
    zeros = jnp.zeros(edges, starts.dtype)
    counts = indexing.scatter(zeros, starts[..., None], jnp.ones_like(starts), last, "sum")
    return End(end.axes, lax.cumsum(counts, last) - 1)


def _is_prefix(end: End) -> bool:
    return not end.has_index and end.axes == tuple(range(len(end.axes)))


def _into_stacked_rows(call: EdgeCall, end: End, leading: Shape) -> End:
    """Ids into the array's `leading` axes, taken as one."""
    if end.has_index and not end.axes:
        return end
    dtype = id_dtype(call.plan.operator, (math.prod(leading),))
    batch = leading[: len(end.axes)]
    entries = lax.broadcast_in_dim(
        lax.iota(dtype, math.prod(batch)).reshape(batch), call.edges.shape, end.axes
    )
    if not end.has_index:
        return End(ids=entries)
    rows = leading[-1]
    return replace(end.renumbered(rows, entries * rows + end.from_start(rows).astype(dtype)), axes=())
