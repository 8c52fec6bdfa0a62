"""Finite elements: gradient descent on the neo-Hookean energy of a block of tetrahedra."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import torch
from benchmarks.steps.pieces import torch_rows
from benchmarks.steps.program import RATE, Inputs, Program, Tree
from benchmarks.steps.synthetic import lattice, normal


def inputs(rng: np.random.Generator, scale: float) -> Inputs:
    side = max(3, round(44 * scale ** (1 / 3)))
    # Each order of the axes is a walk along a cube's edges, whose four stops are one of its six tetrahedra.
    walks = np.eye(3, dtype=int)[list(itertools.permutations(range(3)))].cumsum(1)
    corners = lattice(side - 1)[:, None, None] + np.pad(walks, ((0, 0), (1, 0), (0, 0)))
    cells = np.ravel_multi_index(np.moveaxis(corners, -1, 0), (side,) * 3).reshape(-1, 4)
    return {"positions": np.float32(lattice(side)) + normal(rng, side**3, 3, std=0.05)}, {
        "cells": cells.astype(np.int32),
        "rest_inverses": np.tile(np.float32(np.linalg.inv(walks)), (len(corners), 1, 1)),
        "rate": RATE,
    }


def _energy(corners: jax.Array, rest_inverse: jax.Array) -> jax.Array:
    deformation = rest_inverse @ (corners[1:] - corners[0])
    log_volume = jnp.log(jnp.linalg.det(deformation))
    return ((deformation**2).sum() - 3) / 2 - log_volume + log_volume**2


def _loss(params: Tree, mesh: Tree) -> jax.Array:
    return jax.vmap(_energy)(params["positions"][mesh["cells"]], mesh["rest_inverses"]).mean()


def _torch_loss(params: Tree, mesh: Tree) -> Any:
    """The products and the determinant are written out, which is quicker than `bmm` and `det`."""
    corners = torch_rows(params["positions"], mesh["cells"])
    sides = corners[:, 1:] - corners[:, :1]
    deformation = (mesh["rest_inverses"][..., None] * sides[:, None]).sum(2)
    a, b, c = deformation.unbind(1)
    log_volume = (torch.linalg.cross(a, b) * c).sum(-1).log()
    return (((deformation**2).sum((1, 2)) - 3) / 2 - log_volume + log_volume**2).mean()


PROGRAM = Program.from_losses(inputs, _loss, _torch_loss)
