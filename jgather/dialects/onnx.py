"""ONNX's gathers and scatters, up to opset 29. Attributes are keywords, and negative indices count back."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jgather._base import arguments, sharding
from jgather._base.canonical import is_static
from jgather._operators import gathers, scatters, shape_rules
from jgather._operators.indices.parsing import IndexLike, Indices
from jgather._operators.reductions import Reduce
from jgather.dialects import _grid_sample
from jgather.dialects._common import axis_from_start, errors_from, exact_updates, same_dtype, signed_indices
from jgather.dialects._onnx_means import scatter_mean
from jgather.dialects._onnx_quantized import gather_block_quantized

__all__ = [
    "gather",
    "gather_block_quantized",
    "gather_elements",
    "gather_nd",
    "grid_sample",
    "scatter",
    "scatter_elements",
    "scatter_nd",
    "tensor_scatter",
]

_REDUCTIONS: dict[str, Reduce] = {
    "none": "set",
    "add": "sum",
    "mul": "prod",
    "max": "max",
    "min": "min",
    "mean": "mean",
}


def gather(data: ArrayLike, indices: IndexLike, axis: int = 0) -> jax.Array:
    """Gather: slices along `axis`, in the shape `data.shape[:axis] + indices.shape + data.shape[axis + 1:]`.

    >>> jgather.dialects.onnx.gather([[1, 2], [3, 4]], -1, axis=1).tolist()
    [2, 4]
    """
    operator = "onnx.gather"
    with errors_from(operator):
        return gathers.gather(data, signed_indices(operator, indices), axis)


def gather_elements(data: ArrayLike, indices: IndexLike, axis: int = 0) -> jax.Array:
    """GatherElements: one element for each index. The other axes of `indices` may be shorter than the data's.

    >>> jgather.dialects.onnx.gather_elements([[1, 2], [3, 4]], [[1]], axis=1).tolist()
    [[2]]
    """
    operator = "onnx.gather_elements"
    with errors_from(operator):
        return gathers.gather_elements(data, signed_indices(operator, indices), axis)


def gather_nd(data: ArrayLike, indices: IndexLike, batch_dims: int = 0) -> jax.Array:
    """GatherND: slices by index tuples, in the shape `indices.shape[:-1] + data.shape[batch_dims + depth:]`.

    The batch axes must be equal. As in ONNX Runtime, a tuple of depth 0 reads the whole batch element.

    >>> jgather.dialects.onnx.gather_nd([[1, 2], [3, 4]], [[1], [0]], batch_dims=1).tolist()
    [2, 3]
    """
    operator = "onnx.gather_nd"
    with errors_from(operator):
        return gathers.gather_nd(data, signed_indices(operator, indices), batch_dims=batch_dims)


def grid_sample(
    X: ArrayLike,
    grid: ArrayLike,
    align_corners: int = 0,
    mode: str | bytes = "linear",
    padding_mode: str | bytes = "zeros",
) -> jax.Array:
    """GridSample: `torch.grid_sample` for `X` `[N, C, *cells]` of any dtype, with 1 to 6 axes of cells.

    `mode` is `"linear"`, `"cubic"` (until opset 19, `"bilinear"` and `"bicubic"`) or `"nearest"`.
    Interpolated integers are truncated. Unlike PyTorch, it rounds to the nearest cell before a reflection,
    not after.

    >>> jgather.dialects.onnx.grid_sample([[[0.0, 2.0, 4.0]]], [[[-0.5], [1.0]]], align_corners=1).tolist()
    [[[1.0, 4.0]]]
    """
    operator = "onnx.grid_sample"
    sampling = _grid_sample.Sampling(
        _grid_sample.METHODS[_attribute(operator, "mode", mode, tuple(_grid_sample.METHODS))],
        _attribute(operator, "padding_mode", padding_mode, _grid_sample.PADDINGS),
        arguments.static_bool(operator, "align_corners", _flag(align_corners)),
        rounds_first=True,
    )
    image, grid = arguments.array(operator, "X", X), arguments.array(operator, "grid", grid)
    return _grid_sample.grid_sample(operator, image, grid, sampling)


def scatter(data: ArrayLike, indices: IndexLike, updates: ArrayLike, axis: int = 0) -> jax.Array:
    """Scatter, the name that ScatterElements had until opset 10. It has no reduction.

    >>> jgather.dialects.onnx.scatter([1, 2], [-1], [3]).tolist()
    [1, 3]
    """
    return _scatter_elements("onnx.scatter", data, indices, updates, axis, "none")


def scatter_elements(
    data: ArrayLike, indices: IndexLike, updates: ArrayLike, axis: int = 0, reduction: str | bytes = "none"
) -> jax.Array:
    """ScatterElements: combines `updates`, which has the shape of `indices`, into a copy of `data`.

    `reduction` is `"none"`, `"add"`, `"mul"`, `"max"`, `"min"` or `"mean"`, and includes the original value.
    Where ONNX leaves repeated indices under `"none"` undefined, the last update wins. A mean of finite
    numbers is finite, even if their sum is not.

    >>> jgather.dialects.onnx.scatter_elements([1, 2], [0, 0], [3, 4], reduction="mul").tolist()
    [12, 2]
    """
    return _scatter_elements("onnx.scatter_elements", data, indices, updates, axis, reduction)


def scatter_nd(
    data: ArrayLike, indices: IndexLike, updates: ArrayLike, reduction: str | bytes = "none"
) -> jax.Array:
    """ScatterND: combines slices by index tuples. `updates` has the shape that `gather_nd` would return.

    The reductions are those of `scatter_elements`. An integer `"mean"` floors.

    >>> jgather.dialects.onnx.scatter_nd([1, 2], [[0], [0]], [3, 4], reduction="mean").tolist()
    [2, 2]
    """
    operator = "onnx.scatter_nd"
    data, indices = _inputs(operator, data, indices)
    form = shape_rules.tuples(operator, data.shape, indices.shape, 0)
    updates = exact_updates(operator, updates, data, indices, form.result_shape)
    return _combine(operator, scatters.scatter_nd, reduction, data, indices, updates)


def tensor_scatter(
    past_cache: ArrayLike,
    update: ArrayLike,
    write_indices: IndexLike | None = None,
    axis: int = -2,
    mode: str | bytes = "linear",
) -> jax.Array:
    """TensorScatter: writes `update[b]` into `past_cache[b]` along `axis`, starting at `write_indices[b]`.

    `update` has the cache's shape, but may be shorter along `axis`. The positions start at 0 by default, and
    may not be negative. They must fit under `mode="linear"`, and wrap round under `"circular"`. If they are
    traced, what falls past the end is dropped, and so is all of an update with a negative start.

    >>> cache = jnp.zeros((1, 3, 1), int)
    >>> jgather.dialects.onnx.tensor_scatter(cache, [[[1], [2]]], [5], mode="circular").tolist()
    [[[2], [0], [1]]]
    """
    operator = "onnx.tensor_scatter"
    cache = arguments.array(operator, "past_cache", past_cache)
    update = same_dtype(operator, "update", update, cache)
    is_circular = _attribute(operator, "mode", mode, ("linear", "circular")) == "circular"
    if (axis := axis_from_start(operator, "axis", axis, cache.shape)) == 0:
        raise ValueError(
            f"{operator}: axis may not be the first, which is the batch; past_cache has shape {cache.shape}. "
            "Name a later one, or add a batch axis with past_cache[None]."
        )
    others = [(*x.shape[:axis], *x.shape[axis + 1 :]) for x in (cache, update)]
    length, count = cache.shape[axis], update.shape[axis] if update.ndim == cache.ndim else None
    if count is None or others[0] != others[1] or (is_static((length, count)) and count > length):
        raise ValueError(
            f"{operator}: update must have the shape of past_cache, except that axis {axis} may be shorter; "
            f"got {update.shape} and {cache.shape}."
        )
    if write_indices is None:
        if not any((*sharding.spec_of(cache), *sharding.spec_of(update))):
            return jax.lax.dynamic_update_slice(cache, update, [0] * cache.ndim)
        write_indices = jnp.zeros(cache.shape[:1], np.int32)  # Only a scatter takes arrays split unalike.
    starts = signed_indices(operator, write_indices, "write_indices")
    if starts.shape != cache.shape[:1]:
        raise ValueError(
            f"{operator}: write_indices must have shape {cache.shape[:1]}, one start for each cache; "
            f"got {starts.shape}."
        )
    positions = _positions(starts, count, length, is_circular)
    with errors_from(operator):
        return scatters.scatter(
            cache, positions, update, axis, batch_dims=1, reduce="set", wrap_negative=False
        )


def _positions(starts: Indices, count: Any, length: Any, is_circular: bool) -> Indices:
    """`count` positions from each start. A start that is bad is repeated, so that it stays bad."""
    is_known = not isinstance(starts, jax.core.Tracer) and is_static((count, length))
    xp: Any = np if is_known else jnp
    starts = xp.asarray(starts)[:, None]
    starts = starts.astype(np.int32) if starts.dtype.itemsize < 4 else starts
    steps = xp.arange(count, dtype=starts.dtype)[None]
    if is_circular:
        length = jax.core.max_dim(length, 1)
        return xp.where(starts < 0, starts, (starts % length + steps) % length)
    return xp.where((starts < 0) | (starts >= length), starts, starts + steps)


def _scatter_elements(
    operator: str, data: Any, indices: Any, updates: Any, axis: Any, reduction: Any
) -> jax.Array:
    data, indices = _inputs(operator, data, indices)
    updates = exact_updates(operator, updates, data, indices, indices.shape)
    axis = axis_from_start(operator, "axis", axis, data.shape)
    return _combine(operator, scatters.scatter_elements, reduction, data, indices, updates, axis)


def _combine(operator: str, scatter: Any, reduction: Any, data: jax.Array, *operands: Any) -> jax.Array:
    reduce = _REDUCTIONS[_attribute(operator, "reduction", reduction, list(_REDUCTIONS))]
    with errors_from(operator):
        if reduce == "mean":
            return scatter_mean(scatter, data, *operands)
        return scatter(data, *operands, reduce=reduce)


def _inputs(operator: str, data: Any, indices: Any) -> tuple[jax.Array, Indices]:
    data = arguments.array(operator, "data", data)
    if data.ndim == 0:
        raise ValueError(f"{operator}: data must have at least one axis, got a scalar; use data[None].")
    return data, signed_indices(operator, indices)


def _attribute(operator: str, name: str, value: Any, choices: Sequence[str]) -> str:
    return arguments.one_of(operator, name, _text(value), choices)


def _text(value: Any) -> Any:
    # A parsed model holds its string attributes as bytes.
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _flag(value: Any) -> Any:
    return int(value) if isinstance(value, np.integer) else value
