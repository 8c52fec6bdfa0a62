"""ONNX's mean of floats, which is infinite only if one of its terms is."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgather._base import sharding
from jgather._base.dtypes import accumulator, padding_mark
from jgather._base.straight_through import with_derivative_of
from jgather._operators.indices.parsing import Indices

Scatter = Callable[..., jax.Array]

_HEADROOM = 2.0**40  # More than any number of terms. What it flushes to 0 is nothing beside an overflow.


def scatter_mean(
    scatter: Scatter, data: jax.Array, indices: Indices, updates: jax.Array, *axis: int
) -> jax.Array:
    def mean(data: jax.Array, indices: Indices, updates: jax.Array, **options: Any) -> jax.Array:
        return scatter(data, indices, updates, *axis, reduce="mean", **options)

    plain = mean(data, indices, updates)
    wide = accumulator(data.dtype)
    if not jnp.issubdtype(wide, jnp.floating) or jnp.finfo(data.dtype).maxexp < jnp.finfo(wide).maxexp:
        return plain
    data, updates = lax.stop_gradient((data, updates))

    def careful_mean(step: Any, data: jax.Array) -> jax.Array:
        headroom = jnp.asarray(step + 1, data.dtype) * _HEADROOM  # By step, or XLA hoists it out of the loop.
        means, small = mean(data, indices, updates), mean(data / headroom, indices, updates / headroom)
        top = jnp.finfo(data.dtype).max / headroom  # Rounding can carry a mean past its terms.
        small = sharding.select(jnp.isfinite(small), jnp.clip(small, -top, top), small)
        return sharding.select(jnp.isfinite(means), means, small * headroom)

    # Updates with finite squares cannot move the largest float by one step, so the data need not be read.
    is_huge = ~jnp.isfinite(jnp.square(updates.astype(wide)).sum())
    if not isinstance(is_huge, jax.core.Tracer) and not is_huge:
        return plain
    if not isinstance(is_huge, jax.core.Tracer) or 0 in indices.shape:
        return with_derivative_of(plain, careful_mean(0, data))
    # A `cond` would copy the data. So a loop runs once or not at all, and if it ran all else is padding.
    data = sharding.vary_together(data, jnp.asarray(indices), updates)[0]
    data = lax.fori_loop(0, is_huge.astype(jnp.int32), careful_mean, data)
    ids = jnp.asarray(indices, int)
    mark = padding_mark(ids.dtype)
    return with_derivative_of(
        plain, mean(data, jnp.where(is_huge, mark, ids), updates, padding_index=int(mark))
    )
