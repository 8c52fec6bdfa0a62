"""PyTorch's gathers, scatters and embeddings. A negative index is out of range, but in `take_along_dim`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jgather._base import arguments
from jgather._operators import gathers, scatters
from jgather._operators.indices.parsing import IndexLike, Indices
from jgather._operators.reductions import Reduce
from jgather.dialects._broadcasting import take_broadcasting
from jgather.dialects._common import (
    axis_from_start,
    errors_from,
    refuse_out,
    reshaped,
    same_dtype,
    signed_indices,
)
from jgather.dialects._torch_embeddings import embedding, embedding_bag, refuse_sparse

__all__ = [
    "embedding",
    "embedding_bag",
    "gather",
    "index_select",
    "scatter_add",
    "scatter_reduce",
    "take_along_dim",
]

_REDUCTIONS: dict[str, Reduce] = {
    "sum": "sum",
    "prod": "prod",
    "mean": "mean",
    "amax": "max",
    "amin": "min",
    "max": "max",
    "min": "min",
}


def gather(
    input: ArrayLike, dim: int, index: IndexLike, *, sparse_grad: bool = False, out: None = None
) -> jax.Array:
    """`torch.gather`: for `dim=1`, `out[i, j] = input[i, index[i, j]]`. Nothing is broadcast.

    A scalar counts as one element, and an empty `index` may have any shape.

    >>> jgather.dialects.torch.gather([[1, 2], [3, 4]], 1, [[1, 0, 1]]).tolist()
    [[2, 1, 2]]
    """
    operator = "torch.gather"
    refuse_sparse(operator, "sparse_grad", sparse_grad)
    refuse_out(operator, out)
    data, index = jnp.atleast_1d(arguments.array(operator, "input", input)), _element_index(operator, index)
    dim = axis_from_start(operator, "dim", dim, data.shape)
    if 0 in index.shape:
        return jnp.zeros(index.shape, data.dtype)
    with errors_from(operator):
        return gathers.gather_elements(data, _at_least_1d(index), dim, wrap_negative=False).reshape(
            index.shape
        )


def index_select(input: ArrayLike, dim: int, index: IndexLike, *, out: None = None) -> jax.Array:
    """`torch.index_select`: slices along `dim`. `index` is 1-D, or a scalar, which keeps the axis.

    >>> jgather.dialects.torch.index_select([[1, 2], [3, 4]], 1, 0).tolist()
    [[1], [3]]
    """
    operator = "torch.index_select"
    refuse_out(operator, out)
    data, index = arguments.array(operator, "input", input), signed_indices(operator, index, "index")
    dim = axis_from_start(operator, "dim", dim, data.shape or (1,))
    if index.ndim > 1 or (data.ndim == 0 and index.size != 1):
        raise ValueError(
            f"{operator}: index must be a vector, with one element if input is a scalar; got shapes "
            f"{data.shape} for input and {index.shape} for index. jgather.gather takes indices of any shape."
        )
    index = _at_least_1d(index) if data.ndim else reshaped(index, ())
    with errors_from(operator):
        return gathers.gather(jnp.atleast_1d(data), index, dim, wrap_negative=False)


def take_along_dim(
    input: ArrayLike, indices: IndexLike, dim: int | None = None, *, out: None = None
) -> jax.Array:
    """`torch.take_along_dim`: like `gather`, but the other axes broadcast and negative indices count back.

    An index past either end is out of range, where PyTorch takes an undocumented modulo. With `dim=None`
    both arguments are flattened, and negative indices are out of range too.

    >>> jgather.dialects.torch.take_along_dim([[1, 2], [3, 4]], [[-1]], dim=1).tolist()
    [[2], [4]]
    """
    operator = "torch.take_along_dim"
    refuse_out(operator, out)
    data, indices = arguments.array(operator, "input", input), signed_indices(operator, indices)
    if dim is not None:
        return take_broadcasting(operator, data, indices, axis_from_start(operator, "dim", dim, data.shape))
    with errors_from(operator):
        return gathers.gather(data.ravel(), indices, wrap_negative=False).ravel()


def scatter_add(input: ArrayLike, dim: int, index: IndexLike, src: ArrayLike) -> jax.Array:
    """`torch.scatter_add`: for `dim=1`, `out[i, index[i, j]] += src[i, j]`.

    `src` has the dtype of `input`. If it is larger than `index`, its leading corner is used.

    >>> jgather.dialects.torch.scatter_add([0, 0], 0, [1, 1], [1, 2, 4]).tolist()
    [0, 3]
    """
    return _scatter("torch.scatter_add", input, dim, index, src, "sum", True)


def scatter_reduce(
    input: ArrayLike, dim: int, index: IndexLike, src: ArrayLike, reduce: str, *, include_self: bool = True
) -> jax.Array:
    """`torch.scatter_reduce`: `scatter_add` with `"sum"`, `"prod"`, `"mean"`, `"amax"` or `"amin"`.

    Places that no index names keep their value. An integer mean floors. Ties share the gradient, and an
    original value that `include_self=False` leaves out is never one of them.

    >>> jgather.dialects.torch.scatter_reduce([9, 9], 0, [1, 1], [1, 2], "amax", include_self=False).tolist()
    [9, 2]
    """
    return _scatter("torch.scatter_reduce", input, dim, index, src, reduce, include_self)


def _scatter(
    operator: str, input: Any, dim: Any, index: Any, src: Any, reduction: Any, include_self: Any
) -> jax.Array:
    reduce = _REDUCTIONS[arguments.one_of(operator, "reduce", reduction, list(_REDUCTIONS))]
    include_self = arguments.static_bool(operator, "include_self", include_self)
    data, index = arguments.array(operator, "input", input), _at_least_1d(_element_index(operator, index))
    dim = axis_from_start(operator, "dim", dim, data.shape or (1,))
    src = jnp.atleast_1d(same_dtype(operator, "src", src, data))
    if 0 in index.shape:
        return data
    if src.ndim != index.ndim or any(a != b and a < b for a, b in zip(src.shape, index.shape, strict=True)):
        raise ValueError(
            f"{operator}: src must have the rank of index and be at least as long on every axis; got shapes "
            f"{src.shape} and {index.shape}. Nothing is broadcast; use jnp.broadcast_to if you meant that."
        )
    corner = src if src.shape == index.shape else jax.lax.slice(src, [0] * src.ndim, index.shape)
    with errors_from(operator):
        result = scatters.scatter_elements(
            jnp.atleast_1d(data),
            index,
            corner,
            dim,
            reduce=reduce,
            include_self=include_self,
            wrap_negative=False,
        )
    return result.reshape(data.shape)


def _element_index(operator: str, index: Any) -> Indices:
    # PyTorch never looks at the dtype of an empty index.
    if 0 in getattr(index, "shape", ()):
        return jnp.zeros(index.shape, np.int32)
    return signed_indices(operator, index, "index")


def _at_least_1d(index: Indices) -> Indices:
    return reshaped(index, index.shape or (1,))
