"""The shape rules of the three ways to index, in plain Python. Gathers, scatters and `shapes` share them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
from jax.extend.core import InconclusiveDimensionOperation

from jgather._arguments import static_int
from jgather._canonical import Shape


@dataclass(frozen=True)
class Form:
    """How a valid call maps onto the canonical form."""

    result_shape: Shape
    axis: int  # The first indexed axis of the data.
    depth: int  # How many axes one lookup indexes.
    window_axes: tuple[int, ...]  # The result's axes along which the indices do not vary.
    has_tuple_axis: bool = False
    corner: Shape | None = None  # The leading part of the data that the indices span, if not all of it.


class _Call:
    def __init__(self, operator: str, data_shape: Sequence[Any], indices_shape: Sequence[Any]) -> None:
        self.operator = operator
        self.data, self.indices = self._shape("data", data_shape), self._shape("indices", indices_shape)

    def _shape(self, name: str, shape: Sequence[Any]) -> Shape:
        if not hasattr(shape, "__len__"):
            raise TypeError(
                f"{self.operator}: the shape of {name} must be a sequence of lengths, got {shape!r}."
            )
        return tuple(
            length(self.operator, f"each length of {name}", n) if n is not None else n for n in shape
        )

    def refuse(self, rule: str) -> NoReturn:
        raise ValueError(
            f"{self.operator}: {rule}. Got data of shape {self.data} and indices of shape {self.indices}."
        )

    def axis(self, axis: Any) -> int:
        axis, rank = static_int(self.operator, "axis", axis), len(self.data)
        if rank == 0:
            self.refuse("data must have at least one axis to index")
        if not -rank <= axis < rank:
            self.refuse(f"axis {axis} is out of range for data of rank {rank}; use {-rank} to {rank - 1}")
        return axis % rank

    def batch_shape(self, batch_dims: int) -> Shape:
        pairs = list(zip(self.data[:batch_dims], self.indices[:batch_dims], strict=True))
        if any(a is not None and b is not None and a != b for a, b in pairs):
            self.refuse(
                f"with batch_dims={batch_dims}, data and indices must agree on that many leading axes"
            )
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
    call = _Call(operator, data_shape, indices_shape)
    axis, batch_dims = call.axis(axis), static_int(operator, "batch_dims", batch_dims)
    if not 0 <= batch_dims <= axis:
        call.refuse(f"0 <= batch_dims <= axis must hold, but batch_dims is {batch_dims} and axis is {axis}")
    if batch_dims > len(call.indices):
        call.refuse(f"batch_dims={batch_dims} needs indices with at least that many axes")
    lookups, after = call.indices[batch_dims:], call.data[axis + 1 :]
    result = (*call.batch_shape(batch_dims), *call.data[batch_dims:axis], *lookups, *after)
    return Form(result, axis, 1, (*range(batch_dims, axis), *range(axis + len(lookups), len(result))))


def elements(operator: str, data_shape: Sequence[Any], indices_shape: Sequence[Any], axis: int) -> Form:
    call = _Call(operator, data_shape, indices_shape)
    axis = call.axis(axis)
    if len(call.indices) != len(call.data):
        call.refuse("indices must have the same rank as data; add axes of length 1 with indices[..., None]")
    for other, (available, spanned) in enumerate(zip(call.data, call.indices, strict=True)):
        if other != axis and _is_surely_longer(spanned, available):
            call.refuse(
                f"indices may be longer than data only along axis {axis}, but are along axis {other}; "
                "nothing is broadcast, so use jnp.broadcast_to first if you meant that"
            )
    corner = (*call.indices[:axis], call.data[axis], *call.indices[axis + 1 :])
    return Form(call.indices, axis, 1, (), corner=None if corner == call.data else corner)


def tuples(operator: str, data_shape: Sequence[Any], indices_shape: Sequence[Any], batch_dims: int) -> Form:
    call = _Call(operator, data_shape, indices_shape)
    batch_dims = static_int(operator, "batch_dims", batch_dims)
    if not call.indices:
        call.refuse("indices need a last axis that holds the index tuples; write one index as [i]")
    most = min(len(call.indices) - 1, len(call.data))
    if not 0 <= batch_dims <= most:
        call.refuse(f"batch_dims must lie between 0 and {most} for these ranks, but is {batch_dims}")
    depth, available = call.indices[-1], len(call.data) - batch_dims
    if not isinstance(depth, int):
        call.refuse(
            "the last length of indices, the tuple depth, must be known: it decides the result's rank"
        )
    if depth > available:
        call.refuse(
            f"tuples of depth {depth} (the last axis of indices) index more axes than the {available} "
            f"that data has after batch_dims={batch_dims}"
        )
    result = (*call.batch_shape(batch_dims), *call.indices[batch_dims:-1], *call.data[batch_dims + depth :])
    return Form(result, batch_dims, depth, tuple(range(len(call.indices) - 1, len(result))), True)


def _is_surely_longer(first: Any, second: Any) -> bool:
    try:
        return first is not None and second is not None and bool(first > second)
    except InconclusiveDimensionOperation:
        return False
