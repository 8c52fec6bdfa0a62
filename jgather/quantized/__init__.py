"""Tables in 8 or 4 bits for inference. `gather` and `gather_reduce` decode only the rows that they read."""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jgather._base import arguments, sharding
from jgather._base.canonical import is_static
from jgather._base.packing import Packing
from jgather._base.table import Table, table_of
from jgather.quantized import _huge_pages
from jgather.quantized._checking import first_bad_block
from jgather.quantized._foreign import from_gguf, from_torch

__all__ = ["Table", "from_gguf", "from_torch", "quantize"]

_NAME = "quantized.quantize"


def quantize(data: ArrayLike, *, bits: int = 8, block_size: int | None = None) -> Table:
    """Rounds each element to the nearest of `2**bits` values that span its row, or its block of a row.

    A row is the last axis. The values are evenly spaced from the minimum to the maximum, so an element moves
    by at most half a step, `(max - min) / (2**bits - 1) / 2`, and by float32's rounding.

    >>> table = jgather.quantized.quantize(jnp.array([[0.0, 7.2, 15.0], [-1.0, 0.0, 29.0]]), bits=4)
    >>> jgather.gather(table, [0]).tolist()
    [[0.0, 7.0, 15.0]]
    >>> jgather.gather_reduce(table, [[0, 0]], weights=[[1.0, 0.5]]).tolist()
    [[0.0, 10.5, 22.5]]

    Args:
        data: Finite floats with at least two axes. Traced data cannot be checked: a block that holds a NaN
            or an infinity then reads as NaN.
        bits: 8 or 4.
        block_size: How many elements of a row share a scale and an offset, which take 8 bytes; by default
            all. The last block may be short.

    Raises:
        ValueError: Known data is not finite, or a shape or an option breaks a rule above.
        TypeError: The data is not floats, or a gradient is asked of it.
    """
    data = arguments.array(_NAME, "data", data)
    if not jnp.issubdtype(data.dtype, jnp.floating):
        raise TypeError(
            f"{_NAME}: data must be floats, got {data.dtype}. Integers need no quantising: pass them to "
            "gather_reduce with dtype=jnp.float32."
        )
    if data.ndim < 2 or not is_static(data.shape[-1:]):
        raise ValueError(
            f"{_NAME}: data must have rows of a known width, as in [rows, width]; got shape {data.shape}."
        )
    bits, width = arguments.static_int(_NAME, "bits", bits), data.shape[-1]
    if bits not in (8, 4):
        raise ValueError(f"{_NAME}: bits must be 8 or 4, got {bits}.")
    if block_size is not None and (block_size := arguments.static_int(_NAME, "block_size", block_size)) < 1:
        raise ValueError(f"{_NAME}: block_size must be 1 or more, or None for whole rows; got {block_size}.")
    packing = Packing(bits, width, max(min(block_size or width, width), 1))
    records, is_finite = _encode(packing, data)
    if place := first_bad_block(is_finite, packing):
        raise ValueError(
            f"{_NAME}: data must be finite, but data[{place}] holds a NaN or an infinity, or its values or "
            "their range overflow float32. Mend or clip those values first."
        )
    _huge_pages.move_to(records)
    return table_of(records, packing, data.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def _encode(packing: Packing, data: jax.Array) -> tuple[jax.Array, jax.Array]:
    return packing.encode(sharding.unshard(data, [data.ndim - 1]).astype(np.float32))


@_encode.defjvp
def _refuse_gradient(*_: Any) -> NoReturn:
    raise TypeError(
        f"{_NAME}: a quantised table has no gradient, since its codes are rounded. Train the float table and "
        "quantise it afterwards, or pass jax.lax.stop_gradient(data) to hold it fixed."
    )
