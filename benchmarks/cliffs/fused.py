"""Random programs in plain JAX, to be run with and without `fuse`.

Each reads a table, which may be derived from a parameter, does a few steps on the rows, and reduces them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Tree = dict[str, Array]

TURNS = 4  # Of a loop.
_MOST_LOOKED_UP, _LARGEST_TABLE = 2**21, 2**23  # Elements.


def _pad(x: Array, _: Tree) -> Array:
    return jnp.pad(x, ((1, 0), (0, 0)))


TABLES: dict[str, Callable[[Array, Tree], Array]] = {
    "parameter": lambda x, _: x,
    "doubled": lambda x, _: x * 2,
    "scaled": lambda x, own: x * own["scales"],
    "padded": _pad,
    "squashed": lambda x, _: jnp.tanh(x),
    "cast": lambda x, _: x if x.dtype == np.float64 else x.astype(jnp.bfloat16),  # Not in the reference.
}
# Each takes the rows, a second lookup, the dense parameters and the batch.
STEPS: dict[str, Callable[[Array, Array, Tree, Tree], Array]] = {
    "weights": lambda y, _, own, batch: y * own["weights"][:, None].astype(y.dtype),
    "mask": lambda y, _, own, batch: jnp.where(batch["mask"][:, None], y, 0),
    "tanh": lambda y, *_: jnp.tanh(y),
    "difference": lambda y, z, *_: y - z,
    "product": lambda y, z, *_: y * z,
    "features": lambda y, _, own, batch: y * batch["features"].astype(y.dtype),
    "dense": lambda y, _, own, batch: jax.nn.silu(y @ own["matrix"].astype(y.dtype)),
    "pair layer": lambda y, z, own, batch: jnp.concatenate([y, z], 1) @ own["pair matrix"].astype(y.dtype),
    "normalise": lambda y, *_: y * lax.rsqrt(1 + (y**2).sum(1, keepdims=True)),
    "sorted": lambda y, _, own, batch: y * jnp.sort(y[:, :2].sum(1))[:, None],
}
ENDS = ("bag sum", "bag max", "segment sum", "segment max", "outer sum", "dot", "total", "stored")
GOALS = ("value", "gradient", "descent", "update")


@dataclass(frozen=True)
class Recipe:
    seed: int
    rows: int
    width: int
    lookups: int
    bag: int
    dtype: str
    is_sorted: bool
    table: str
    steps: tuple[str, ...]
    end: str
    goal: str  # "descent" and "update" donate the table. "update" adds the rows to it with `.at[].add`.
    loops: bool
    is_inside: bool  # Whether `fuse` is inside the gradient.

    @property
    def donates(self) -> bool:
        return self.goal in ("descent", "update")

    def describe(self) -> str:
        ids = f"{self.lookups} {'sorted ' * self.is_sorted}lookups"
        middle = ", ".join((*self.steps, *[self.end] * (self.goal != "update")))
        around = f"{self.goal}{' in a loop' * self.loops}{', fuse inside' * self.is_inside}"
        return f"{ids} in a {self.table} {self.dtype} table of {self.rows} x {self.width}; {middle}; {around}"


def draw(seed: int) -> Recipe:
    rng = np.random.default_rng([seed, 1])

    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def one_of(choices: Any) -> Any:
        return list(choices)[rng.integers(len(choices))]

    width, bag, goal = one_of((1, 2, 3, 4, 8, 16, 32, 64, 128, 256)), one_of((2, 8, 32)), one_of(GOALS)
    return Recipe(
        seed,
        rows=between(50, min(500_000, _LARGEST_TABLE // width)),
        width=width,
        lookups=between(1024, min(500_000, _MOST_LOOKED_UP // width)) // bag * bag,
        bag=bag,
        dtype="bfloat16" if rng.random() < 0.1 else "float32",
        is_sorted=bool(rng.random() < 0.3),
        table="parameter" if rng.random() < 0.5 else one_of(TABLES),
        steps=tuple(one_of(STEPS) for _ in range(rng.integers(4))),
        end=one_of(ENDS),
        goal=goal,
        loops=bool(rng.random() < 0.3),
        is_inside=goal in ("gradient", "descent") and bool(rng.random() < 0.3),
    )


def arguments(recipe: Recipe) -> tuple[np.ndarray, dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The table, the other parameters, and a batch for each turn."""
    rng, width, lookups = np.random.default_rng(recipe.seed), recipe.width, recipe.lookups
    turns = TURNS if recipe.loops else 1

    def normal(*shape: int, std: float = 1.0) -> np.ndarray:
        return (rng.standard_normal(shape, np.float32) * std).astype(jnp.dtype(recipe.dtype))

    first, second, segments = rng.integers(recipe.rows, size=(3, turns, lookups), dtype=np.int32)
    dense = {
        "scales": normal(recipe.rows, 1),
        "weights": normal(lookups),
        "matrix": normal(width, width, std=width**-0.5),
        "pair matrix": normal(2 * width, width, std=width**-0.5),
    }
    batch = {
        "first": first,
        "second": second,
        "segments": np.sort(segments) if recipe.is_sorted else segments,
        "mask": rng.random((turns, lookups)) < 0.8,
        "features": normal(turns, lookups, width if "features" in recipe.steps else 1),
        "factors": normal(turns, lookups, 3),
    }
    needs = {"scales": recipe.table == "scaled", "weights": "weights" in recipe.steps}
    needs |= {"matrix": "dense" in recipe.steps, "pair matrix": "pair layer" in recipe.steps}
    return normal(recipe.rows, width, std=0.5), {name: x for name, x in dense.items() if needs[name]}, batch


