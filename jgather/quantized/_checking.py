"""Finds what a new table could not store."""

import jax
import jax.numpy as jnp

from jgather._base import sharding
from jgather._base.packing import Packing


def first_bad_block(is_finite: jax.Array, packing: Packing) -> str | None:
    """Its elements, as a subscript such as `3, 0:32`. `None` if all are finite, or if that is not known."""
    if isinstance(is_finite, jax.core.Tracer) or is_finite.all():
        return None
    *row, block = map(int, jnp.unravel_index(jnp.argmin(sharding.whole(is_finite)), is_finite.shape))
    start = block * packing.block_size
    return ", ".join([*map(str, row), f"{start}:{min(start + packing.block_size, packing.width)}"])
