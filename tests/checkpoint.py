"""The small training run whose state is stored in `tests/data`, for every later version to open."""

from pathlib import Path

import jax
import jax.numpy as jnp
import optax

from jgather import nn, optim, sparse

PATH = Path(__file__).parent / "data" / "training_0_1.msgpack"
LAYER, IDS = nn.linen.Embed(6, 2), jnp.array([4, 1, 4])
SCHEDULE = optax.linear_schedule(0.1, 0.01, 5)
OPTIMIZERS = {
    "sgd": optim.sgd(SCHEDULE),
    "adagrad": optim.adagrad(0.1),
    "rowwise_adagrad": optim.rowwise_adagrad(0.1),
    "adam": optim.adam(SCHEDULE),
}


def start():
    params = jax.tree.map(lambda p: jnp.arange(1.0, 13).reshape(6, 2), LAYER.init(jax.random.key(0), IDS))
    return {name: (params, optimizer.init(params)) for name, optimizer in OPTIMIZERS.items()}


@jax.jit
def train(runs):
    def step(optimizer, params, state):
        grads = sparse.grad(lambda p: (LAYER.apply(p, IDS) ** 2).sum(), sparse=True)(params)
        updates, state = optimizer.update(grads, state)
        return optim.apply_updates(params, updates), state

    return {name: step(OPTIMIZERS[name], *run) for name, run in runs.items()}
