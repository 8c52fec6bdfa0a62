"""One call of each operator, as a user of plain JAX writes it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.cliffs.recipes import Recipe


def gather(recipe: Recipe, table: Array, ids: Array) -> Array:
    if recipe.form == "elements":
        return jnp.take_along_axis(table, ids, axis=0)
    return table[_key(recipe, ids)]


def scatter(recipe: Recipe, table: Array, ids: Array, updates: Array) -> Array:
    key = _key(recipe, ids)
    if not recipe.include_self:
        table = table.at[key].set(_identity(recipe.reduce, table.dtype))
    if recipe.reduce != "mean":
        method = {"sum": "add", "prod": "multiply"}.get(recipe.reduce, recipe.reduce)
        return getattr(table.at[key], method)(updates)
    shapes = {"elements": table.shape, "columns": (1, recipe.rows)}
    counts = (
        jnp.full(shapes.get(recipe.form, (*table.shape[:-1], 1)), int(recipe.include_self)).at[key].add(1)
    )
    return table.at[key].add(updates) / jnp.maximum(counts, 1).astype(table.dtype)


def gather_reduce(
    recipe: Recipe,
    table: Array,
    ids: Array,
    weights: Any = None,
    segment_ids: Any = None,
    offsets: Any = None,
) -> Array:
    """Plain JAX has no use for offsets, so it is given the segment ids that they stand for."""
    rows = table[ids] if weights is None else table[ids] * weights[..., None]
    if segment_ids is not None:
        result = _segments(recipe.reduce, rows, segment_ids, recipe.lookups // recipe.bag)
        if recipe.reduce in ("sum", "mean"):
            return result
        return jnp.where(result == _identity(recipe.reduce, table.dtype), 0, result)
    if recipe.form == "last axis":
        return getattr(jnp, recipe.reduce)(rows, axis=1)
    is_kept = jnp.expand_dims(ids >= 0, range(2, rows.ndim))
    rows = jnp.where(is_kept, rows, _identity(recipe.reduce, table.dtype))
    if recipe.reduce == "mean":
        return rows.sum(1) / is_kept.sum(1).astype(table.dtype)
    return getattr(jnp, recipe.reduce)(rows, axis=1)


def gather_dot(recipe: Recipe, table: Array, ids: Array, other_ids: Array, other: Any = None) -> Array:
    return (table[ids] * (table if other is None else other)[other_ids]).sum(-1)


def segment(recipe: Recipe, data: Array, ids: Array) -> Array:
    return _segments(recipe.reduce, data, ids, recipe.rows)


def _segments(reduce: str, data: Array, ids: Array, count: int) -> Array:
    if reduce == "mean":
        sizes = jnp.maximum(jnp.bincount(ids, length=count), 1).astype(data.dtype)
        return jax.ops.segment_sum(data, ids, count) / jnp.expand_dims(sizes, range(1, data.ndim))
    if reduce not in ("softmax", "logsumexp"):
        return getattr(jax.ops, f"segment_{reduce}")(data, ids, count)
    peaks = jax.ops.segment_max(jax.lax.stop_gradient(data), ids, count)
    powers = jnp.exp(data - peaks[ids])
    totals = jax.ops.segment_sum(powers, ids, count)
    return powers / totals[ids] if reduce == "softmax" else jnp.log(totals) + peaks


def _key(recipe: Recipe, ids: Array) -> Any:
    if recipe.form == "pairs":
        return ids[:, 0], ids[:, 1]
    if recipe.form == "elements":
        return ids, jnp.arange(recipe.width)
    return (slice(None), ids) if recipe.form == "columns" else ids


def _identity(reduce: str, dtype: Any) -> float:
    lowest, highest = (
        (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if dtype == "int32" else (-jnp.inf, jnp.inf)
    )
    return {"max": lowest, "min": highest, "prod": 1}.get(reduce, 0)
