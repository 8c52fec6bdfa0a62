"""Names for axes, which follow an array's elements through reshapes, transposes and broadcasts."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jgather._fuse.analysis.primitives import PRIMITIVES


class Axis:
    """An axis longer than 1. A reshape that is met later may split it, for every array that has it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.parts: tuple[Axis, ...] = ()


Axes = tuple[Axis, ...]
Dims = tuple[Axes, ...]  # The named axes that each of an array's own axes merges. Length 1 has none.


def name(shape: Sequence[int]) -> Dims:
    return tuple((Axis(length),) if length > 1 else () for length in shape)


def flat(dims: Iterable[Axes]) -> Axes:
    """The finest axes of `dims`, in row-major order."""
    return tuple(fine for dim in dims for axis in dim for fine in flat([axis.parts]) or (axis,))


def size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def among(axes: Iterable[Axis], others: Iterable[Axis]) -> Axes:
    kept = set(others)
    return tuple(axis for axis in axes if axis in kept)


def without(axes: Iterable[Axis], others: Iterable[Axis]) -> Axes:
    dropped = set(others)
    return tuple(axis for axis in axes if axis not in dropped)


def regroup(dims: Dims, shape: Sequence[int]) -> Dims | None:
    """The dims after a reshape. None if its cuts cross those of `dims`, as from [2, 3] to [3, 2]."""
    waiting, result = list(reversed(flat(dims))), []
    for length in shape:
        dim = []
        while length > 1:
            axis = waiting.pop()
            if length % axis.size:
                if axis.size % length:
                    return None
                axis.parts = (Axis(length), Axis(axis.size // length))
                axis, rest = axis.parts
                waiting.append(rest)
            dim.append(axis)
            length //= axis.size
        result.append(tuple(dim))
    return tuple(result)


def shape_of(dims: Dims) -> tuple[int, ...]:
    return tuple(map(size, dims))


def follow(eqn: JaxprEqn, place: int, dims: Dims) -> list[Dims] | None:
    """The dims of each operand and result of a known equation, from those of the one at `place`.

    An axis that corresponds to none of `dims` gets a name of its own. None for a reshape that mixes axes.
    """
    arrays: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    signature = PRIMITIVES[eqn.primitive.name].signature
    if signature is None:
        other = regroup(dims, arrays[1 - place].shape)
        return None if other is None else [other, dims] if place else [dims, other]
    labels = signature(eqn)
    named = {label: dim for label, dim in zip(labels[place], dims, strict=True) if dim and label is not None}

    def dim_of(label: int | None, length: int) -> Axes:
        if length == 1:
            return ()
        return (Axis(length),) if label is None else named.setdefault(label, (Axis(length),))

    found = [tuple(map(dim_of, own, array.shape)) for own, array in zip(labels, arrays, strict=True)]
    found[place] = dims
    return found


def operand_dims(eqn: JaxprEqn, result_dims: Dims) -> list[Dims] | None:
    found = follow(eqn, len(eqn.invars), result_dims)
    return found and found[: len(eqn.invars)]


def align(array: jax.Array, own: Axes, wanted: Axes) -> jax.Array:
    """An array that holds the axes `own`, with one for each of `wanted`: of length 1 if it lacks it."""
    array = array.reshape([axis.size for axis in own])
    array = array.transpose([own.index(axis) for axis in among(wanted, own)])
    return array.reshape([axis.size if axis in own else 1 for axis in wanted])


def arrange(array: jax.Array, own: Axes, dims: Sequence[Axes]) -> jax.Array:
    """An array that holds the axes `own`, transposed, broadcast and reshaped to `dims`."""
    wanted = flat(dims)
    spread = jnp.broadcast_to(align(array, own, wanted), [axis.size for axis in wanted])
    return spread.reshape([size(dim) for dim in dims])
