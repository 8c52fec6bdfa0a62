"""Are the statistics by segment as fast as their two passes in plain JAX, with their kernel and without?"""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgather
from benchmarks.harness import JAX, OURS, Comparison, jax_spelling


def _by_row(column: Array, like: Array) -> Array:
    return column.reshape(-1, *[1] * (like.ndim - 1))


def _winners(extreme: Callable, data: Array, ids: Array, count: int) -> Array:
    wins = data == extreme(data, ids, count)[ids]
    places = jnp.where(wins, _by_row(jnp.arange(len(data)), data), len(data))
    return jnp.full((count, *data.shape[1:]), len(data)).at[ids].min(places)


def _var(data: Array, ids: Array, count: int) -> Array:
    counts = _by_row(jnp.maximum(jax.ops.segment_sum(jnp.ones(len(ids)), ids, count), 1), data)
    means = jax.ops.segment_sum(data, ids, count) / counts
    return jax.ops.segment_sum((data - means[ids]) ** 2, ids, count) / counts


def _std(data: Array, ids: Array, count: int) -> Array:
    variances = _var(data, ids, count)
    return jnp.where(variances > 0, jnp.sqrt(jnp.where(variances > 0, variances, 1)), 0)


def _with_gradient(std: Callable, data: Array, ids: Array, count: int) -> tuple[Array, Array]:
    result, pull_back = jax.vjp(lambda data: std(data, ids, count), data)
    return result, *pull_back(result)


def _compare(name: str, shape: tuple[int, ...], count: int, is_sorted: bool, _: str) -> Iterator[Comparison]:
    rng = np.random.default_rng(0)
    data, ids = rng.standard_normal(shape, np.float32), rng.integers(count, size=shape[0], dtype=np.int32)
    args = jnp.asarray(data), jnp.asarray(np.sort(ids) if is_sorted else ids)
    for direction, functions in {
        "argmax": (jgather.segment_argmax, partial(_winners, jax.ops.segment_max)),
        "argmin": (jgather.segment_argmin, partial(_winners, jax.ops.segment_min)),
        "var": (jgather.segment_var, _var),
        "var on XLA": (partial(jgather.segment_var, backend="xla"), _var),
        "std": (jgather.segment_std, _std),
        "both": (partial(_with_gradient, jgather.segment_std), partial(_with_gradient, _std)),
    }.items():
        ours, plain = (jax_spelling(lambda x, i, f=f: f(x, i, count), *args) for f in functions)
        expected = jax.tree.map(np.asarray, plain.run())
        yield Comparison(name, direction, "float32", expected, {OURS: [ours], JAX: [plain]})


_CASES = {
    "statistics_of_numbers": ((1_000_000,), 4096, False),
    "statistics_of_points": ((250_000, 3), 20_000, False),
    "statistics_of_messages": ((200_000, 64), 20_000, False),
    "statistics_of_graphs": ((20_000, 128), 256, True),
    "statistics_of_few": ((2000, 16), 100, False),
}
JOBS = {name: partial(_compare, name, *case) for name, case in _CASES.items()}
