"""Checks of single arguments, with errors that name the operator."""

import operator as operators
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base import concrete
from jgather._base.dtypes import is_key
from jgather._base.table import Table

_MOST_CAST_IN_A_PROGRAM = 2**13  # Checking the cast of more host values costs more than the steps do.
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def static_int(operator: str, name: str, value: Any) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{operator}: {name} must be known at trace time, but it is traced. "
            "Pass a Python int, or mark it static with jax.jit(static_argnames=...)."
        )
    if not isinstance(value, bool | np.bool_):
        try:
            return operators.index(value)
        except TypeError:
            pass
    raise TypeError(f"{operator}: {name} must be an integer, got {value!r}.")


def static_bool(operator: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_) and not (isinstance(value, int) and value in (0, 1)):
        raise TypeError(f"{operator}: {name} must be True or False, known at trace time; got {value!r}.")
    return bool(value)


def one_of(operator: str, name: str, value: Any, choices: Sequence[str | None]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{operator}: {name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def array(operator: str, name: str, value: Any, convert: Callable[[Any], Any] = jnp.asarray) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, Table):
        raise TypeError(
            f"{operator}: {name} cannot be a quantized.Table, which only jgather.gather and "
            "jgather.gather_reduce read. Gather the rows that you need first, or pass table.dequantize()."
        )
    try:
        return in_native_order(convert(jax.tree.map(in_native_order, value)))
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"{operator}: {name} must be a numeric array or a regular nested list of numbers, "
            f"got {type(value).__name__} ({error})"
        ) from None


def in_native_order(value: Any) -> Any:
    """JAX refuses an array in the other byte order, or misreads it if a program for its shape is cached."""
    dtype = getattr(value, "dtype", None)
    is_swapped = isinstance(dtype, np.dtype) and not dtype.isnative
    return np.asanyarray(value, value.dtype.newbyteorder()) if is_swapped else value


def array_or_table(operator: str, name: str, value: Any) -> Any:
    return value if isinstance(value, Table) else array(operator, name, value)


def exact_array(operator: str, name: str, value: Any) -> Any:
    """`value` as an array. Host values stay on the host, clear of JAX's 32-bit default."""
    is_host = not any(
        isinstance(x, jax.Array) or jax.export.is_symbolic_dim(x) for x in jax.tree.leaves(value)
    )
    return array(operator, name, value, np.asarray if is_host else jnp.asarray)


def like_data(operator: str, name: str, value: Any, data: jax.Array, may_truncate: bool = True) -> jax.Array:
    """`value` in the dtype of `data`, by one direct conversion."""
    source = exact_array(operator, name, value)
    is_host = isinstance(source, np.ndarray)
    if source.dtype == data.dtype and not concrete.is_from_host(source):
        return jnp.asarray(source)
    if is_key(data.dtype) or not (source.dtype == bool or jnp.issubdtype(source.dtype, jnp.number)):
        raise TypeError(
            f"{operator}: {name} of dtype {source.dtype} cannot be cast to the data's {data.dtype}."
        )
    lossy_kinds = [jnp.complexfloating] if may_truncate else [jnp.complexfloating, jnp.inexact]
    if source.size and any(
        jnp.issubdtype(source.dtype, k) > jnp.issubdtype(data.dtype, k) for k in lossy_kinds
    ):
        raise TypeError(
            f"{operator}: casting {name} from {source.dtype} to the data's {data.dtype} would lose part of "
            "each value. Cast one of them yourself, with .astype."
        )
    if is_host and (misfits := _misfits(np.asarray(source), data.dtype, isinstance(value, np.ndarray))).size:
        raise ValueError(
            f"{operator}: {name} holds {misfits[0]}, which {data.dtype} cannot represent. Pass a value that "
            "it can, or cast the data to a dtype that can."
        )
    if concrete.is_from_host(source) and (source.dtype != data.dtype or not source.ndim):
        if source.size > _MOST_CAST_IN_A_PROGRAM:
            raise concrete.NeedsValuesError
        concrete.check(source, partial(_check_cast_in_program, source.dtype, data.dtype))
    return jnp.asarray(source.astype(data.dtype))


def _check_cast_in_program(through: np.dtype, dtype: np.dtype, values: np.ndarray) -> None:
    """XLA casts host values from JAX's dtype, `through`. It must give the bits of NumPy's direct cast."""
    if _misfits(values, dtype, False).size:
        raise concrete.NeedsValuesError
    direct, staged = values.astype(dtype).tobytes(), values.astype(through)
    is_alike = staged.astype(dtype).tobytes() == direct
    if through != dtype:
        # XLA may reach a narrow float by way of float32, and may flush subnormal numbers to zero.
        if dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating):
            is_alike &= staged.astype(np.float32).astype(dtype).tobytes() == direct
        if jnp.issubdtype(through, jnp.inexact):
            parts = np.abs([staged.real, staged.imag])
            is_alike &= not parts[parts < _SMALLEST_NORMAL].any()
    if not is_alike:
        raise concrete.NeedsValuesError


def _misfits(values: np.ndarray, dtype: np.dtype, is_array: bool) -> np.ndarray:
    """The values that a cast would turn into unrelated ones. As in NumPy, an array of integers may wrap."""
    is_float = jnp.issubdtype(values.dtype, jnp.floating)
    if jnp.issubdtype(dtype, jnp.integer) and (is_float or not is_array):
        low, high = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
        numbers = np.trunc(values.astype(np.float64)) if is_float else values
        numbers = numbers if numbers.dtype.kind in "iuf" else numbers.astype(object)
        return values[~np.asarray((numbers >= low) & (numbers < high + 1))]
    if dtype == np.bool_ and is_float:
        return values[np.isnan(values)]
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1:  # Some have no infinity.
        return values[np.isnan(values.astype(dtype)) != np.isnan(values)]
    return np.empty(0)


def result_dtype(operator: str, dtype: Any, *given: Any) -> np.dtype:
    """The `dtype` argument of an operator that sums arrays of the `given` dtypes, which set its default."""
    if keys := [own for own in given if is_key(own)]:
        raise TypeError(
            f"{operator}: the data must hold numbers, not {keys[0]}. Use gather to look up random keys."
        )
    if dtype is None:
        try:
            return np.dtype(jnp.result_type(*given))
        except ValueError:
            raise TypeError(
                f"{operator}: JAX does not promote {' and '.join(map(str, given))} to one dtype here. "
                "Name the result's with dtype=."
            ) from None
    try:
        wanted = jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
    except TypeError:
        raise TypeError(f"{operator}: dtype must be a dtype such as jnp.float32, got {dtype!r}.") from None
    if not (wanted == np.bool_ or jnp.issubdtype(wanted, jnp.number)):
        raise TypeError(f"{operator}: dtype must be a type of number, got {wanted}.")
    for own in given:
        if any(
            jnp.issubdtype(own, k) > jnp.issubdtype(wanted, k)
            for k in (jnp.number, jnp.inexact, jnp.complexfloating)
        ):
            raise TypeError(
                f"{operator}: dtype={wanted} would lose part of each {own} value. Leave it out, "
                "and cast the result."
            )
    return np.dtype(wanted)


def assert_broadcasts(
    operator: str, name: str, shape: Sequence[Any], target: Sequence[Any], what: str
) -> None:
    aligned = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(length not in (1, wanted) for length, wanted in aligned):
        raise ValueError(
            f"{operator}: {name} of shape {tuple(shape)} must broadcast to {tuple(target)}, "
            f"the shape of {what}."
        )
