"""Is `gather_matmul` faster than the `einsum` on looked-up matrices, whatever their size and number?"""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jgather
from benchmarks.harness import JAX, OURS, Comparison, jax_spelling

# The lookups, and the shape of the matrices.
SHAPES = {
    "relations": (40_000, (16, 32, 32)),
    "experts": (4096, (8, 128, 256)),
    "many_relations": (20_000, (2000, 16, 16)),
    "few_lookups_each": (2000, (500, 64, 64)),
    "adapters_down": (20_000, (100, 64, 4)),
    "adapters_up": (20_000, (100, 4, 64)),
    "rotations": (100_000, (10, 3, 3)),
    "tiny_and_many": (100_000, (50_000, 2, 2)),
    "one_token": (2, (8, 512, 512)),
    "small_call": (256, (8, 16, 16)),
}


def _plain(x: jax.Array, matrices: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.einsum("ek,ekn->en", x, matrices[ids])


def _with_gradients(multiply: Callable[..., jax.Array]) -> Callable[..., tuple]:
    return jax.value_and_grad(lambda *args: jnp.mean(multiply(*args) ** 2), (0, 1))


def comparisons(name: str, lookups: int, shape: tuple[int, int, int], _: str) -> Iterator[Comparison]:
    rng = np.random.default_rng(0)
    x, matrices = (rng.standard_normal(s, np.float32) for s in ((lookups, shape[1]), shape))
    ids = rng.integers(shape[0], size=lookups, dtype=np.int32)
    y, x_bar, matrices_bar = np.zeros((lookups, shape[2])), np.zeros(x.shape), np.zeros(shape)
    order = np.argsort(ids)
    groups, starts = np.unique(ids[order], return_index=True)
    for group, rows in zip(groups, np.split(order, starts[1:]), strict=True):
        y[rows] = x[rows].astype(np.float64) @ matrices[group]
        x_bar[rows], matrices_bar[group] = y[rows] @ matrices[group].T, x[rows].T @ y[rows]
    both = np.mean(y**2), (2 / y.size * x_bar, 2 / y.size * matrices_bar)
    args = list(map(jnp.asarray, (x, matrices, ids)))
    for direction, wrap, expected in (("forward", lambda f: f, y), ("both", _with_gradients, both)):
        rivals = {OURS: jgather.gather_matmul, JAX: _plain}
        spellings = {rival: [jax_spelling(wrap(f), *args)] for rival, f in rivals.items()}
        yield Comparison(name, direction, "float32", expected, spellings)


JOBS = {name: partial(comparisons, name, *case) for name, case in SHAPES.items()}
