"""Reflected boundaries, which read as clipped ones once the coordinates are folded."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def fold(x: jax.Array, size: Any, repeats_edge: bool) -> jax.Array:
    """Reflects floats or integers about the end cells' centres, or with `repeats_edge` their outer sides.

    A coordinate that reads only an end cell may be left beyond it, so the caller must clip.
    """
    gap, last = int(repeats_edge), size - 1
    period = jnp.asarray(jax.core.max_dim(2 * (last + gap), 1), x.dtype)
    # XLA's remainder of floats is many times slower than this.
    x = lax.rem(x, period) if jnp.issubdtype(x.dtype, jnp.integer) else x - period * jnp.trunc(x / period)
    is_below = x < 0
    x = jnp.where(is_below, -gap - x, x)
    is_above = jnp.where(is_below, x > last, x >= last)
    return jnp.where(is_above, 2 * last + gap - x, x)
