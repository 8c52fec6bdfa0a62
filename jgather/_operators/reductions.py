"""Every scatter reduction and its derivatives, in the canonical form, built on the linear pair."""

import dataclasses
import math
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jgather._base import sharding
from jgather._base.canonical import Layout, Plan, count_from_start, in_range
from jgather._base.dtypes import Digit, accumulator, identity
from jgather._base.runs import merge_lookup_axes, scan_runs, sort_into_runs
from jgather._base.straight_through import with_derivative_of
from jgather._operators.means import bits_to_count, digits_dtype, floored_mean
from jgather._primitives import pair

Reduce = Literal["sum", "set", "prod", "max", "min", "mean"]

_ROWS_PER_RARE_LOOKUP = 8
_ELEMENTS_TO_NUMBER_A_LOOKUP = 64  # Finding its equals costs as much as a pass over this many.


def reduce_into(
    table: jax.Array, ids: jax.Array, values: jax.Array, plan: Plan, reduce: Reduce, include_self: bool
) -> jax.Array:
    layout = Layout(table.shape, ids.shape, plan.axis)
    if layout.is_empty or reduce == "set":
        return pair.scatter(table, ids, values, plan, "set")
    if reduce == "mean" and NamedRows.pay(table, ids, plan):
        named = NamedRows(table, ids, plan)
        means = _mean(named.read(table), named.ids, named.in_one_axis(values), named.plan, include_self)
        return named.write(table, means)
    if reduce == "mean":
        return _mean(table, ids, values, plan, include_self)
    takes_part = jnp.asarray(True)
    if not include_self:
        takes_part, neutral = counts(table, ids, plan) == 0, identity(reduce, table.dtype)
        # For single numbers, a count takes as many steps as the stores, and repeats must wait for each other.
        if has_few_lookups(layout, passes=2) or layout.slots_shape == table.shape:
            neutrals = sharding.full_like(values, neutral, table.dtype)
            table = pair.scatter(table, ids, neutrals, dataclasses.replace(plan, repeats="equal"), "set")
        else:
            table = sharding.select(takes_part, table, neutral)
    return combine_into(table, ids, values, takes_part, plan, reduce)


def combine_into(
    table: jax.Array, ids: jax.Array, values: jax.Array, takes_part: jax.Array | None, plan: Plan, reduce: Any
) -> jax.Array:
    """A differentiable sum, product or extreme.

    The table holds the identity where it takes no part, and None says that it takes none anywhere.
    """
    if Layout(table.shape, ids.shape, plan.axis).is_empty:
        return table
    if reduce == "sum" or not jnp.issubdtype(table.dtype, jnp.inexact):
        return pair.scatter(table, ids, values, plan, reduce)
    if reduce == "prod":
        return _product(table, ids, values, plan)
    return _extreme(table, ids, values, takes_part, plan, reduce)


def has_few_lookups(layout: Layout, overhead: int = 0, passes: int = _ROWS_PER_RARE_LOOKUP) -> bool:
    """Whether more `passes` over the updates, and `overhead` elements for each, beat one over the table."""
    lookups, rows = math.prod(layout.lookups_shape), math.prod(layout.sizes)
    width = math.prod(layout.table_shape[axis] for axis, _ in layout.window_axes)
    return layout.is_static and lookups * (passes * width + overhead) <= rows * width


def counts(table: jax.Array, ids: jax.Array, plan: Plan) -> jax.Array:
    """How many lookups name each place, shaped to broadcast against the table."""
    zeros, ones = _zeros_and_ones(table, ids, plan)
    return pair.sum_onto_zeros(zeros, ids, ones, plan.for_bookkeeping())


def repeats(table: jax.Array, ids: jax.Array, plan: Plan) -> jax.Array:
    """For each lookup, how many name its place, itself included. A bad id has 0."""
    zeros, ones = _zeros_and_ones(table, ids, plan)
    return _sums_of_equals(zeros, ids, ones, plan.for_bookkeeping())


