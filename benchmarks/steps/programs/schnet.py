"""SchNet: a learned filter on each edge times the sender's features.

The loss is on the forces, which are a gradient themselves, so the step takes second derivatives.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgather
from benchmarks.harness import torch
from benchmarks.steps.pieces import mlp, torch_segment_sum
from benchmarks.steps.program import RATE, Inputs, Program, Tree, descend, descend_in_torch
from benchmarks.steps.synthetic import layers, normal, scaled

_ATOMS = 21  # In each molecule, all within the cutoff of each other.
_CENTRES = np.linspace(0, 5, 20, dtype=np.float32)


def inputs(rng: np.random.Generator, scale: float) -> Inputs:
    molecules = scaled(32, scale)
    pairs = np.stack(np.nonzero(~np.eye(_ATOMS, dtype=bool)))
    receivers, senders = (pairs[:, None] + _ATOMS * np.arange(molecules)[:, None]).reshape(2, -1)
    blocks = [
        {
            "filter": layers(rng, len(_CENTRES), 64, 64),
            "before": normal(rng, 64, 64, std=0.125),
            "after": layers(rng, 64, 64, 64),
        }
        for _ in range(3)
    ]
    return {"elements": normal(rng, 10, 64), "blocks": blocks, "head": layers(rng, 64, 32, 1)}, {
        "senders": senders.astype(np.int32),
        "receivers": receivers.astype(np.int32),
        "species": rng.integers(10, size=molecules * _ATOMS, dtype=np.int32),
        "positions": normal(rng, molecules * _ATOMS, 3),
        "forces": normal(rng, molecules * _ATOMS, 3),
        "rate": RATE,
    }


def _energy(
    convolve: Callable[..., Any], silu: Callable[..., Any], params: Tree, basis: Any, batch: Tree
) -> Any:
    x = params["elements"][batch["species"]]
    for block in params["blocks"]:
        filters = mlp(block["filter"], basis, silu)
        sums = convolve(x @ block["before"], filters, batch["senders"], batch["receivers"])
        x = x + mlp(block["after"], sums, silu)
    return mlp(params["head"], x, silu).sum()


def _loss(convolve: Callable[..., Array], params: Tree, batch: Tree) -> Array:
    def energy(positions: Array) -> Array:
        offsets = positions[batch["senders"]] - positions[batch["receivers"]]
        basis = jnp.exp(-4 * (jnp.linalg.norm(offsets, axis=1, keepdims=True) - _CENTRES) ** 2)
        return _energy(convolve, jax.nn.silu, params, basis, batch)

    forces = -jax.grad(energy)(batch["positions"])
    return jnp.mean((forces - batch["forces"]) ** 2)


def _plain(x: Array, filters: Array, senders: Array, receivers: Array) -> Array:
    return jax.ops.segment_sum(x[senders] * filters, receivers, len(x))


def _ours(x: Array, filters: Array, senders: Array, receivers: Array) -> Array:
    return jgather.gather_reduce(x, senders, segment_ids=receivers, num_segments=len(x), weights=filters)


def _in_torch(x: Any, filters: Any, senders: Any, receivers: Any) -> Any:
    return torch_segment_sum(x.index_select(0, senders) * filters, receivers, len(x))


def _torch_loss(params: Tree, batch: Tree) -> Any:
    positions = batch["positions"].detach().requires_grad_()
    offsets = positions.index_select(0, batch["senders"]) - positions.index_select(0, batch["receivers"])
    basis = torch.exp(-4 * (offsets.norm(dim=1, keepdim=True) - offsets.new_tensor(_CENTRES)) ** 2)
    energy = _energy(_in_torch, torch.nn.functional.silu, params, basis, batch)
    (slopes,) = torch.autograd.grad(energy, positions, create_graph=True)
    return torch.nn.functional.mse_loss(-slopes, batch["forces"])


PROGRAM = Program(
    inputs, descend(partial(_loss, _plain)), descend(partial(_loss, _ours)), descend_in_torch(_torch_loss)
)
