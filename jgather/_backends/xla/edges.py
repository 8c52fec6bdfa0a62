"""Flat edge calls in pure `lax`.

On an accelerator this is the plain gather, product and scatter, which XLA fuses. On a CPU it would store
every term, so there a loop takes the edges a chunk at a time.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgather._backends.flat_edges import with_ids
from jgather._backends.site import Site
from jgather._backends.xla import indexing, scatters, terms
from jgather._base.canonical import is_static
from jgather._base.dtypes import identity, rounded
from jgather._base.edges import EdgeCall, End
from jgather._base.limits import id_dtype

_CHUNK_ELEMENTS = 2**16  # A chunk should stay in a core's cache.
_STORED_ELEMENTS = 2**20
_GUESS_AT_SYMBOLIC_LENGTH = 64

_REDUCTIONS: dict[str, Any] = {
    "sum": (jnp.sum, jnp.add),
    "max": (jnp.max, jnp.maximum),
    "min": (jnp.min, jnp.minimum),
}


def run(call: EdgeCall, site: Site) -> jax.Array:
    edges = call.edges
    source, target = with_ids(edges.source, edges.shape), with_ids(edges.target, edges.shape)
    call = replace(call, edges=replace(edges, source=source, target=target))
    axis, size = _chunking(call, site)
    length = edges.shape[axis]
    # Where kernels can take over, a loop would make XLA gather their ids.
    may_loop = site.platform == "cpu" and not site.stand_ins
    if not may_loop or _has_small_terms(call) or (is_static((length,)) and length <= size):
        # A sum into rows by id widens no more of a half-precision result than it must.
        is_scatter = call.operation == "sum" and target.ids is not None
        stays_narrow = (
            is_scatter and jnp.issubdtype(call.result.dtype, jnp.floating) and call.wide == jnp.float32
        )
        start = without_edges(call if stays_narrow else _widened(call))
        return rounded(_step(call, start, site, onto_zeros=call.target is None), call.result.dtype)
    return rounded(_in_chunks(_widened(call), axis, jax.core.min_dim(size, length), site), call.result.dtype)


def _widened(call: EdgeCall) -> EdgeCall:
    return call if call.operation == "winners" else call.returning(call.wide)


def without_edges(call: EdgeCall) -> jax.Array:
    """The result if every edge were left out."""
    shape, dtype, _ = call.result
    if call.operation == "sum" and call.target is not None:
        return call.target.astype(dtype)
    has_identity = call.result_role == "target" and not call.empty_is_zero
    return jnp.full(shape, identity(call.operation, dtype) if has_identity else 0, dtype)


def _has_small_terms(call: EdgeCall) -> bool:
    """Whether storing them is cheap. Outside a loop, XLA uses all cores and can add them in place."""
    elements, result = math.prod((*call.edges.shape, *call.row_shape)), math.prod(call.result.shape)
    return is_static((elements, result)) and elements <= max(result, _STORED_ELEMENTS)


def _step(call: EdgeCall, totals: jax.Array, site: Site, is_new: Any = None, onto_zeros: bool = False) -> Any:
    """`totals` with the edges' terms combined into it, or else the edges' own part of the result."""
    if call.operation == "dot":
        return terms.dots(call)
    if call.operation == "winners":
        return terms.winners(call)
    target, is_kept = call.edges.target, terms.takes_part(call)
    is_kept = is_kept if is_new is None else is_kept & is_new
    if target.ids is None:
        may_flatten = site.platform != "cpu" and not site.partitioned and not call.edges.source.axes
        values = _terms_in_one_list(call) if may_flatten else terms.terms(call, is_kept)
        reduce, combine = _REDUCTIONS[call.operation]
        lacking = tuple(range(len(target.axes), len(call.edges.shape)))
        reduced = reduce(values, lacking)
        if call.operation != "sum" and site.platform == "cpu" and jnp.issubdtype(call.wide, jnp.floating):
            # XLA hands a long reduction to a library whose extremes skip a NaN.
            reduced = jnp.where(jnp.isnan(values).any(lacking), jnp.nan, reduced)
        return combine(totals, reduced.astype(totals.dtype))
    kept = End(ids=jnp.where(is_kept, target.from_start(totals.shape[0]), -1))
    ids, values = terms.as_tuples(kept, totals.shape[0], totals.ndim), terms.terms(call)
    if call.operation != "sum":
        return indexing.scatter(totals, ids, values, 0, call.operation)
    plan = replace(call.plan, axis=0, wrap_negative=False)
    return scatters.scatter(totals, ids, values, plan, "sum", onto_zeros, site)


def _terms_in_one_list(call: EdgeCall) -> jax.Array:
    """The terms, given their groups only at the end.

    XLA's GPU compiler wants a long reduced axis last. If any operation lies between the groups and the
    reduction, it gets there by storing the terms transposed.
    """
    shape = call.edges.shape
    edges, weights = jax.tree.map(lambda x: lax.collapse(x, 0, len(shape)), (call.edges, call.weights))
    listed = replace(call, edges=replace(edges, shape=(math.prod(shape),)), weights=weights)
    return terms.terms(listed, terms.takes_part(listed)).reshape(*shape, *call.row_shape)


def _chunking(call: EdgeCall, site: Site) -> tuple[int, int]:
    """The axis of the edges to cut, and how much of it a chunk takes."""
    lengths = [
        n if is_static((n,)) else _GUESS_AT_SYMBOLIC_LENGTH for n in (*call.edges.shape, *call.row_shape)
    ]
    # XLA probably splits the groups over devices, and cutting a split axis would gather it.
    within_groups = len(call.edges.shape) == 2 and (site.partitioned or lengths[1] > lengths[0])
    del lengths[within_groups]
    return int(within_groups), max(_CHUNK_ELEMENTS // math.prod(lengths), 1)


def _along(call: EdgeCall, axis: int, function: Any) -> EdgeCall:
    """The call with `function` applied to each operand that has this axis of the edges."""
    source, target = call.edges.source, call.edges.target
    edges, weights = jax.tree.map(function, (call.edges, call.weights))
    cuts_target = call.result_role != "target" and axis in target.axes
    return replace(
        call,
        edges=edges,
        weights=weights,
        source=function(call.source) if axis in source.axes else call.source,
        target=function(call.target) if cuts_target else call.target,
    )


def _in_chunks(call: EdgeCall, axis: int, size: Any, site: Site) -> jax.Array:
    length = call.edges.shape[axis]
    result_has_axis = call.result_role != "target" or axis in call.edges.target.axes
    if site.partitioned:
        # If these stayed split, every step would gather all the ids, or add up whole tables over devices.
        is_scatter = call.result_role == "target" and call.edges.target.ids is not None
        for whole_axis in range(len(call.edges.shape)) if is_scatter else [axis]:
            call = _along(
                call,
                whole_axis,
                lambda x, end=whole_axis: site.whole(x, range(0 if is_scatter else end, end + 1)),
            )

    def resized(shape: Any) -> Any:
        return (*shape[:axis], size, *shape[axis + 1 :])

    def add_chunk(step: jax.Array, totals: jax.Array) -> jax.Array:
        # The last chunk overlaps the one before it, and leaves out what they share.
        start = jnp.minimum(step * size, length - size)

        def cut(x: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, start, size, axis)

        chunk = _along(call, axis, cut)
        chunk = replace(chunk, edges=replace(chunk.edges, shape=resized(call.edges.shape)))
        is_new = lax.broadcasted_iota(step.dtype, chunk.edges.shape, axis) >= step * size - start
        if not result_has_axis:
            return _step(chunk, totals, site, is_new)
        chunk = replace(chunk, result=call.result._replace(shape=resized(call.result.shape)))
        return lax.dynamic_update_slice_in_dim(totals, _step(chunk, cut(totals), site, is_new), start, axis)

    steps = jnp.asarray((length - 1) // size + 1, id_dtype(call.plan.operator, (length,)))
    return lax.fori_loop(jnp.zeros_like(steps), steps, add_chunk, without_edges(call))
