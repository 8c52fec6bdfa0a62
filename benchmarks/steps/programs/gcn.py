"""A graph convolution: two layers of a weighted gather and a segment sum, over the whole graph."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

import jgather
from benchmarks.harness import torch
from benchmarks.steps.pieces import cross_entropy
from benchmarks.steps.program import Inputs, Program, Tree, descend, descend_in_torch
from benchmarks.steps.synthetic import labelled_graph, layers, scaled


def inputs(rng: np.random.Generator, scale: float) -> Inputs:
    graph = labelled_graph(rng, scaled(20_000, scale), classes=32)
    degrees = np.bincount(graph["receivers"]).astype(np.float32)
    graph["norms"] = (degrees[graph["senders"]] * degrees[graph["receivers"]]) ** -0.5
    return {"layers": layers(rng, 64, 64, 32)}, graph


def _loss(propagate: Callable[[Array, Tree], Array], params: Tree, graph: Tree) -> Array:
    first, second = params["layers"]
    hidden = jax.nn.relu(propagate(graph["features"] @ first, graph))
    return cross_entropy(propagate(hidden @ second, graph), graph["labels"])


def _plain(x: Array, graph: Tree) -> Array:
    messages = x[graph["senders"]] * graph["norms"][:, None]
    return jax.ops.segment_sum(messages, graph["receivers"], len(x))


def _ours(x: Array, graph: Tree) -> Array:
    return jgather.gather_reduce(
        x, graph["senders"], segment_ids=graph["receivers"], num_segments=len(x), weights=graph["norms"]
    )


def _with_csr(params: Tree, graph: Tree) -> Inputs:
    """Adds the product with the adjacency matrix. Autograd alone would transpose it in every step."""
    nodes, ends = len(graph["features"]), torch.stack([graph["receivers"], graph["senders"]])
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls CSR a beta.
        matrix, transposed = (
            torch.sparse_coo_tensor(pairs, graph["norms"], (nodes, nodes)).to_sparse_csr()
            for pairs in (ends, ends.flip(0))
        )

    class Propagate(torch.autograd.Function):
        forward = staticmethod(lambda _, x: matrix @ x)
        backward = staticmethod(lambda _, cotangent: transposed @ cotangent)

    return params, graph | {"propagate": Propagate.apply}


def _torch_loss(params: Tree, graph: Tree) -> Any:
    (first, second), propagate = params["layers"], graph["propagate"]
    hidden = propagate(graph["features"] @ first).relu()
    return torch.nn.functional.cross_entropy(propagate(hidden @ second), graph["labels"])


PROGRAM = Program(
    inputs,
    descend(partial(_loss, _plain)),
    descend(partial(_loss, _ours)),
    descend_in_torch(_torch_loss),
    _with_csr,
)
