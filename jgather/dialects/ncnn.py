"""The Gather layer that mmdeploy adds to ncnn, whose indices are floats."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jgather._base import arguments
from jgather._operators import gathers
from jgather._operators.indices.parsing import IndexLike, Indices
from jgather.dialects._common import errors_from, signed_indices

__all__ = ["gather"]

_OPERATOR = "ncnn.gather"


def gather(data: ArrayLike, indices: ArrayLike | IndexLike, axis: int = 0) -> jax.Array:
    """Slices of data with 1 to 3 axes, at 1-D float32 indices, each read as `trunc(float64(x) + 0.5)`.

    So halves round up, and everything between -1.5 and 0.5 reads element 0. What rounds below 0, or is not
    finite, is out of range. 1-D data ignores `axis`. The indices get no gradient.

    >>> jgather.dialects.ncnn.gather([10, 20, 30], [0.5, 1.5, -1.0, 0.49999997]).tolist()
    [20, 30, 10, 10]
    """
    data, ids = arguments.array(_OPERATOR, "data", data), _rounded(indices)
    axis = arguments.static_int(_OPERATOR, "axis", axis)
    if not 1 <= data.ndim <= 3 or ids.ndim != 1:
        raise ValueError(
            f"{_OPERATOR}: data must have 1 to 3 axes and indices exactly 1, got shapes {data.shape} and "
            f"{ids.shape}. jgather.gather takes any rank."
        )
    with errors_from(_OPERATOR):
        return gathers.gather(data, ids, 0 if data.ndim == 1 else axis, wrap_negative=False)


def _rounded(indices: Any) -> Indices:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(indices))
    try:
        values = jnp.asarray(indices) if is_traced else np.asarray(indices)
    except ValueError as error:
        raise ValueError(f"{_OPERATOR}: indices must form a regular array ({error})") from None
    if jnp.issubdtype(values.dtype, jnp.floating):
        return _round_traced(values.astype(np.float32)) if is_traced else _round_known(values)
    ids = signed_indices(_OPERATOR, values)
    return ids + (ids == -1).astype(ids.dtype)


def _round_known(values: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        whole = np.trunc(values.astype(np.float32).astype(np.float64) + 0.5)
    is_absurd = ~(np.abs(whole) < 2.0**63)
    if is_absurd.any():
        raise IndexError(
            f"{_OPERATOR}: index {values[is_absurd][0]} at position {is_absurd.argmax()} is out of range for "
            "every axis."
        )
    return whole.astype(np.int64)


@jax.jit
def _round_traced(x: jax.Array) -> jax.Array:
    # Without float64, adding 0.5 would itself round, at 0.49999997 and at odd numbers past 2**23.
    whole = jnp.floor(x)
    nearest = jnp.maximum(jnp.where(x - whole >= 0.5, whole + 1, whole), 0)
    past_last = float(np.iinfo(jax.dtypes.canonicalize_dtype(int)).max + 1)
    return jnp.where((x > -1.5) & (x < past_last), nearest, -1).astype(int)
