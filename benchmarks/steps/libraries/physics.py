"""Atoms by jax-md and e3nn, and gravity by jaxpm."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from benchmarks.steps.libraries.training import ids, with_momentum
from benchmarks.steps.program import Call, Tree
from benchmarks.steps.synthetic import lattice, normal, scaled


def liquid(layout: str, rng: Generator, scale: float) -> Call:
    """The Lennard-Jones energy and its gradient, from a neighbour list of this layout."""
    from jax_md import energy, partition, space

    side, spacing = max(9, round(25 * scale ** (1 / 3))), 1.08
    positions = jnp.float32(spacing * (lattice(side) + 0.5) + rng.uniform(-0.08, 0.08, (side**3, 3)))
    lister, energy_of = energy.lennard_jones_neighbor_list(
        space.periodic(spacing * side)[0], spacing * side, format=partition.NeighborListFormat[layout]
    )

    def step(positions: jax.Array, neighbours: Any) -> Any:
        return jax.value_and_grad(energy_of)(positions, neighbor=neighbours)

    return step, (positions, lister.allocate(positions))


def equivariant_convolution(rng: Generator, scale: float) -> Call:
    """As in NequIP: each sender's features times the edge's spherical harmonics, weighted by its length."""
    import e3nn_jax as e3nn

    atoms, edges = max(64, scaled(2000, scale)), scaled(40_000, scale)
    irreps = e3nn.Irreps("16x0e + 16x1o")

    def loss(params: Tree, positions: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
        offsets = e3nn.IrrepsArray("1o", positions[receivers] - positions[senders])
        harmonics = e3nn.spherical_harmonics([0, 1], offsets, True)
        features = e3nn.IrrepsArray(irreps, params["features"])[senders]
        products = e3nn.tensor_product(features, harmonics, filter_ir_out=["0e", "1o"])
        weights = e3nn.bessel(e3nn.norm(offsets).array[:, 0], 8, 8.0) @ params["radial"]
        return jnp.mean(e3nn.scatter_sum(products * weights, dst=receivers, output_size=atoms).array ** 2)

    params = {"features": normal(rng, atoms, irreps.dim), "radial": normal(rng, 8, 64)}
    receivers = np.sort(ids(rng, atoms, edges))
    senders = (receivers + 1 + ids(rng, 50, edges)) % atoms
    return with_momentum(loss, params, normal(rng, atoms, 3), senders, receivers)


def particle_mesh(rng: Generator, scale: float) -> Call:
    """The gradient of `pm_forces`, which deposits the particles, takes FFTs and interpolates three fields."""
    from jaxpm.pm import pm_forces

    side = max(8, 2 * round(24 * scale ** (1 / 3)))

    def loss(positions: jax.Array) -> jax.Array:
        return jnp.mean(pm_forces(positions, mesh_shape=(side,) * 3) ** 2)

    positions = np.float32(lattice(side)) + normal(rng, side**3, 3, std=2.0)
    return jax.value_and_grad(loss), (positions.reshape(side, side, side, 3),)
