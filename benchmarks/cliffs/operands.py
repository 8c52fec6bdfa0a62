"""The random arrays of a recipe."""

import jax.numpy as jnp
import numpy as np

from benchmarks.cliffs.recipes import SKEWS, Recipe
from benchmarks.workloads import Shape

Arrays = dict[str, np.ndarray]
Operands = tuple[np.ndarray, Arrays, Arrays]  # The table, then each call's values and ids on a leading axis.


def make(recipe: Recipe) -> Operands:
    rng = np.random.default_rng([recipe.seed, 1])

    def numbers(shape: Shape) -> np.ndarray:
        if recipe.reduce == "prod":  # Any number of these has a finite product.
            return (2 * rng.integers(2, size=shape, dtype=np.int8) - 1).astype(jnp.dtype(recipe.dtype))
        spread = 200 if recipe.dtype == "int32" else 2
        return (spread * (rng.random(shape, np.float32) - 0.5)).astype(jnp.dtype(recipe.dtype))

    table_shape, value_shapes = _shapes(recipe)
    values = {name: numbers((recipe.calls, *shape)) for name, shape in value_shapes.items()}
    return numbers(table_shape), values, {name: x.astype(np.int32) for name, x in _ids(recipe, rng).items()}


def _shapes(recipe: Recipe) -> tuple[Shape, dict[str, Shape]]:
    """Of the table, and of one call's other values."""
    heads = (recipe.heads,) if recipe.heads > 1 else ()
    row = (*heads, recipe.width // recipe.heads)
    table, looked_up = (recipe.rows, *row), (recipe.lookups, *row)
    if recipe.form == "columns":
        table, looked_up = table[::-1], looked_up[::-1]
    elif recipe.form == "pairs":
        table = (*_grid(recipe), *row)
    if recipe.operator == "segment":
        return looked_up if recipe.width > 1 else looked_up[:1], {}
    if recipe.operator == "scatter":
        return table, {"updates": looked_up}
    if recipe.form == "two tables":
        return table, {"other": (min(recipe.rows, recipe.lookups), *row)}
    return table, {"weights": (*_ids_shape(recipe), *heads)} if recipe.weighted else {}


def _grid(recipe: Recipe) -> tuple[int, int]:
    """Two axes with at least as many cells as the table has rows."""
    columns = round(recipe.rows**0.5)
    return -(-recipe.rows // columns), columns


def _ids_shape(recipe: Recipe) -> Shape:
    if recipe.form in ("last axis", "padded", "broadcast"):
        return recipe.lookups // recipe.bag, recipe.bag
    return (recipe.lookups, recipe.width) if recipe.form == "elements" else (recipe.lookups,)


def _ids(recipe: Recipe, rng: np.random.Generator) -> Arrays:
    shape, bags = (recipe.calls, *_ids_shape(recipe)), recipe.lookups // recipe.bag
    if recipe.skew == "distinct":
        ids = np.stack([rng.choice(recipe.rows, recipe.lookups, replace=False) for _ in range(recipe.calls)])
        if recipe.form == "elements":
            ids = (ids[..., None] + rng.integers(recipe.rows, size=recipe.width)) % recipe.rows
    else:
        ids = SKEWS[recipe.skew](rng, recipe.rows, np.prod(shape)).reshape(shape)

    if recipe.form == "pairs":
        return {"ids": np.stack(np.unravel_index(ids, _grid(recipe)), -1)}
    if recipe.form == "padded":
        lengths = rng.integers(1, recipe.bag + 1, (*shape[:-1], 1))
        return {"ids": np.where(np.arange(recipe.bag) < lengths, ids, -1)}
    if recipe.operator == "gather_dot":
        rows = min(recipe.rows, recipe.lookups) if recipe.form == "two tables" else recipe.rows
        others = rng.integers(rows, size=(*shape[:-1], 1) if recipe.form == "broadcast" else shape)
        return {"ids": ids, "other_ids": others}
    if recipe.form in ("offsets", "segment_ids", "sorted segment_ids"):
        segments = rng.integers(bags, size=shape)
        if recipe.form == "segment_ids":
            return {"ids": ids, "segment_ids": segments}
        segments.sort()
        offsets = np.stack([np.searchsorted(call, np.arange(bags)) for call in segments])
        return {"ids": ids, "segment_ids": segments, "offsets": offsets}
    return {"ids": ids}
