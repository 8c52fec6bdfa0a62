"""Output shapes without data. The operators check their input by these same rules.

A length is an int, `None` if it is unknown, or a symbolic length from `jax.export.symbolic_shape`.
"""

from collections.abc import Sequence
from typing import Any

from jgather._operators import shape_rules

__all__ = ["gather", "gather_elements", "gather_nd"]


def gather(
    data_shape: Sequence[Any], indices_shape: Sequence[Any], axis: int = 0, batch_dims: int = 0
) -> tuple[Any, ...]:
    """`data_shape[:axis] + indices_shape[batch_dims:] + data_shape[axis + 1:]`.

    Where two batch lengths must be equal, the result has the known one.

    >>> jgather.shapes.gather((None, 100, 8), (4, None), axis=1, batch_dims=1)
    (4, None, 8)

    Raises:
        ValueError: `jgather.gather` would refuse these shapes.
    """
    return shape_rules.along_axis("gather", data_shape, indices_shape, axis, batch_dims).result_shape


def gather_elements(
    data_shape: Sequence[Any], indices_shape: Sequence[Any], axis: int = 0
) -> tuple[Any, ...]:
    """`indices_shape`, which must have the data's rank and be no longer on any axis but `axis`.

    >>> jgather.shapes.gather_elements((32, 1000), (None, 1), axis=1)
    (None, 1)

    Raises:
        ValueError: `jgather.gather_elements` would refuse these shapes.
    """
    return shape_rules.elements("gather_elements", data_shape, indices_shape, axis).result_shape


def gather_nd(
    data_shape: Sequence[Any], indices_shape: Sequence[Any], batch_dims: int = 0
) -> tuple[Any, ...]:
    """`indices_shape[:-1] + data_shape[batch_dims + indices_shape[-1]:]`.

    >>> jgather.shapes.gather_nd((8, 64, 64, 3), (None, 500, 2), batch_dims=1)
    (8, 500, 3)

    Raises:
        ValueError: `jgather.gather_nd` would refuse these shapes, or the tuples' length is unknown.
    """
    return shape_rules.tuples("gather_nd", data_shape, indices_shape, batch_dims).result_shape
