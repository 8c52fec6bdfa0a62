"""Every reduction of `gather_reduce`, built on the edge primitives."""

import math
from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgather._base import sharding
from jgather._base.dtypes import Digit, accumulator, rounded
from jgather._base.edge_counts import count_edges, has_no_bad_id, with_integer_poison
from jgather._operators.means import bits_to_count, digits_dtype, floored_mean, floored_weighted_mean
from jgather._primitives.edges import EdgeCall, bind

Reduce = Literal["sum", "mean", "weighted_mean", "max", "min"]

_LIGHT_BITS = 24  # The magnitudes of a light bag's weights add up to fewer, which float32 counts exactly.


def reduce_bags(sums: EdgeCall, reduce: Reduce) -> jax.Array:
    """The bags that `sums` would add up, reduced by `reduce` instead. An empty one gives 0."""
    dtype = sums.result.dtype
    if jnp.issubdtype(dtype, jnp.inexact) or (not reduce.endswith("mean") and dtype == sums.wide != np.bool_):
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
        extremes = bind(replace(sums.returning(sums.wide), operation=reduce, empty_is_zero=True))
        return extremes.astype(sums.result.dtype)
    weights = sums.weights if reduce == "weighted_mean" else None
    if not jnp.issubdtype(sums.result.dtype, jnp.inexact):
        return _integer_mean(sums, divides_by_weights=weights is not None)
    if weights is None:
        return bind(replace(sums, mean=True))
    divisors = count_edges(sums, bind, sums.wide, weights=weights)
    means = bind(sums.returning(sums.wide)) / jnp.where(divisors == 0, 1, divisors)
    is_kept = divisors != 0
    if sums.poison:  # A bad index's NaN stays, whatever the other weights add up to.
        is_kept = sharding.select(has_no_bad_id(sums, bind), is_kept, True)
    return rounded(sharding.select(is_kept, means, 0), sums.result.dtype)


def _integer_mean(sums: EdgeCall, divides_by_weights: bool) -> jax.Array:
    own = np.dtype(np.uint8) if sums.source.dtype == np.bool_ else sums.source.dtype
    wide = accumulator(digits_dtype(own), sums.result.dtype)
    dtype, weights, edges = own if digits_dtype(own) == wide else wide, sums.weights, sums.edges
    most_terms = math.prod(edges.shape) if edges.target.has_index else edges.shape[-1]
    count_bits = bits_to_count(sums.plan.operator, most_terms, dtype)

    def add_up(weights: jax.Array | None, digit: Digit) -> jax.Array:
        return bind(replace(sums.returning(wide), weights=weights, digit=digit))

    def divisors_of(weights: jax.Array | None) -> jax.Array:
        return count_edges(sums, bind, wide, weights=weights if divides_by_weights else None)

    def of_light_bags(weights: jax.Array | None, bits: int) -> jax.Array:
        divisors = divisors_of(weights)
        means = floored_mean(partial(add_up, weights), jnp.where(divisors == 0, 1, divisors), dtype, bits)
        return sharding.select(divisors != 0, means, 0)

    def of_any_bags() -> jax.Array:
        divisors = divisors_of if divides_by_weights else divisors_of(None)
        return floored_weighted_mean(add_up, divisors, weights, dtype, count_bits)

    if weights is None:
        return of_light_bags(None, count_bits).astype(sums.result.dtype)
    sizes = jnp.maximum(abs(weights.astype(np.float32)), 1)
    are_light = (count_edges(sums, bind, sizes.dtype, weights=sizes) < 2**_LIGHT_BITS).all()
    if jnp.issubdtype(wide, jnp.unsignedinteger):
        are_light &= (weights >= 0).all()
    means = lax.cond(are_light, lambda: of_light_bags(weights.astype(wide), _LIGHT_BITS), of_any_bags)
    return means.astype(sums.result.dtype)
