"""The argument rules that several runtimes share, and errors that carry a dialect's name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base import arguments
from jgather._base.canonical import Shape
from jgather._base.concrete import rearranged
from jgather._operators.indices.parsing import Indices, as_indices


@contextmanager
def errors_from(operator: str) -> Iterator[None]:
    """Puts `operator` at the head of a core operator's error, whose advice is about that core operator."""
    try:
        yield
    except (IndexError, TypeError, ValueError) as error:
        core, _, message = str(error).partition(": ")
        if core.isidentifier() and core.startswith(("gather", "scatter")):
            options = f" Those are options of jgather.{core}." if isinstance(error, IndexError) else ""
            error.args = (f"{operator} (through jgather.{core}): {message}{options}",)
        raise


def signed_indices(operator: str, value: Any, name: str = "indices") -> Indices:
    indices = as_indices(operator, value, name)
    # NumPy may pick uint64 for a list of huge ints, but a list has no dtype to refuse.
    if hasattr(value, "dtype"):
        assert_signed(operator, name, indices.dtype)
    return indices


def assert_signed(operator: str, name: str, dtype: Any) -> None:
    if not (dtype == np.dtype(object) or jnp.issubdtype(dtype, jnp.signedinteger)):
        raise TypeError(f"{operator}: {name} must be signed integers, got {dtype}; use .astype(int).")


def reshaped(indices: Indices, shape: Shape) -> Indices:
    return indices if indices.shape == shape else rearranged(indices, lambda x: x.reshape(shape))


def at_least_1d(indices: Indices) -> Indices:
    return reshaped(indices, indices.shape or (1,))


def axis_from_start(operator: str, name: str, axis: Any, shape: Shape) -> int:
    axis, rank = arguments.static_int(operator, name, axis), len(shape)
    if not -rank <= axis < rank:
        advice = f"use {-rank} to {rank - 1}" if rank else "it needs at least one axis"
        raise ValueError(f"{operator}: {name} {axis} is out of range for data of shape {shape}; {advice}.")
    return axis % rank


def static_ints(operator: str, name: str, values: Any) -> list[int]:
    """The elements of an int, a list or an array that must be known at trace time."""
    leaves = jax.tree.leaves(values)
    items = (item for x in leaves for item in ([x] if isinstance(x, jax.core.Tracer) else np.ravel(x)))
    return [arguments.static_int(operator, name, item) for item in items]


def real_number(operator: str, name: str, value: Any) -> float:
    """A number that must be known at trace time."""
    is_number = not isinstance(value, jax.core.Tracer | str | bytes) and np.ndim(value) == 0
    if is_number and np.asarray(value).dtype.kind not in "Oc":
        return float(value)
    raise TypeError(f"{operator}: {name} must be a real number, known at trace time; got {value!r}.")


def axis_from_input(operator: str, axis_input: Any, default: int = 0) -> int:
    """The axis that a graph passes as a tensor: its first element."""
    if axis_input is None:
        return default
    if not (elements := static_ints(operator, "axis_input", axis_input)):
        raise ValueError(f"{operator}: axis_input is empty; pass the axis in it, or pass None.")
    return elements[0]


def same_dtype(operator: str, name: str, value: Any, data: jax.Array) -> jax.Array:
    """`value`, which must have the dtype of `data`. Python numbers have none, so they take it."""
    if hasattr(value, "dtype") and not getattr(value, "weak_type", False):
        value = arguments.array(operator, name, value)
        if value.dtype != data.dtype:
            raise TypeError(
                f"{operator}: {name} must have the data's dtype, {data.dtype}, but has {value.dtype}; "
                f'use {name}.astype("{data.dtype}").'
            )
    return arguments.like_data(operator, name, value, data, may_truncate=False)


def exact_updates(operator: str, updates: Any, data: jax.Array, indices: Indices, shape: Shape) -> jax.Array:
    """`updates`, for a runtime that neither casts nor broadcasts them."""
    updates = same_dtype(operator, "updates", updates, data)
    if updates.shape != shape:
        raise ValueError(
            f"{operator}: data of shape {data.shape} and indices of shape {indices.shape} need updates of "
            f"shape {shape}, got {updates.shape}. Nothing is broadcast; jnp.broadcast_to can do that."
        )
    return updates


def refuse_out(operator: str, out: Any) -> None:
    if out is not None:
        raise ValueError(
            f"{operator}: out must be None, as JAX arrays are immutable; use the returned array."
        )
