"""Facts about dtypes that every layer shares."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The dtype in which values of `dtype` are summed: float32 for every narrower float."""
    if jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4:
        return np.dtype(np.float32)
    return np.dtype(dtype)


def is_key(dtype: DTypeLike) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def poison(dtype: DTypeLike) -> np.ndarray:
    """What a bad index reads when it can be neither reported nor excused: `jnp.take`'s fill value."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.array(np.nan).astype(dtype)
    if jnp.issubdtype(dtype, jnp.signedinteger):
        return np.array(jnp.iinfo(dtype).min, dtype)
    if jnp.issubdtype(dtype, jnp.unsignedinteger):
        return np.array(jnp.iinfo(dtype).max, dtype)
    return np.array(True)
