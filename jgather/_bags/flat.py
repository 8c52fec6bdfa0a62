"""Folds the batch axes away, which leaves back ends one table and one list of bags."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgather._bags.primitive import PER_BAG, PER_LOOKUP, Arrays, Call, Geometry, names_a_row
from jgather._base import sharding
from jgather._base.canonical import Plan, count_from_start
from jgather._primitives import pair


def to_segment_ids(call: Call, arrays: Arrays) -> Arrays:
    """The same bags without offsets. An offset is raised to the one before it, and clamped to the lookups."""
    if "offsets" not in arrays:
        return arrays
    ids, last = arrays["ids"], arrays["ids"].ndim - 1
    starts = lax.cummax(jnp.maximum(sharding.unshard(arrays["offsets"], [last]), 0), last)
    zeros = sharding.full_like(starts, 0, starts.dtype, ids.shape)
    plan = Plan(call.plan.operator, last, backend="xla")
    counts = pair.sum_onto_zeros(zeros, starts[..., None], jnp.ones_like(starts), plan)
    segment_ids = lax.cumsum(counts, last) - 1
    return {name: x for name, x in arrays.items() if name != "offsets"} | {"segment_ids": segment_ids}


def flatten(call: Call, arrays: Arrays) -> tuple[Call, Arrays]:
    """The same call with at most one batch axis, which only bags by last axis have, and the table never.

    `max_table` may then be shorter than the table. It repeats: row `r` meets its row `r % len(max_table)`.
    """
    shapes = Geometry.of(call, arrays)
    arrays = dict(to_segment_ids(call, arrays) if shapes.batch else arrays)
    entries, tables = math.prod(shapes.batch), math.prod(shapes.batch[k] for k in call.batch_of("table"))
    if any(call.table_batch):
        arrays["ids"] = _ids_into_stacked_tables(call, arrays["ids"], shapes, tables)
        call = replace(call, plan=replace(call.plan, wrap_negative=False))
    if any(call.max_table_batch) and "max_table" in arrays:
        own, wanted = call.batch_of("max_table"), call.batch_of("table")
        kept = [*map(wanted.index, own), *range(len(wanted), len(wanted) + 1 + len(shapes.width))]
        stack = lax.broadcast_in_dim(arrays["max_table"], shapes.axes(call, "table"), kept)
        arrays["max_table"] = stack.reshape(tables * shapes.rows, *shapes.width)
    if shapes.bags and shapes.batch:
        (bags,), segment_ids = shapes.bags, arrays["segment_ids"]
        first = (
            _entry_numbers(shapes, range(len(shapes.batch)), call.policy.id_dtype((entries * bags,))) * bags
        )
        arrays["segment_ids"] = jnp.where((segment_ids >= 0) & (segment_ids < bags), segment_ids + first, -1)

    lookups = (entries * shapes.lookups,) if shapes.bags else (entries, shapes.lookups)
    flat_shapes: dict[str, Any] = {"table": (tables * shapes.rows, *shapes.width)}
    flat_shapes |= dict.fromkeys(PER_BAG, (entries * math.prod(shapes.bags), *shapes.width))
    flat_shapes |= dict.fromkeys(PER_LOOKUP, lookups)
    no_batch, shape = (False,) * (len(lookups) - 1), flat_shapes[call.result]
    call = replace(call, shape=shape, spec=((),) * len(shape), table_batch=no_batch, max_table_batch=no_batch)
    return call, {name: x.reshape(flat_shapes.get(name, x.shape)) for name, x in arrays.items()}


def _entry_numbers(shapes: Geometry, axes: Any, dtype: Any) -> jax.Array:
    """Numbers the entries along some batch axes, in a shape that broadcasts against the ids."""
    shape = [length if axis in axes else 1 for axis, length in enumerate(shapes.batch)]
    return lax.iota(dtype, math.prod(shape)).reshape(*shape, 1)


def _ids_into_stacked_tables(call: Call, ids: jax.Array, shapes: Geometry, tables: Any) -> jax.Array:
    dtype = call.policy.id_dtype((tables * shapes.rows,))
    rows = count_from_start(ids[..., None], (shapes.rows,), call.plan)[..., 0].astype(dtype)
    rows += _entry_numbers(shapes, call.batch_of("table"), dtype) * shapes.rows
    rows = jnp.where(names_a_row(call, ids, shapes.rows), rows, -1)
    return jnp.where(call.policy.marks_padding(ids[..., None]), jnp.iinfo(dtype).min, rows)
