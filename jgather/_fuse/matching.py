"""Finds the work that ends at an equation and that jgather can take over."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Var

from jgather._fuse.reductions import Combine, Reduction, is_filler, route_of
from jgather._fuse.updates import Addend, Updates
from jgather._jaxpr import axes
from jgather._jaxpr.known import doubt, is_float
from jgather._jaxpr.reading import Reader, dot_dims, fill_of, known_maker, place_of, uncast
from jgather._jaxpr.terms import Factor, Product, Term, has_lookup, times
from jgather._jaxpr.walking import Atom, Graph, variables

_SCATTERS: dict[str, Combine] = {
    "scatter-add": "sum",
    "scatter-sub": "sum",
    "scatter-max": "max",
    "scatter-min": "min",
}
_REDUCTIONS: dict[str, Combine] = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min"}
_MOST_BLENDED = 64


@dataclass(frozen=True, eq=False)
class Read:
    """A gather whose rows are stored. Its cast can follow it, and its transpose is a match of its own."""

    root: JaxprEqn
    table: Atom

    def atoms(self) -> Iterator[Atom]:
        yield from (self.table, self.root.invars[1])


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


@dataclass(frozen=True, eq=False)
class Blend:
    """A sum of weighted lookups, as in interpolation. XLA runs it well, but JAX saves its rows."""

    root: JaxprEqn
    term: Term

    def atoms(self) -> Iterator[Atom]:
        for product in self.term:
            yield from product.atoms()


Match = Read | Total | Blend


def cover(graph: Graph, for_speed: bool = True, compared: Collection[int] = ()) -> list[JaxprEqn | Match]:
    """The steps that compute the graph. Without `for_speed`, it matches only what becomes more exact.

    `compared` has the sizes of the arrays that the whole program, in any body, tests for equality.
    """
    matcher = _Matcher(graph, for_speed, compared)
    needed: set[Var] = set(graph.results)
    steps: list[JaxprEqn | Match] = []
    for eqn in reversed(graph.eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            match = matcher.match(eqn)
            needed.update(variables(match.atoms() if match else eqn.invars))
            steps.append(match or eqn)
    return steps[::-1]


def why_left(eqn: JaxprEqn) -> str | None:
    """Why a gather or scatter is in no match, if it is in none."""
    if reason := doubt(eqn):
        return reason
    values: Atom = eqn.outvars[0] if eqn.primitive.name == "gather" else eqn.invars[2]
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


class _Matcher:
    def __init__(self, graph: Graph, for_speed: bool, compared: Collection[int]) -> None:
        self._graph, self._for_speed, self._compared = graph, for_speed, compared
        self._updates = Updates(graph, why_left, for_speed)

    def match(self, eqn: JaxprEqn) -> Match | None:
        name = eqn.primitive.name
        if name == "gather":
            return None if why_left(eqn) else self._read(eqn)
        if parts := self._updates.split(eqn):
            starts, scatters = parts
            is_update = bool(starts) and name not in _SCATTERS
            return Total(eqn, starts, tuple((addend, self._scatter(s, is_update)) for addend, s in scatters))
        if not self._for_speed:
            return None
        if name in ("scatter-max", "scatter-min") and not why_left(eqn):
            return Total(eqn, (Addend(eqn.invars[0]),), ((Addend(eqn.outvars[0]), self._scatter(eqn)),))
        if (name in _REDUCTIONS or name == "dot_general") and (reduction := self._reduction(eqn)):
            return Total(eqn, (), ((Addend(eqn.outvars[0]), reduction),))
        return self._blend(eqn) if name == "add" else None

    def _blend(self, root: JaxprEqn) -> Blend | None:
        result: Atom = root.outvars[0]
        if doubt(root) or not is_float(result):
            return None
        dims, whole = axes.name(result.aval.shape), result.aval.size
        term: Term = ()
        waiting = [result]
        while waiting and len(term) + len(waiting) <= _MOST_BLENDED:
            atom = waiting.pop()
            if atom.aval.size < whole:
                term += (Product(factors=(Factor(atom, ()),)),)
                continue
            if (eqn := known_maker(self._graph, atom)) is None:
                return None
            if eqn.primitive.name == "add" and (atom is result or self._graph.is_used_once(atom)):
                waiting += eqn.invars
                continue
            part = Reader(self._graph, whole, splits_sums=False).read(atom, dims)
            if not has_lookup(part) or any(f.atom.aval.size == whole for p in part for f in p.factors):
                return None
            term += part
        weighted = sum(bool(product.factors and product.lookups) for product in term)
        return Blend(root, term) if weighted > 1 and not waiting else None

    def _read(self, gather: JaxprEqn) -> Read:
        fill = fill_of(gather)
        survives_a_cast = fill == 0 or math.isnan(fill)
        return Read(gather, uncast(self._graph, gather.invars[0]) if survives_a_cast else gather.invars[0])

    def _scatter(self, eqn: JaxprEqn, is_update: bool = False) -> Reduction:
        values: Atom = eqn.invars[2]
        combine, dims = _SCATTERS[eqn.primitive.name], axes.name(values.aval.shape)
        target = place_of(eqn, dims)
        assert target
        if self._for_speed:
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
        if eqn.primitive.name == "dot_general":
            result_dims = axes.name(result.aval.shape)
            operands, summed = dot_dims(eqn, result_dims)
            dims = (*result_dims, *summed)
        else:
            operands = [dims := axes.name(first.aval.shape)]
            result_dims = tuple(dim for axis, dim in enumerate(dims) if axis not in eqn.params["axes"])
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
        if reduction.combine == "sum":
            # Multiplied out, the square of a small difference loses every digit, and even its sign.
            return all(product.sums <= 1 for product in reduction.term)
        # Regrouped factors round differently, and an extreme's derivative finds its winners by equality.
        is_scaled = any(p.factors or p.constant != 1 or p.lookups[1:] for p, route in pairs if route)
        if is_scaled and values.aval.size in self._compared:
            return False  # Those may be the same terms, made again after a checkpoint.
        _, eqns = self._graph.cut(values, {v for p in reduction.term for v in variables(p.atoms())})
        if any(_rounds(eqn) and eqn.outvars[0].aval.dtype != values.aval.dtype for eqn in eqns):  # type: ignore[attr-defined]
            return False  # The kernel skips casts, and only one to the result's dtype is made up for.
        made: list[Atom] = [eqn.outvars[0] for eqn in eqns if eqn.primitive.name != "gather"]
        return all(self._graph.is_used_once(var) for var in made if var.aval.size == values.aval.size)
