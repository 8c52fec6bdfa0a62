"""The two primitives and their types. Operands are in the form that `jgather._base.canonical` describes."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jgather._backends.problem import Combine
from jgather._backends.xla import scatters
from jgather._base import sharding
from jgather._base.canonical import Layout, Plan, assert_canonical, count_from_start, positions
from jgather._primitives.compiling import compiled_primitive

gather_p = compiled_primitive("jgather_gather")
scatter_p = compiled_primitive("jgather_scatter")


def gather(table: jax.Array, ids: jax.Array, plan: Plan, fill: jax.Array | None = None) -> jax.Array:
    """The values that `ids` name, and `fill` (zero by default) where they name none.

    Linear in `table` and `fill` together. `fill` is a scalar or has the values' rank. It is an operand,
    not a `where` around the call, whose transpose would make a masked copy of the cotangent.
    """
    fill = jnp.zeros((), table.dtype) if fill is None else fill
    return gather_p.bind(*_operands(table, ids, fill), plan=plan)


def scatter(
    table: jax.Array,
    ids: jax.Array,
    values: jax.Array,
    plan: Plan,
    combine: Combine = "sum",
    onto_zeros: bool = False,
) -> jax.Array:
    """The table with `values` combined into it. Only "sum" and "set" are linear and have derivatives.

    A float32 table may take a sum of narrower floats. `onto_zeros` promises that the table is zeros.
    """
    return scatter_p.bind(*_operands(table, ids, values), plan=plan, combine=combine, onto_zeros=onto_zeros)


def sum_onto_zeros(like: Any, ids: jax.Array, values: jax.Array, plan: Plan) -> jax.Array:
    """The transpose of `gather`, for a table with the shape, dtype and sharding of `like`."""
    return scatter(sharding.full_like(like, 0, like.dtype), ids, values, plan, onto_zeros=True)


def last_of_equals(table: jax.Array, ids: jax.Array, plan: Plan) -> jax.Array:
    """For each lookup, the number of the last one that names the same place. Meaningless for a bad id."""
    layout = Layout(table.shape, ids.shape, plan.axis)
    if (
        layout.is_static
        and not layout.is_empty
        and sharding.mesh_of(table, ids).empty
        and scatters.sorts(layout)
    ):
        return scatters.last_of_equals(count_from_start(ids, layout.sizes, plan), layout, may_regroup=True)
    plan = dataclasses.replace(plan, in_bounds=True, purpose="step")
    last = sharding.full_like(table, -1, jnp.int32, layout.slots_shape)
    return gather(scatter(last, ids, positions(layout), plan, "max"), ids, plan)


def values_spec(table: Any, ids: Any, layout: Layout) -> sharding.Spec:
    """How a gather's result is split: like the ids, and like the table where that does not clash."""
    spec = list(sharding.spec_of(ids)[:-1])
    table_spec, taken = sharding.spec_of(table), sharding.mesh_axes(spec)
    for table_axis, values_axis in layout.shared_axes:
        spec[values_axis] = spec[values_axis] or sharding.without(table_spec[table_axis], taken)
    return tuple(spec)


def _operands(table: jax.Array, ids: jax.Array, other: jax.Array) -> list[jax.Array]:
    # Resharding an array to its own split settles any `reduced` or `unreduced` mark on it.
    table, other = (sharding.reshard_like(x, x) for x in (table, other))
    return sharding.vary_together(table, ids, other)


def _result_type(table: Any, shape: Any, spec: sharding.Spec, *others: Any) -> Any:
    split = NamedSharding(sharding.mesh_of(table, *others), sharding.partition_spec(spec))
    return table.update(shape=shape, sharding=split, weak_type=False)


@gather_p.def_abstract_eval
def _gather_type(table: Any, ids: Any, fill: Any, *, plan: Plan) -> Any:
    layout = assert_canonical(table, ids, plan.axis)
    chex.assert_rank(fill, {0, len(layout.values_shape)})
    return _result_type(table, layout.values_shape, values_spec(table, ids, layout), ids, fill)


@scatter_p.def_abstract_eval
def _scatter_type(table: Any, ids: Any, values: Any, *, plan: Plan, **_: Any) -> Any:
    chex.assert_shape(values, assert_canonical(table, ids, plan.axis).values_shape)
    return _result_type(table, table.shape, sharding.spec_of(table), ids, values)
