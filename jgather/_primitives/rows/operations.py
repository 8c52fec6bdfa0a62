"""What can be done with `Slots`. Each function keeps the two descriptions of their values equal."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgather._base import ordering
from jgather._base.canonical import Plan
from jgather._base.dtypes import accumulator
from jgather._base.rows import Grouping, Operation, Recipe, RowCall, Slots, TableShape, Terms
from jgather._base.rules import Decay, Direction
from jgather._base.sharding import mesh_of, varying_axes
from jgather._primitives.rows import plain, primitives


def sum_by_row(ids: jax.Array, terms: Terms, table: TableShape, plan: Plan) -> Slots:
    """Each of `ids` is a row, or `table.rows` for none. There is room for every row that they could name."""
    if not ids.size or not table.rows:
        return Slots(table, plan, ids[:0], jnp.zeros((0, *table.row_shape), accumulator(terms.source.dtype)))
    distinct, groups = primitives.group(Grouping(ids, table.rows, plan))
    slots = Slots(table, plan, distinct, None, Recipe(groups, terms, is_grouped=True))
    return _with_values(slots, _run("sums", slots, lookup_ids=ids))


def settled(slots: Slots) -> Slots:
    """The same slots, with a recipe that no longer reads its source."""
    return replace(slots, recipe=Recipe(slots.ids, Terms(_run("used", slots)))) if slots.recipe else slots


def after(tables: Sequence[Slots], results: Any) -> list[Slots]:
    """The same slots, but they update no table until all of them and `results` have been computed."""
    may_await = ordering.may_await([slots.ids for slots in tables])
    awaited = [slots for slots in tables if slots.recipe and slots.values.size and may_await(slots.values)]
    others = list(filter(may_await, jax.tree.leaves(results)))
    if awaited:
        (zero,) = primitives.wait(lax.stop_gradient(primitives.Wait(awaited, others)))
    elif others:
        zero = ordering.zero_after(
            min((x.ids for x in tables), key=lambda x: len(varying_axes(x))), lax.stop_gradient(others)
        )
    else:
        return list(tables)
    is_live = zero == 0
    return [
        replace(x, ids=x.ids + zero, recipe=x.recipe and replace(x.recipe, is_live=is_live)) for x in tables
    ]


def scaled(slots: Slots, factor: jax.Array) -> Slots:
    """`factor` is in the dtype of the product. Spare slots stay zero, whatever it is."""
    recipe = slots.recipe if factor.dtype == slots.values.dtype and not factor.ndim else None
    if recipe and recipe.direction:
        recipe = replace(recipe, last_scale=recipe.last_scale * factor)
    elif recipe:
        recipe = replace(recipe, scale=recipe.scale * factor)
    values = plain.without_spares(slots, slots.values.astype(factor.dtype) * factor)
    return replace(slots, values=values, recipe=recipe)


def only_if(slots: Slots, flag: jax.Array) -> Slots:
    recipe = slots.recipe and replace(slots.recipe, is_live=slots.recipe.is_live & flag)
    ids, values = jnp.where(flag, slots.ids, slots.table.rows), jnp.where(flag, slots.values, 0)
    return replace(slots, ids=ids, values=values, recipe=recipe)


def directed(slots: Slots, direction: Direction) -> Slots:
    """`direction.of(values)`, with each slot's rows of the direction's state."""
    recipe = slots.recipe if slots.recipe and not slots.recipe.direction else _as_written(slots)
    slots = replace(slots, recipe=replace(recipe, direction=direction))
    return _with_values(slots, _run("directed", slots))


def stored_in(table: jax.Array, slots: Slots) -> Slots:
    """The same slots, with their rows of `table` for values."""
    stored = replace(slots, values=plain.read(table, slots), recipe=None)
    if not slots.ids.size or not table.size or mesh_of(table, slots.ids).explicit_axes:
        return stored
    rows = table.reshape(slots.table.rows, *slots.table.row_shape)
    return replace(stored, recipe=Recipe(slots.ids, Terms(rows, picks=slots.ids)))


def squares_by_slot(slots: Slots) -> jax.Array:
    return _run("squares", slots)


def is_finite(slots: Slots) -> jax.Array:
    return ~_run("flaws", slots).any()


def add(table: jax.Array, slots: Slots, seed: jax.Array | None = None) -> jax.Array:
    if slots.recipe is None and seed is None and slots.values.dtype == table.dtype:
        return plain.add_values(table, slots)
    return _run("add", slots, target=table, seed=seed)


def decay(state: jax.Array, slots: Slots, rule: Decay) -> jax.Array:
    return _run("decay", slots, target=state, decay=rule)


def _run(operation: Operation, slots: Slots, **operands: Any) -> jax.Array:
    call = RowCall(operation, replace(slots, recipe=slots.recipe or _as_written(slots)), **operands)
    return (primitives.run if _suits_kernels(call) else plain.run)(call)[0]


def _suits_kernels(call: RowCall) -> bool:
    """Whether the coefficients are real scalars, and the arithmetic is in float32."""
    recipe = call.slots.recipe
    assert recipe
    direction = recipe.direction and replace(recipe.direction, momentum=None, squares=None)
    coefficients = jax.tree.leaves((direction, call.decay))
    values = recipe.terms.source if call.slots.values is None else call.slots.values
    is_float32 = accumulator(values.dtype) == jnp.float32 and call.slots.ids.ndim == 1
    return is_float32 and all(jnp.ndim(x) == 0 and not jnp.iscomplexobj(x) for x in coefficients)


def _as_written(slots: Slots) -> Recipe:
    return Recipe(slots.ids, Terms(slots.values))


def _with_values(slots: Slots, values: jax.Array) -> Slots:
    """Outside a trace the values exist already, and a recipe's arrays could be donated before its use."""
    return replace(slots, values=values, recipe=slots.recipe if isinstance(values, jax.core.Tracer) else None)
