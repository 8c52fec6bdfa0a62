"""Word vectors that learn which tokens are neighbours: a model that is little but its lookups."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jgather

Score = Callable[
    [jax.Array, jax.Array], jax.Array
]  # From the table and the pairs, to a dot product for each.

_LEARNING_RATE = 0.05


def initial_table(rows: int, width: int, dtype: str) -> jax.Array:
    return (jax.random.normal(jax.random.key(0), (rows, width)) * width**-0.5).astype(dtype)


def sample_pairs(rng: np.random.Generator, ids: np.ndarray, count: int) -> np.ndarray:
    """`[2, count]` tokens. Even pairs are neighbours in the text, and odd ones are drawn apart."""
    places = rng.integers(len(ids), size=(2, count))
    places[1, ::2] = (places[0, ::2] + 1) % len(ids)
    return ids[places].astype(np.int32)


def plain_scores(table: jax.Array, pairs: jax.Array) -> jax.Array:
    return jnp.einsum("nd,nd->n", table[pairs[0]], table[pairs[1]])


fused_scores = jgather.fuse(plain_scores)


def loss(score: Score, table: jax.Array, pairs: jax.Array) -> jax.Array:
    """The logistic loss of telling neighbours from strangers. A mean's gradient would underflow float16."""
    scores = score(table, pairs).astype(jnp.promote_types(table.dtype, "float32"))
    return jax.nn.softplus(jnp.where(jnp.arange(len(scores)) % 2 == 0, -scores, scores)).sum()


def exact_gradient(table: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The gradient of `loss` in float64, without JAX."""
    first, second = table.astype(np.float64)[pairs]
    are_neighbours = np.arange(len(first)) % 2 == 0
    slopes = (1 / (1 + np.exp(-np.vecdot(first, second))) - are_neighbours)[:, None]
    gradient = np.zeros(table.shape)
    np.add.at(gradient, pairs[0], slopes * second)
    np.add.at(gradient, pairs[1], slopes * first)
    return gradient


def step(score: Score, table: jax.Array, pairs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One step of sign descent, which moves rare and common tokens alike and needs no state."""
    total, gradient = jax.value_and_grad(loss, argnums=1)(score, table, pairs)
    return table - _LEARNING_RATE * table.shape[1] ** -0.5 * jnp.sign(gradient), total / pairs.shape[1]
