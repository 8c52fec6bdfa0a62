"""Finds the indices that only count along an axis, as the first does in `x[jnp.arange(n)[:, None], ids]`,
and those that are only repeated along one.
"""

from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jgather._fuse.analysis import axes
from jgather._fuse.analysis.axes import Dims
from jgather._fuse.analysis.primitives import PRIMITIVES, Kind, kind_of
from jgather._fuse.analysis.reading import before_move, constant, known_maker, stored
from jgather._fuse.graph import Graph
from jgather._jaxpr.access import windows_of

_MOST_STEPS, _MOST_REPEATED_STEPS = 16, 128


def counted_axes(graph: Graph, lookup: JaxprEqn) -> dict[int, int]:
    """The table's axes that such an index runs through, each with its axis in the values."""
    windows = windows_of(lookup)
    return {
        table_axis: values_axis
        for table_axis, component in zip(windows.components, components(graph, lookup), strict=False)
        for axis, values_axis in enumerate(windows.lookups)
        if windows.length(table_axis) == 1 < windows.values[values_axis] == windows.table[table_axis]
        and counts_along(graph, component, axis)
    }


def components(graph: Graph, lookup: JaxprEqn) -> list[Any]:
    """An array for each component of the indices, or none if the program does not hold them apart."""
    indices: Any = lookup.invars[1]
    *_, count = indices.aval.shape
    if count == 1:
        return [indices]
    maker = known_maker(graph, indices)
    if maker is None or maker.primitive.name not in ("concatenate", "stack"):
        return []
    axis = maker.params["dimension" if maker.primitive.name == "concatenate" else "axis"]
    return list(maker.invars) if axis == indices.aval.ndim - 1 and len(maker.invars) == count else []


def is_repeated_along(graph: Graph, atom: Any, axis: int) -> bool:
    """Whether the program shows that an array is the same all along one of its axes."""
    named = axes.name(atom.aval.shape)
    waiting = [(atom, named)]
    for _ in range(_MOST_REPEATED_STEPS):
        if not waiting:
            return True
        atom, dims = waiting.pop()
        along = [n for n, dim in enumerate(dims) if axes.among(axes.flat([dim]), axes.flat([named[axis]]))]
        operands = _operands_along(graph, atom, dims, along) if along else []
        if operands is None:
            return False
        waiting += operands
    return False


def _operands_along(graph: Graph, atom: Any, dims: Dims, along: list[int]) -> list[tuple[Any, Dims]] | None:
    """What the array is made of. None if its maker may itself make it vary `along` these axes."""
    eqn: Any = known_maker(graph, atom)
    if kind_of(eqn) not in (Kind.VIEW, Kind.CHEAP, Kind.COSTLY) or len(eqn.outvars) > 1:
        return None
    name, signature = eqn.primitive.name, PRIMITIVES[eqn.primitive.name].signature
    if name == "iota":
        return None if eqn.params["dimension"] in along else []
    if name == "tile" and all(eqn.invars[0].aval.shape[axis] == 1 for axis in along):
        return []
    if signature and any(signature(eqn)[-1][axis] is None for axis in along):
        return None
    found = axes.operand_dims(eqn, dims)
    return None if found is None else list(zip(eqn.invars, found, strict=True))


def counts_along(graph: Graph, atom: Any, axis: int) -> bool:
    """Whether each element is its own place along that axis."""
    last = atom.aval.shape[axis] - 1
    for _ in range(_MOST_STEPS):
        eqn: Any = known_maker(graph, atom)
        if eqn is None or atom.aval.dtype.kind not in "iu" or np.iinfo(atom.aval.dtype).max < last:
            return False
        name, dims = eqn.primitive.name, axes.name(atom.aval.shape)
        if name == "iota":
            return eqn.params["dimension"] == axis
        if name == "stack":
            return _spelled_numbers(graph, atom) == list(range(atom.aval.shape[axis]))
        if name == "convert_element_type":
            atom = eqn.invars[0]
        elif name == "select_n" and _wraps_negatives(graph, eqn):
            atom = eqn.invars[1]
        elif (moved := before_move(eqn, dims)) and dims[axis] in moved:
            atom, axis = eqn.invars[0], moved.index(dims[axis])
        else:
            return False
    return False


def _spelled_numbers(graph: Graph, atom: Any) -> list[float | None]:
    """Of a small NumPy constant, as `constants.py` writes it in."""
    maker: Any = known_maker(graph, stored(graph, atom, axes.name(atom.aval.shape)).atom)
    is_spelled = maker and maker.primitive.name == "stack" and maker.outvars[0].aval.ndim == 1
    return [constant(graph, x) for x in maker.invars] if is_spelled else []


def _wraps_negatives(graph: Graph, select: JaxprEqn) -> bool:
    """Whether it gives its first case wherever that is not negative."""
    if set(_spelled_numbers(graph, select.invars[0])) == {0}:  # NumPy has tested a constant.
        return True
    test = known_maker(graph, select.invars[0])
    if test is None or test.primitive.name != "lt":
        return False
    return test.invars[0] is select.invars[1] and constant(graph, test.invars[1]) == 0
