"""Puts a recipe's operator in its surroundings."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.cliffs.recipes import Recipe

Arrays = dict[str, Array]


def run(recipe: Recipe, library: ModuleType, table: Array, values: Arrays, ids: Arrays, rate: Any) -> Any:
    """The result or the table's gradient, then the other values' gradients. `library` is `plain` or `ours`.

    A recipe that donates its table gets the next one in first place.
    """
    call = partial(getattr(library, recipe.operator), recipe)
    if not recipe.gradient:
        return _over_calls(recipe, call, table, values | ids), {}

    def loss(table: Array, values: Arrays) -> Array:
        result = _finite(recipe, _over_calls(recipe, call, table, values | ids))
        return jnp.sum((result.astype(jnp.promote_types(result.dtype, "float32")) - 2) ** 2)

    gradient, others = jax.grad(loss, argnums=(0, 1))(table, values)
    return table - rate * gradient if recipe.donated else gradient, others


def _over_calls(recipe: Recipe, call: Callable[..., Array], table: Array, arguments: Arrays) -> Array:
    """Scatters follow one another into the table. Other calls all read it, and their results are added."""
    first = jax.tree.map(itemgetter(0), arguments)
    if recipe.calls == 1:
        return call(table, **first)

    def advance(so_far: Array, own: Arrays) -> tuple[Array, None]:
        is_scatter = recipe.operator == "scatter"
        return call(so_far, **own) if is_scatter else so_far + _finite(recipe, call(table, **own)), None

    so_far = table if recipe.operator == "scatter" else jnp.zeros_like(jax.eval_shape(call, table, **first))
    if recipe.surroundings == "scan":
        return jax.lax.scan(advance, so_far, arguments)[0]
    for number in range(recipe.calls):
        so_far, _ = advance(so_far, jax.tree.map(itemgetter(number), arguments))
    return so_far


def _finite(recipe: Recipe, x: Array) -> Array:
    """Clears the infinities of empty segments."""
    has_some = recipe.operator == "segment" and recipe.reduce in ("max", "min", "logsumexp")
    return jnp.where(jnp.isinf(x), 0, x) if has_some else x
