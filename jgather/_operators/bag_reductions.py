"""Every reduction of `gather_reduce`, built on the edge primitives."""

import math
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base import sharding
from jgather._base.dtypes import accumulator, poison, rounded
from jgather._operators.means import digits_dtype, floored_mean
from jgather._primitives.edges import ArrayType, EdgeCall, End, bind

Reduce = Literal["sum", "mean", "weighted_mean", "max", "min"]


def reduce_bags(sums: EdgeCall, reduce: Reduce) -> jax.Array:
    """The bags that `sums` would add up, reduced by `reduce` instead. An empty one gives 0."""
    dtype = sums.result.dtype
    if jnp.issubdtype(dtype, jnp.inexact):
        return _reduce_numbers(sums, reduce)
    exact = replace(sums, poison=False)
    if dtype == np.bool_:
        # A sum is an OR, like a maximum.
        result = _reduce_numbers(exact.returning(np.uint8), "min" if reduce == "min" else "max").astype(dtype)
    else:
        result = _reduce_numbers(exact, reduce)
    if not sums.poison:
        return result
    is_bad = ~_is_kept(sums) & ~sums.edges.source.is_padding()
    return sharding.select(_total(sums, is_bad, np.dtype(np.int32)) == 0, result, poison(dtype))


def _reduce_numbers(sums: EdgeCall, reduce: Reduce) -> jax.Array:
    if reduce == "sum":
        return bind(sums)
    dtype, wide = sums.result.dtype, sums.returning(sums.wide)
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    if reduce in ("max", "min"):
        extremes = bind(replace(wide, operation=reduce))
        takes_part = ~sums.edges.source.is_padding() if sums.poison else _is_kept(sums)
        return sharding.select(_total(sums, takes_part, np.dtype(np.float32)) > 0, extremes, 0).astype(dtype)

    weights = sums.weights if reduce == "weighted_mean" else None
    if is_float:
        counted = sums.wide if weights is not None else np.dtype(jnp.finfo(sums.wide).dtype)
        totals, divisors = bind(wide), _total(sums, _is_kept(sums), counted, weights)
        means = totals / jnp.where(divisors == 0, 1, divisors).astype(totals.dtype)
        if weights is not None:
            # Weights can cancel where the terms do not.
            means = sharding.select(_across(divisors != 0, means) | jnp.isnan(means), means, 0)
        return rounded(means, dtype)

    own = np.dtype(np.uint8) if sums.source.dtype == np.bool_ else sums.source.dtype
    digits = sums.returning(accumulator(digits_dtype(own), sums.wide))
    divisors = _total(sums, _is_kept(sums), digits.wide, weights)
    most_terms = math.prod(sums.edges.shape) if sums.weights is None else None
    means = floored_mean(
        lambda digit: bind(replace(digits, digit=digit)),
        jnp.where(divisors == 0, 1, divisors),
        own if digits_dtype(own) == digits.wide else digits.wide,
        most_terms,
    )
    return sharding.select(divisors != 0, means, 0).astype(dtype)


def _is_kept(call: EdgeCall) -> jax.Array:
    return call.edges.source.names_a_row(call.rows_of("source"))


def _across(x: jax.Array, like: jax.Array) -> jax.Array:
    return sharding.reshard_like(jnp.broadcast_to(x, like.shape), like)


def _total(call: EdgeCall, is_counted: jax.Array, dtype: np.dtype, weights: Any = None) -> jax.Array:
    """How many lookups of each bag are counted, or the sum of their weights, ready to meet the bags."""
    target = call.edges.target
    heads = (1,) * len(call.row_shape) if weights is None else call.heads_shape
    shape = (*call.result.shape[: target.rank], *heads)
    spec = tuple(() if n == 1 else names for n, names in zip(shape, call.result.spec, strict=True))
    if weights is None and not target.has_index:
        counts = is_counted.sum(-1, jnp.int32).astype(dtype)
        counts = jnp.expand_dims(counts, range(target.rank, len(shape)))
        return sharding.reshard(counts, spec, sharding.mesh_of(counts, call.source))
    # A sum over a table that holds one row of ones. It is bookkeeping, so the lack of a kernel is no error.
    edges = replace(call.edges, source=End(ids=(~is_counted).astype(jnp.int32)))
    plan = replace(call.plan, backend="xla" if call.plan.backend == "xla" else "auto")
    return bind(
        EdgeCall("sum", ArrayType(shape, dtype, spec), plan, edges, jnp.ones((1, *heads), dtype), weights)
    )
