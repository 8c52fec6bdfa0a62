"""Reads a value back through the equations that made it, as a term. What has no rule is a factor."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jgather._base.limits import MAX_ROWS
from jgather._fuse.analysis import axes
from jgather._fuse.analysis.axes import Dims
from jgather._fuse.analysis.primitives import doubt, is_float
from jgather._fuse.analysis.terms import Factor, Lookup, Mask, Place, Product, Term, has_lookup, times
from jgather._fuse.graph import Graph
from jgather._jaxpr.access import access_of
from jgather._jaxpr.walking import Atom

# These bound the work for one value, which keeps the time for a program linear.
_MOST_STEPS = 64
_MOST_MOVES = 16
_MOST_PRODUCTS = 8

# Derivatives are always taken from the original equations, so only values matter here.
MOVES = ("copy", "pvary", "stop_gradient", "reshape", "squeeze", "broadcast_in_dim", "transpose")


def known_maker(graph: Graph, atom: Atom) -> JaxprEqn | None:
    eqn = graph.maker(atom)
    return None if eqn is None or doubt(eqn) else eqn


def constant(graph: Graph, atom: Atom) -> float | None:
    """The one real number that fills the array, if the program states it."""
    dtypes = []
    for _ in range(_MOST_MOVES):
        dtypes.append(atom.aval.dtype)
        if isinstance(atom, Literal):
            if np.ndim(atom.val) or any(np.issubdtype(dtype, np.complexfloating) for dtype in dtypes):
                return None
            value = np.asarray(atom.val)
            with np.errstate(all="ignore"):
                for dtype in reversed(dtypes):
                    value = value.astype(dtype)
            return float(value)
        eqn = known_maker(graph, atom)
        # NumPy and XLA cast some floats to different integers.
        is_cast = eqn and eqn.primitive.name == "convert_element_type" and is_float(atom)
        if eqn is None or not (is_cast or eqn.primitive.name in MOVES):
            return None
        atom = eqn.invars[0]
    return None


def stored(graph: Graph, atom: Atom, dims: Dims, may_undo: Callable[[Any], bool] = lambda _: True) -> Factor:
    """The array whose elements `atom` only moves or repeats."""
    for _ in range(_MOST_MOVES):
        eqn = known_maker(graph, atom)
        moved = None if eqn is None else before_move(eqn, dims)
        if eqn is None or moved is None or not may_undo(eqn):
            break
        atom, dims = eqn.invars[0], moved
    return Factor(atom, dims)


def uncast(graph: Graph, table: Atom) -> Atom:
    """The table before a cast from one float to another."""
    cast = known_maker(graph, table)
    is_cast = cast and cast.primitive.name == "convert_element_type" and is_float(cast.invars[0])
    return cast.invars[0] if cast and is_cast else table


def place_of(eqn: JaxprEqn, values_dims: Dims) -> Place | None:
    access = access_of(eqn)
    if access is None or access.row_count > MAX_ROWS:
        return None
    return Place.of(access, eqn.invars[1], values_dims)


def fill_of(gather: JaxprEqn) -> float:
    value = gather.params["fill_value"]
    result: Atom = gather.outvars[0]
    return math.nan if value is None else float(np.asarray(value).astype(result.aval.dtype))


def before_move(eqn: JaxprEqn, dims: Dims) -> Dims | None:
    """The operand's dims, if the equation only moves or repeats all of its elements."""
    name = eqn.primitive.name
    operand: Atom = eqn.invars[0] if eqn.invars else None
    if name not in MOVES and not (name == "reduce_sum" and operand.aval.size == axes.size(axes.flat(dims))):
        return None
    found = axes.operand_dims(eqn, dims)
    return found[0] if found else None


class Reader:
    """Takes apart the arrays with `size` elements, which are the ones that should never be stored.

    With `splits_sums`, products may overlap. Without it, exactly one is present at each element.
    """

    def __init__(self, graph: Graph, size: int, splits_sums: bool, largest_table: float = math.inf) -> None:
        self._graph, self._size, self._splits_sums = graph, size, splits_sums
        self._largest_table, self._steps = largest_table, 0

    def read(self, atom: Atom, dims: Dims) -> Term:
        if (number := constant(self._graph, atom)) is not None:
            return (Product(number),)
        whole = stored(self._graph, atom, dims)
        eqn = known_maker(self._graph, whole.atom)
        self._steps += 1
        if eqn and self._is_full(whole) and is_float(whole.atom) and self._steps <= _MOST_STEPS:
            term = self._parts(eqn, whole)
            if term and len(term) <= _MOST_PRODUCTS and (has_lookup(term) or self._full_factors(term) <= 1):
                return term
        return (Product(factors=(whole,)),)

    def _is_full(self, factor: Factor) -> bool:
        return factor.atom.aval.size == self._size

    def _full_factors(self, term: Term) -> int:
        return sum(self._is_full(factor) for product in term for factor in product.factors)

    def _parts(self, eqn: JaxprEqn, whole: Factor) -> Term | None:
        name = eqn.primitive.name
        if name == "gather":
            return self._lookup(eqn, whole)
        if len(eqn.outvars) > 1 or not (dims := axes.operand_dims(eqn, whole.dims)):
            return None

        def operand(number: int) -> Term:
            return self.read(eqn.invars[number], dims[number])

        def plain(number: int) -> Factor:
            return stored(self._graph, eqn.invars[number], dims[number])

        if name == "dot_general":
            if axes.without(axes.flat(dims[0]), whole.axes) or not all(map(is_float, eqn.invars)):
                return None
            return times(operand(0), operand(1))
        if name == "select_n" and _is_bool(eqn.invars[0]) and len(eqn.invars) == 3:
            if self._is_full(test := plain(0)):
                return None
            return times(operand(2), _under(test, True)) + times(operand(1), _under(test, False))
        if not all(map(is_float, eqn.invars)):
            return None
        if name == "convert_element_type":
            return operand(0)
        if name == "neg":
            return times(operand(0), (Product(-1.0),))
        if name == "mul":
            return times(operand(0), operand(1))
        if name == "square" or (name == "integer_pow" and eqn.params["y"] == 2):
            return times(operand(0), operand(0))
        if name == "div":
            return times(operand(0), (Product(factors=(dataclasses.replace(plain(1), divides=True),)),))
        # Only a derivative's sum is split. A user's own terms may be meant to cancel, as in `x[i] - x[j]`.
        if name == "add_any" and self._splits_sums:
            both = tuple(dataclasses.replace(p, sums=max(p.sums, 1)) for p in operand(0) + operand(1))
            return None if self._full_factors(both) else both
        return None

    def _lookup(self, gather: JaxprEqn, rows: Factor) -> Term | None:
        place = place_of(gather, rows.dims)
        if place is None or math.prod(place.access.shape) > self._largest_table:
            return None
        found = (Product(lookups=(Lookup(uncast(self._graph, gather.invars[0]), place, rows),)),)
        if place.access.clamps:
            return found
        return times(found, _under(place, True)) + times((Product(fill_of(gather)),), _under(place, False))


def _under(test: Factor | Place, wanted: bool) -> Term:
    return (Product(masks=(Mask(test, wanted),)),)


def _is_bool(atom: Atom) -> bool:
    return atom.aval.dtype == np.bool_
