"""dm-pix's rotation of colour images."""

import jax
import jax.numpy as jnp
from numpy.random import Generator

from benchmarks.steps.program import Call
from benchmarks.steps.synthetic import normal


def rotation(rng: Generator, scale: float) -> Call:
    """As an augmentation, with no gradient."""
    import dm_pix

    count = max(1, round(8 * scale))
    return jax.vmap(dm_pix.rotate), (normal(rng, count, 224, 224, 3), normal(rng, count, std=0.3))


def rotation_gradient(rng: Generator, scale: float) -> Call:
    """As a layer on half as many images, with the gradient in them and in the angles."""
    rotate, arguments = rotation(rng, scale / 2)
    return jax.value_and_grad(lambda images, angles: jnp.mean(rotate(images, angles) ** 2), (0, 1)), arguments
