"""Message passing: a small network reads both ends of each edge, and a node averages what it receives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import torch
from benchmarks.steps.pieces import cross_entropy, dense, torch_rows, torch_segment_sum
from benchmarks.steps.program import Inputs, Program, Tree
from benchmarks.steps.synthetic import dense_layers, labelled_graph, scaled


def inputs(rng: np.random.Generator, scale: float) -> Inputs:
    networks = [dense_layers(rng, 128, 64, 64) for _ in range(2)]
    params = {"networks": networks, "head": dense_layers(rng, 64, 16)}
    return params, labelled_graph(rng, scaled(6000, scale), 16)


def _loss(params: Tree, graph: Tree) -> jax.Array:
    x, senders, receivers = graph["features"], graph["senders"], graph["receivers"]
    counts = jax.ops.segment_sum(jnp.ones(len(receivers)), receivers, len(x))[:, None]
    for network in params["networks"]:
        ends = jnp.concatenate([x[senders], x[receivers]], axis=1)
        x = x + jax.ops.segment_sum(dense(network, ends), receivers, len(x)) / counts
    return cross_entropy(dense(params["head"], x), graph["labels"])


def _torch_loss(params: Tree, graph: Tree) -> Any:
    x, senders, receivers = graph["features"], graph["senders"], graph["receivers"]
    counts = torch_segment_sum(x.new_ones(len(receivers)), receivers, len(x))[:, None]
    for network in params["networks"]:
        ends = torch.cat([torch_rows(x, senders), torch_rows(x, receivers)], dim=1)
        x = x + torch_segment_sum(dense(network, ends, torch.relu), receivers, len(x)) / counts
    return torch.nn.functional.cross_entropy(dense(params["head"], x), graph["labels"])


PROGRAM = Program.from_losses(inputs, _loss, _torch_loss)
