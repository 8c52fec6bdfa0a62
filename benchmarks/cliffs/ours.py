"""One call of each operator in jgather, with no option that the meaning does not need."""

from typing import Any

from jax import Array

import jgather
from benchmarks.cliffs.recipes import Recipe


def gather(recipe: Recipe, table: Array, ids: Array) -> Array:
    if recipe.form == "columns":
        return jgather.gather(table, ids, axis=1)
    functions = {"rows": jgather.gather, "elements": jgather.gather_elements, "pairs": jgather.gather_nd}
    return functions[recipe.form](table, ids)


def scatter(recipe: Recipe, table: Array, ids: Array, updates: Array) -> Array:
    options = {"reduce": recipe.reduce, "include_self": recipe.include_self}
    if recipe.form == "columns":
        return jgather.scatter(table, ids, updates, axis=1, **options)
    functions = {"rows": jgather.scatter, "elements": jgather.scatter_elements, "pairs": jgather.scatter_nd}
    return functions[recipe.form](table, ids, updates, **options)


def gather_reduce(
    recipe: Recipe,
    table: Array,
    ids: Array,
    weights: Any = None,
    segment_ids: Any = None,
    offsets: Any = None,
) -> Array:
    grouping = {"last axis": {}, "padded": {"padding_index": -1}, "offsets": {"offsets": offsets}}.get(
        recipe.form, {"segment_ids": segment_ids, "num_segments": recipe.lookups // recipe.bag}
    )
    return jgather.gather_reduce(table, ids, weights=weights, reduce=recipe.reduce, **grouping)


def gather_dot(recipe: Recipe, table: Array, ids: Array, other_ids: Array, other: Any = None) -> Array:
    return jgather.gather_dot(table, ids, table if other is None else other, other_ids)


def segment(recipe: Recipe, data: Array, ids: Array) -> Array:
    return getattr(jgather, f"segment_{recipe.reduce}")(data, ids, recipe.rows)
