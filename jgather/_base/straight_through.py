"""Straight-through values, whose derivative is that of something else."""

from typing import Any

import jax

from jgather._base import sharding


@jax.custom_jvp
def with_derivative_of(model: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, which stands in for `model` and has its type."""
    return value


@with_derivative_of.defjvp
def _with_derivative_of_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value = with_derivative_of(*primals)
    return value, sharding.reshard_like(tangents[0], value)
