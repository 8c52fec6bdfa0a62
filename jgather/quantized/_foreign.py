"""Tables that PyTorch or llama.cpp quantised. Their codes are moved, and never decoded."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jgather._base import arguments, sharding
from jgather._base.canonical import is_static
from jgather._base.packing import Packing, number_in
from jgather._base.table import Table, table_of
from jgather.quantized import _huge_pages
from jgather.quantized._checking import first_bad_block

Convert = Callable[[Packing, jax.Array], tuple[jax.Array, jax.Array]]

_TORCH_FACTORS: dict[int, np.dtype] = {8: np.dtype(np.float32), 4: np.dtype(np.float16)}
_GGUF_BITS, _GGUF_BLOCK_SIZE = {"Q8_0": 8, "Q4_0": 4}, 32


def from_torch(packed: ArrayLike, *, bits: int) -> Table:
    """The float32 table that PyTorch's `embedding_bag_byte_prepack` or `embedding_bag_4bit_prepack` packed.

    The codes stay the same. At 4 bits so do the values. At 8 bits each scale is rounded to the 16 significant
    bits that a `Table` keeps, which moves a value by at most 2**-16 of its row's range.

    >>> scale_and_offset = np.float32([0.5, -1.0]).view(np.uint8)
    >>> packed = np.concatenate([np.uint8([0, 3, 255]), scale_and_offset])[None]
    >>> jgather.gather(jgather.quantized.from_torch(packed, bits=8), 0).tolist()
    [-1.0, 0.5, 126.5]

    Args:
        packed: uint8 with at least two axes, as an array or a tensor on the CPU. Each row holds its codes,
            then a scale and an offset: in float32 at 8 bits, and in float16 at 4.
        bits: 8 or 4. The bytes do not say which function packed them.

    Raises:
        ValueError: `bits` or the length of a row is wrong, or a known scale or offset is not finite. If it
            is traced, its row reads as NaN.
        TypeError: The bytes are not uint8.
    """
    name = "quantized.from_torch"
    packed = _checked_bytes(name, "packed", packed)
    if (bits := arguments.static_int(name, "bits", bits)) not in _TORCH_FACTORS:
        raise ValueError(f"{name}: bits must be 8 or 4, got {bits}.")
    factor_bytes = 2 * _TORCH_FACTORS[bits].itemsize
    if packed.shape[-1] <= factor_bytes:
        raise ValueError(
            f"{name}: at {bits} bits a row holds its codes and then {factor_bytes} bytes of scale and "
            f"offset, but packed has shape {packed.shape}."
        )
    width = (packed.shape[-1] - factor_bytes) * 8 // bits
    return _converted(name, _of_torch_rows, Packing(bits, width, width), packed, "bits")


def from_gguf(blocks: ArrayLike, kind: Any) -> Table:
    """The float32 table in a GGUF tensor of the kind `"Q8_0"` or `"Q4_0"`, with the same values.

    >>> block = np.concatenate([np.float16([0.5]).view(np.uint8), np.arange(-16, 16).astype(np.uint8)])
    >>> table = jgather.quantized.from_gguf(block[None], "Q8_0")
    >>> table.shape, table.block_size, jgather.gather(table, 0)[:3].tolist()
    ((1, 32), 32, [-8.0, -7.5, -7.0])

    A block of 32 elements grows by 6 bytes, since a `Table` stores an offset, and its scale in float32.

    Args:
        blocks: uint8 of shape `[rows, bytes]`, or with more leading axes, such as the `data` of a tensor from
            `gguf.GGUFReader`. A row is whole blocks, of 34 bytes for `"Q8_0"` and 18 for `"Q4_0"`.
        kind: One of those names, or that tensor's `tensor_type`.

    Raises:
        ValueError: `kind` or the length of a row is wrong, or a known scale is not finite. If it is traced,
            its block reads as NaN.
        TypeError: The bytes are not uint8.
    """
    name = "quantized.from_gguf"
    kind = arguments.one_of(name, "kind", getattr(kind, "name", kind), tuple(_GGUF_BITS))
    blocks, bits = _checked_bytes(name, "blocks", blocks), _GGUF_BITS[kind]
    block_bytes = 2 + _GGUF_BLOCK_SIZE * bits // 8
    count, spare = divmod(blocks.shape[-1], block_bytes)
    if spare or not count:
        raise ValueError(
            f"{name}: a row of {kind} is one or more blocks of {block_bytes} bytes, but blocks has shape "
            f"{blocks.shape}."
        )
    return _converted(
        name, _of_gguf_rows, Packing(bits, count * _GGUF_BLOCK_SIZE, _GGUF_BLOCK_SIZE), blocks, "kind"
    )


def _checked_bytes(operator: str, name: str, value: Any) -> jax.Array:
    # A tensor is asked first, since NumPy cannot read a quantised one, or a parameter.
    array = value if hasattr(value, "dtype") else arguments.exact_array(operator, name, value)
    if str(array.dtype).removeprefix("torch.") != "uint8":
        raise TypeError(
            f"{operator}: {name} must be the packed bytes, as uint8; got {array.dtype}. For floats, use "
            "quantized.quantize."
        )
    array = arguments.exact_array(operator, name, array)
    if array.ndim < 2 or not is_static(array.shape[-1:]):
        raise ValueError(f"{operator}: {name} must have the shape [rows, bytes], got {array.shape}.")
    return jnp.asarray(array)


def _converted(operator: str, convert: Convert, packing: Packing, rows: jax.Array, option: str) -> Table:
    records, is_finite = convert(packing, sharding.unshard(rows, [rows.ndim - 1]))
    if place := first_bad_block(is_finite, packing):
        raise ValueError(
            f"{operator}: the elements [{place}] have a scale or an offset that is not finite, or they "
            f"overflow float32. Check that {option} is that of these bytes."
        )
    _huge_pages.move_to(records)
    return table_of(records, packing, np.dtype(np.float32))


@functools.partial(jax.jit, static_argnums=0)
def _of_torch_rows(packing: Packing, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    dtype, factors = _TORCH_FACTORS[packing.bits], rows[..., None, packing.code_bytes :]
    scales, offsets = (number_in(factors, at, dtype) for at in (0, dtype.itemsize))
    return packing.records_of(rows[..., : packing.code_bytes], packing.shortened(scales), offsets)


@functools.partial(jax.jit, static_argnums=0)
def _of_gguf_rows(packing: Packing, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A block is a float16 scale, then codes whose middle value stands for 0."""
    blocks = rows.reshape(*rows.shape[:-1], packing.blocks, rows.shape[-1] // packing.blocks)
    scales, codes = number_in(blocks, 0, np.dtype(np.float16)), blocks[..., 2:]
    # At 8 bits they are signed. At 4 bits, the low halves of the bytes hold the first half of the block.
    codes = codes ^ 128 if packing.bits == 8 else jnp.concatenate([codes & 15, codes >> 4], -1)
    return packing.records_of(
        packing.pack(lax.collapse(codes, -2)), scales, scales * -(2 ** (packing.bits - 1))
    )
