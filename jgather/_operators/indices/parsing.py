"""Accepts indices in any ordinary spelling without losing a bit of them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgather._base import arguments

IndexLike = jax.Array | np.ndarray | np.integer | int | Sequence[Any]
Indices = jax.Array | np.ndarray


def as_indices(operator: str, value: Any, name: str = "indices") -> Indices:
    """`value` as an integer array. Host values stay on the host, where JAX cannot cut them to 32 bits."""
    # A matrix, which SciPy's sparse `argmax` returns, would stay 2-D however it is indexed.
    is_array = isinstance(value, jax.Array | np.ndarray) and not isinstance(value, np.matrix)
    indices = value if is_array else _from_python(operator, name, value)
    if indices.dtype == object and all(_is_int(item) for item in indices.ravel()):
        return indices
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        advice = (
            "jnp.nonzero(mask) turns a mask into indices" if indices.dtype == bool else "use .astype(int)"
        )
        raise TypeError(
            f"{operator}: {name} must be integers, got {indices.dtype} of shape {indices.shape}; {advice}."
        )
    return indices


def rearranged(indices: Indices, rearrange: Callable[[Any], Any]) -> Indices:
    """`rearrange(indices)`. Known indices stay known under `jit`, so that a bad one still raises."""
    if isinstance(indices, jax.core.Tracer):
        return rearrange(indices)
    with jax.core.eval_context():
        return rearrange(indices)


def as_single_tuples(indices: Indices) -> Indices:
    """Each index as a tuple of one."""
    return rearranged(
        indices, lambda x: x[..., None] if isinstance(x, np.ndarray) else lax.expand_dims(x, [-1])
    )


def _from_python(operator: str, name: str, value: Any) -> Indices:
    try:
        indices = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return arguments.array(operator, name, value)
    except ValueError as error:
        raise ValueError(f"{operator}: {name} must form a regular array ({error})") from None
    if indices.dtype.kind == "f":
        # NumPy makes floats of an empty list, and of ints that share no 64-bit type.
        exact = np.asarray(value, dtype=object)
        return exact if all(_is_int(item) for item in exact.flat) else indices
    return indices


def _is_int(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)
