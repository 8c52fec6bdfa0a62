"""EdgeConv on point clouds: a layer reads a point and its offset to each neighbour, and the largest wins."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import torch
from benchmarks.steps.pieces import cross_entropy, dense, torch_rows
from benchmarks.steps.program import RATE, Inputs, Program, Tree
from benchmarks.steps.synthetic import dense_layers, normal, scaled

_POINTS, _NEIGHBOURS = 1024, 20


def inputs(rng: np.random.Generator, scale: float) -> Inputs:
    clouds = scaled(4, scale)
    params = {"layers": [dense_layers(rng, 128, 64) for _ in range(2)], "head": dense_layers(rng, 64, 16)}
    return params, {
        "features": normal(rng, clouds, _POINTS, 64),
        "neighbours": rng.integers(_POINTS, size=(clouds, _POINTS, _NEIGHBOURS), dtype=np.int32),
        "labels": rng.integers(16, size=clouds * _POINTS, dtype=np.int32),
        "rate": RATE,
    }


def _loss(params: Tree, batch: Tree) -> jax.Array:
    def logits_of_cloud(x: jax.Array, neighbours: jax.Array) -> jax.Array:
        for layer in params["layers"]:
            near = x[neighbours]
            centres = jnp.broadcast_to(x[:, None], near.shape)
            outputs = dense(layer, jnp.concatenate([near - centres, centres], axis=-1))
            x = jax.nn.leaky_relu(outputs, 0.2).max(1)
        return dense(params["head"], x)

    logits = jax.vmap(logits_of_cloud)(batch["features"], batch["neighbours"])
    return cross_entropy(logits.reshape(-1, 16), batch["labels"])


def _torch_loss(params: Tree, batch: Tree) -> Any:
    x, neighbours = batch["features"].flatten(0, 1), batch["neighbours"]
    firsts = _POINTS * torch.arange(len(neighbours), device=x.device)
    neighbours = (neighbours + firsts[:, None, None]).flatten(0, 1)
    for layer in params["layers"]:
        near = torch_rows(x, neighbours)
        centres = x[:, None].expand_as(near)
        outputs = dense(layer, torch.cat([near - centres, centres], dim=-1))
        x = torch.nn.functional.leaky_relu(outputs, 0.2).max(1).values
    return torch.nn.functional.cross_entropy(dense(params["head"], x), batch["labels"])


PROGRAM = Program.from_losses(inputs, _loss, _torch_loss)
