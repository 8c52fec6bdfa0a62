"""Masks with a bit for each element of a row, lowest bit first."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jgather._base.canonical import Shape


def mask_bytes(row_shape: Shape) -> Any:
    return (math.prod(row_shape) + 7) // 8


def pack_mask(bits: jax.Array, row_shape: Shape) -> jax.Array:
    """From bools `[..., *row_shape]`."""
    edges, width, length = (
        bits.shape[: bits.ndim - len(row_shape)],
        math.prod(row_shape),
        mask_bytes(row_shape),
    )
    padding = [(0, 0, 0)] * len(edges) + [(0, 8 * length - width, 0)]
    bits = jax.lax.pad(bits.reshape(*edges, width), False, padding).reshape(*edges, length, 8)
    places = jax.lax.broadcasted_iota(jnp.uint8, bits.shape, bits.ndim - 1)
    return (bits.astype(jnp.uint8) << places).sum(-1, jnp.uint8)


def unpack_mask(mask: jax.Array, row_shape: Shape) -> jax.Array:
    *edges, length = mask.shape
    width = math.prod(row_shape)
    if length == 1:  # With no reshaping of bits, XLA tests a row's as one vector.
        places = jax.lax.broadcasted_iota(jnp.int32, (*edges, width), len(edges))
        return (mask.astype(jnp.int32) & (1 << places) != 0).reshape(*edges, *row_shape)
    places = jax.lax.broadcasted_iota(jnp.uint8, (*mask.shape, 8), mask.ndim)
    bits = ((mask[..., None] >> places) & 1 == 1).reshape(*edges, 8 * length)
    return jax.lax.pad(bits, False, [(0, 0, 0)] * len(edges) + [(0, width - 8 * length, 0)]).reshape(
        *edges, *row_shape
    )
