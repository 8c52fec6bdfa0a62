"""How a quantised row is stored. This is a format for good: docs/inference.md defines it.

    record    [the row's codes, low bits first] [scale, offset of block 0] [of block 1] ...
    value     code * scale + offset, in float32

A row's scale lies beside its codes, since elsewhere it would cost each lookup a second cache miss. It has so
few significant bits that its product with a code is exact. So a value has the same bits whether or not a
compiler fuses the multiplication with the addition.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FACTOR_BYTES = 8  # A float32 scale and a float32 offset.
_FINEST_SCALE = np.finfo(np.float32).tiny  # Any less would be flushed to 0.


class Packing(NamedTuple):
    bits: int
    width: int
    block_size: int

    @property
    def blocks(self) -> int:
        return -(-self.width // self.block_size)

    @property
    def code_bytes(self) -> int:
        return -(-self.width * self.bits // 8)

    @property
    def record_bytes(self) -> int:
        return self.code_bytes + self.blocks * FACTOR_BYTES

    @property
    def top_code(self) -> int:
        return 2**self.bits - 1

    def encode(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The records of float32 `rows`, and which blocks are finite. The others decode to NaN."""
        blocks = self._in_blocks(rows)
        lowest, highest = blocks.min(-1, initial=np.inf), blocks.max(-1, initial=-np.inf)
        scales = self.shortened((highest - lowest) / self.top_code)
        scales = jnp.where(highest > lowest, jnp.maximum(scales, _FINEST_SCALE), 0)
        offsets = jnp.where(jnp.isfinite(blocks).all(-1), lowest, np.nan)
        steps = jnp.round((blocks - offsets[..., None]) / scales[..., None])
        has_codes = (scales > 0) & self._are_finite(scales, offsets)
        codes = jnp.where(has_codes[..., None], jnp.minimum(steps, self.top_code), 0).astype(np.uint8)
        return self.records_of(self.pack(lax.collapse(codes, -2)[..., : self.width]), scales, offsets)

    def records_of(
        self, codes: jax.Array, scales: jax.Array, offsets: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The same, from packed codes and each block's shortened scale and offset."""
        is_finite = self._are_finite(scales, offsets)
        factors = jnp.stack([jnp.where(is_finite, scales, 0), jnp.where(is_finite, offsets, np.nan)], -1)
        return jnp.concatenate([codes, lax.collapse(_bytes_of(factors), -3)], -1), is_finite

    def shortened(self, scales: jax.Array) -> jax.Array:
        """The nearest scales whose product with a code is exact. None is subnormal."""
        return jnp.where(abs(scales) < _FINEST_SCALE, 0, lax.reduce_precision(scales, 8, 23 - self.bits))

    def _are_finite(self, scales: jax.Array, offsets: jax.Array) -> jax.Array:
        return jnp.isfinite(scales * self.top_code) & jnp.isfinite(scales * self.top_code + offsets)

    def decode(self, records: jax.Array) -> jax.Array:
        """The float32 rows of `records`."""
        codes = unpack(records[..., : self.code_bytes], self.bits)[..., : self.width]
        factors = records[..., self.code_bytes :].reshape(*records.shape[:-1], self.blocks, 1, FACTOR_BYTES)
        return lax.collapse(values_of(self._in_blocks(codes), factors), -2)[..., : self.width]

    def _in_blocks(self, rows: jax.Array) -> jax.Array:
        """A short last block repeats its last element."""
        if lacking := -self.width % self.block_size:
            rows = jnp.concatenate([rows, jnp.broadcast_to(rows[..., -1:], (*rows.shape[:-1], lacking))], -1)
        return rows.reshape(*rows.shape[:-1], self.blocks, self.block_size)

    def pack(self, codes: jax.Array) -> jax.Array:
        if self.bits == 8:
            return codes
        codes = jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, self.width % 2)])
        pairs = codes.reshape(*codes.shape[:-1], self.code_bytes, 2)
        return pairs[..., 0] | pairs[..., 1] << 4


def _bytes_of(numbers: jax.Array) -> jax.Array:
    """Low bytes first, on a new last axis. An export with symbolic shapes cannot bitcast to another width."""
    words = lax.bitcast_convert_type(numbers, np.uint32)
    return jnp.stack([(words >> 8 * at).astype(np.uint8) for at in range(4)], -1)


def unpack(packed: jax.Array, bits: int) -> jax.Array:
    """The codes in the bytes of the last axis, low bits first."""
    if bits == 8:
        return packed
    shifts = np.arange(0, 8, bits, dtype=np.int32).reshape(*[1] * packed.ndim, -1)
    return lax.collapse(packed.astype(np.int32)[..., None] >> shifts & (2**bits - 1), -2)


def code_at(byte: jax.Array, position: jax.Array, bits: int) -> jax.Array:
    """The code at `position` of a row, from the byte that holds it."""
    return byte >> (position % (8 // bits) * bits).astype(np.uint8) & (2**bits - 1)


def values_of(codes: jax.Array, factors: jax.Array) -> jax.Array:
    """`factors` has one more axis than `codes`, for the bytes of a scale and an offset."""
    scales, offsets = (number_in(factors, first, np.dtype(np.float32)) for first in (0, 4))
    return codes.astype(np.float32) * scales + offsets


def number_in(fields: jax.Array, first: int, dtype: np.dtype) -> jax.Array:
    """The little-endian float of `dtype` that starts at the byte `first` of the last axis, in float32."""
    word = np.dtype(f"u{dtype.itemsize}")
    low, *others = (fields[..., first + at].astype(word) << 8 * at for at in range(dtype.itemsize))
    return lax.bitcast_convert_type(sum(others, low), dtype).astype(np.float32)
