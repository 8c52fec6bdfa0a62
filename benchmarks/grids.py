"""Do `interpolate` and `deposit` beat plain JAX with each method, depth and width, and inside programs?"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgather
from benchmarks.harness import JAX, OURS, Comparison, jax_spelling, passing_on

_MOST_WRITTEN_CORNERS = 64  # A program with more takes XLA too long to compile.


class Operators(NamedTuple):
    interpolate: Callable[[Array, Array], Array]
    deposit: Callable[[Array, Array, Array], Array]


# For each method, from a point's fraction to the shares of its cells on one axis.
SHARES: dict[str, Callable[[Array], list[Array]]] = {
    "nearest": lambda f: [jnp.ones_like(f)],
    "linear": lambda f: [1 - f, f],
    "cubic": lambda f: keys_shares(f, -0.5),
    "bspline2": lambda f: [(1 - f) ** 2 / 2, 0.75 - (f - 0.5) ** 2, f**2 / 2],
    "bspline3": lambda f: [(1 - f) ** 3 / 6, *(2 / 3 - d**2 + d**3 / 2 for d in (f, 1 - f)), f**3 / 6],
}
Taps = list[tuple[Array, Array]]  # On one axis: each cell, and its share.


def keys_shares(f: Array, a: float) -> list[Array]:
    near = [((a + 2) * d - (a + 3)) * d**2 + 1 for d in (f, 1 - f)]
    return [a * f * (1 - f) ** 2, *near, a * f**2 * (1 - f)]


def _taps(method: str, grid: Array, coords: Array) -> list[Taps]:
    def on_axis(x: Array, size: int) -> Taps:
        x = x + 0.5 if method in ("nearest", "bspline2") else x
        shares = SHARES[method](x - jnp.floor(x))
        first = jnp.floor(x).astype(jnp.int32) - (len(shares) - 1) // 2
        return [(jnp.clip(first + step, 0, size - 1), share) for step, share in enumerate(shares)]

    return list(map(on_axis, jnp.unstack(coords, axis=-1), grid.shape))


def _by_corner(method: str) -> Operators:
    """A gather or a scatter for each corner."""

    def corners(grid: Array, coords: Array) -> Iterator[tuple[tuple[Array, ...], Array]]:
        for corner in itertools.product(*_taps(method, grid, coords)):
            place, shares = zip(*corner, strict=True)
            yield place, math.prod(shares)[..., None]

    def deposit(grid: Array, coords: Array, values: Array) -> Array:
        for place, weights in corners(grid, coords):
            grid = grid.at[place].add(weights * values)
        return grid

    return Operators(lambda g, x: sum(g[place] * weights for place, weights in corners(g, x)), deposit)


def _at_once(method: str) -> Operators:
    """One gather or scatter, by flat indices with an axis for the corners."""

    def corners(grid: Array, coords: Array) -> tuple[Array, Array]:
        ids, weights = jnp.zeros((len(coords), 1), jnp.int32), jnp.ones((len(coords), 1))
        for taps, size in zip(_taps(method, grid, coords), grid.shape, strict=False):
            cells, shares = (jnp.stack(x, -1)[:, None] for x in zip(*taps, strict=True))
            ids = (ids[..., None] * size + cells).reshape(len(coords), -1)
            weights = (weights[..., None] * shares).reshape(ids.shape)
        return ids, weights[..., None]

    def interpolate(grid: Array, coords: Array) -> Array:
        ids, weights = corners(grid, coords)
        return (grid.reshape(-1, grid.shape[-1])[ids] * weights).sum(1)

    def deposit(grid: Array, coords: Array, values: Array) -> Array:
        ids, weights = corners(grid, coords)
        return grid.reshape(-1, grid.shape[-1]).at[ids].add(weights * values[:, None]).reshape(grid.shape)

    return Operators(interpolate, deposit)


def _ours(method: str) -> Operators:
    return Operators(partial(jgather.interpolate, method=method), partial(jgather.deposit, method=method))


def _inputs(shape: tuple[int, ...], points: tuple[int, ...]) -> tuple[Array, ...]:
    """A grid whose last axis is its channels, uniformly random points, and their values."""
    rng = np.random.default_rng(0)
    coords = rng.random((*points, len(shape) - 1)) * np.subtract(shape[:-1], 1)
    arrays = rng.random(shape, np.float32), coords, rng.normal(size=(*points, shape[-1]))
    return tuple(jnp.asarray(x, "float32") for x in arrays)


def _forward(ops: Operators, grid: Array, coords: Array, _: Array) -> Array:
    return ops.interpolate(grid, coords)


def _deposit(ops: Operators, grid: Array, coords: Array, values: Array) -> Array:
    return ops.deposit(grid, coords, values)


def _both(ops: Operators, grid: Array, coords: Array, values: Array) -> tuple[Array, ...]:
    result, pull_back = jax.vjp(ops.interpolate, grid, coords)
    return result, *pull_back(values)


def _descend(ops: Operators, grid: Array, coords: Array, values: Array) -> tuple[Array, Array]:
    """A call for each leading entry of the points, all on one grid."""

    def loss(grid: Array) -> Array:
        return sum(((ops.interpolate(grid, x) - v) ** 2).mean() for x, v in zip(coords, values, strict=True))

    value, gradient = jax.value_and_grad(loss)(grid)
    return grid - 0.01 * gradient, value


def _march(ops: Operators, grid: Array, coords: Array, values: Array) -> tuple[Array, Array]:
    """A scan that only reads the grid, and its gradient."""

    def loss(grid: Array) -> Array:
        def step(total: Array, points: tuple[Array, Array]) -> tuple[Array, None]:
            return total + ((ops.interpolate(grid, points[0]) - points[1]) ** 2).mean(), None

        return jax.lax.scan(step, jnp.zeros(()), (coords, values))[0]

    value, gradient = jax.value_and_grad(loss)(grid)
    return grid - 0.01 * gradient, value


def _simulate(ops: Operators, grid: Array, coords: Array, values: Array) -> tuple[Array, Array]:
    """A scan that reads the grid and adds to it."""

    def step(grid: Array, points: tuple[Array, Array]) -> tuple[Array, None]:
        return ops.deposit(grid, points[0], 0.01 * (points[1] - ops.interpolate(grid, points[0]))), None

    return jax.lax.scan(step, grid, (coords, values))[0], jnp.zeros(())


def _alone(name: str, method: str, shape: tuple[int, ...], points: int, _: str) -> Iterator[Comparison]:
    args, spellings = _inputs(shape, (points,)), {OURS: [_ours], JAX: [_at_once]}
    if len(SHARES[method](jnp.zeros(()))) ** (len(shape) - 1) <= _MOST_WRITTEN_CORNERS:
        spellings[JAX].append(_by_corner)
    for direction, program in (("forward", _forward), ("deposit", _deposit), ("both", _both)):
        rivals = {
            rival: [jax_spelling(partial(program, make(method)), *args) for make in makers]
            for rival, makers in spellings.items()
        }
        yield Comparison(name, direction, "float32", jax.tree.map(np.asarray, rivals[JAX][0].run()), rivals)


def _donated(
    name: str, program: Callable, shape: tuple[int, ...], points: tuple[int, int], _: str
) -> Iterator[Comparison]:
    grid, *args = _inputs(shape, points)
    rivals = {}
    for rival, ops in ((OURS, _ours("linear")), (JAX, _by_corner("linear"))):
        once = jax_spelling(partial(program, ops), grid, *args, donate_argnums=0)
        once.outcome = lambda once=once: once.run(grid.copy(), *args)
        rivals[rival] = [passing_on(once, grid.copy(), *args)]
    yield Comparison(name, "step", "float32", jax.tree.map(np.asarray, once.outcome()), rivals)


_ALONE = {
    "grid_1d_64": ((4096, 64), 50_000),
    "grid_2d_3": ((512, 512, 3), 250_000),
    "grid_3d_1": ((128, 128, 128, 1), 250_000),
    "grid_3d_5": ((32, 32, 32, 5), 100_000),
    "grid_4d_3": ((16, 16, 16, 16, 3), 50_000),
}
_OTHER_METHODS = {
    "cubic_1d_16": ("cubic", (4096, 16), 100_000),
    "cubic_2d_3": ("cubic", (512, 512, 3), 250_000),
    "cubic_2d_32": ("cubic", (64, 64, 32), 20_000),
    "cubic_3d_1": ("cubic", (96, 96, 96, 1), 100_000),
    "bspline2_2d_1": ("bspline2", (256, 256, 1), 250_000),
    "bspline2_3d_1": ("bspline2", (128, 128, 128, 1), 250_000),
    "bspline2_3d_4": ("bspline2", (64, 64, 64, 4), 100_000),
    "bspline3_3d_3": ("bspline3", (24, 24, 24, 3), 50_000),
    "bspline3_4d_1": ("bspline3", (16, 16, 16, 16, 1), 20_000),
    "linear_6d_1": ("linear", (8, 8, 8, 8, 8, 8, 1), 20_000),
    "nearest_2d_3": ("nearest", (512, 512, 3), 250_000),
    "nearest_3d_1": ("nearest", (64, 64, 64, 1), 250_000),
    "nearest_2d_8": ("nearest", (64, 64, 8), 100_000),
    "nearest_5d_1": ("nearest", (8, 8, 8, 8, 8, 1), 100_000),
}
_DONATED = {
    "grid_few_points": (_descend, (1024, 1024, 4), (1, 256)),
    "grid_shared": (_descend, (512, 512, 8), (8, 512)),
    "grid_marched": (_march, (64, 64, 64, 4), (64, 256)),
    "grid_simulated": (_simulate, (512, 512, 2), (200, 16)),
}
JOBS = {name: partial(_alone, name, "linear", *case) for name, case in _ALONE.items()} | {
    name: partial(_donated, name, *case) for name, case in _DONATED.items()
}
METHOD_JOBS = {name: partial(_alone, name, *case) for name, case in _OTHER_METHODS.items()}
