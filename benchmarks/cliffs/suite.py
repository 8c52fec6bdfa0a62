"""Sets both spellings of a random program beside its result in float64."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jgather
from benchmarks import harness
from benchmarks.cliffs import extremes, fused, operands, ours, plain, programs, recipes
from benchmarks.cliffs.operands import Operands
from benchmarks.cliffs.recipes import Recipe
from benchmarks.harness import JAX, OURS, Comparison, Spelling

SEEDS = range(100)

_SECONDS_PER_TURN = 0.01
_TOLERANCES = {"int32": 0, "float32": 1e-4, "float16": 2**-9, "bfloat16": 2**-6}
_LARGEST_TOLERANCE = 0.2
# The check must see the gradient, and the timed steps must leave the table much as it is.
_CHECKING_RATE, _TIMING_RATE = 2.0**20, 2.0**-40
# The first at which a loop of descents does not diverge.
_FUSED_RATES, _DIVERGED = (2.0**-3, 2.0**-13, 2.0**-23), 1e15


def comparisons(seed: int, device: str) -> Iterator[Comparison]:
    recipe = recipes.draw(seed)
    print(f"  {recipe.describe()}", file=sys.stderr, flush=True)
    yield comparison(recipe)
    jax.clear_caches()  # Thousands of live executables exhaust the process's memory mappings.


def fused_comparisons(seed: int, device: str) -> Iterator[Comparison]:
    """A program in plain JAX, with and without `fuse`."""
    recipe = fused.draw(seed)
    print(f"  {recipe.describe()}", file=sys.stderr, flush=True)
    table, *others = arrays = fused.arguments(recipe)

    def outcome(results: Any) -> np.ndarray:
        leaves = list(map(harness.to_numpy, jax.tree.leaves(results)))
        leaves[0] = leaves[0] - harness.to_numpy(table) if recipe.donates else leaves[0]
        return np.concatenate(leaves, axis=None)

    with jax.enable_x64(True), np.errstate(over="ignore"):
        wide = jax.tree.map(lambda x: x.astype(np.float64) if x.dtype == table.dtype else x, (table, *others))
        exact = jax.jit(fused.program(recipe, lambda f: f))
        for rate in _FUSED_RATES:
            if np.abs(expected := outcome(exact(*wide, rate))).max() < _DIVERGED:
                break

    def spelling(wrap: Any) -> Spelling:
        first, *rest = *jax.tree.map(jnp.array, arrays), jnp.asarray(_TIMING_RATE)
        once = harness.jax_spelling(
            fused.program(recipe, wrap), first, *rest, donate_argnums=(0,) * recipe.donates
        )
        checked = lambda: outcome(once.run(jnp.array(table), *rest[:-1], jnp.asarray(rate)))  # noqa: E731
        return replace(harness.passing_on(once, first, *rest) if recipe.donates else once, outcome=checked)

    rivals = {OURS: [spelling(jgather.fuse)], JAX: [spelling(lambda f: f)]}
    rounding = harness.relative_error(rivals[JAX][0].outcome(), expected)
    floor = _TOLERANCES["bfloat16" if recipe.table == "cast" else recipe.dtype]
    # A change of the table is known only to the table's last digits.
    digits = recipe.donates * 4 * float(jnp.finfo(table.dtype).eps) * np.abs(harness.to_numpy(table)).max()
    tolerances = {OURS: max(floor, 3 * rounding, digits / max(np.abs(expected).max(), 1e-30)), JAX: None}
    options: dict[str, Any] = {
        "turn_seconds": _SECONDS_PER_TURN,
        "retimes_losses": True,
        "description": recipe.describe(),
    }
    yield Comparison(
        f"seed {seed}", "fused", recipe.dtype, expected, rivals, tolerances=tolerances, **options
    )
    jax.clear_caches()


def extreme_comparisons(name: str, device: str) -> Iterator[Comparison]:
    yield replace(comparison(extremes.RECIPES[name]), name=name, direction="extreme")


def comparison(recipe: Recipe) -> Comparison:
    arrays = operands.make(recipe)
    rivals = {OURS: [_spelling(recipe, ours, arrays)], JAX: [_spelling(recipe, plain, arrays)]}
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: x if x.dtype == np.int32 else x.astype(np.float64), arrays)
        exact = jax.jit(partial(programs.run, recipe, plain))(*wide, _CHECKING_RATE)
        expected = _outcome(recipe, arrays, exact)
    # Plain JAX is the reference's own code, so its error is the rounding that the program itself causes.
    rounding = harness.relative_error(rivals[JAX][0].outcome(), expected)
    tolerance = np.fmax(_TOLERANCES[recipe.dtype] * recipe.calls**0.5, 2 * rounding)
    return Comparison(
        f"seed {recipe.seed}",
        "random",
        recipe.dtype,
        expected,
        rivals,
        tolerances={OURS: min(tolerance, _LARGEST_TOLERANCE), JAX: None},
        turn_seconds=_SECONDS_PER_TURN,
        retimes_losses=True,
        description=recipe.describe(),
    )


def _spelling(recipe: Recipe, library: ModuleType, arrays: Operands) -> Spelling:
    program = partial(programs.run, recipe, library)
    table, values, ids = jax.tree.map(jnp.array, arrays)
    arguments = table, values, ids, jnp.asarray(_TIMING_RATE)
    once = harness.jax_spelling(program, *arguments, donate_argnums=(0,) * recipe.donated)

    def outcome() -> Any:
        return _outcome(
            recipe, arrays, once.run(jnp.array(arrays[0]), values, ids, jnp.asarray(_CHECKING_RATE))
        )

    return replace(harness.passing_on(once, *arguments) if recipe.donated else once, outcome=outcome)


def _outcome(recipe: Recipe, arrays: Operands, results: Any) -> np.ndarray:
    """One vector, since a gradient that should be all zeros has no size of its own to be judged by."""
    first, *others = map(harness.to_numpy, jax.tree.leaves(results))
    # A next table is checked as a change, or the rows that stay would hide a fault in the rest.
    if recipe.gradient and recipe.donated:
        first = (harness.to_numpy(arrays[0]) - first) / _CHECKING_RATE
    elif recipe.operator == "scatter" and not recipe.gradient:
        first = first - harness.to_numpy(arrays[0])
    return np.concatenate([first, *others], axis=None)
