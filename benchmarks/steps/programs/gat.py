"""Graph attention: two layers of edge scores, a softmax over each node's edges, and a sum for each head."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgather
from benchmarks.harness import torch
from benchmarks.steps.pieces import cross_entropy, mlp, torch_segment_sum
from benchmarks.steps.program import Inputs, Program, Tree, descend, descend_in_torch
from benchmarks.steps.synthetic import labelled_graph, layers, normal, scaled

_SLOPE = 0.2


def inputs(rng: np.random.Generator, scale: float) -> Inputs:
    attention = [
        {
            "values": normal(rng, 64, 4, 16, std=0.125),
            "sending": normal(rng, 4, 16, std=0.25),
            "receiving": normal(rng, 4, 16, std=0.25),
        }
        for _ in range(2)
    ]
    params = {"layers": attention, "head": layers(rng, 64, 16)}
    return params, labelled_graph(rng, scaled(8_000, scale), classes=16)


def _loss(attend: Callable[..., Array], params: Tree, graph: Tree) -> Array:
    x = graph["features"]
    for layer in params["layers"]:
        values = jnp.einsum("nf,fhd->nhd", x, layer["values"])
        sums = attend(values, *_node_scores(layer, values), graph["senders"], graph["receivers"])
        x = jax.nn.elu(sums.reshape(len(x), -1))
    return cross_entropy(mlp(params["head"], x), graph["labels"])


def _node_scores(layer: Tree, values: Any) -> tuple[Any, Any]:
    """`[nodes, heads]` as a sender, and as a receiver."""
    return (values * layer["sending"]).sum(-1), (values * layer["receiving"]).sum(-1)


def _plain(values: Array, sending: Array, receiving: Array, senders: Array, receivers: Array) -> Array:
    nodes = len(values)
    scores = jax.nn.leaky_relu(sending[senders] + receiving[receivers], _SLOPE)
    peaks = jax.ops.segment_max(jax.lax.stop_gradient(scores), receivers, nodes)
    weights = jnp.exp(scores - peaks[receivers])
    weights /= jax.ops.segment_sum(weights, receivers, nodes)[receivers]
    return jax.ops.segment_sum(values[senders] * weights[..., None], receivers, nodes)


def _ours(values: Array, sending: Array, receiving: Array, senders: Array, receivers: Array) -> Array:
    nodes = len(values)
    scores = jgather.gather(sending, senders) + jgather.gather(receiving, receivers)
    weights = jgather.segment_softmax(jax.nn.leaky_relu(scores, _SLOPE), receivers, nodes)
    return jgather.gather_reduce(values, senders, segment_ids=receivers, num_segments=nodes, weights=weights)


def _torch_edges(values: Any, weights: Any, graph: Tree) -> Any:
    messages = values.index_select(0, graph["senders"]) * weights[..., None]
    return torch_segment_sum(messages, graph["receivers"], len(values)).flatten(1)


def _torch_bags(values: Any, weights: Any, graph: Tree) -> Any:
    bags = partial(torch.nn.functional.embedding_bag, graph["senders"], offsets=graph["offsets"], mode="sum")
    heads = zip(values.transpose(0, 1).contiguous(), weights.T.contiguous(), strict=True)
    return torch.cat([bags(table, per_sample_weights=factors) for table, factors in heads], 1)


def _torch_loss(aggregate: Callable[..., Any], params: Tree, graph: Tree) -> Any:
    functional, x = torch.nn.functional, graph["features"]
    senders, receivers, nodes = graph["senders"], graph["receivers"], len(x)
    for layer in params["layers"]:
        values = torch.tensordot(x, layer["values"], 1)
        sending, receiving = _node_scores(layer, values)
        scores = sending.index_select(0, senders) + receiving.index_select(0, receivers)
        scores = functional.leaky_relu(scores, _SLOPE)
        peaks = sending.new_full(sending.shape, -torch.inf)
        peaks.scatter_reduce_(0, receivers[:, None].expand_as(scores), scores.detach(), "amax")
        weights = torch.exp(scores - peaks.index_select(0, receivers))
        weights = weights / torch_segment_sum(weights, receivers, nodes).index_select(0, receivers)
        x = functional.elu(aggregate(values, weights, graph))
    return functional.cross_entropy(mlp(params["head"], x), graph["labels"])


def _with_offsets(params: Tree, graph: Tree) -> Inputs:
    degrees = graph["receivers"].bincount()
    return params, graph | {"offsets": degrees.cumsum(0) - degrees}


PROGRAM = Program(
    inputs,
    descend(partial(_loss, _plain)),
    descend(partial(_loss, _ours)),
    descend_in_torch(partial(_torch_loss, _torch_bags)),
    _with_offsets,
    descend_in_torch(partial(_torch_loss, _torch_edges)),
)
