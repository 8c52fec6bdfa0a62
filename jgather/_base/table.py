"""`Table`, an array that is stored in 8 or 4 bits."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jgather._base import sharding
from jgather._base.canonical import Shape
from jgather._base.packing import Packing

_NAME = "quantized.Table"


# A named tuple around a dictionary is what every checkpointer takes without being told, and their only
# place for static facts is a key.
class Table(NamedTuple):
    """A float array in 8 or 4 bits, which `gather` and `gather_reduce` read. `quantize` makes one.

    It is a pytree with one uint8 array, whose leading axes are the data's. So `jax.device_put`
    splits it by rows, `jax.vmap` maps it, and checkpointers and `jax.export` take it. It has no gradient.
    Its `len` is its number of rows, which only `gather` and `gather_reduce` can look up.

    >>> table = jgather.quantized.quantize(jnp.ones((1000, 64)), bits=4)
    >>> table.shape, table.dtype.name, table.bits, table.block_size, table.nbytes
    ((1000, 64), 'float32', 4, 64, 40000)
    >>> list(table.packed)
    ['v1_bits4_width64_block64_float32']

    Args:
        packed: One entry, from the name of the format to the bytes. `Table(**restored)` therefore rebuilds
            a table from a checkpoint that was read without a template.
    """

    packed: dict[str, Any]

    @property
    def shape(self) -> Shape:
        """That of the original data."""
        return (*_entry(self)[1].shape[:-1], _format(self)[0].width)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """That of the original data, and by default of every result."""
        return np.dtype(jax.dtypes.canonicalize_dtype(_format(self)[1]))

    @property
    def bits(self) -> int:
        return _format(self)[0].bits

    @property
    def block_size(self) -> int:
        """How many elements along the last axis share a scale and an offset."""
        return _format(self)[0].block_size

    @property
    def nbytes(self) -> int:
        """What the codes, scales and offsets take together."""
        return math.prod(_entry(self)[1].shape)

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """The whole float array, by default in the original dtype."""
        wanted = self.dtype if dtype is None else jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
        if not jnp.issubdtype(wanted, jnp.inexact):
            raise TypeError(f"{_NAME}.dequantize: dtype must be a float such as jnp.float32, got {wanted}.")
        return _decoded(*contents(self), wanted)

    def __len__(self) -> int:
        # Where something else stands for the bytes, as in a tree of shardings, it is only a tuple.
        return self.shape[0] if hasattr(_entry(self)[1], "shape") else 1

    def __getitem__(self, key: Any) -> Any:
        if key is Ellipsis:  # This is how flax's nnx reads a variable.
            return self
        if type(key) is int and key == 0 and len(self) == 1:  # How nnx prints a tuple of that length.
            return self.packed
        raise TypeError(f"{_NAME} cannot be indexed. Use jgather.gather(table, ids), or table.dequantize().")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{_NAME} is not an array. Use jgather.gather(table, ids), or table.dequantize().")


# A named tuple's own, which `_replace` calls, would take `len` for the number of fields.
Table._make = classmethod(tuple.__new__)  # type: ignore[assignment, method-assign]
Table.__module__ = "jgather.quantized"  # Pickles hold this name.
jax.export.register_namedtuple_serialization(Table, serialized_name="jgather.quantized.Table")


def table_of(records: jax.Array, packing: Packing, dtype: np.dtype) -> Table:
    bits, width, block_size = packing
    return Table({f"v1_bits{bits}_width{width}_block{block_size}_{dtype.name}": records})


def contents(table: Table) -> tuple[jax.Array, Packing]:
    """The table's records and their packing, once they are seen to fit each other."""
    (name, records), packing = _entry(table), _format(table)[0]
    if records.dtype != np.uint8 or records.shape[-1:] != (packing.record_bytes,):
        raise ValueError(
            f"{_NAME}: the format {name!r} needs uint8 with a last axis of {packing.record_bytes} bytes, but "
            f"the table holds {records.dtype} of shape {records.shape}. Leave a table out of any cast of "
            "parameters, and do not cut or map its last axis."
        )
    return jnp.asarray(records), packing


@functools.partial(jax.jit, static_argnums=(1, 2))
def _decoded(records: jax.Array, packing: Packing, dtype: np.dtype) -> jax.Array:
    return packing.decode(sharding.unshard(records, [records.ndim - 1])).astype(dtype)


def _entry(table: Table) -> tuple[str, Any]:
    # A linen module freezes the dictionaries in its attributes.
    if not isinstance(table.packed, Mapping) or len(table.packed) != 1:
        raise TypeError(
            f"{_NAME}: packed must be a dictionary with one entry, from the name of a format to its bytes. "
            "Make a table from floats with jgather.quantized.quantize."
        )
    return next(iter(table.packed.items()))


def _format(table: Table) -> tuple[Packing, np.dtype]:
    return _parse(_entry(table)[0])


@functools.cache
def _parse(name: str) -> tuple[Packing, np.dtype]:
    match = re.fullmatch(r"v1_bits([48])_width(\d+)_block([1-9]\d*)_(b?float\w+)", str(name))
    if not match or not hasattr(jnp, match[4]):
        raise ValueError(
            f"{_NAME}: {name!r} is not a format that this version of jgather reads, such as "
            "'v1_bits8_width64_block64_float32'. If a later version wrote it, upgrade."
        )
    return Packing(*map(int, match.groups()[:3])), jnp.dtype(match[4])
