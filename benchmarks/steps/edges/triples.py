"""TransE on a knowledge graph: a head plus a relation should lie nearer its tail than 64 false ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.steps.pieces import torch_rows
from benchmarks.steps.program import RATE, Inputs, Program, Tree
from benchmarks.steps.synthetic import normal, scaled

_RELATIONS = 200


def inputs(rng: np.random.Generator, scale: float) -> Inputs:
    entities, examples = scaled(15_000, scale), scaled(2048, scale)
    params = {
        "entities": normal(rng, entities, 128, std=0.1),
        "relations": normal(rng, _RELATIONS, 128, std=0.1),
    }
    return params, {
        "heads": rng.integers(entities, size=examples, dtype=np.int32),
        "relations": rng.integers(_RELATIONS, size=examples, dtype=np.int32),
        "tails": rng.integers(entities, size=(examples, 65), dtype=np.int32),  # The true one is first.
        "rate": RATE,
    }


def _loss(params: Tree, batch: Tree) -> jax.Array:
    guesses = params["entities"][batch["heads"]] + params["relations"][batch["relations"]]
    distances = jnp.abs(guesses[:, None] - params["entities"][batch["tails"]]).sum(-1)
    return -jax.nn.log_softmax(-distances)[:, 0].mean()


def _torch_loss(params: Tree, batch: Tree) -> Any:
    entities = params["entities"]
    guesses = torch_rows(entities, batch["heads"]) + torch_rows(params["relations"], batch["relations"])
    distances = (guesses[:, None] - torch_rows(entities, batch["tails"])).abs().sum(-1)
    return -(-distances).log_softmax(-1)[:, 0].mean()


PROGRAM = Program.from_losses(inputs, _loss, _torch_loss)
