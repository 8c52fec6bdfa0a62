"""The shape rules of the three ways to index, in plain Python. Gathers, scatters and `shapes` share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
from jax.extend.core import InconclusiveDimensionOperation

from jgather._base.arguments import static_int
from jgather._base.canonical import Shape


@dataclass(frozen=True)
class Form:
    """How a valid call maps onto the canonical form."""

    result_shape: Shape
    axis: int  # The first indexed axis of the data.
    depth: int  # How many axes one lookup indexes.
    window_axes: tuple[int, ...]  # The result's axes along which the indices do not vary.
    has_tuple_axis: bool = False
    corner: Shape | None = None  # The leading part of the data that the indices span, if not all of it.


Refuse = Callable[[str], NoReturn]


def _checked_shapes(
    operator: str, data: Sequence[Any], indices: Sequence[Any]
) -> tuple[Shape, Shape, Refuse]:
    """Both shapes, and the way to refuse them for breaking a rule."""
    data, indices = _shape(operator, "data", data), _shape(operator, "indices", indices)

    def refuse(rule: str) -> NoReturn:
        raise ValueError(f"{operator}: {rule}. Got data of shape {data} and indices of shape {indices}.")

    return data, indices, refuse


def _shape(operator: str, name: str, shape: Sequence[Any]) -> Shape:
    if not hasattr(shape, "__len__"):
        raise TypeError(f"{operator}: the shape of {name} must be a sequence of lengths, got {shape!r}.")
    return tuple(length(operator, f"each length of {name}", n) if n is not None else n for n in shape)


def _axis(operator: str, axis: Any, rank: int, refuse: Refuse) -> int:
    axis = static_int(operator, "axis", axis)
    if rank == 0:
        refuse("data must have at least one axis to index")
    if not -rank <= axis < rank:
        refuse(f"axis {axis} is out of range for data of rank {rank}; use {-rank} to {rank - 1}")
    return axis % rank


def _batch_shape(data: Shape, indices: Shape, batch_dims: int, refuse: Refuse) -> Shape:
    pairs = list(zip(data[:batch_dims], indices[:batch_dims], strict=True))
    if any(a is not None and b is not None and a != b for a, b in pairs):
        refuse(f"with batch_dims={batch_dims}, data and indices must agree on that many leading axes")
    return tuple(b if a is None else a for a, b in pairs)


def length(operator: str, name: str, value: Any) -> Any:
    """`value` as the length of an axis: a natural number, or symbolic."""
    if jax.export.is_symbolic_dim(value):
        return value
    value = static_int(operator, name, value)
    if value < 0:
        raise ValueError(f"{operator}: {name} must be 0 or more, got {value}.")
    return value


def along_axis(
    operator: str, data_shape: Sequence[Any], indices_shape: Sequence[Any], axis: int, batch_dims: int
) -> Form:
    data, indices, refuse = _checked_shapes(operator, data_shape, indices_shape)
    axis, batch_dims = (
        _axis(operator, axis, len(data), refuse),
        static_int(operator, "batch_dims", batch_dims),
    )
    if not 0 <= batch_dims <= axis:
        refuse(f"0 <= batch_dims <= axis must hold, but batch_dims is {batch_dims} and axis is {axis}")
    if batch_dims > len(indices):
        refuse(f"batch_dims={batch_dims} needs indices with at least that many axes")
    lookups, after = indices[batch_dims:], data[axis + 1 :]
    result = (*_batch_shape(data, indices, batch_dims, refuse), *data[batch_dims:axis], *lookups, *after)
    return Form(result, axis, 1, (*range(batch_dims, axis), *range(axis + len(lookups), len(result))))


def elements(operator: str, data_shape: Sequence[Any], indices_shape: Sequence[Any], axis: int) -> Form:
    data, indices, refuse = _checked_shapes(operator, data_shape, indices_shape)
    axis = _axis(operator, axis, len(data), refuse)
    if len(indices) != len(data):
        refuse("indices must have the same rank as data; add axes of length 1 with indices[..., None]")
    for other, (available, spanned) in enumerate(zip(data, indices, strict=True)):
        if other != axis and _is_surely_longer(spanned, available):
            refuse(
                f"indices may be longer than data only along axis {axis}, but are along axis {other}; "
                "nothing is broadcast, so use jnp.broadcast_to first if you meant that"
            )
    corner = (*indices[:axis], data[axis], *indices[axis + 1 :])
    return Form(indices, axis, 1, (), corner=None if corner == data else corner)


def tuples(operator: str, data_shape: Sequence[Any], indices_shape: Sequence[Any], batch_dims: int) -> Form:
    data, indices, refuse = _checked_shapes(operator, data_shape, indices_shape)
    batch_dims = static_int(operator, "batch_dims", batch_dims)
    if not indices:
        refuse("indices need a last axis that holds the index tuples; write one index as [i]")
    most = min(len(indices) - 1, len(data))
    if not 0 <= batch_dims <= most:
        refuse(f"batch_dims must lie between 0 and {most} for these ranks, but is {batch_dims}")
    depth, available = indices[-1], len(data) - batch_dims
    if not isinstance(depth, int):
        refuse("the last length of indices, the tuple depth, must be known: it decides the result's rank")
    if depth > available:
        refuse(
            f"tuples of depth {depth} (the last axis of indices) index more axes than the {available} "
            f"that data has after batch_dims={batch_dims}"
        )
    result = (
        *_batch_shape(data, indices, batch_dims, refuse),
        *indices[batch_dims:-1],
        *data[batch_dims + depth :],
    )
    return Form(result, batch_dims, depth, tuple(range(len(indices) - 1, len(result))), True)


def _is_surely_longer(first: Any, second: Any) -> bool:
    try:
        return first is not None and second is not None and bool(first > second)
    except InconclusiveDimensionOperation:
        return False
