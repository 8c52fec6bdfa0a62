"""Gathers, scatters and dynamic slices within one edge.

With constant indices they only move numbers. With computed ones they select among the places that an index
can name, since registers have no addresses.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jgather._backends.cpu.programs.elementwise import Numbers, each, formula
from jgather._backends.cpu.programs.graph import aval_of
from jgather._backends.cpu.programs.simplifying import SimplifyingGraph
from jgather._base.dtypes import poison

_COMBINERS = {f"scatter{mark}{name}": name for name in ("add", "sub", "mul", "min", "max") for mark in "-_"}

READS = frozenset(("gather", "dynamic_slice"))
PRIMITIVES = frozenset((*READS, *_COMBINERS, "scatter", "dynamic_update_slice"))


class Places(NamedTuple):
    """Where in the flattened operand each number of the result, or of the updates, lies."""

    starts: np.ndarray  # Nodes of int32, which are always inside the operand.
    offsets: np.ndarray  # Constants, to be added.
    are_valid: np.ndarray  # Nodes of masks.


def translate(graph: SimplifyingGraph, eqn: JaxprEqn, operand: np.ndarray, *others: np.ndarray) -> np.ndarray:
    name, numbers = eqn.primitive.name, operand.ravel().tolist()
    on = Numbers(graph, aval_of(eqn.outvars[0]).dtype)
    if name in READS:

        def choose(start: int, offset: int) -> int:
            (first, _), *rest = _candidates(graph, start)
            chosen = numbers[first + offset]
            for place, is_named in rest:
                chosen = on("select", is_named, numbers[place + offset], chosen)
            return chosen

        return read(graph, eqn, choose, others)
    if name == "dynamic_update_slice":
        updates, *indices = others
        places = _slice_places(graph, eqn, indices, updates.shape)
    else:
        updates = others[1]
        places = _scatter_places(graph, eqn, others[0])
    combine = formula(_COMBINERS[name], on) if name in _COMBINERS else lambda _, update: update
    columns = (x.ravel().tolist() for x in np.broadcast_arrays(*places, updates))
    for start, offset, is_valid, update in zip(*columns, strict=True):
        for place, is_named in _candidates(graph, start):
            old = numbers[place + offset]
            is_hit = graph.apply("bit_and", "uint32", is_named, is_valid)
            numbers[place + offset] = on("select", is_hit, combine(old, update), old)
    return np.array(numbers, np.int64).reshape(operand.shape)


def read(
    graph: SimplifyingGraph, eqn: JaxprEqn, element: Callable[[int, int], int], indices: Sequence[np.ndarray]
) -> np.ndarray:
    """A gather or a dynamic slice, given the operand's `element` at a start and an offset."""
    params = eqn.params
    if eqn.primitive.name == "dynamic_slice":
        return each(element, *_slice_places(graph, eqn, indices, params["slice_sizes"])[:2])
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    places = _places(graph, eqn, indices[0], params["dimension_numbers"], params["slice_sizes"], fills)
    values = each(element, *places[:2])
    if not fills:
        return values
    on = Numbers(graph, aval_of(eqn.outvars[0]).dtype)
    fill = poison(on.dtype) if params["fill_value"] is None else params["fill_value"]
    filler = on.constant(np.array(fill).astype(on.dtype))
    return each(lambda is_valid, value: on("select", is_valid, value, filler), places.are_valid, values)


def _candidates(graph: SimplifyingGraph, start: int) -> Iterator[tuple[int, int]]:
    """Each place that `start` may be, and the mask of its being that."""
    least, greatest = graph.bounds(start, "int32")
    for place in range(least, greatest + 1):
        is_named = graph.apply("eq", "int32", start, graph.constant(place, "int32"))
        yield place, graph.true if least == greatest else is_named


def _slice_places(graph: SimplifyingGraph, eqn: JaxprEqn, starts: Sequence[np.ndarray], sizes: Any) -> Places:
    axes = tuple(range(len(sizes)))
    numbers = lax.GatherDimensionNumbers(axes, (), axes)
    return _places(graph, eqn, np.array(starts, np.int64), numbers, sizes, False)


def _scatter_places(graph: SimplifyingGraph, eqn: JaxprEqn, indices: np.ndarray) -> Places:
    """Those of the gather that is the scatter's transpose."""
    operand, _, updates = (aval_of(x) for x in eqn.invars)
    numbers = lax.GatherDimensionNumbers(*eqn.params["dimension_numbers"])
    lengths = (updates.shape[axis] for axis in numbers.offset_dims)
    single = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sizes = [1 if axis in single else next(lengths) for axis in range(operand.ndim)]
    return _places(graph, eqn, indices, numbers, sizes, eqn.params["mode"] != lax.GatherScatterMode.CLIP)


def _places(
    graph: SimplifyingGraph,
    eqn: JaxprEqn,
    indices: np.ndarray,
    numbers: lax.GatherDimensionNumbers,
    sizes: Sequence[int],
    checks: bool,
) -> Places:
    shape = aval_of(eqn.invars[0]).shape
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    lookups = indices.shape[:-1]
    starts, are_valid = np.full(lookups, graph.constant(0, "int32")), np.full(lookups, graph.true)
    index_dtype = aval_of(eqn.invars[1 if "dimension_numbers" in eqn.params else -1]).dtype
    on = Numbers(graph, index_dtype)
    for axis, index in zip(numbers.start_index_map, np.moveaxis(indices, -1, 0), strict=True):
        last = shape[axis] - sizes[axis]
        starts = each(functools.partial(_advanced, on, last, strides[axis]), starts, index)
        if checks:
            are_valid = each(functools.partial(_also_within, on, last), are_valid, index)
    offsets = np.zeros(lookups, np.int64)
    for axis, lookup_axis in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        offsets = offsets + np.indices(lookups)[lookup_axis] * strides[axis]
    for axis in range(len(shape)):
        if axis not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims):
            offsets = np.add.outer(offsets, np.arange(sizes[axis]) * strides[axis])
    window = range(len(lookups), offsets.ndim)
    starts, are_valid = (np.expand_dims(x, tuple(window)) for x in (starts, are_valid))
    return Places(*(np.moveaxis(x, window, numbers.offset_dims) for x in (starts, offsets, are_valid)))


def _advanced(on: Numbers, last: int, stride: int, start: int, index: int) -> int:
    ids = Numbers(on.graph, np.int32)
    clipped = on.cast(on("min", on("max", index, on.constant(0)), on.constant(last)), ids)
    return ids("add", start, ids("mul", clipped, ids.constant(stride)))


def _also_within(on: Numbers, last: int, is_valid: int, index: int) -> int:
    masks = Numbers(on.graph, np.bool_)
    is_within = masks("bit_and", on("le", on.constant(0), index), on("le", index, on.constant(last)))
    return masks("bit_and", is_valid, is_within)
