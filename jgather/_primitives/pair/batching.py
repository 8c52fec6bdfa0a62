"""`vmap` rules. A mapped axis becomes one more batch, window or lookup axis of the same call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jgather._base.canonical import Plan
from jgather._primitives.pair.primitives import gather, gather_p, scatter, scatter_p

Axis = int | None


def _put(x: jax.Array, mapped: Axis, place: int) -> jax.Array:
    """`x` with its mapped axis at `place`, or a length of 1 there if it has none."""
    return jnp.expand_dims(x, place) if mapped is None else jnp.moveaxis(x, mapped, place)


def _in_front(x: jax.Array, mapped: Axis, mapping: Any) -> jax.Array:
    return batching.bdim_at_front(x, mapped, mapping.size, mapping.explicit_mesh_axis)


def _one_axis_later(plan: Plan) -> Plan:
    return dataclasses.replace(plan, axis=plan.axis + 1)


def _batch_gather(
    mapping: Any, operands: Sequence[jax.Array], mapped: Sequence[Axis], *, plan: Plan
) -> tuple[jax.Array, Axis]:
    (table, ids, fill), (table_axis, ids_axis, fill_axis) = operands, mapped
    if all(axis is None for axis in mapped):
        return gather(table, ids, plan, fill), None
    if table_axis is None:
        # The examples are only more lookups, so the table is never copied.
        place = plan.axis
        ids = jnp.moveaxis(_in_front(ids, ids_axis, mapping), 0, place)
    else:
        place, plan = 0, _one_axis_later(plan)
        table, ids = _put(table, table_axis, 0), _put(ids, ids_axis, 0)
    if fill_axis is not None and fill.ndim == 1:
        fill = jnp.expand_dims(fill, [axis for axis in range(ids.ndim - 1) if axis != place])
    elif fill.ndim:
        fill = _put(fill, fill_axis, place)
    return gather(table, ids, plan, fill), place


def _batch_scatter(
    mapping: Any, operands: Sequence[jax.Array], mapped: Sequence[Axis], *, plan: Plan, **params: Any
) -> tuple[jax.Array, Axis]:
    (table, ids, values), (table_axis, ids_axis, values_axis) = operands, mapped
    if all(axis is None for axis in mapped):
        return scatter(table, ids, values, plan, **params), None
    table, values = _in_front(table, table_axis, mapping), _in_front(values, values_axis, mapping)
    return scatter(table, _put(ids, ids_axis, 0), values, _one_axis_later(plan), **params), 0


batching.fancy_primitive_batchers[gather_p] = _batch_gather
batching.fancy_primitive_batchers[scatter_p] = _batch_scatter
