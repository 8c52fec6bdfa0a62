"""GATv2: attention whose scores follow a nonlinearity on whole rows, so they are not dots of lookups."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import torch
from benchmarks.steps.pieces import cross_entropy, dense, torch_rows, torch_segment_sum
from benchmarks.steps.program import Inputs, Program, Tree
from benchmarks.steps.synthetic import dense_layers, labelled_graph, normal, scaled

_HEADS = 4, 16


def inputs(rng: np.random.Generator, scale: float) -> Inputs:
    layers = [
        {
            "source": normal(rng, 64, *_HEADS, std=0.125),
            "target": normal(rng, 64, *_HEADS, std=0.125),
            "attention": normal(rng, *_HEADS, std=0.25),
        }
        for _ in range(2)
    ]
    return {"layers": layers, "head": dense_layers(rng, 64, 16)}, labelled_graph(rng, scaled(6000, scale), 16)


def _loss(params: Tree, graph: Tree) -> jax.Array:
    x, senders, receivers = graph["features"], graph["senders"], graph["receivers"]
    nodes = len(x)
    for layer in params["layers"]:
        sources = jnp.einsum("nf,fhd->nhd", x, layer["source"])[senders]
        targets = jnp.einsum("nf,fhd->nhd", x, layer["target"])[receivers]
        scores = (jax.nn.leaky_relu(sources + targets, 0.2) * layer["attention"]).sum(-1)
        peaks = jax.ops.segment_max(jax.lax.stop_gradient(scores), receivers, nodes)
        shares = jnp.exp(scores - peaks[receivers])
        shares = shares / jax.ops.segment_sum(shares, receivers, nodes)[receivers]
        x = jax.nn.elu(jax.ops.segment_sum(sources * shares[..., None], receivers, nodes).reshape(nodes, -1))
    return cross_entropy(dense(params["head"], x), graph["labels"])


def _torch_loss(params: Tree, graph: Tree) -> Any:
    x, senders, receivers = graph["features"], graph["senders"], graph["receivers"]
    nodes, functional = len(x), torch.nn.functional
    for layer in params["layers"]:
        sources = torch_rows(torch.einsum("nf,fhd->nhd", x, layer["source"]), senders)
        targets = torch_rows(torch.einsum("nf,fhd->nhd", x, layer["target"]), receivers)
        scores = (functional.leaky_relu(sources + targets, 0.2) * layer["attention"]).sum(-1)
        places = receivers[:, None].expand_as(scores)
        peaks = x.new_full((nodes, _HEADS[0]), -np.inf).scatter_reduce(0, places, scores.detach(), "amax")
        shares = torch.exp(scores - torch_rows(peaks, receivers))
        shares = shares / torch_rows(torch_segment_sum(shares, receivers, nodes), receivers)
        x = functional.elu(torch_segment_sum(sources * shares[..., None], receivers, nodes).flatten(1))
    return functional.cross_entropy(dense(params["head"], x), graph["labels"])


PROGRAM = Program.from_losses(inputs, _loss, _torch_loss)
