"""Every reduction of `gather_reduce`, built on the edge primitives."""

import math
from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base import sharding
from jgather._base.dtypes import accumulator, rounded
from jgather._base.edge_counts import count_edges, has_no_bad_id, with_integer_poison
from jgather._operators.means import digits_dtype, floored_mean
from jgather._primitives.edges import EdgeCall, bind

Reduce = Literal["sum", "mean", "weighted_mean", "max", "min"]


def reduce_bags(sums: EdgeCall, reduce: Reduce) -> jax.Array:
    """The bags that `sums` would add up, reduced by `reduce` instead. An empty one gives 0."""
    dtype = sums.result.dtype
    if jnp.issubdtype(dtype, jnp.inexact) or (reduce == "sum" and dtype == sums.wide != np.bool_):
        return _reduce_numbers(sums, reduce)
    exact = replace(sums, poison=False)
    if dtype == np.bool_:
        # A sum is an OR, like a maximum.
        result = _reduce_numbers(exact.returning(np.uint8), "min" if reduce == "min" else "max").astype(dtype)
    else:
        result = _reduce_numbers(exact, reduce)
    return with_integer_poison(result, sums, bind) if sums.poison else result


def _reduce_numbers(sums: EdgeCall, reduce: Reduce) -> jax.Array:
    if reduce == "sum":
        return bind(sums)
    if reduce in ("max", "min"):
        extremes = bind(replace(sums.returning(sums.wide), operation=reduce))
        takes_part = ~sums.edges.source.is_padding() if sums.poison else None
        counts = count_edges(sums, bind, np.dtype(np.float32), takes_part)
        return sharding.select(counts > 0, extremes, 0).astype(sums.result.dtype)
    weights = sums.weights if reduce == "weighted_mean" else None
    if not jnp.issubdtype(sums.result.dtype, jnp.inexact):
        return _integer_mean(sums, weights)
    if weights is None:
        return bind(replace(sums, mean=True))
    divisors = count_edges(sums, bind, sums.wide, weights=weights)
    means = bind(sums.returning(sums.wide)) / jnp.where(divisors == 0, 1, divisors)
    is_kept = divisors != 0
    if sums.poison:  # A bad index's NaN stays, whatever the other weights add up to.
        is_kept = sharding.select(has_no_bad_id(sums, bind), is_kept, True)
    return rounded(sharding.select(is_kept, means, 0), sums.result.dtype)


def _integer_mean(sums: EdgeCall, weights: jax.Array | None) -> jax.Array:
    own = np.dtype(np.uint8) if sums.source.dtype == np.bool_ else sums.source.dtype
    digits = sums.returning(accumulator(digits_dtype(own), sums.wide))
    divisors = count_edges(sums, bind, digits.wide, weights=weights)
    means = floored_mean(
        lambda digit: bind(replace(digits, digit=digit)),
        jnp.where(divisors == 0, 1, divisors),
        own if digits_dtype(own) == digits.wide else digits.wide,
        math.prod(sums.edges.shape) if sums.weights is None else None,
    )
    return sharding.select(divisors != 0, means, 0).astype(sums.result.dtype)
