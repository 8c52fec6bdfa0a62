"""Word vectors that learn which tokens are neighbours: a model that is little but its lookup."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

Read = Callable[[jax.Array, jax.Array], jax.Array]

_LEARNING_RATE = 0.05


def initial_table(rows: int, width: int, dtype: str) -> jax.Array:
    return (jax.random.normal(jax.random.key(0), (rows, width)) * width**-0.5).astype(dtype)


def sample_pairs(rng: np.random.Generator, ids: np.ndarray, count: int) -> np.ndarray:
    """`[2, count]` tokens. Even pairs are neighbours in the text, and odd ones are drawn apart."""
    places = rng.integers(len(ids), size=(2, count))
    places[1, ::2] = (places[0, ::2] + 1) % len(ids)
    return ids[places].astype(np.int32)


def loss_of_vectors(vectors: jax.Array) -> jax.Array:
    """The logistic loss of telling neighbours from strangers by their vectors' dot product."""
    scores = jnp.sum(vectors.astype("float32") * vectors[::-1].astype("float32"), axis=-1)
    return jnp.mean(jax.nn.softplus(jnp.where(jnp.arange(scores.shape[1])[None] % 2 == 0, -scores, scores)))


def step(read: Read, table: jax.Array, pairs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One step of sign descent, which moves rare and common tokens alike and needs no state."""
    loss, gradient = jax.value_and_grad(lambda x: loss_of_vectors(read(x, pairs)))(table)
    return table - _LEARNING_RATE * table.shape[1] ** -0.5 * jnp.sign(gradient), loss
