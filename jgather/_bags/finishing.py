"""Means, NaN for bad ids and zeros for empty bags, as steps round a plain call. The kernels fuse them."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jgather._bags.primitive import Arrays, Call, Geometry, bind, names_a_row
from jgather._bags.terms import row_plan
from jgather._base import dtypes, sharding


def around_plain_call(run: Callable[[Call, Arrays], jax.Array], call: Call, arrays: Arrays) -> jax.Array:
    """The result of `call`, from a `run` that ignores those options and may return a wider dtype."""
    plain = replace(call, mean=False, poison=False, zero_if_empty=False)
    if call.result in ("table", "weights"):
        return run(plain, divide_bags_for_mean(call, arrays)).astype(call.dtype)

    is_small_integer = jnp.issubdtype(call.dtype, jnp.integer) and call.dtype.itemsize < 4
    wide = np.dtype(np.int32) if call.mean and is_small_integer else dtypes.accumulator(call.dtype)
    result = run(replace(plain, dtype=wide), arrays)
    is_kept = _is_kept(call, arrays)
    if call.mean:
        result = _divide(result, _count(call, arrays, is_kept, result))
    result = result.astype(call.dtype)
    if call.zero_if_empty:
        result = sharding.select(_count(call, arrays, is_kept, result) > 0, result, 0)
    if call.poison:
        is_bad = ~is_kept & ~call.policy.marks_padding(arrays["ids"][..., None])
        result = sharding.select(_count(call, arrays, is_bad, result) == 0, result, dtypes.poison(call.dtype))
    return result


def divide_bags_for_mean(call: Call, arrays: Arrays) -> Arrays:
    if not call.mean:
        return arrays
    bags = arrays["bags"].astype(dtypes.accumulator(arrays["bags"].dtype))
    return arrays | {"bags": _divide(bags, _count(call, arrays, _is_kept(call, arrays), bags))}


def _is_kept(call: Call, arrays: Arrays) -> jax.Array:
    return names_a_row(call, arrays["ids"], Geometry.of(call, arrays).rows)


def _divide(sums: jax.Array, counts: jax.Array) -> jax.Array:
    divide = jnp.floor_divide if jnp.issubdtype(sums.dtype, jnp.integer) else jnp.true_divide
    return divide(sums, jnp.maximum(counts, 1).astype(sums.dtype))


def _count(call: Call, arrays: Arrays, is_counted: jax.Array, like: jax.Array) -> jax.Array:
    """How many lookups of each bag are counted, ready to meet `like`, which has a row for each bag."""
    rank = like.ndim - len(Geometry.of(call, arrays).width)
    spec, no_batch = sharding.spec_of(like)[:rank], (False,) * len(call.table_batch)
    grouping = {name: arrays[name] for name in ("offsets", "segment_ids") if name in arrays}
    if grouping:
        # A sum over a table that holds a single 1.
        plan = row_plan(call)
        tally = Call(
            "bags", like.shape[:rank], np.dtype(np.int32), spec, plan, call.policy, no_batch, no_batch
        )
        ids = (~is_counted).astype(jnp.int32)
        counts = bind(tally, {"ids": ids, "table": jnp.ones(1, jnp.int32)} | grouping)
    else:
        counts = sharding.reshard(is_counted.sum(-1, jnp.int32), spec, sharding.mesh_of(like))
    return jnp.expand_dims(counts, range(rank, like.ndim))
