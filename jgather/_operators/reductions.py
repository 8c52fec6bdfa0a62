"""Every scatter reduction and its derivatives, in the canonical form, built on the linear pair."""

import dataclasses
import math
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base import sharding
from jgather._base.canonical import Layout, Plan, count_from_start, in_range
from jgather._base.dtypes import accumulator
from jgather._base.runs import Operation, merge_lookup_axes, scan_runs, sort_into_runs
from jgather._primitives import pair

Reduce = Literal["sum", "set", "prod", "max", "min", "mean"]

_MIN_DIGIT_BITS = 4  # Keeps a 32-bit mean exact for fewer than 2**26 terms at one place.


def reduce_into(
    table: jax.Array, ids: jax.Array, values: jax.Array, plan: Plan, reduce: Reduce, include_self: bool
) -> jax.Array:
    if Layout(table.shape, ids.shape, plan.axis).is_empty or reduce == "set":
        return pair.scatter(table, ids, values, plan, "set")
    if reduce == "mean":
        return _mean(table, ids, values, plan, include_self)
    takes_part = jnp.asarray(True)
    if not include_self:
        takes_part = counts(table, ids, plan) == 0
        table = sharding.select(takes_part, table, identity(reduce, table.dtype))
    return combine_into(table, ids, values, takes_part, plan, reduce)


def combine_into(
    table: jax.Array, ids: jax.Array, values: jax.Array, takes_part: jax.Array, plan: Plan, reduce: Any
) -> jax.Array:
    """A differentiable sum, product or extreme. The table holds the identity where it takes no part."""
    if Layout(table.shape, ids.shape, plan.axis).is_empty:
        return table
    if reduce == "sum" or not jnp.issubdtype(table.dtype, jnp.inexact):
        return pair.scatter(table, ids, values, plan, reduce)
    if reduce == "prod":
        return _product(table, ids, values, plan)
    return _extreme(table, ids, values, takes_part, plan, reduce)


def identity(reduce: Reduce, dtype: np.dtype) -> np.ndarray:
    if reduce in ("sum", "prod"):
        return np.array(reduce == "prod", dtype)
    if dtype == np.bool_:
        return np.array(reduce == "min")
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).max if reduce == "min" else jnp.iinfo(dtype).min, dtype)
    # Some 8-bit floats have no infinity.
    largest = np.inf if np.isinf(np.array(np.inf).astype(dtype)) else float(jnp.finfo(dtype).max)
    return np.array(largest if reduce == "min" else -largest, dtype)


def counts(table: jax.Array, ids: jax.Array, plan: Plan) -> jax.Array:
    """How many lookups name each place, shaped to broadcast against the table."""
    zeros = sharding.full_like(table, 0, jnp.int32, Layout(table.shape, ids.shape, plan.axis).slots_shape)
    # Counting is bookkeeping, so the lack of a kernel for it is no error.
    plan = dataclasses.replace(plan, backend="xla" if plan.backend == "xla" else "auto")
    return pair.sum_onto_zeros(zeros, ids, sharding.full_like(ids[..., 0], 1, jnp.int32), plan)


def _mean(table: jax.Array, ids: jax.Array, values: jax.Array, plan: Plan, include_self: bool) -> jax.Array:
    def add_up(start: jax.Array, terms: jax.Array) -> jax.Array:
        return (pair.scatter if include_self else pair.sum_onto_zeros)(start, ids, terms, plan)

    hits = counts(table, ids, plan)
    divisors = jnp.maximum(hits + int(include_self), 1)
    if jnp.issubdtype(table.dtype, jnp.integer):
        means = _floored_mean(add_up, table, values, divisors, Layout(table.shape, ids.shape, plan.axis))
    else:
        wide = accumulator(table.dtype)
        means = add_up(table.astype(wide), values) / divisors.astype(wide)
    return sharding.select(hits == 0, table, means.astype(table.dtype))


