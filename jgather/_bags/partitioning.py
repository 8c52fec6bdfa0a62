"""Bags on an explicit mesh: each device works on its own shard, so the kernels still apply.

As for the pair, a table never moves, except that data parallelism adds up the gradients of a small one.
"""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh

from jgather._bags import finishing, flat
from jgather._bags.primitive import TABLES, Arrays, Call, Geometry, bind
from jgather._base import sharding
from jgather._base.canonical import count_from_start, is_static
from jgather._base.dtypes import accumulator
from jgather._base.sharding import mesh_axes, without
from jgather._primitives.pair.partitioning import on_shards


def run(call: Call, arrays: Arrays, mesh: AbstractMesh) -> jax.Array:
    splits = _work_splits(call, arrays)
    if not splits.rows and not splits.lookups:
        return _on_shards(call, arrays, splits, mesh).astype(call.dtype)
    # No device sees the whole of a bag.
    arrays = flat.to_segment_ids(call, arrays) if splits.lookups else arrays
    return finishing.around_plain_call(partial(_on_shards, splits=splits, mesh=mesh), call, arrays)


def _work_splits(call: Call, arrays: Arrays) -> Geometry:
    """Splits under which each device can work alone: the table's, and the ids' on mesh axes left free."""
    specs = {call.result: call.spec} | {name: sharding.spec_of(x) for name, x in arrays.items()}
    given, shapes = Geometry.read(call, specs), Geometry.of(call, arrays)
    table = next(name for name in TABLES if name in specs)
    taken = mesh_axes(specs[table])
    follow_ids = call.result != "table" or (not given.rows and _table_is_cheaper_to_move(call, shapes))
    *batch, lookups = (without(names, taken) for names in specs["ids"])
    if not follow_ids:
        batch = [names if has_axis else () for names, has_axis in zip(batch, call.table_batch, strict=True)]
    for axis, names in zip(call.batch_of(table), specs[table], strict=False):
        batch[axis] = names or batch[axis]
    return replace(
        given, batch=tuple(batch), lookups=lookups if follow_ids else (), bags=((),) * len(given.bags)
    )


def _table_is_cheaper_to_move(call: Call, shapes: Geometry) -> bool:
    shared = (length for length, has_axis in zip(shapes.batch, call.table_batch, strict=True) if not has_axis)
    lookups = math.prod(shared) * shapes.lookups
    return not is_static((shapes.rows, lookups)) or shapes.rows <= lookups


def _on_shards(call: Call, arrays: Arrays, splits: Geometry, mesh: AbstractMesh) -> jax.Array:
    """The result, which stays wide if devices have to combine their parts of it."""
    spec, rows = splits.axes(call, call.result), Geometry.of(call, arrays).rows
    across = without(mesh_axes((*splits.batch, splits.lookups, splits.rows, *splits.width)), mesh_axes(spec))
    local = replace(
        call,
        shape=tuple(
            n // math.prod(mesh.shape[m] for m in names) for n, names in zip(call.shape, spec, strict=True)
        ),
        dtype=accumulator(call.dtype) if across else call.dtype,
        spec=((),) * len(spec),
        plan=replace(call.plan, wrap_negative=False) if splits.rows else call.plan,
    )

    def run_shard(*shards: jax.Array) -> jax.Array:
        own = dict(zip(arrays, shards, strict=True))
        if splits.rows:
            ids = jnp.maximum(count_from_start(own["ids"][..., None], (rows,), call.plan)[..., 0], -1)
            own["ids"] = ids - lax.axis_index(splits.rows).astype(ids.dtype) * (
                rows // lax.axis_size(splits.rows)
            )
        part = bind(local, own)
        return _largest(part, across) if call.result == "maxima" and across else lax.psum(part, across)

    operands = [(x, splits.axes(call, name)) for name, x in arrays.items()]
    return sharding.reshard(on_shards(run_shard, mesh, operands, spec), call.spec, mesh)


def _largest(part: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    largest = lax.pmax(part, axes)
    if jnp.issubdtype(part.dtype, jnp.integer):
        return largest
    # A collective maximum need not pass a NaN on.
    return jnp.where(lax.psum(jnp.isnan(part), axes) > 0, jnp.nan, largest)
