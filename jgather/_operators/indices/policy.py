"""What an index means: modes, padding and negative values.

The functions take index tuples, `[..., len(sizes)]`, of any integer width. They compute with NumPy on host
indices and with JAX on the rest, by the same code.
"""

import os
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base import arguments
from jgather._base.canonical import Shape, is_static
from jgather._base.dtypes import padding_mark
from jgather._base.limits import id_dtype
from jgather._operators.indices.parsing import Indices

Mode = Literal["raise", "fill", "drop", "clip", "wrap", "promise_in_bounds"] | None
_MODES = (None, "raise", "fill", "drop", "clip", "wrap", "promise_in_bounds")
# What other libraries take as a `mode`.
_REDUCTIONS = {"add": "sum"} | {name: name for name in ("sum", "mean", "max", "min", "prod", "set")}


@dataclass(frozen=True)
class Policy:
    operator: str
    mode: Mode = None
    padding_index: int | None = None
    wrap_negative: bool = True

    @classmethod
    def parse(cls, operator: str, mode: Any, padding_index: Any, wrap_negative: Any) -> "Policy":
        if isinstance(mode, str) and mode in _REDUCTIONS:
            where = " in gather_reduce" if operator in ("gather", "gather_elements", "gather_nd") else ""
            raise ValueError(
                f"{operator}: mode says what a bad index does, and cannot be {mode!r}. "
                f"Did you mean reduce={_REDUCTIONS[mode]!r}{where}?"
            )
        mode = arguments.one_of(operator, "mode", mode, _MODES)
        if mode is None and os.environ.get("JGATHER_CHECK_INDICES", "0") not in ("", "0"):
            mode = "raise"
        if padding_index is not None:
            padding_index = arguments.static_int(operator, "padding_index", padding_index)
        wrap_negative = arguments.static_bool(operator, "wrap_negative", wrap_negative)
        return cls(operator, "fill" if mode == "drop" else mode, padding_index, wrap_negative)

    @property
    def moves_indices(self) -> bool:
        return self.mode in ("clip", "wrap")

    @property
    def reports_bad_indices(self) -> bool:
        return self.mode in (None, "raise")

    def id_dtype(self, sizes: Shape) -> np.dtype:
        return id_dtype(self.operator, sizes)

    def is_padding(self, tuples: Indices) -> Any:
        """Which tuples hold `padding_index`, by value: 255 in a uint8 is not -1."""
        xp, padding = _namespace(tuples), self.padding_index
        if padding is None or not _can_hold(tuples.dtype, padding):
            return xp.zeros(tuples.shape[:-1], bool)
        return xp.any(tuples == np.array(padding, tuples.dtype), axis=-1)

    def bad_components(self, tuples: Indices, sizes: Shape) -> Any:
        """Which components are out of range for their own axis, padded tuples aside."""
        ids = _saturate(tuples, self.id_dtype(sizes))
        limit = _limits(sizes, ids)
        outside = (ids < (-limit if self.wrap_negative else 0)) | (ids >= limit)
        return outside if self.padding_index is None else outside & ~self.is_padding(tuples)[..., None]

    def to_ids(self, tuples: Indices, sizes: Shape) -> Any:
        """Canonical ids: clipped or wrapped if the mode says so, and with padding marked as out of range.

        Other bad indices stay bad and negative ones stay negative, so plain int32 indices need no pass.
        """
        dtype = self.id_dtype(sizes)
        ids = _saturate(self._modulo(tuples, sizes) if self.mode == "wrap" else tuples, dtype)
        if self.mode == "clip":
            limit = _limits(sizes, ids)
            xp = _namespace(limit)
            ids = xp.clip(xp.where(ids < 0, ids + limit, ids) if self.wrap_negative else ids, 0, limit - 1)
        if self.padding_index is None:
            return ids
        xp, mark = _namespace(ids), padding_mark(dtype)
        ids = xp.maximum(ids, mark + 1)
        # XLA does not vectorise a `where` here, and a differentiated `scan` would store its marks.
        return ids - (ids - mark) * self.is_padding(tuples)[..., None].astype(dtype)

    def marks_padding(self, ids: jax.Array) -> jax.Array:
        """Which of the ids from `to_ids` were padding."""
        return (ids[..., 0] == padding_mark(ids.dtype)) & (self.padding_index is not None)

    def _modulo(self, tuples: Indices, sizes: Shape) -> Any:
        dtype = self.id_dtype(sizes)
        if tuples.dtype != object and tuples.dtype.itemsize < dtype.itemsize:
            tuples = tuples.astype(dtype)
        if isinstance(tuples, np.ndarray) and not is_static(sizes):
            if (tuples != _saturate(tuples, dtype)).any():
                raise ValueError(
                    f"{self.operator}: indices past 32 bits cannot wrap round a symbolic length."
                )
            tuples = tuples.astype(dtype)
        return tuples % _limits(sizes, tuples)


def _namespace(x: Any) -> Any:
    return jnp if isinstance(x, jax.Array) else np


def _can_hold(dtype: np.dtype, value: int) -> bool:
    return dtype == np.object_ or jnp.iinfo(dtype).min <= value <= jnp.iinfo(dtype).max


def _saturate(indices: Indices, dtype: np.dtype) -> Any:
    """`indices` in `dtype`, where a value that does not fit becomes the nearest that does."""
    xp, target = _namespace(indices), np.iinfo(dtype)
    if _can_hold(indices.dtype, target.max + 1):
        indices = xp.minimum(indices, np.array(target.max, indices.dtype))
    if _can_hold(indices.dtype, target.min - 1):
        indices = xp.maximum(indices, np.array(target.min, indices.dtype))
    return indices.astype(dtype)


def _limits(sizes: Shape, like: Indices) -> Any:
    xp = _namespace(like) if is_static(sizes) else jnp
    return xp.asarray(sizes, like.dtype).reshape((1,) * (like.ndim - 1) + (len(sizes),))
