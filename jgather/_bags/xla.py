"""Bags in pure `lax`: a loop takes the lookups a chunk at a time, so memory does not follow their number."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jgather._backends.site import Site
from jgather._bags import flat, terms
from jgather._bags.primitive import PER_BAG, PER_LOOKUP, Arrays, Call, Geometry, is_empty
from jgather._base.canonical import is_static
from jgather._base.dtypes import accumulator
from jgather._base.sharding import mesh_of
from jgather._primitives import pair

# A chunk should stay in a CPU's cache, and should outlast the launch of a step on an accelerator.
_CPU_CHUNK_ELEMENTS = 2**16
_ACCELERATOR_CHUNK_ELEMENTS = 2**24
_GUESS_AT_SYMBOLIC_LENGTH = 64


def run(call: Call, arrays: Arrays, site: Site) -> jax.Array:
    """The result of a plain call, before it is rounded."""
    wide, shape = accumulator(call.dtype), call.shape
    identity = terms.lowest(wide) if call.result == "maxima" else 0
    if is_empty(call, arrays):
        return jnp.full(shape, identity, wide)
    call, arrays = flat.flatten(call, flat.to_segment_ids(call, arrays))
    width = Geometry.of(call, arrays).width
    rows, totals = terms.kept_rows(call, arrays), jnp.full(call.shape, identity, wide)
    axis, size = _chunking(rows.shape, width, site)
    length = rows.shape[axis]
    if is_static((length,)) and length <= size:
        return _add_terms(totals, call, arrays, rows).reshape(shape)

    if site.partitioned:
        # If these stayed split, every step would gather all the ids, or add up whole tables over devices.
        whole_axes = dict.fromkeys(PER_LOOKUP, range(axis, axis + 1))
        if call.result == "table":
            whole_axes = dict.fromkeys(PER_LOOKUP, range(rows.ndim)) | dict.fromkeys(PER_BAG, range(1))
        arrays = arrays | {
            name: _whole(arrays[name], whole_axes[name], site) for name in arrays if name in whole_axes
        }
        rows = _whole(rows, whole_axes["ids"], site)
    size = jax.core.min_dim(size, length)
    along_chunks = {*PER_LOOKUP, *(PER_BAG if rows.ndim == 2 and axis == 0 else ())}

    def add_chunk(step: jax.Array, totals: jax.Array) -> jax.Array:
        # The last chunk overlaps the one before it, and leaves out what they share.
        start = jnp.minimum(step * size, length - size)

        def cut(x: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, start, size, axis)

        chunk = {name: cut(x) if name in along_chunks else x for name, x in arrays.items()}
        is_new = lax.broadcasted_iota(step.dtype, chunk["ids"].shape, axis) >= step * size - start
        chunk_rows = jnp.where(is_new, cut(rows), -1)
        if call.result not in along_chunks:
            return _add_terms(totals, call, chunk, chunk_rows)
        return lax.dynamic_update_slice_in_dim(
            totals, _add_terms(cut(totals), call, chunk, chunk_rows), start, axis
        )

    steps = jnp.asarray((length - 1) // size + 1, call.policy.id_dtype((length,)))
    return lax.fori_loop(jnp.zeros_like(steps), steps, add_chunk, totals).reshape(shape)


def _chunking(lookups: tuple[Any, ...], width: tuple[Any, ...], site: Site) -> tuple[int, int]:
    """The axis of the lookups to cut, and how much of it a chunk takes."""
    lengths = [n if is_static((n,)) else _GUESS_AT_SYMBOLIC_LENGTH for n in (*lookups, *width)]
    budget = _CPU_CHUNK_ELEMENTS if site.platform == "cpu" else _ACCELERATOR_CHUNK_ELEMENTS
    # XLA probably splits the bags over devices, and cutting a split axis would gather it.
    within_bags = len(lookups) == 2 and (site.partitioned or lengths[1] > lengths[0])
    del lengths[within_bags]
    return int(within_bags), max(budget // math.prod(lengths), 1)


def _whole(x: jax.Array, axes: range, site: Site) -> jax.Array:
    """`x`, which XLA may split over an automatic mesh anywhere but along `axes`."""
    mesh = mesh_of(x)
    mesh = AbstractMesh((site.devices,), ("devices",), (AxisType.Auto,)) if mesh.empty else mesh
    spec = PartitionSpec(*(None if axis in axes else PartitionSpec.UNCONSTRAINED for axis in range(x.ndim)))
    return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def _add_terms(totals: jax.Array, call: Call, arrays: Arrays, rows: jax.Array) -> jax.Array:
    values, plan = terms.terms(call, arrays, rows), terms.row_plan(call)
    if call.result == "weights":
        return totals + values.sum(range(rows.ndim, values.ndim), values.dtype)
    if call.result == "table":
        return pair.scatter(totals, terms.as_tuples(rows, totals), values, plan)
    is_max = call.result == "maxima"
    if "segment_ids" in arrays:
        segment_ids = terms.as_tuples(arrays["segment_ids"], totals)
        return pair.scatter(totals, segment_ids, values, plan, "max" if is_max else "sum")
    return jnp.maximum(totals, values.max(1)) if is_max else totals + values.sum(1, values.dtype)
