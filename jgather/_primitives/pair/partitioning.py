"""The pair on a mesh: each device runs it on its own shard, so the kernels still apply.

A table never moves. Ids and values travel to it, so traffic follows the batch and not the table. The one
exception is data parallelism over a small table, where combining the devices' results moves less.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh

from jgather._backends.problem import Combine
from jgather._base import sharding
from jgather._base.canonical import Layout, Plan, count_from_start, in_range, size_vector
from jgather._base.dtypes import widened
from jgather._base.sharding import Spec, mesh_axes, spec_of
from jgather._primitives.automatic import ByShard
from jgather._primitives.collectives import over_devices
from jgather._primitives.meshes import on_shards
from jgather._primitives.pair import primitives


def gather(table: jax.Array, ids: jax.Array, fill: jax.Array, plan: Plan, mesh: AbstractMesh) -> jax.Array:
    layout = Layout(table.shape, ids.shape, plan.axis)
    table_spec, ids_spec, values_spec = _work_specs(spec_of(table), spec_of(ids)[:-1], layout)
    row_axes = mesh_axes(table_spec[axis] for axis in layout.indexed_axes)

    def read_shard(shard: jax.Array, ids: jax.Array) -> jax.Array:
        if not row_axes:
            return primitives.gather(shard, ids, dataclasses.replace(plan, in_bounds=True))
        ids, local_plan = _localise(ids, layout, table_spec, plan)
        return _merge_disjoint(primitives.gather(shard, ids, local_plan), row_axes)

    by_shard = ByShard(lambda *shards: [read_shard(*shards)], [table_spec, ids_spec], [values_spec])
    values = on_shards(by_shard, mesh, [table, ids])
    values = sharding.reshard(values, primitives.values_spec(table, ids, layout), mesh)
    if plan.in_bounds and not layout.is_empty:
        return values
    return sharding.select(in_range(ids, layout.sizes, plan), values, fill)


def scatter(
    table: Any,
    ids: Any,
    values: Any,
    plan: Plan,
    combine: Combine,
    onto_zeros: bool,
    spec: Spec,
    mesh: AbstractMesh,
    is_automatic: bool,
) -> ByShard:
    layout = Layout(table.shape, ids.shape, plan.axis)
    is_real_extreme = combine in ("max", "min") and not jnp.issubdtype(table.dtype, jnp.complexfloating)
    can_meet = (combine == "sum" or is_real_extreme) and table.dtype != jnp.bool_
    has_split_rows = any(spec[axis] for axis in layout.indexed_axes)
    is_small = not layout.is_static or math.prod(layout.sizes) <= math.prod(layout.lookups_shape)
    lookups = spec_of(ids)[:-1]
    follows_ids = can_meet and is_small and not has_split_rows
    if is_automatic:  # The devices then add up whatever XLA's partitioner would, except a large split table.
        lookups = sharding.merged_spec([lookups, spec_of(values)])  # XLA leaves constant ids whole.
        follows_ids = can_meet and (is_small or not has_split_rows)
        if follows_ids and combine == "sum" and onto_zeros:
            taken = mesh_axes(lookups[axis] for axis in layout.lookup_axes)
            spec = tuple(
                sharding.without(x, taken) if n in layout.indexed_axes else x for n, x in enumerate(spec)
            )
    followed = lookups if follows_ids else ((),) * len(lookups)
    table_spec, ids_spec, values_spec = _work_specs(spec, followed, layout)
    lookup_axes = mesh_axes(values_spec[axis] for axis in layout.lookup_axes)

    def update_shard(shard: jax.Array, ids: jax.Array, values: jax.Array) -> jax.Array:
        ids, local_plan = _localise(ids, layout, table_spec, plan)
        if not lookup_axes:
            return primitives.scatter(shard, ids, values, local_plan, combine, onto_zeros)
        if is_real_extreme:
            return over_devices(
                combine, primitives.scatter(shard, ids, values, local_plan, combine), lookup_axes
            )
        # The devices' sums stay wide until they have met, so that the result is rounded once.
        wide = widened(shard)
        sums = lax.psum(primitives.sum_onto_zeros(wide, ids, values, local_plan), lookup_axes)
        return (sums if onto_zeros else wide + sums).astype(shard.dtype)

    gathers_lookups = bool(sharding.without(mesh_axes(lookups), mesh_axes(values_spec)))
    return ByShard(
        lambda *shards: [update_shard(*shards)],
        [table_spec, ids_spec, values_spec],
        [table_spec],
        suits_xla=gathers_lookups and (is_small or not has_split_rows),
    )


def _merge_disjoint(values: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Each element from the one device where it is not zero. Adding bits, not floats, keeps -0.0."""
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        return lax.complex(_merge_disjoint(values.real, axes), _merge_disjoint(values.imag, axes))
    if values.dtype == jnp.bool_:
        return lax.psum(values, axes) > 0
    bits = lax.bitcast_convert_type(values, f"uint{jax.dtypes.itemsize_bits(values.dtype)}")
    return lax.bitcast_convert_type(lax.psum(bits, axes), values.dtype)


def _work_specs(table: Spec, lookups: Sequence[tuple[str, ...]], layout: Layout) -> tuple[Spec, Spec, Spec]:
    """Splits of table, ids and values under which each device can work alone.

    They keep the table's split, and the lookups' on mesh axes that it leaves free.
    """
    table_spec = list(table)
    values_spec = [sharding.without(names, mesh_axes(table)) for names in lookups]
    for t, v in layout.shared_axes:
        table_spec[t] = values_spec[v] = table_spec[t] or values_spec[v]
    windows = [v for _, v in layout.window_axes]
    ids_spec = [() if axis in windows else names for axis, names in enumerate(values_spec)]
    return tuple(table_spec), (*ids_spec, ()), tuple(values_spec)


def _localise(ids: jax.Array, layout: Layout, table_spec: Spec, plan: Plan) -> tuple[jax.Array, Plan]:
    """Ids that count from this device's first row, so that other devices' rows are out of range."""
    splits = [table_spec[axis] for axis in layout.indexed_axes]
    if not any(splits):
        return ids, plan
    starts = [
        lax.axis_index(names).astype(ids.dtype) * (size // lax.axis_size(names)) if names else 0
        for names, size in zip(splits, layout.sizes, strict=True)
    ]
    ids = jnp.maximum(count_from_start(ids, layout.sizes, plan), -1) - size_vector(tuple(starts), ids)
    return ids, dataclasses.replace(plan, wrap_negative=False, in_bounds=False)
