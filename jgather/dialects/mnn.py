"""MNN's gathers. Every bad index, negative ones included, reads zeros and gets no gradient."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jgather._base import arguments
from jgather._base.canonical import Shape
from jgather._operators import gathers, shape_rules
from jgather._operators.indices.parsing import IndexLike
from jgather.dialects._common import assert_signed, axis_from_input, errors_from, signed_indices

__all__ = ["gather", "gather_elements", "gather_nd", "infer_gather"]


def gather(
    data: ArrayLike, indices: IndexLike, axis_input: IndexLike | None = None, *, axis: int | None = None
) -> jax.Array:
    """Gather and GatherV2: slices along one axis.

    The axis is the op's parameter `axis` if given, else the third input, which must be known at trace time,
    else 0. It must lie strictly between `-data.ndim` and `data.ndim`.

    >>> jgather.dialects.mnn.gather([[1, 2], [3, 4]], [1, -1], 0, axis=1).tolist()
    [[2, 0], [4, 0]]
    """
    operator = "mnn.gather"
    data, indices = arguments.array(operator, "data", data), signed_indices(operator, indices)
    axis = _gather_axis(operator, data.shape, axis_input, axis)
    with errors_from(operator):
        return gathers.gather(data, indices, axis, mode="fill", wrap_negative=False)


def infer_gather(
    table: Any, indices: Any, axis_input: IndexLike | None = None, *, axis: int | None = None
) -> jax.ShapeDtypeStruct:
    """The shape and dtype of `gather`, and its refusals, from anything that has a `shape` and a `dtype`.

    This is also the one-input GatherV2, whose table is only described and whose axis is 0:

    >>> table, ids = jax.ShapeDtypeStruct((50000, 64), "float16"), jax.ShapeDtypeStruct((2, 7), "int32")
    >>> jgather.dialects.mnn.infer_gather(table, ids)
    ShapeDtypeStruct(shape=(2, 7, 64), dtype=float16)
    """
    operator = "mnn.infer_gather"
    if not _is_described(table):
        table = arguments.array(operator, "table", table)
    if _is_described(indices):
        assert_signed(operator, "indices", indices.dtype)
    else:
        indices = signed_indices(operator, indices)
    axis = _gather_axis(operator, tuple(table.shape), axis_input, axis)
    form = shape_rules.along_axis(operator, table.shape, indices.shape, axis, 0)
    dtype = jax.dtypes.canonicalize_dtype(table.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(form.result_shape, dtype)


def gather_elements(data: ArrayLike, indices: IndexLike, axis_input: IndexLike | None = None) -> jax.Array:
    """GatherElements: one element for each index, along the axis in the third input, else 0.

    Unlike `gather`, it accepts the axis `-data.ndim`.

    >>> jgather.dialects.mnn.gather_elements([[1, 2], [3, 4]], [[1], [2]], 1).tolist()
    [[2], [0]]
    """
    operator = "mnn.gather_elements"
    indices, axis = signed_indices(operator, indices), axis_from_input(operator, axis_input)
    with errors_from(operator):
        return gathers.gather_elements(data, indices, axis, mode="fill", wrap_negative=False)


def gather_nd(data: ArrayLike, indices: IndexLike, *, axis: int | None = None) -> jax.Array:
    """GatherND: slices by index tuples. One bad component makes the tuple read zeros.

    The op's parameter `axis` is the number of batch axes. MNN needs each batch's offset built into the
    indices; here they are ONNX's, without it.

    >>> jgather.dialects.mnn.gather_nd([[1, 2, 3], [4, 5, 6]], [[1, 2], [1, -1]]).tolist()
    [6, 0]
    """
    operator = "mnn.gather_nd"
    indices = signed_indices(operator, indices)
    batch_dims = 0 if axis is None else arguments.static_int(operator, "axis", axis)
    with errors_from(operator):
        return gathers.gather_nd(data, indices, batch_dims=batch_dims, mode="fill", wrap_negative=False)


def _gather_axis(operator: str, shape: Shape, axis_input: Any, parameter: Any) -> int:
    axis = axis_from_input(operator, axis_input) if parameter is None else parameter
    axis, rank = arguments.static_int(operator, "axis", axis), len(shape)
    if not -rank < axis < rank:
        advice = f"use {1 - rank} to {rank - 1}, and 0 for the first axis" if rank else "use data[None]"
        raise ValueError(f"{operator}: axis {axis} is out of range for data of shape {shape}; {advice}.")
    return axis


def _is_described(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")
