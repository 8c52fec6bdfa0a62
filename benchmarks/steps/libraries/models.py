"""Models in numpyro, flax nnx and keras."""

import os
from typing import Any

import jax
import numpy as np
from numpy.random import Generator

from benchmarks.steps.libraries.training import ids, with_momentum
from benchmarks.steps.program import Call, Tree
from benchmarks.steps.synthetic import normal, scaled


def _words(rng: Generator, vocabulary: int, *shape: int) -> np.ndarray:
    """Ids by Zipf's law, numbered from the most common."""
    weights = 1 / np.arange(1, vocabulary + 1)
    return rng.choice(vocabulary, shape, p=weights / weights.sum()).astype(np.int32)


def hierarchical_regression(rng: Generator, scale: float) -> Call:
    """A log density and its gradient, with an intercept for each group and item, and eight slopes a group."""
    import numpyro
    from numpyro.distributions import HalfNormal, Normal
    from numpyro.infer.util import log_density

    count = scaled(1_000_000, scale)
    shapes = {"by_group": (5000,), "by_item": (1000,), "slopes": (5000, 8)}

    def effects(name: str, spread: Any) -> jax.Array:
        return numpyro.sample(name, Normal(0, spread).expand(shapes[name]).to_event())

    def model(groups: jax.Array, items: jax.Array, x: jax.Array, y: jax.Array) -> None:
        by_group = effects("by_group", numpyro.sample("spread", HalfNormal(1.0)))
        by_item, slopes = effects("by_item", 1), effects("slopes", 1)
        with numpyro.plate("observations", count):
            means = by_group[groups] + by_item[items] + (slopes[groups] * x).sum(-1)
            numpyro.sample("y", Normal(means, 1.0), obs=y)

    def density(params: Tree, *data: jax.Array) -> jax.Array:
        return log_density(model, data, {}, params)[0]

    params = {name: normal(rng, *shape) for name, shape in shapes.items()} | {"spread": np.float32(1)}
    data = ids(rng, 5000, count), ids(rng, 1000, count), normal(rng, count, 8), normal(rng, count)
    return jax.value_and_grad(density), (params, *data)


def language_model(rng: Generator, scale: float) -> Call:
    """One transformer block with tied embeddings. It is dense work, where `fuse` must do no harm."""
    import optax
    from flax import nnx

    vocabulary, width = 8000, 128

    class Transformer(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            self.words, self.norm = nnx.Embed(vocabulary, width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
            self.attend = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
            self.widen = nnx.Linear(width, 4 * width, rngs=rngs)
            self.narrow = nnx.Linear(4 * width, width, rngs=rngs)

        def __call__(self, tokens: jax.Array) -> jax.Array:
            x = self.words(tokens)
            x = x + self.attend(self.norm(x), mask=nnx.make_causal_mask(tokens))
            return self.words.attend(x + self.narrow(nnx.gelu(self.widen(x))))

    structure, params = nnx.split(Transformer(nnx.Rngs(0)))

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        logits = nnx.merge(structure, params)(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return with_momentum(loss, params, _words(rng, vocabulary, max(1, round(8 * scale)), 129))


def text_classifier(rng: Generator, scale: float) -> Call:
    """The `train_step` of keras itself, for the mean of each padded text's embeddings and a dense layer."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    texts, length, vocabulary = scaled(1024, scale), 200, 50_000
    model = keras.Sequential(
        [
            keras.Input((length,), dtype="int32"),
            keras.layers.Embedding(vocabulary, 64, mask_zero=True),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(8),
        ]
    )
    model.compile(keras.optimizers.SGD(1.0), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.optimizer.build(model.trainable_variables)
    variables = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    state = tuple([variable.value for variable in group] for group in (*variables, model.metrics_variables))
    is_word = np.arange(length) < 50 + ids(rng, 150, texts, 1)
    tokens = is_word * (1 + _words(rng, vocabulary - 1, texts, length))
    return model.train_step, (state, (tokens, ids(rng, 8, texts)))