def program(recipe: Recipe, wrap: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the `arguments` and a rate. If it donates its table, it returns the next one first."""

    def rows(table: Array, dense: Tree, batch: Tree) -> Array:
        table = TABLES[recipe.table](table, dense)
        y, z = table[batch["first"]], table[batch["second"]]
        for step in recipe.steps:
            y = STEPS[step](y, z, dense, batch)
        return y

    def value(table: Array, dense: Tree, batch: Tree) -> Array:
        return _reduced(recipe, rows(table, dense, batch), batch)

    def loss(table: Array, dense: Tree, batch: Tree) -> Array:
        result = value(table, dense, batch)
        return jnp.mean((result.astype(jnp.promote_types(result.dtype, np.float32)) - 1) ** 2)

    gradient = jax.grad(wrap(loss) if recipe.is_inside else loss, (0, 1))

    def turn(table: Array, dense: Tree, batch: Tree, rate: Array) -> tuple[Array, Any]:
        if recipe.goal == "update":
            return table.at[batch["segments"]].add((rate * rows(table, dense, batch)).astype(table.dtype)), ()
        if recipe.goal != "descent":
            return table, (value if recipe.goal == "value" else gradient)(table, dense, batch)
        change, others = gradient(table, dense, batch)
        return table - (rate * change).astype(table.dtype), others

    def run(table: Array, dense: Tree, batches: Tree, rate: Array) -> Any:
        if recipe.loops:
            table, results = lax.scan(lambda x, batch: turn(x, dense, batch, rate), table, batches)
        else:
            table, results = turn(table, dense, jax.tree.map(lambda x: x[0], batches), rate)
        return (table if recipe.donates else ()), results

    return run if recipe.is_inside else wrap(run)


def _reduced(recipe: Recipe, y: Array, batch: Tree) -> Array:
    count = max(2, min(recipe.rows, recipe.lookups // recipe.bag))
    segments, bags = batch["segments"] // -(-recipe.rows // count), y.reshape(-1, recipe.bag, y.shape[1])
    outer = lambda: jnp.einsum("ec,ek->eck", y, batch["factors"].astype(y.dtype))  # noqa: E731
    ends = {
        "bag sum": lambda: bags.sum(1),
        "bag max": lambda: bags.max(1),
        "segment sum": lambda: jax.ops.segment_sum(y, segments, count),
        "segment max": lambda: jnp.maximum(jax.ops.segment_max(y, segments, count), -9),
        "outer sum": lambda: jax.ops.segment_sum(outer(), segments, count),
        "dot": lambda: jnp.einsum("bkd,bd->bk", bags, bags[:, 0]),
        "total": y.sum,
        "stored": lambda: y,
    }
    return ends[recipe.end]()
