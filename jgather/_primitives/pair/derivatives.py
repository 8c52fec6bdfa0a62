"""Forward and reverse derivatives of the pair, written with the pair, so that they nest to any order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jgather._backends.problem import Combine
from jgather._base import sharding
from jgather._base.canonical import Layout, Plan, in_range, positions
from jgather._base.dtypes import accumulator
from jgather._primitives.pair.primitives import (
    gather,
    gather_p,
    last_of_equals,
    scatter,
    scatter_p,
    sum_onto_zeros,
)


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def _type(operand: Any) -> Any:
    return operand.aval if ad.is_undefined_primal(operand) else jax.typeof(operand)


def _cotangent_type(operand: Any, cotangent: jax.Array) -> Any:
    """`linear_transpose` hides the dtype of an integer operand as float0."""
    is_hidden = operand.aval.dtype == jax.dtypes.float0
    return operand.aval.update(dtype=cotangent.dtype) if is_hidden else operand.aval


def _gather_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, plan: Plan) -> tuple[Any, Any]:
    (table, ids, fill), (table_dot, _, fill_dot) = primals, tangents
    values = gather(table, ids, plan, fill)
    if not _is_zero(table_dot):
        return values, gather(table_dot, ids, plan, None if _is_zero(fill_dot) else fill_dot)
    sizes = Layout(table.shape, ids.shape, plan.axis).sizes
    # Broadcast in the accumulator's dtype, because the transpose of a broadcast is a sum.
    spread = jnp.broadcast_to(fill_dot.astype(accumulator(fill.dtype)), values.shape)
    spread = sharding.reshard_like(spread, values).astype(fill.dtype)
    return values, sharding.select(~in_range(ids, sizes, plan), spread, 0)


def _gather_transpose(cotangent: Any, table: Any, ids: jax.Array, fill: Any, *, plan: Plan) -> list[Any]:
    if _is_zero(cotangent):
        return [None, None, None]
    table_bar = fill_bar = None
    if ad.is_undefined_primal(table):
        like = _cotangent_type(table, cotangent)
        table_bar = sum_onto_zeros(like, ids, cotangent, replace(plan, purpose="gradient"))
    if ad.is_undefined_primal(fill):
        shape, dtype = fill.aval.shape, cotangent.dtype
        was_read = in_range(ids, Layout(_type(table).shape, ids.shape, plan.axis).sizes, plan)
        filled = sharding.select(~was_read, cotangent.astype(accumulator(dtype)), 0)
        axes = [axis for axis in range(filled.ndim) if not shape or shape[axis] == 1]
        fill_bar = sharding.reshard_like(filled.sum(axes, keepdims=bool(shape)).astype(dtype), fill.aval)
    return [table_bar, None, fill_bar]


def _scatter_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, plan: Plan, combine: Combine, onto_zeros: bool
) -> tuple[Any, Any]:
    if combine not in ("sum", "set"):
        raise NotImplementedError(f"a {combine} scatter is not linear: use jgather._operators.reductions")
    (table, ids, values), (table_dot, _, values_dot) = primals, tangents
    result = scatter(table, ids, values, plan, combine, onto_zeros)
    if combine == "sum" and _is_zero(values_dot):
        return result, table_dot
    onto_zeros = combine == "sum" and _is_zero(table_dot)
    table_dot, values_dot = ad.instantiate_zeros(table_dot), ad.instantiate_zeros(values_dot)
    return result, scatter(table_dot, ids, values_dot, plan, combine, onto_zeros)


def _scatter_transpose(
    cotangent: Any, table: Any, ids: jax.Array, values: Any, *, plan: Plan, combine: Combine, onto_zeros: bool
) -> list[Any]:
    if _is_zero(cotangent):
        return [None, None, None]
    table_bar = values_bar = None
    if ad.is_undefined_primal(table):
        table_bar = cotangent
        if combine == "set":
            zeros = sharding.full_like(_type(values), 0, cotangent.dtype)
            table_bar = scatter(cotangent, ids, zeros, replace(plan, repeats="equal"), "set")
    if ad.is_undefined_primal(values):
        values_bar = gather(cotangent, ids, plan).astype(_cotangent_type(values, cotangent).dtype)
        if combine == "set":
            order = positions(Layout(cotangent.shape, ids.shape, plan.axis))
            values_bar = sharding.select(last_of_equals(cotangent, ids, plan) == order, values_bar, 0)
        values_bar = sharding.reshard_like(values_bar, values.aval)
    return [table_bar, None, values_bar]


ad.primitive_jvps[gather_p] = _gather_jvp
ad.primitive_jvps[scatter_p] = _scatter_jvp
ad.primitive_transposes[gather_p] = _gather_transpose
ad.primitive_transposes[scatter_p] = _scatter_transpose
