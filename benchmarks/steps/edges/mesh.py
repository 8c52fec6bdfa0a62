"""A learned simulator on a mesh. Each edge has a state that every block updates, and that must be stored."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import torch
from benchmarks.steps.pieces import cross_entropy, dense, torch_rows, torch_segment_sum
from benchmarks.steps.program import Inputs, Program, Tree
from benchmarks.steps.synthetic import dense_layers, labelled_graph, normal, scaled


def inputs(rng: np.random.Generator, scale: float) -> Inputs:
    graph = labelled_graph(rng, scaled(3000, scale), 16)
    graph["offsets"] = normal(rng, len(graph["senders"]), 3)
    blocks = [
        {"edge": dense_layers(rng, 192, 64, 64), "node": dense_layers(rng, 128, 64, 64)} for _ in range(3)
    ]
    return {"encoder": dense_layers(rng, 3, 64), "blocks": blocks, "head": dense_layers(rng, 64, 16)}, graph


def _loss(params: Tree, graph: Tree) -> jax.Array:
    def change(network: list[Tree], *parts: jax.Array) -> jax.Array:
        return jax.nn.standardize(dense(network, jnp.concatenate(parts, axis=1)))

    x, senders, receivers = graph["features"], graph["senders"], graph["receivers"]
    states = dense(params["encoder"], graph["offsets"])
    for block in params["blocks"]:
        states = states + change(block["edge"], states, x[senders], x[receivers])
        x = x + change(block["node"], x, jax.ops.segment_sum(states, receivers, len(x)))
    return cross_entropy(dense(params["head"], x), graph["labels"])


def _torch_loss(params: Tree, graph: Tree) -> Any:
    def change(network: list[Tree], *parts: Any) -> Any:
        return torch.nn.functional.layer_norm(dense(network, torch.cat(parts, dim=1), torch.relu), (64,))

    x, senders, receivers = graph["features"], graph["senders"], graph["receivers"]
    states = dense(params["encoder"], graph["offsets"])
    for block in params["blocks"]:
        states = states + change(block["edge"], states, torch_rows(x, senders), torch_rows(x, receivers))
        x = x + change(block["node"], x, torch_segment_sum(states, receivers, len(x)))
    return torch.nn.functional.cross_entropy(dense(params["head"], x), graph["labels"])


# On some processors a `relu` in plain JAX falls on its other side, which puts JAX 1e-3 from float64.
PROGRAM = replace(Program.from_losses(inputs, _loss, _torch_loss), tolerance=3e-3)
