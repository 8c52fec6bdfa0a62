"""Each lookup's own term of a call, through the linear pair. This takes lookups-by-width memory."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jgather._bags.primitive import Arrays, Call, Geometry, names_a_row
from jgather._base import sharding
from jgather._base.canonical import Backend, Plan, count_from_start
from jgather._base.dtypes import accumulator
from jgather._primitives import pair


def lowest(dtype: np.dtype) -> np.ndarray:
    return np.array(jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else -np.inf, dtype)


def row_plan(call: Call) -> Plan:
    """For an inner call, whose ids count from the start, and for which the lack of a kernel is no error."""
    backend: Backend = "xla" if call.plan.backend == "xla" else "auto"
    return replace(call.plan, axis=0, wrap_negative=False, in_bounds=False, backend=backend)


def as_tuples(ids: jax.Array, table: jax.Array) -> jax.Array:
    """Canonical ids for whole rows of `table`."""
    return jnp.expand_dims(ids, range(ids.ndim, ids.ndim + table.ndim))


def kept_rows(call: Call, arrays: Arrays) -> jax.Array:
    """Each lookup's row, counted from the start, or -1 if it is left out."""
    shapes, ids = Geometry.of(call, arrays), arrays["ids"]
    is_kept = names_a_row(call, ids, shapes.rows)
    if "segment_ids" in arrays:
        segment_ids = sharding.reshard_like(arrays["segment_ids"], ids)
        is_kept &= (segment_ids >= 0) & (segment_ids < shapes.bags[0])
    return sharding.select(is_kept, count_from_start(ids[..., None], (shapes.rows,), call.plan)[..., 0], -1)


def terms(call: Call, arrays: Arrays, rows: jax.Array) -> jax.Array:
    """`[*rows.shape, *width]` for a flat call without offsets. What is left out gets the identity."""
    wide, plan = accumulator(call.dtype), replace(row_plan(call), in_bounds=True)

    def read(name: str, ids: jax.Array) -> jax.Array:
        return pair.gather(arrays[name], as_tuples(ids, arrays[name]), plan).astype(wide)

    def of_bag(name: str) -> jax.Array:
        if "segment_ids" in arrays:
            return read(name, arrays["segment_ids"])
        x = jnp.expand_dims(arrays[name], rows.ndim - 1).astype(wide)
        return jnp.broadcast_to(x, (*rows.shape, *x.shape[rows.ndim :]))

    def across_width(x: jax.Array, like: jax.Array) -> jax.Array:
        x = jnp.expand_dims(x, range(x.ndim, like.ndim))
        return sharding.reshard_like(jnp.broadcast_to(x, like.shape), like)

    def weighted(x: jax.Array, name: str) -> jax.Array:
        return x * across_width(arrays[name].astype(wide), x) if name in arrays else x

    def candidates() -> jax.Array:
        return weighted(read("max_table", rows % arrays["max_table"].shape[0]), "max_weights")

    if call.result == "maxima":
        values = candidates()
        return sharding.select(across_width(rows >= 0, values), values, lowest(wide))
    if call.result == "ties":
        values = jnp.ones_like(of_bag("maxima"))
    elif call.result == "weights":
        values = read("table", rows) * of_bag("bags")
    else:
        values = weighted(read("table", rows) if call.result == "bags" else of_bag("bags"), "weights")
    takes_part = across_width(rows >= 0, values)
    if "maxima" in arrays:
        own, best = (sharding.reshard_like(x, values) for x in (candidates(), of_bag("maxima")))
        takes_part &= (own == best) | jnp.isnan(own)
    return sharding.select(takes_part, values, 0)
