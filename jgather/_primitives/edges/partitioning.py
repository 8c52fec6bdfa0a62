"""Lowers the edge primitives. On a mesh each device runs its own shard, with the kernels."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh

from jgather._backends import edges as backend
from jgather._backends.site import Site
from jgather._base import sharding
from jgather._base.canonical import Shape
from jgather._base.dtypes import padding_mark, rounded
from jgather._base.edge_counts import needs_counts, unfused
from jgather._base.edges import EdgeCall, End
from jgather._base.masks import mask_bytes, pack_mask, unpack_mask
from jgather._base.sharding import ArrayType, Spec
from jgather._primitives import pair
from jgather._primitives.automatic import ByShard
from jgather._primitives.calls import call_of
from jgather._primitives.collectives import over_devices
from jgather._primitives.compiling import lower_through
from jgather._primitives.edges.primitives import PRIMITIVES, bind
from jgather._primitives.edges.splits import Names, Splits, choose_splits
from jgather._primitives.meshes import run_by_shard


def _lowered(primitive: Primitive, *operands: jax.Array, tree: Any, site: Site) -> jax.Array:
    call, mesh = call_of(operands, tree), sharding.mesh_of(*operands)
    if needs_counts(call) and (mesh.explicit_axes or site.stand_ins):
        with jax.sharding.use_abstract_mesh(mesh):
            return unfused(call, bind)
    return run_by_shard(primitive, _directly, _by_shard, *operands, tree=tree, site=site)


def _directly(*operands: jax.Array, tree: Any, site: Site) -> jax.Array:
    return backend.run(call_of(operands, tree), site)


def _by_shard(*operands: Any, tree: Any, spec: Spec, mesh: AbstractMesh, is_automatic: bool) -> ByShard:
    call = call_of(operands, tree)
    call = replace(call, result=call.result._replace(spec=spec))
    splits = choose_splits(call, gathers_edges=not is_automatic)
    spec = splits.spec_of(call.result_role, call)
    # Along these mesh axes, each device has only a part of the same elements of the result.
    across = sharding.without(splits.used, sharding.mesh_axes(spec))

    def run_shard(*shards: jax.Array) -> jax.Array:
        own = call_of(shards, tree)
        for role, names in splits.fetched.items():
            own = _with_fetched_rows(own, role, names)
        own = _localise(own, call, splits, spec, mesh)
        if call.operation == "winners":
            mask = _all_columns(bind(own), own.row_shape, splits.row)
            return lax.psum(mask, sharding.mesh_axes(splits.rows.values()))
        if not across:
            return bind(own)
        # The parts stay wide until they have met, so that the result is rounded once.
        start = own.target if call.operation == "sum" else None
        part = bind((own if start is None else replace(own, target=None)).returning(call.wide))
        whole = over_devices(call.operation, part, across)
        return rounded(whole if start is None else whole + start.astype(whole.dtype), call.result.dtype)

    return ByShard(
        lambda *shards: [run_shard(*shards)],
        list(map(sharding.spec_from, jax.tree.leaves(splits.specs_of_operands(call)))),
        [spec],
        suits_xla=is_automatic and _gathers_more_than_the_result(call, splits),
    )


def _gathers_more_than_the_result(call: EdgeCall, splits: Splits) -> bool:
    """As when there is a source row for each edge, and all must travel to a few split rows."""
    if call.result_role != "target" or call.edges.source.has_index:
        return False
    kept = sharding.mesh_axes(splits.spec_of("source", call))
    gathered = sharding.without(sharding.mesh_axes(sharding.spec_of(call.source)), kept)
    return bool(gathered) and call.source.size > math.prod(call.result.shape)


def _localise(own: EdgeCall, call: EdgeCall, splits: Splits, spec: Spec, mesh: AbstractMesh) -> EdgeCall:
    """The call that one device makes, from `own`, which has its shards but still the whole call's types."""
    shape, row = sharding.shard_shape(call.edges.shape, splits.edges, mesh), own.row_shape

    def own_end(end: End, role: Any) -> End:
        if end.offsets is not None and splits.edges[-1]:
            first_edge = lax.axis_index(splits.edges[-1]).astype(end.offsets.dtype) * shape[-1]
            return replace(end, offsets=jnp.maximum(end.offsets, 0) - first_edge)
        return _own_rows(end, call.rows_of(role), splits.rows[role]) if splits.rows[role] else end

    mask = None if own.edges.mask is None else _own_columns(own.edges.mask, call.row_shape, splits.row)
    source, target = own_end(own.edges.source, "source"), own_end(own.edges.target, "target")
    is_mask = call.operation == "winners"
    result_shape = (
        (*shape, mask_bytes(row)) if is_mask else sharding.shard_shape(call.result.shape, spec, mesh)
    )
    return replace(
        own,
        result=ArrayType(result_shape, call.result.dtype, ((),) * len(result_shape)),
        edges=replace(own.edges, shape=shape, source=source, target=target, mask=mask),
    )


def _with_fetched_rows(own: EdgeCall, role: Any, names: Names) -> EdgeCall:
    """In place of one device's rows at an end, all those that the edges name."""
    end, shard = getattr(own.edges, role), getattr(own, role)
    batch, shape = tuple(range(len(end.axes))), end.varying_shape
    rows = shard.shape[len(batch)] * lax.axis_size(names)
    ids = jnp.moveaxis(lax.slice(_own_rows(end, rows, names).ids, (0,) * len(shape), shape), end.axes, batch)
    listed = ids.reshape(*ids.shape[: len(batch)], math.prod(ids.shape[len(batch) :]))
    plan = replace(own.plan, axis=len(batch), wrap_negative=False, in_bounds=False, backend="auto")
    found = pair.gather(shard, jnp.expand_dims(listed, range(listed.ndim, shard.ndim + 1)), plan)
    places = lax.broadcasted_iota(ids.dtype, listed.shape, len(batch)).reshape(ids.shape)
    places = jnp.broadcast_to(jnp.moveaxis(places, batch, end.axes), end.ids.shape)
    edges = replace(own.edges, **{role: end.renumbered(rows, places)})
    return replace(own, edges=edges, **{role: lax.psum(found, names)})


def _own_rows(end: End, rows: Any, names: Names) -> End:
    """Ids that count from this device's first row. Other devices' rows become padding."""
    count = rows // lax.axis_size(names)
    ids = end.from_start(rows) - lax.axis_index(names).astype(end.ids.dtype) * count
    return end.renumbered(rows, jnp.where((ids >= 0) & (ids < count), ids, padding_mark(ids.dtype)))


def _own_columns(mask: jax.Array, row: Shape, spec: Spec) -> jax.Array:
    if not any(spec):
        return mask
    bits = unpack_mask(mask, row)
    for axis, names in enumerate(spec, mask.ndim - 1):
        if names:
            count = bits.shape[axis] // lax.axis_size(names)
            bits = lax.dynamic_slice_in_dim(bits, lax.axis_index(names) * count, count, axis)
    return pack_mask(bits, bits.shape[mask.ndim - 1 :])


def _all_columns(mask: jax.Array, own_row: Shape, spec: Spec) -> jax.Array:
    if not any(spec):
        return mask
    bits = unpack_mask(mask, own_row)
    for axis, names in enumerate(spec, mask.ndim - 1):
        if names:
            bits = lax.all_gather(bits, names, axis=axis, tiled=True)
    return pack_mask(bits, bits.shape[mask.ndim - 1 :])


for _primitive in PRIMITIVES:
    lower_through(_primitive, partial(_lowered, _primitive))
