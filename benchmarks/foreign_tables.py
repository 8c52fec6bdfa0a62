"""Is loading a table from PyTorch's or GGUF's bytes quicker than unpacking it to floats in plain JAX?"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.harness import JAX, OURS, Comparison, Spelling, jax_spelling
from jgather.quantized import from_gguf, from_torch

_ROWS, _WIDTH, _GGUF_BLOCK = 100_000, 256, 32


def _torch_floats(bits: int, rows: Array) -> Array:
    codes, factors = jnp.split(rows, [_WIDTH * bits // 8], -1)
    factors = factors.view(np.float32 if bits == 8 else np.float16).astype(np.float32)
    codes = codes if bits == 8 else jnp.stack([codes & 15, codes >> 4], -1).reshape(len(rows), -1)
    return codes * factors[:, :1] + factors[:, 1:]


def _gguf_floats(bits: int, rows: Array) -> Array:
    scales, codes = jnp.split(rows.reshape(len(rows), _WIDTH // _GGUF_BLOCK, -1), [2], -1)
    codes = codes.view(np.int8) if bits == 8 else jnp.concatenate([codes & 15, codes >> 4], -1) - 8.0
    return (codes * scales.view(np.float16).astype(np.float32)).reshape(len(rows), -1)


def _compare(source: str, _: str) -> Iterator[Comparison]:
    rng = np.random.default_rng(0)
    for bits in (8, 4):
        codes = rng.integers(256, size=(_ROWS, _WIDTH * bits // 8), dtype=np.uint8)
        if source == "torch":
            factors = rng.random((_ROWS, 2)).astype(np.float32 if bits == 8 else np.float16)
            rows = np.hstack([codes, factors.view(np.uint8)])
            load, unpack = partial(from_torch, bits=bits), _torch_floats
        else:
            scales = rng.random((_ROWS, _WIDTH // _GGUF_BLOCK, 1)).astype(np.float16)
            rows = np.concatenate([scales.view(np.uint8), codes.reshape(*scales.shape[:2], -1)], -1)
            load, unpack = partial(from_gguf, kind=f"Q{bits}_0"), _gguf_floats
        packed = jnp.asarray(rows.reshape(_ROWS, -1))
        table, plain = partial(load, packed), jax_spelling(partial(unpack, bits), packed)
        ours = Spelling(lambda f=table: jax.block_until_ready(f()), outcome=lambda f=table: f().dequantize())
        rivals = {OURS: [ours], JAX: [plain]}
        yield Comparison(f"from_{source}", f"int{bits}", "float32", np.asarray(plain.run()), rivals)


JOBS = {f"from_{source}": partial(_compare, source) for source in ("torch", "gguf")}
