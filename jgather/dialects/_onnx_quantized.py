"""ONNX Runtime's GatherBlockQuantized, whose codes, scales and zero points are three arrays."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jgather._base import arguments, sharding
from jgather._base.canonical import Shape
from jgather._base.dtypes import accumulator
from jgather._base.packing import unpack
from jgather._operators import gathers
from jgather._operators.indices.parsing import IndexLike
from jgather._operators.indices.policy import Policy
from jgather._operators.indices.resolving import resolve_single
from jgather.dialects._common import axis_from_start, same_dtype, signed_indices

_NAME = "onnx.gather_block_quantized"
_BITS = {"uint8": (2, 4, 8), "int4": (4,), "uint4": (4,)}
_FLOATS = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn")


def gather_block_quantized(
    data: ArrayLike,
    indices: IndexLike,
    scales: ArrayLike,
    zero_points: ArrayLike | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> jax.Array:
    """GatherBlockQuantized (`com.microsoft`): slices of `(data - zero_points) * scales`.

    Each `block_size` elements along `quantize_axis` share a scale and a zero point, and the last block may be
    short. Only the slices that are read are decoded, to the scales' dtype. A bad index gives zeros.

    `data` is int4 or uint4, with zero points of 0 by default. Or it is uint8, which holds codes of 2, 4 or 8
    `bits` along the last axis, low bits first. Its zero points are packed alike, and are `2**(bits - 1)` by
    default; `gather_axis` must then be the first axis, and `quantize_axis` the last.

    `data` may also be float8 or float4, which has no zero points and ignores `bits`. Then `block_size=0`
    makes the whole axis one block, and `scales` may have length 1 on any other axis, along which it repeats.

    >>> codes = np.array([[0x98, 0x0F], [0x88, 0x7A]], np.uint8)
    >>> jgather.dialects.onnx.gather_block_quantized(codes, [-1, 5], [[1.0], [0.5]], block_size=16).tolist()
    [[0.0, 0.0, 1.0, -0.5], [0.0, 0.0, 0.0, 0.0]]

    For a table that does not come from an ONNX model, `quantized.quantize` gives faster lookups, and bags.
    """
    data, scales = arguments.array(_NAME, "data", data), arguments.array(_NAME, "scales", scales)
    indices = signed_indices(_NAME, indices)
    bits, block_size = _checked_sizes(data, bits, block_size)
    gather_axis = axis_from_start(_NAME, "gather_axis", gather_axis, data.shape)
    quantize_axis = axis_from_start(_NAME, "quantize_axis", quantize_axis, data.shape)
    if data.dtype == np.uint8 and not 0 == gather_axis < quantize_axis == data.ndim - 1:
        raise ValueError(
            f"{_NAME}: uint8 data needs two axes or more, with gather_axis the first and quantize_axis the "
            f"last; got {gather_axis} and {quantize_axis} for the shape {data.shape}."
        )
    if not jnp.issubdtype(scales.dtype, jnp.floating):
        raise TypeError(f"{_NAME}: scales must be floats, got {scales.dtype}.")
    per_byte = 8 // bits if data.dtype == np.uint8 else 1
    block_size = block_size or max(data.shape[quantize_axis], 1)
    blocks = -(-data.shape[quantize_axis] * per_byte // block_size)
    _check_shape("scales", scales.shape, data, quantize_axis, blocks)
    if zero_points is not None:
        if data.dtype.name in _FLOATS:
            raise ValueError(f"{_NAME}: {data.dtype} data has no zero_points; leave them out.")
        zero_points = same_dtype(_NAME, "zero_points", zero_points, data)
        _check_shape("zero_points", zero_points.shape, data, quantize_axis, -(-blocks // per_byte))
    ids, _ = resolve_single(Policy(_NAME, "fill"), indices, data.shape[gather_axis], False, "auto")
    return _decode_slices(data, ids, scales, zero_points, gather_axis, quantize_axis, block_size, bits)


def _checked_sizes(data: jax.Array, bits: Any, block_size: Any) -> tuple[int, int]:
    bits = arguments.static_int(_NAME, "bits", bits)
    block_size = arguments.static_int(_NAME, "block_size", block_size)
    is_float = data.dtype.name in _FLOATS
    if not is_float and data.dtype.name not in _BITS:
        raise TypeError(f"{_NAME}: data must be one of {', '.join((*_BITS, *_FLOATS))}; got {data.dtype}.")
    if not is_float and bits not in (allowed := _BITS[data.dtype.name]):
        raise ValueError(f"{_NAME}: for {data.dtype} data, bits must be one of {allowed}; got {bits}.")
    if (block_size < 16 or block_size & (block_size - 1)) and not (is_float and block_size == 0):
        raise ValueError(
            f"{_NAME}: block_size must be a power of two, and 16 or more, or for float data 0; got "
            f"{block_size}."
        )
    return bits, block_size


def _check_shape(name: str, shape: Shape, data: jax.Array, axis: int, length: Any) -> None:
    wanted, may_repeat = (*data.shape[:axis], length, *data.shape[axis + 1 :]), data.dtype.name in _FLOATS
    misfits = [n for n, (own, whole) in enumerate(zip(shape, wanted, strict=False)) if own != whole]
    if len(shape) != len(wanted) or not all(may_repeat and n != axis and shape[n] == 1 for n in misfits):
        raise ValueError(
            f"{_NAME}: with these bits, block_size and quantize_axis, data of shape {data.shape} needs "
            f"{name} of shape {wanted}{', or 1 on other axes' * may_repeat}; got {shape}."
        )


@partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _decode_slices(
    data: jax.Array,
    ids: jax.Array,
    scales: jax.Array,
    zero_points: jax.Array | None,
    gather_axis: int,
    quantize_axis: int,
    block_size: int,
    bits: int,
) -> jax.Array:
    rows, wide = data.shape[gather_axis], accumulator(scales.dtype)
    ids = jnp.where(ids < 0, ids + rows, ids)
    ids = jnp.where(ids < rows, ids, -1)
    block_ids = ids // block_size if gather_axis == quantize_axis else ids

    def read(array: jax.Array, ids: jax.Array) -> jax.Array:
        slices = gathers.gather(array, ids, gather_axis, mode="fill", wrap_negative=False)
        return (unpack(slices, bits) if array.dtype == np.uint8 else slices).astype(wide)

    codes = read(data, ids)

    def for_each_code(array: jax.Array) -> jax.Array:
        by_block = read(array, jnp.minimum(block_ids, 0) if array.shape[gather_axis] == 1 else block_ids)
        if gather_axis == quantize_axis:
            return by_block
        axis = quantize_axis + (ids.ndim - 1) * (quantize_axis > gather_axis)
        return jax.lax.slice_in_dim(jnp.repeat(by_block, block_size, axis), 0, codes.shape[axis], axis=axis)

    default = 2 ** (bits - 1) if data.dtype == np.uint8 else 0
    zeros = default if zero_points is None else for_each_code(zero_points)
    values = ((codes - zeros) * for_each_code(scales)).astype(scales.dtype)
    is_good = jnp.expand_dims(ids >= 0, [*range(gather_axis), *range(gather_axis + ids.ndim, values.ndim)])
    return sharding.select(is_good, values, 0)
