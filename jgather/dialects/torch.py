"""PyTorch's gathers, scatters and embeddings. A negative index is out of range, except where noted."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jgather._base import arguments
from jgather._operators import gathers
from jgather._operators.eager import compiled_when_eager
from jgather._operators.indices.parsing import IndexLike
from jgather.dialects import _grid_sample
from jgather.dialects._broadcasting import take_broadcasting
from jgather.dialects._common import (
    at_least_1d,
    axis_from_start,
    errors_from,
    refuse_out,
    reshaped,
    signed_indices,
)
from jgather.dialects._torch_embeddings import embedding, embedding_bag, refuse_sparse
from jgather.dialects._torch_scatters import (
    element_index,
    index_add,
    index_copy,
    index_fill,
    index_reduce,
    put,
    scatter,
    scatter_add,
    scatter_reduce,
)

__all__ = [
    "embedding",
    "embedding_bag",
    "gather",
    "grid_sample",
    "index_add",
    "index_copy",
    "index_fill",
    "index_reduce",
    "index_select",
    "put",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "take",
    "take_along_dim",
]


@compiled_when_eager("input", "index")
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
    data, index = jnp.atleast_1d(arguments.array(operator, "input", input)), element_index(operator, index)
    dim = axis_from_start(operator, "dim", dim, data.shape)
    if 0 in index.shape:
        return jnp.zeros(index.shape, data.dtype)
    with errors_from(operator):
        return gathers.gather_elements(data, at_least_1d(index), dim, wrap_negative=False).reshape(
            index.shape
        )


@compiled_when_eager("input", "index")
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
    index = at_least_1d(index) if data.ndim else reshaped(index, ())
    with errors_from(operator):
        return gathers.gather(jnp.atleast_1d(data), index, dim, wrap_negative=False)


@compiled_when_eager("input", "indices")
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


@compiled_when_eager("input", "index")
def take(input: ArrayLike, index: IndexLike, *, out: None = None) -> jax.Array:
    """`torch.take`: elements of the flattened `input`, in the shape of `index`. Negative indices count back.

    >>> jgather.dialects.torch.take([[1, 2], [3, 4]], [2, -1]).tolist()
    [3, 4]
    """
    operator = "torch.take"
    refuse_out(operator, out)
    data, index = arguments.array(operator, "input", input), signed_indices(operator, index, "index")
    with errors_from(operator):
        return gathers.gather(data.ravel(), index)


def grid_sample(
    input: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> jax.Array:
    """`torch.nn.functional.grid_sample`: reads `input` `[N, C, H, W]` at the points of `grid` `[N, h, w, 2]`.

    The result is `[N, C, h, w]`. A point is `(x, y)`, each from -1 to 1 across the image; a volume
    `[N, C, D, H, W]` takes `(x, y, z)`. A NaN coordinate reads NaN.

    >>> image = jnp.array([[[[0.0, 2.0], [4.0, 6.0]]]])
    >>> jgather.dialects.torch.grid_sample(image, [[[[0.0, 0.0], [0.5, -0.5], [1.0, 0.5]]]]).tolist()
    [[[[3.0, 2.0, 3.0]]]]

    Args:
        input: Floats.
        grid: Floats, which may be more precise than `input`.
        mode: `"bilinear"` (for volumes too), `"nearest"` with halves to even, or for images `"bicubic"`,
            which is Keys' rule with a = -0.75.
        padding_mode: What lies outside: `"zeros"`, the `"border"`, or the image's `"reflection"`.
        align_corners: Whether -1 and 1 are the centres of the corner pixels. By default they are their edges.
    """
    operator = "torch.grid_sample"
    sampling = _grid_sample.Sampling(
        _grid_sample.METHODS[arguments.one_of(operator, "mode", mode, ("bilinear", "nearest", "bicubic"))],
        arguments.one_of(operator, "padding_mode", padding_mode, _grid_sample.PADDINGS),
        align_corners is not None and arguments.static_bool(operator, "align_corners", align_corners),
        rounds_first=False,
    )
    image, grid = arguments.array(operator, "input", input), arguments.array(operator, "grid", grid)
    if not jnp.issubdtype(image.dtype, jnp.floating):
        raise TypeError(f"{operator}: input must hold floats, got {image.dtype}; use .astype(float).")
    if image.ndim not in (4, 5):
        raise ValueError(
            f"{operator}: input must be [N, C, H, W] or [N, C, D, H, W], got shape {image.shape}. "
            "jgather.interpolate takes other ranks."
        )
    if mode == "bicubic" and image.ndim != 4:
        raise ValueError(
            f'{operator}: mode="bicubic" needs an input [N, C, H, W], got shape {image.shape}. '
            "dialects.onnx.grid_sample takes volumes too."
        )
    return _grid_sample.grid_sample(operator, image, grid, sampling)
