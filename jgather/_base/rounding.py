"""Stochastic rounding to half precision. The CPU kernels draw the same bits."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jgather._base import sharding


def round_stochastically(
    x: jax.Array, dtype: DTypeLike, seed: jax.Array, rows: jax.Array | None = None
) -> jax.Array:
    """Each element goes to one of its two neighbours in `dtype`, and on average stays what it is.

    The noise depends on the element's place in a table, in which `x` is these `rows`, or else every row.
    A seed of 0 gives the nearest neighbour.
    """
    dropped = 23 - jnp.finfo(dtype).nmant
    exact = lax.stop_gradient(x).astype(np.float32)
    places = sharding.reshard_like(_places(x.shape, rows), x)
    noise = _scrambled(places * np.uint32(0x9E3779B9) + seed) >> (32 - dropped)
    # The subnormals of float16 are spaced like its least normal numbers, so they are lifted to those.
    least_normal = np.float32(2**-14 if dtype == np.float16 else 0)
    lift = jnp.where(abs(exact) < least_normal, least_normal, np.float32(0))
    bits = (lax.bitcast_convert_type(abs(exact) + lift, np.uint32) + noise) >> dropped << dropped
    rounded = jnp.copysign(lax.bitcast_convert_type(bits, np.float32) - lift, exact)
    # As with any other rounding, the derivative is 1.
    wide = x.astype(np.float32)
    return jnp.where(jnp.isfinite(exact) & (seed != 0), rounded + (wide - exact), wide).astype(dtype)


def seed_from(*sources: Any) -> jax.Array:
    """A hash of the bits in these trees of arrays. It is never 0."""
    seed = jnp.uint32(0)
    for x in map(jnp.asarray, jax.tree.leaves(sources)):
        if jnp.issubdtype(x.dtype, jnp.inexact):
            x = lax.bitcast_convert_type(lax.stop_gradient(x).real.astype(np.float32), np.uint32)
        seed = _scrambled(seed * np.uint32(0x9E3779B9) + x.astype(np.uint32).sum(dtype=np.uint32) + 1)
    return seed | 1


def _places(shape: tuple[int, ...], rows: jax.Array | None) -> jax.Array:
    """Each element's number in row-major order, modulo 2**32."""
    places = jnp.zeros(shape, np.uint32)
    for axis in range(len(shape)):
        along = lax.iota(np.uint32, shape[axis]) if axis or rows is None else rows.astype(np.uint32)
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        places += lax.broadcast_in_dim(along * stride, shape, (axis,))
    return places


def _scrambled(x: jax.Array) -> jax.Array:
    """MurmurHash3's last step."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
