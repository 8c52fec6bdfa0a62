"""ONNX's gathers and scatters, up to opset 29. Attributes are keywords, and negative indices count back."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jgather._base import arguments
from jgather._operators import gathers, scatters, shape_rules
from jgather._operators.indices.parsing import IndexLike, Indices
from jgather._operators.reductions import Reduce
from jgather.dialects._common import errors_from, exact_updates, signed_indices

__all__ = ["gather", "gather_elements", "gather_nd", "scatter_elements", "scatter_nd"]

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


def scatter_elements(
    data: ArrayLike, indices: IndexLike, updates: ArrayLike, axis: int = 0, reduction: str | bytes = "none"
) -> jax.Array:
    """ScatterElements: combines `updates`, which has the shape of `indices`, into a copy of `data`.

    `reduction` is `"none"`, `"add"`, `"mul"`, `"max"`, `"min"` or `"mean"`, and includes the original value.
    Where ONNX leaves repeated indices under `"none"` undefined, the last update wins.

    >>> jgather.dialects.onnx.scatter_elements([1, 2], [0, 0], [3, 4], reduction="mul").tolist()
    [12, 2]
    """
    operator = "onnx.scatter_elements"
    data, indices = _inputs(operator, data, indices)
    updates = exact_updates(operator, updates, data, indices, indices.shape)
    with errors_from(operator):
        return scatters.scatter_elements(data, indices, updates, axis, reduce=_reduce(operator, reduction))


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
    with errors_from(operator):
        return scatters.scatter_nd(data, indices, updates, reduce=_reduce(operator, reduction))


def _inputs(operator: str, data: Any, indices: Any) -> tuple[jax.Array, Indices]:
    data = arguments.array(operator, "data", data)
    if data.ndim == 0:
        raise ValueError(f"{operator}: data must have at least one axis, got a scalar; use data[None].")
    return data, signed_indices(operator, indices)


def _reduce(operator: str, reduction: Any) -> Reduce:
    # A parsed model holds its string attributes as bytes.
    name = reduction.decode(errors="replace") if isinstance(reduction, bytes) else reduction
    return _REDUCTIONS[arguments.one_of(operator, "reduction", name, list(_REDUCTIONS))]
