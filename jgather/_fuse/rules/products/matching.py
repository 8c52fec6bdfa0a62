"""Finds the work that ends at an equation and that jgather can take over."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn

from jgather._fuse.analysis import axes
from jgather._fuse.analysis.cuts import compares_floats
from jgather._fuse.analysis.primitives import doubt, is_float, kind_of
from jgather._fuse.analysis.reading import Reader, place_of
from jgather._fuse.analysis.terms import Factor, Product, Term, has_lookup, times
from jgather._fuse.graph import Graph
from jgather._fuse.rules.products.reductions import Combine, Reduction, is_filler, route_of
from jgather._fuse.rules.products.updates import Addend, Updates
from jgather._jaxpr.access import values_of
from jgather._jaxpr.walking import Atom, descendants, variables

_SCATTERS: dict[str, Combine] = {
    "scatter-add": "sum",
    "scatter-sub": "sum",
    "scatter-max": "max",
    "scatter-min": "min",
}
_REDUCTIONS: dict[str, Combine] = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min"}


@dataclass(frozen=True, eq=False)
class Total:
    """Arrays of the result's shape, and reductions, combined."""

    root: JaxprEqn
    starts: tuple[Addend, ...]
    reductions: tuple[tuple[Addend, Reduction], ...]

    def atoms(self) -> Iterator[Atom]:
        yield from (start.atom for start in self.starts)
        for addend in (*self.starts, *(addend for addend, _ in self.reductions)):
            yield from (factor.atom for factor in addend.scale.factors)
        for _, reduction in self.reductions:
            if reduction.target:
                yield reduction.target.indices
            for product in reduction.term:
                yield from product.atoms()


def why_left(eqn: JaxprEqn) -> str | None:
    """Why a gather or scatter is in no match, if it is in none."""
    if reason := doubt(eqn):
        return reason
    if eqn.primitive.name == "scatter":
        return "it overwrites rows"
    values = values_of(eqn)
    if not is_float(values):
        return f"{values.aval.dtype.name} data has nothing to gain"
    if place_of(eqn, axes.name(values.aval.shape)) is None:
        return "it does not take whole rows, by 32-bit ids, in a mode that fuse knows"
    return None


def _rounds(eqn: JaxprEqn) -> bool:
    """Whether the equation casts floats to a dtype that lacks some of their digits or range."""
    ends: list[Atom] = [*eqn.invars, *eqn.outvars]
    if eqn.primitive.name != "convert_element_type" or not all(map(is_float, ends)):
        return False
    old, new = (atom.aval.dtype for atom in ends)
    return new != old and new.itemsize <= old.itemsize


class Matcher:
    """Without `reads_terms` it takes updates as stored, and without `for_speed` only half precision."""

    def __init__(self, graph: Graph, reads_terms: bool = True, for_speed: bool = True) -> None:
        self._graph, self.reads_terms, self._for_speed = graph, reads_terms, for_speed
        self._updates = Updates(graph, why_left, for_speed)
        comparisons: list[Any] = list(filter(compares_floats, graph.equations()))
        gathers = (eqn.outvars[0] for eqn in graph.equations() if eqn.primitive.name == "gather")
        self._after_gathers = descendants(filter(kind_of, graph.equations()), gathers)
        self._compared = {atom.aval.size for eqn in comparisons for atom in eqn.invars}

    def match(self, eqn: JaxprEqn) -> Total | None:
        name = eqn.primitive.name
        if parts := self._updates.split(eqn):
            starts, scatters = parts
            is_update = bool(starts) and name not in _SCATTERS
            return Total(eqn, starts, tuple((addend, self._scatter(s, is_update)) for addend, s in scatters))
        if not self._for_speed:
            return None
        if name in ("scatter-max", "scatter-min") and not why_left(eqn):
            return Total(eqn, (Addend(eqn.invars[0]),), ((Addend(eqn.outvars[0]), self._scatter(eqn)),))
        is_dense = self.reads_terms and (name in _REDUCTIONS or name == "dot_general")
        reduction = self._reduction(eqn) if is_dense and eqn.outvars[0] in self._after_gathers else None
        return Total(eqn, (), ((Addend(eqn.outvars[0]), reduction),)) if reduction else None

    def _scatter(self, eqn: JaxprEqn, is_update: bool = False) -> Reduction:
        values: Atom = eqn.invars[2]
        combine, dims = _SCATTERS[eqn.primitive.name], axes.name(values.aval.shape)
        target = place_of(eqn, dims)
        assert target
        if self.reads_terms:
            # A step may update a table that this reads. Storing a few rows then saves a copy of the table.
            largest_table = values.aval.size if is_update else math.inf
            term = Reader(self._graph, values.aval.size, combine == "sum", largest_table).read(values, dims)
            reduction = Reduction(combine, term, dims, target.table_dims, target)
            if self._can_take(reduction, values):
                return reduction
        stored = (Product(factors=(Factor(values, dims),)),)
        return Reduction(combine, stored, dims, target.table_dims, target)

    def _reduction(self, eqn: JaxprEqn) -> Reduction | None:
        first: Atom = eqn.invars[0]
        result: Atom = eqn.outvars[0]
        if doubt(eqn) or not all(map(is_float, (*eqn.invars, result))):
            return None
        combine = _REDUCTIONS.get(eqn.primitive.name, "sum")
        result_dims = axes.name(result.aval.shape)
        operands = axes.operand_dims(eqn, result_dims)
        assert operands
        summed = axes.without(axes.flat(operands[0]), axes.flat(result_dims))
        dims = operands[0] if len(operands) == 1 else (*result_dims, summed)
        reader = Reader(self._graph, axes.size(axes.flat(dims)), combine == "sum")
        term: Term = (Product(),)
        for atom, own_dims in zip(eqn.invars, operands, strict=True):
            term = times(term, reader.read(atom, own_dims))
        reduction = Reduction(combine, term, dims, result_dims)
        return (
            reduction if reduction.reduced and has_lookup(term) and self._can_take(reduction, first) else None
        )

    def _can_take(self, reduction: Reduction, values: Atom) -> bool:
        """Whether a kernel takes every product that reads rows, and at least one."""
        routes = [route_of(product, reduction) for product in reduction.term]
        pairs = list(zip(reduction.term, routes, strict=True))
        if any(p.lookups and not r for p, r in pairs) or not any(r and not is_filler(p) for p, r in pairs):
            return False
        # For a filler's branch XLA computes a whole factor once more, and stores the rows that it is made of.
        in_fillers = (x.atom for p in reduction.term if is_filler(p) for x in p.factors)
        if any(x.aval.size == values.aval.size and self._graph.maker(x) for x in in_fillers):
            return False
        if reduction.combine == "sum":
            # Multiplied out, the square of a small difference loses every digit, and even its sign.
            return all(product.sums <= 1 for product in reduction.term)
        # Regrouped factors round differently, and an extreme's derivative finds its winners by equality.
        is_scaled = any(p.factors or p.constant != 1 or p.lookups[1:] for p, route in pairs if route)
        if is_scaled and values.aval.size in self._compared:
            return False
        _, eqns = self._graph.cut([values], {v for p in reduction.term for v in variables(p.atoms())})
        if any(_rounds(eqn) and eqn.outvars[0].aval.dtype != values.aval.dtype for eqn in eqns):  # type: ignore[attr-defined]
            return False  # The kernel skips casts, and only one to the result's dtype is made up for.
        made: list[Atom] = [eqn.outvars[0] for eqn in eqns if eqn.primitive.name != "gather"]
        return all(self._graph.is_used_once(var) for var in made if var.aval.size == values.aval.size)
