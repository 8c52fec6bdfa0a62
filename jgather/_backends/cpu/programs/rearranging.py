"""Primitives that only move numbers. They are run on arrays of nodes, and so cost no instruction."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn


def _broadcast_in_dim(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    lengths = np.ones(len(shape), int)
    lengths[list(broadcast_dimensions)] = x.shape
    return np.broadcast_to(x.transpose(np.argsort(broadcast_dimensions)).reshape(lengths), shape)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(x: np.ndarray, filler: np.ndarray, *, padding_config: Any) -> np.ndarray:
    for axis, (before, after, between) in enumerate(padding_config):
        length = x.shape[axis]
        places = before + np.arange(length) * (between + 1)
        padded_length = before + length + max(length - 1, 0) * between + after
        kept = (places >= 0) & (places < padded_length)
        rows = np.moveaxis(x, axis, 0)
        padded = np.full((padded_length, *rows.shape[1:]), filler)
        padded[places[kept]] = rows[kept]
        x = np.moveaxis(padded, 0, axis)
    return x


_IDENTITIES = ("copy", "stop_gradient", "name", "pvary", "optimization_barrier")
_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "slice": _slice,
    "pad": _pad,
    "reshape": lambda x, *, new_sizes, dimensions, **_: (
        x.transpose(dimensions) if dimensions else x
    ).reshape(new_sizes),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
}

PRIMITIVES = frozenset((*_IDENTITIES, *_MOVES))


def translate(_: Any, eqn: JaxprEqn, *operands: np.ndarray) -> Any:
    if eqn.primitive.name in _IDENTITIES:
        return operands if eqn.primitive.multiple_results else operands[0]
    return _MOVES[eqn.primitive.name](*operands, **eqn.params)
