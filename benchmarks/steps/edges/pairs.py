"""A time step of Lennard-Jones atoms in a periodic box, from a padded list of pairs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import torch
from benchmarks.steps.pieces import torch_rows
from benchmarks.steps.program import Inputs, Program, Tree, compiled_by_torch
from benchmarks.steps.synthetic import lattice, normal

_SPACING, _TIME_STEP = 1.1, 1e-3


def inputs(rng: np.random.Generator, scale: float) -> Inputs:
    side = max(6, round(32 * scale ** (1 / 3)))
    sites, shifts = lattice(side), lattice(5) - 2
    squares = (shifts**2).sum(1)
    shifts = shifts[(squares > 0) & (squares <= 5)]
    senders = np.ravel_multi_index((sites[:, None] + shifts).reshape(-1, 3).T, (side,) * 3, mode="wrap")
    ends = {"senders": senders, "receivers": np.arange(len(sites)).repeat(len(shifts))}
    padded = partial(np.pad, pad_width=(0, len(senders) // 8), constant_values=len(sites))
    positions = np.float32(_SPACING * sites) + normal(rng, *sites.shape, std=0.03)
    batch = {name: padded(ids).astype(np.int32) for name, ids in ends.items()}
    state = {"positions": positions, "velocities": np.zeros_like(positions)}
    return state, batch | {"box": np.float32(_SPACING * side)}


def _energy(positions: jax.Array, batch: Tree) -> jax.Array:
    offsets = positions[batch["senders"]] - positions[batch["receivers"]]
    offsets = offsets - batch["box"] * jnp.round(offsets / batch["box"])
    is_pair = batch["senders"] < len(positions)
    attraction = jnp.where(is_pair, (offsets**2).sum(-1), 1) ** -3
    return jnp.where(is_pair, 2 * (attraction**2 - attraction), 0).sum()


def _advance(state: Tree, slopes: Any) -> Tree:
    velocities = state["velocities"] - _TIME_STEP * slopes
    return {"positions": state["positions"] + _TIME_STEP * velocities, "velocities": velocities}


def _step(state: Tree, batch: Tree) -> tuple[Tree, jax.Array]:
    energy, slopes = jax.value_and_grad(_energy)(state["positions"], batch)
    return _advance(state, slopes), energy


def _torch_energy(positions: Any, batch: Tree) -> Any:
    senders, receivers = (batch[end].clamp(max=len(positions) - 1) for end in ("senders", "receivers"))
    offsets = torch_rows(positions, senders) - torch_rows(positions, receivers)
    offsets = offsets - batch["box"] * torch.round(offsets / batch["box"])
    is_pair = batch["senders"] < len(positions)
    attraction = torch.where(is_pair, (offsets**2).sum(-1), 1).reciprocal() ** 3
    return torch.where(is_pair, 2 * (attraction**2 - attraction), 0).sum()


def _torch_step(energy_of: Callable[[Any, Tree], Any], state: Tree, batch: Tree) -> tuple[Tree, Any]:
    positions = state["positions"].detach().requires_grad_()
    energy = energy_of(positions, batch)
    state.update(_advance(state, *torch.autograd.grad(energy, positions)))
    return state, energy


PROGRAM = Program(
    inputs,
    _step,
    None,
    partial(_torch_step, _torch_energy),
    compiled_in_torch=partial(_torch_step, compiled_by_torch(_torch_energy)),
)
