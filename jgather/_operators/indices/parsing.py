"""Accepts indices in any ordinary spelling without losing a bit of them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgather._base import arguments, concrete
from jgather._base.table import Table

IndexLike = jax.Array | np.ndarray | np.integer | int | Sequence[Any]
Indices = jax.Array | np.ndarray


def as_indices(operator: str, value: Any, name: str = "indices", **neighbours: Any) -> Indices:
    """`value` as an integer array. Host values stay on the host, where JAX cannot cut them to 32 bits.

    `neighbours` are the arguments, by name, that a caller may have swapped with this one.
    """
    if np.ma.is_masked(value):
        raise TypeError(
            f"{operator}: {name} is a masked array, whose mask would be lost. Pass {name}.filled(-1), and "
            "say with padding_index=-1 that those are padding."
        )
    # A subclass becomes a plain array. A matrix, which SciPy's sparse `argmax` returns, would stay 2-D.
    is_array = isinstance(value, jax.Array) or type(value) is np.ndarray
    indices = arguments.in_native_order(value if is_array else _from_python(operator, name, value))
    if indices.dtype == object and all(_is_int(item) for item in indices.ravel()):
        return indices
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"{operator}: {name} must be integers, got {_diagnosis(indices, name, neighbours)}.")
    return indices


def as_tuples(operator: str, value: Any, **neighbours: Any) -> Indices:
    """`as_indices`, for a public function that reads index tuples from the last axis."""
    if isinstance(value, tuple) and any(isinstance(x, list | range) or getattr(x, "ndim", 0) for x in value):
        raise TypeError(
            f"{operator}: indices cannot be a tuple of arrays or lists, which could mean two things. To "
            "index as data[rows, columns] does, pass jnp.stack((rows, columns), -1). If each is one index "
            "tuple, pass them in a list."
        )
    return as_indices(operator, value, **neighbours)


def as_single_tuples(indices: Indices) -> Indices:
    """Each index as a tuple of one."""
    return concrete.rearranged(
        indices, lambda x: x[..., None] if isinstance(x, np.ndarray) else lax.expand_dims(x, [-1])
    )


def _diagnosis(indices: Indices, name: str, neighbours: dict[str, Any]) -> str:
    """What came in place of integers, and the likely cause."""
    if indices.dtype.kind in "OSU" and indices.size:
        return repr(next(item for item in indices.ravel().tolist() if not _is_int(item)))
    advice = "jnp.nonzero(mask) turns a mask into indices" if indices.dtype == bool else "use .astype(int)"
    for other, value in neighbours.items():
        if _holds_integers(value):
            advice = f"{other} holds integers, so are {other} and {name} swapped? If not, {advice}"
            break
    return f"{indices.dtype} of shape {indices.shape}; {advice}"


def _holds_integers(value: Any) -> bool:
    leaves = [] if isinstance(value, Table) else jax.tree.leaves(value)
    return bool(leaves) and all(
        _is_int(leaf) or jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.integer) for leaf in leaves
    )


def _refuse_subscripts(operator: str, name: str, value: Any) -> None:
    """Refuses what only has a meaning between brackets."""
    if value is None:
        raise TypeError(f"{operator}: {name} must be integers, got None; it is required, and adds no axis.")
    for item in value if isinstance(value, tuple) else (value,):
        if item is None or item is Ellipsis or isinstance(item, slice):
            raise TypeError(
                f"{operator}: {name} must be integers, got {item!r}, which has a meaning only between "
                "brackets. Pass a range as jnp.arange(start, stop), and skip leading axes with axis=."
            )


def _from_python(operator: str, name: str, value: Any) -> Indices:
    _refuse_subscripts(operator, name, value)
    try:
        indices = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return arguments.array(operator, name, value)
    except ValueError as error:
        raise ValueError(f"{operator}: {name} must form a regular array ({error})") from None
    if indices.dtype == object and any(map(jax.export.is_symbolic_dim, indices.flat)):
        return arguments.array(operator, name, value)
    if indices.dtype.kind == "f":
        # NumPy makes floats of an empty list, and of ints that share no 64-bit type.
        exact = np.asarray(value, dtype=object)
        return exact if all(_is_int(item) for item in exact.flat) else indices
    return indices


def _is_int(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)
