"""Steps as a port or a `vmap` leaves them: with repeated ids and tables, `one_hot`, or many at once."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse
from numpy.random import Generator

from benchmarks.steps.program import Call, LibraryProgram
from benchmarks.steps.synthetic import normal, scaled


def _ids(rng: Generator, rows: int, *shape: int) -> np.ndarray:
    return rng.integers(rows, size=shape, dtype=np.int32)


def neighbours(rng: Generator, scale: float) -> Call:
    """Point clouds pool their neighbours' features, with the ids repeated for each channel."""
    points = scaled(1024, scale)

    def loss(features: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
        repeated = jnp.tile(ids.reshape(8, -1, 1), (1, 1, 32))
        rows = jnp.take_along_axis(features, repeated, 1).reshape(*ids.shape, 32)
        return jnp.mean((rows * weights[..., None]).sum(2) ** 2)

    arguments = normal(rng, 8, points, 32), _ids(rng, points, 8, points, 16), normal(rng, 8, points, 16)
    return jax.value_and_grad(loss), arguments


def expanded_neighbours(rng: Generator, scale: float) -> Call:
    """The features too are repeated, once for each point."""
    points = scaled(512, scale)

    def loss(features: jax.Array, ids: jax.Array) -> jax.Array:
        copies = jnp.broadcast_to(features[:, None], (4, points, points, 32))
        rows = jnp.take_along_axis(copies, jnp.broadcast_to(ids[..., None], (*ids.shape, 32)), 2)
        return jnp.mean(rows.sum(2) ** 2)

    return jax.value_and_grad(loss), (normal(rng, 4, points, 32), _ids(rng, points, 4, points, 16))


def sampler(rng: Generator, scale: float) -> Call:
    """Bilinear sampling of feature maps, channels first, by lookups in their flattened pixels."""
    side, count = 96, max(1, round(4 * scale))

    def loss(maps: jax.Array, points: jax.Array) -> jax.Array:
        total = jnp.zeros(())
        for step in itertools.product((0, 1), repeat=2):
            corners = jnp.floor(points) + np.float32(step)
            ids = (corners[..., 0] * side + corners[..., 1]).astype(np.int32)
            pixels = jnp.take_along_axis(maps, jnp.repeat(ids[:, None], 32, 1), 2)
            total += pixels * (1 - abs(points - corners)).prod(-1)[:, None]
        return jnp.mean(total**2)

    points = (side - 2) * rng.random((count, side * side, 2), np.float32)
    return jax.value_and_grad(loss), (normal(rng, count, 32, side * side), points)


def mapped_matrix(rng: Generator, scale: float) -> Call:
    """One `BCOO` matrix times each of 64 vectors."""
    rows = scaled(5000, scale)
    matrix = sparse.BCOO((normal(rng, 20 * rows), _ids(rng, rows, 20 * rows, 2)), shape=(rows, rows))
    return jax.vmap(lambda matrix, x: matrix @ x, (None, 0)), (matrix, normal(rng, 64, rows))


def mapped_sum(rng: Generator, scale: float) -> Call:
    """Segment sums of 32 signals on one graph."""
    nodes, edges = scaled(5000, scale), scaled(50_000, scale)
    total = jax.vmap(lambda x, ids: jax.ops.segment_sum(jnp.tanh(x), ids, nodes), (0, None))
    return total, (normal(rng, 32, edges), _ids(rng, nodes, edges))


def forest(rng: Generator, scale: float) -> Call:
    """Predictions of 200 trees of depth 6."""

    def predict(x: jax.Array, features: jax.Array, limits: jax.Array, leaves: jax.Array) -> jax.Array:
        nodes = jnp.zeros(len(x), np.int32)
        for _ in range(6):
            nodes = 2 * nodes + 1 + (jnp.take_along_axis(x, features[nodes, None], 1)[:, 0] > limits[nodes])
        return leaves[nodes - 63]

    trees = _ids(rng, 32, 200, 63), normal(rng, 200, 63), normal(rng, 200, 64)
    total = lambda *arrays: jax.vmap(predict, (None, 0, 0, 0))(*arrays).sum(0)  # noqa: E731
    return total, (normal(rng, scaled(8192, scale), 32), *trees)


def mapped_retrieval(rng: Generator, scale: float) -> Call:
    """Each word of a query scores its best match among a document's words, as in ColBERT."""
    pairs = scaled(1024, scale)

    def loss(words: jax.Array, queries: jax.Array, documents: jax.Array) -> jax.Array:
        scores = jax.vmap(lambda query, ids: (query @ words[ids].T).max(1).sum())(queries, documents)
        return jnp.mean(jax.nn.softplus(-scores / 32))

    arguments = normal(rng, 20_000, 64) / 8, normal(rng, pairs, 32, 64), _ids(rng, 20_000, pairs, 128)
    return jax.value_and_grad(loss, (0, 1)), arguments


def one_hot_embedding(rng: Generator, scale: float) -> Call:
    """An embedding as it is written for a TPU."""

    def loss(table: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.mean(jnp.tanh(jax.nn.one_hot(ids, len(table)) @ table @ weights) ** 2)

    arguments = normal(rng, 4096, 128), _ids(rng, 4096, scaled(4096, scale)), normal(rng, 128, 128) / 11
    return jax.value_and_grad(loss, (0, 2)), arguments


def one_hot_experts(rng: Generator, scale: float) -> Call:
    """Each token goes to a slot of one of 8 experts, and comes back, by products with a mask."""
    tokens = scaled(2048, scale)

    def loss(weights: tuple[jax.Array, ...], x: jax.Array) -> jax.Array:
        router, first, second = weights
        shares = jax.nn.softmax(x @ router)
        chosen = jax.nn.one_hot(shares.argmax(1), 8)
        slots = ((jnp.cumsum(chosen, 0) - 1) * chosen).sum(1).astype(np.int32)
        mask = chosen[..., None] * jax.nn.one_hot(slots, tokens // 4)[:, None]
        outputs = jax.nn.relu(jnp.einsum("tes,tw->esw", mask, x) @ first) @ second
        return jnp.mean(jnp.einsum("tes,esw->tw", mask * shares[..., None], outputs) ** 2)

    weights = normal(rng, 128, 8) / 11, normal(rng, 8, 128, 256) / 11, normal(rng, 8, 256, 128) / 16
    return jax.value_and_grad(loss), (weights, normal(rng, tokens, 128))


PROGRAMS = {
    build.__name__: LibraryProgram(build, "jax")
    for build in (
        neighbours,
        expanded_neighbours,
        sampler,
        mapped_matrix,
        mapped_sum,
        forest,
        mapped_retrieval,
        one_hot_embedding,
        one_hot_experts,
    )
}
