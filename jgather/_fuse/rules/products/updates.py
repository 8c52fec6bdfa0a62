"""Splits an array such as `p - rate * (scatter + scatter)` into a start and the scatters that add to it.

The scatters can then work in place on the start, and no dense gradient is ever made.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Var

from jgather._fuse import cost
from jgather._fuse.analysis import axes
from jgather._fuse.analysis.primitives import doubt, is_float
from jgather._fuse.analysis.reading import constant, stored
from jgather._fuse.analysis.terms import Product
from jgather._fuse.graph import Graph
from jgather._jaxpr.walking import Atom

_SCATTERS = ("scatter-add", "scatter-sub")
_SUMS = ("add", "add_any", "sub")
_MOST_SCALES = 8


@dataclass(frozen=True, eq=False)
class Addend:
    """An array, times scalars, and then transposed."""

    atom: Atom
    scale: Product = dataclasses.field(default_factory=Product)
    permutation: tuple[int, ...] | None = None

    def of(self, atom: Atom, scale: Product | None = None) -> "Addend":
        return Addend(atom, self.scale * (scale or Product()), self.permutation)


Parts = tuple[tuple[Addend, ...], list[tuple[Addend, JaxprEqn]]]


def is_half(atom: Atom) -> bool:
    return atom.aval.dtype.itemsize < 4


class Updates:
    def __init__(self, graph: Graph, why_left: Callable[[JaxprEqn], str | None], for_speed: bool) -> None:
        self._graph, self._why_left, self._for_speed = graph, why_left, for_speed
        self._worth_opening: set[Var] = set()
        for eqn in graph.equations():
            if self._gains_from_a_start(eqn) or self._holds_a_scatter(eqn):
                self._worth_opening.add(eqn.outvars[0])

    def split(self, root: JaxprEqn) -> Parts | None:
        """None if the equation's result has no such parts, or gains nothing from them."""
        name = root.primitive.name
        if name in _SCATTERS:
            if self._why_left(root) or not (self._for_speed or is_half(root.outvars[0])):
                return None
        elif name not in (*_SUMS, "convert_element_type") or root.outvars[0] not in self._worth_opening:
            return None
        elif is_half(root.outvars[0]):
            return None  # Each scatter in turn would round the result.
        starts, scatters, waiting = [], [], [Addend(root.outvars[0])]
        while waiting:
            addend = waiting.pop()
            eqn = self._graph.maker(addend.atom)
            is_open = self._is_open(addend.atom) and not is_half(root.outvars[0])
            if eqn is root or (eqn and is_open and len(addend.scale.factors) < _MOST_SCALES):
                if eqn.primitive.name in _SCATTERS:
                    sign = Product(-1.0 if eqn.primitive.name == "scatter-sub" else 1.0)
                    scatters.append((addend.of(addend.atom, sign), eqn))
                waiting += self._operands(eqn, addend)
            else:
                starts.append(addend)
        kept = [s for s in starts if constant(self._graph, s.atom) != 0]
        return (tuple(kept), scatters[::-1]) if scatters else None

    def _is_open(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self._worth_opening and self._graph.is_used_once(atom)

    def _holds_a_scatter(self, eqn: JaxprEqn) -> bool:
        if not any(map(self._is_open, eqn.invars)) or doubt(eqn) or not is_float(eqn.outvars[0]):
            return False
        if eqn.primitive.name in _SCATTERS and self._why_left(eqn):
            return False
        if not self._for_speed and not all(map(is_half, eqn.invars[:1])):
            return False
        return any(self._is_open(operand.atom) for operand in self._operands(eqn, Addend(eqn.outvars[0])))

    def _gains_from_a_start(self, eqn: JaxprEqn) -> bool:
        if eqn.primitive.name not in _SCATTERS or self._why_left(eqn):
            return False
        table: Atom = eqn.outvars[0]
        values: Atom = eqn.invars[2]
        indices: Atom = eqn.invars[1]
        lookups = math.prod(indices.aval.shape[:-1])
        is_sparse = values.aval.size <= cost.MOST_LOOKUPS_PER_ROW * table.aval.size
        return is_half(table) or (
            self._for_speed and is_sparse and lookups * cost.COST_OF_A_WEIGHT <= table.aval.size
        )

    def _operands(self, eqn: JaxprEqn, addend: Addend) -> list[Addend]:
        """The addends that make up `addend`, apart from a scatter's updates. Empty if there is no rule."""
        name, first, minus = eqn.primitive.name, eqn.invars[0], Product(-1.0)
        if name in _SCATTERS or name == "copy":
            return [addend.of(first)]
        if name == "neg":
            return [addend.of(first, minus)]
        if name == "transpose":
            inner = tuple(map(int, eqn.params["permutation"]))
            return [
                Addend(
                    first,
                    addend.scale,
                    tuple(inner[axis] for axis in addend.permutation or range(len(inner))),
                )
            ]
        if name == "convert_element_type":
            return [addend.of(first)] if is_half(first) and not is_half(addend.atom) else []
        shape = addend.atom.aval.shape
        is_whole = [atom.aval.shape == shape for atom in eqn.invars]  # type: ignore[attr-defined]
        if name in _SUMS and all(is_whole):
            return [addend.of(first), addend.of(eqn.invars[1], minus if name == "sub" else None)]
        for place in {"mul": (0, 1), "div": (0,)}.get(name, ()):
            scale = self._scalar(eqn.invars[1 - place], divides=name == "div")
            if scale and is_whole[place] and eqn.invars[place].aval.dtype == addend.atom.aval.dtype:  # type: ignore[attr-defined]
                return [addend.of(eqn.invars[place], scale)]
        return []

    def _scalar(self, atom: Atom, divides: bool) -> Product | None:
        number = constant(self._graph, atom)
        if number and math.isfinite(number):
            return Product(1 / number if divides else number)
        factor = stored(self._graph, atom, axes.name(atom.aval.shape))
        return None if factor.axes else Product(factors=(dataclasses.replace(factor, divides=divides),))