def _zeros_and_ones(table: jax.Array, ids: jax.Array, plan: Plan) -> tuple[jax.Array, jax.Array]:
    """For each place, and for each lookup."""
    slots = Layout(table.shape, ids.shape, plan.axis).slots_shape
    return sharding.full_like(table, 0, jnp.int32, slots), sharding.full_like(ids[..., 0], 1, jnp.int32)


def _sums_of_equals(zeros: jax.Array, ids: jax.Array, values: jax.Array, plan: Plan) -> jax.Array:
    """For each lookup, the sum of the values of all that name its place."""
    shape = values.shape
    if NamedRows.pay(zeros, ids, plan):
        named = NamedRows(zeros, ids, plan)
        ids, values, plan = named.ids, named.in_one_axis(values), named.plan
        zeros = sharding.full_like(values, 0, zeros.dtype)
    return pair.gather(pair.sum_onto_zeros(zeros, ids, values, plan), ids, plan).reshape(shape)


def _mean(table: jax.Array, ids: jax.Array, values: jax.Array, plan: Plan, include_self: bool) -> jax.Array:
    def add_up(start: jax.Array, terms: jax.Array) -> jax.Array:
        scatter = pair.scatter if include_self else pair.sum_onto_zeros
        return scatter(start, ids, terms, dataclasses.replace(plan, purpose="step"))

    hits = counts(table, ids, plan)
    divisors = jnp.maximum(hits + int(include_self), 1)
    if jnp.issubdtype(table.dtype, jnp.integer):
        wide, lookups = digits_dtype(table.dtype), Layout(table.shape, ids.shape, plan.axis).lookups_shape

        def add_digits(digit: Digit) -> jax.Array:
            return add_up(digit.of(table.astype(wide)), digit.of(values.astype(wide)))

        count_bits = bits_to_count(plan.operator, math.prod(lookups) + 1, table.dtype)
        means = floored_mean(add_digits, divisors, table.dtype, count_bits)
    else:
        wide = accumulator(table.dtype)
        sums = add_up(table.astype(wide), values)
        means = sums / divisors.astype(wide)
        if include_self:
            # A division by 1 flushes a subnormal number, which a widened float16 never is. The sums equal the
            # table where nothing was added, and using them lets XLA overwrite it.
            if table.dtype != jnp.float16:
                means = with_derivative_of(means, sharding.select(hits == 0, sums, means))
            return means.astype(table.dtype)
    return sharding.select(hits == 0, table, means.astype(table.dtype))


class NamedRows:
    """A small table with a row for each lookup, in which time and memory follow the updates.

    Lookups that name one place meet in the row of the last, which is the one that `write` keeps.
    """

    def __init__(self, table: jax.Array, ids: jax.Array, plan: Plan) -> None:
        self._layout, self._plan = Layout(table.shape, ids.shape, plan.axis), plan
        self._ids = ids = self.in_one_axis(ids)
        last = sharding.reshard_like(pair.last_of_equals(table, ids, plan), ids[..., 0])
        self.ids = sharding.select(in_range(ids, self._layout.sizes, plan), last, -1)[..., None]
        self.plan = dataclasses.replace(plan, wrap_negative=False, in_bounds=False)

    @staticmethod
    def pay(table: jax.Array, ids: jax.Array, plan: Plan, passes: int = 1) -> bool:
        """For work that would otherwise take so many `passes` over the table."""
        layout = Layout(table.shape, ids.shape, plan.axis)
        return has_few_lookups(
            layout, _ELEMENTS_TO_NUMBER_A_LOOKUP // passes, _ROWS_PER_RARE_LOOKUP // passes
        )

    def in_one_axis(self, values: jax.Array) -> jax.Array:
        return merge_lookup_axes(sharding.unshard(values, self._layout.lookup_axes), self._layout)

    def read(self, table: jax.Array) -> jax.Array:
        return pair.gather(table, self._ids, self._plan)

    def write(self, table: jax.Array, rows: jax.Array) -> jax.Array:
        return pair.scatter(table, self._ids, rows, self._plan, "set")


@partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _extreme(
    table: jax.Array, ids: jax.Array, values: jax.Array, takes_part: jax.Array | None, plan: Plan, reduce: Any
) -> jax.Array:
    return pair.scatter(table, ids, values, plan, reduce)


@_extreme.defjvp
def _extreme_jvp(plan: Plan, reduce: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (table, ids, values, takes_part), (table_dot, _, values_dot, _) = primals, tangents
    result = _extreme(table, ids, values, takes_part, plan, reduce)
    if takes_part is None:
        return result, _mean_of_tied_values(result, values, values_dot, ids, plan)
    if not NamedRows.pay(table, ids, plan, passes=2):
        return result, _mean_of_ties(result, (table, table_dot), (values, values_dot), ids, takes_part, plan)
    named = NamedRows(table, ids, plan)
    rows, updates = map(named.read, (table, table_dot)), map(named.in_one_axis, (values, values_dot))
    takes_part = jnp.asarray(False) if takes_part.ndim else takes_part  # A mask excludes the named rows.
    rows_dot = _mean_of_ties(named.read(result), rows, updates, named.ids, takes_part, named.plan)
    return result, named.write(table_dot, rows_dot)


def _mean_of_ties(
    result: jax.Array,
    table_and_tangent: Iterable[jax.Array],
    values_and_tangent: Iterable[jax.Array],
    ids: jax.Array,
    takes_part: jax.Array,
    plan: Plan,
) -> jax.Array:
    """The mean tangent of all that tie for the extreme."""
    (table, table_dot), (values, values_dot) = table_and_tangent, values_and_tangent
    table_ties = ((table == result) | jnp.isnan(table)) & takes_part
    value_ties = _are_tied(result, values, ids, plan)
    wide = accumulator(table.dtype)
    own_ties = jnp.where(table_ties, jnp.ones((), wide), 0)  # XLA casts rows of some widths ten times slower.
    ties = pair.scatter(own_ties, ids, value_ties.astype(values.dtype), plan)
    table_dot = jnp.where(table_ties, table_dot.astype(wide), 0)
    sums = pair.scatter(table_dot, ids, jnp.where(value_ties, values_dot, 0), plan)
    return (sums / jnp.maximum(ties, 1)).astype(table.dtype)


def _mean_of_tied_values(
    result: jax.Array, values: jax.Array, values_dot: jax.Array, ids: jax.Array, plan: Plan
) -> jax.Array:
    """The same without a table. It divides the values or their sums, whichever are fewer."""
    are_tied = _are_tied(result, values, ids, plan)
    ones, terms = are_tied.astype(values.dtype), jnp.where(are_tied, values_dot, 0)
    zeros = sharding.full_like(result, 0, accumulator(result.dtype))
    step = dataclasses.replace(plan, purpose="step")
    if not has_few_lookups(Layout(result.shape, ids.shape, plan.axis), passes=1):
        ties, sums = (pair.sum_onto_zeros(zeros, ids, x, step) for x in (ones, terms))
        return (sums / jnp.maximum(ties, 1)).astype(result.dtype)
    ties = sharding.reshard_like(_sums_of_equals(zeros, ids, ones, step), values)
    shares = terms.astype(ties.dtype) / jnp.maximum(ties, 1)
    return pair.sum_onto_zeros(zeros, ids, shares, step).astype(result.dtype)


def _are_tied(result: jax.Array, values: jax.Array, ids: jax.Array, plan: Plan) -> jax.Array:
    """A NaN is the extreme wherever it occurs."""
    return (values == sharding.reshard_like(pair.gather(result, ids, plan), values)) | jnp.isnan(values)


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
    totals = jnp.where(runs.is_last, scan_runs(jnp.multiply, 1, factors, runs.is_first, axis), 1)
    ids = jnp.where(runs.is_last[..., None], runs.ids, -1)
    products = pair.gather(table, ids, plan).astype(wide) * totals
    return pair.scatter(table, ids, products.astype(table.dtype), plan, "set")