def _floored_mean(
    add_up: Operation, table: jax.Array, values: jax.Array, divisors: jax.Array, layout: Layout
) -> jax.Array:
    """Long division, by digits so short that no sum of them overflows. There may be no wider integer."""
    wide = np.dtype(np.int32) if table.dtype.itemsize < 4 else table.dtype
    most_terms = math.prod(layout.lookups_shape) + 1 if layout.is_static else 2**31
    digit_bits = max(jnp.iinfo(wide).bits - 2 - most_terms.bit_length(), _MIN_DIGIT_BITS)
    top, *lower_shifts = reversed(range(0, jnp.iinfo(table.dtype).bits, digit_bits))
    table, values, divisors = (x.astype(wide) for x in (table, values, divisors))
    means, remainders = jnp.divmod(add_up(table >> top, values >> top), divisors)
    for shift in lower_shifts:
        sums = add_up(*((x >> shift) & np.array(2**digit_bits - 1, wide) for x in (table, values)))
        digits, remainders = jnp.divmod((remainders << digit_bits) + sums, divisors)
        means = (means << digit_bits) + digits
    return means


@partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _extreme(
    table: jax.Array, ids: jax.Array, values: jax.Array, takes_part: jax.Array, plan: Plan, reduce: Any
) -> jax.Array:
    return pair.scatter(table, ids, values, plan, reduce)


@_extreme.defjvp
def _extreme_jvp(plan: Plan, reduce: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The mean tangent of all that tie for the extreme. A NaN is the extreme wherever it occurs."""
    (table, ids, values, takes_part), (table_dot, _, values_dot, _) = primals, tangents
    result = _extreme(table, ids, values, takes_part, plan, reduce)
    extremes = sharding.reshard_like(pair.gather(result, ids, plan), values)
    table_ties = ((table == result) | jnp.isnan(table)) & takes_part
    value_ties = (values == extremes) | jnp.isnan(values)
    wide = accumulator(table.dtype)
    ties = pair.scatter(table_ties.astype(wide), ids, value_ties.astype(values.dtype), plan)
    table_dot = jnp.where(table_ties, table_dot.astype(wide), 0)
    sums = pair.scatter(table_dot, ids, jnp.where(value_ties, values_dot, 0), plan)
    return result, (sums / jnp.maximum(ties, 1)).astype(table.dtype)


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def _product(table: jax.Array, ids: jax.Array, values: jax.Array, plan: Plan) -> jax.Array:
    return pair.scatter(table, ids, values, plan, "prod")


@_product.defjvp
def _product_jvp(plan: Plan, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (table, ids, values), (table_dot, _, values_dot) = primals, tangents
    by_scan = partial(_product_by_scan, ids, plan)
    return _product(table, ids, values, plan), jax.jvp(by_scan, (table, values), (table_dot, values_dot))[1]


def _product_by_scan(ids: jax.Array, plan: Plan, table: jax.Array, values: jax.Array) -> jax.Array:
    """The product by multiplication alone. Unlike `product / factor`, its derivatives survive zeros."""
    layout, axis = Layout(table.shape, ids.shape, plan.axis), plan.axis
    ids, values = (merge_lookup_axes(sharding.whole(x), layout) for x in (ids, values))
    runs = sort_into_runs(count_from_start(ids, layout.sizes, plan), axis)
    plan = dataclasses.replace(plan, wrap_negative=False, in_bounds=False)
    is_kept = in_range(runs.ids, layout.sizes, plan)
    wide = accumulator(table.dtype)
    factors = sharding.select(is_kept, pair.gather(values, runs.order[..., None], plan).astype(wide), 1)
    totals = jnp.where(runs.is_last, scan_runs(jnp.multiply, 1, factors, runs, axis), 1)
    ids = jnp.where(runs.is_last[..., None], runs.ids, -1)
    products = pair.gather(table, ids, plan).astype(wide) * totals
    return pair.scatter(table, ids, products.astype(table.dtype), plan, "set")
