"""A product with looked-up rows becomes a product with their table.

concatenate([x[i], y[j], e]) @ w    (x @ w1)[i] + (y @ w2)[j] + e @ w3
x[i].T @ g                          x.T @ segment_sum(g, i)
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jgather._backends.site import Site
from jgather._base.dtypes import accumulator
from jgather._fuse import cost
from jgather._fuse.analysis import axes
from jgather._fuse.analysis.axes import Axes, Dims, among, flat, size, without
from jgather._fuse.analysis.primitives import Kind, doubt, is_float
from jgather._fuse.analysis.reading import MOVES, constant, fill_of, known_maker, place_of, stored
from jgather._fuse.analysis.terms import Factor
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step
from jgather._fuse.rules.moves import algebra
from jgather._fuse.rules.moves.algebra import Formula, Named, Segments
from jgather._fuse.values import Values
from jgather._jaxpr.access import is_indexing
from jgather._jaxpr.walking import Atom, context_of, variables
from jgather._primitives.compiling import x64_for

_DEEPEST = 6


def products_of_lookups(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    for eqn in graph.equations():
        if eqn.primitive.name != "dot_general" or setting.keeps_bits or not graph.is_live(eqn) or doubt(eqn):
            continue
        if all(map(is_float, (*eqn.invars, *eqn.outvars))):
            found = filter(None, (_rewrite(graph, setting, eqn, side) for side in (0, 1)))
            if best := min(
                found, key=lambda rewrite: rewrite.after.total - rewrite.before.total, default=None
            ):
                yield best


def _rewrite(graph: Graph, setting: Setting, dot: Any, side: int) -> Rewrite | None:
    (result,) = dot.outvars
    result_dims = axes.name(result.aval.shape)
    dims = axes.operand_dims(dot, result_dims)
    assert dims
    planner = _Planner(graph, accumulator(result.aval.dtype), dot.params["precision"], setting.site)
    formula = planner.plan(
        dot.invars[side], dims[side], _Other(dot.invars[1 - side], dims[1 - side]), result_dims
    )
    lookups = list(dict.fromkeys(filter(is_indexing, formula.replaced)))
    if not formula.moves or cost.is_small(lookups):
        return None
    step = Step(
        [result], formula.atoms, lambda x: [formula.emit(x).to(result_dims).astype(result.aval.dtype)]
    )
    _, eqns = graph.cut([result], set(variables(formula.atoms)))
    before, became = cost.on_xla(graph, eqns), "a product on the table's rows"
    return Rewrite(lookups, before, formula.cost, [step], became, calls_kernels=False, counted=eqns)


class _Other(NamedTuple):
    """The product's other operand, or the part of it that meets one piece of a concatenation."""

    atom: Atom
    dims: Dims
    starts: tuple[tuple[int, int], ...] = ()  # Of the axes that have been sliced.

    def named(self, values: Values, dtype: np.dtype) -> Named:
        first = [sum(start for own, start in self.starts if own == axis) for axis in range(len(self.dims))]
        last = [start + length for start, length in zip(first, axes.shape_of(self.dims), strict=True)]
        array = lax.slice(values[self.atom], first, last) if self.starts else values[self.atom]
        return Named.of(array.astype(dtype), self.dims)


class _Planner:
    def __init__(self, graph: Graph, dtype: np.dtype, precision: Any, site: Site) -> None:
        self._graph, self._dtype, self._precision, self._site = graph, dtype, precision, site
        self._beside: list[Atom] = []  # The pieces of the concatenations that have been met.

    def plan(self, atom: Atom, dims: Dims, other: _Other, out: Dims, depth: int = 0) -> Formula:
        """The cheaper of multiplying the array as it is, and of taking it apart."""
        whole = stored(self._graph, atom, dims)
        plain = self._as_it_is(whole, other, out)
        eqn = known_maker(self._graph, whole.atom)
        parts = self._apart(eqn, whole, other, out, depth) if eqn and depth < _DEEPEST else None
        if parts and parts.moves and parts.cost.total < (plain.cost + self._making(whole, parts)).total:
            return parts
        return plain

    def _making(self, whole: Factor, parts: Formula) -> Cost:
        return cost.on_xla(self._graph, self._graph.cut([whole.atom], set(variables(parts.atoms)))[1])

    def _as_it_is(self, whole: Factor, other: _Other, out: Dims) -> Formula:
        def emit(values: Values) -> Named:
            own = Named.of(values[whole.atom].astype(self._dtype), whole.dims)
            return self._product(own, other.named(values, self._dtype), flat(out))

        own = algebra.product_cost(whole.axes, flat(other.dims), flat(out), self._dtype.itemsize)
        return Formula(own + cost.forcing(self._graph, [whole.atom]), [whole.atom, other.atom], [], emit)

    def _product(self, first: Named, second: Named, kept: Axes) -> Named:
        return algebra.contracted(first, second, kept, self._precision)

    def _apart(self, eqn: Any, whole: Factor, other: _Other, out: Dims, depth: int) -> Formula | None:
        name = eqn.primitive.name
        if name == "gather":
            return self._lookup(eqn, whole, other, out)
        if name not in (*algebra.SIGNED, "concatenate", "convert_element_type"):
            return None
        if not all(map(is_float, eqn.invars)) or not (dims := axes.operand_dims(eqn, whole.dims)):
            return None
        if name == "concatenate":
            return self._pieces(eqn, whole, dims, other, out, depth)
        operands = list(map(Factor, eqn.invars, dims))
        if name == "sub" or (name == "add" and any(self._is_negated(x.atom) for x in operands)):
            return self._difference(eqn, operands, other, out, depth)
        formulas = [self.plan(x.atom, x.dims, other, out, depth + 1) for x in operands]
        return algebra.joined(
            formulas, eqn, functools.partial(algebra.combined, algebra.SIGNED.get(name, jnp.asarray))
        )

    def _is_negated(self, atom: Atom, depth: int = 0) -> bool:
        eqn = known_maker(self._graph, atom)
        name = eqn.primitive.name if eqn and depth < _DEEPEST else None
        if eqn and name in (*MOVES, "gather", "convert_element_type", "add"):
            return any(self._is_negated(x, depth + 1) for x in eqn.invars if is_float(x))
        factors = (
            [constant(self._graph, x) or 0 for x in eqn.invars] if eqn and name in ("mul", "div") else []
        )
        return name in ("neg", "sub") or any(factor < 0 for factor in factors)

    def _pieces(
        self, eqn: Any, whole: Factor, dims: list[Dims], other: _Other, out: Dims, depth: int
    ) -> Formula | None:
        axis = eqn.params["dimension"]
        along = flat([whole.dims[axis]])
        in_other, in_out = (
            [n for n, dim in enumerate(own) if among(flat([dim]), along)] for own in (other.dims, out)
        )
        if [flat([other.dims[n]]) for n in in_other] + [flat([out[n]]) for n in in_out] != [along]:
            return None
        starts = itertools.accumulate((atom.aval.shape[axis] for atom in eqn.invars), initial=0)
        self._beside += [
            stored(self._graph, atom, own).atom for atom, own in zip(eqn.invars, dims, strict=True)
        ]
        formulas, outs = [], []
        for atom, own, start in zip(eqn.invars, dims, starts, strict=False):
            sliced = (*other.starts, *((n, start) for n in in_other))
            part = _Other(other.atom, _with_dim(other.dims, in_other, own[axis]), sliced)
            outs.append(_with_dim(out, in_out, own[axis]))
            formulas.append(self.plan(atom, own, part, outs[-1], depth + 1))

        def join(*parts: Named) -> Named:
            if not in_out:
                return algebra.added(*parts)
            return Named.of(jnp.concatenate(list(map(Named.to, parts, outs)), in_out[0]), out)

        return algebra.joined(formulas, eqn, join)

    def _difference(
        self, eqn: Any, operands: list[Factor], other: _Other, out: Dims, depth: int
    ) -> Formula | None:
        """Each side is multiplied before they cancel, so an offset that they share would cost digits.

        Those are lost anyway if a side also enters the product by itself, as in EdgeConv. Otherwise the sides
        are multiplied in float64, where that is quick.
        """
        sides = [stored(self._graph, x.atom, x.dims).atom for x in operands]
        is_wider = self._dtype.itemsize > eqn.outvars[0].aval.dtype.itemsize and self._dtype == np.float64
        is_safe = is_wider or any(side is piece for side in sides for piece in self._beside)
        if not is_safe and not (self._site.platform == "cpu" and self._dtype == np.float32):
            return None
        planner = (
            self if is_safe else _Planner(self._graph, np.dtype(np.float64), self._precision, self._site)
        )
        formulas = [planner.plan(x.atom, x.dims, other, out, depth + 1) for x in operands]

        def join(first: Named, second: Named) -> Named:
            both = algebra.added(first, algebra.negated(second) if eqn.primitive.name == "sub" else second)
            return both if is_safe else Named(both.array.astype(self._dtype), both.axes)

        formula = algebra.joined(formulas, eqn, join)
        if not is_safe:  # XLA writes both sides out in float64, if a sum follows.
            sides_bytes = len(formulas) * size(flat(out)) * planner._dtype.itemsize
            formula = formula._replace(cost=formula.cost + cost.writing(sides_bytes))

        def emit(values: Values) -> Named:
            with x64_for([jax.ShapeDtypeStruct((), planner._dtype)]):
                return formula.emit(values)

        return formula._replace(emit=emit)

    def _lookup(self, gather: JaxprEqn, whole: Factor, other: _Other, out: Dims) -> Formula | None:
        if not (place := place_of(gather, whole.dims)):
            return None
        segments, theirs, kept = Segments(place, self._site), flat(other.dims), flat(out)
        edges, itemsize = segments.edges, self._dtype.itemsize
        table_axes = (*place.shared, segments.rows)

        def table(values: Values) -> Named:
            own = Named.of(values[gather.invars[0]].astype(self._dtype), place.table_dims)
            return segments.padded(own, fill_of(gather))

        def looked_up(values: Values) -> Named:
            wanted = segments.leading + without(flat(out), segments.batches + segments.edges)
            product = self._product(table(values), other.named(values, self._dtype), wanted)
            return segments.take(values, product, gather)

        def summed(values: Values) -> Named:
            with context_of(gather):
                sums = segments.sum(values, other.named(values, self._dtype))
                counts = segments.sum(values, algebra.one(self._dtype))
            return self._product(algebra.where_reached(counts, table(values)), sums, flat(out))

        found = cost.writing(size(table_axes) * itemsize)
        if not edges or size(without(place.shared, place.axes)) < cost.NARROWEST_MOVE:
            return None
        if not among(edges, theirs) and not without(place.axes, kept):
            found += segments.on_rows(
                algebra.product_cost(table_axes, theirs, (*kept, segments.rows), itemsize)
            )
            found, emit = found + Cost(cost.lookups(Kind.GATHER, size(place.axes), size(kept))), looked_up
        elif not without(edges, theirs) and not among(edges, kept):
            found += segments.sum_cost(theirs, itemsize) + segments.sum_cost((), itemsize)
            sums = (*without(theirs, edges), segments.rows)
            found += segments.on_rows(algebra.product_cost(table_axes, sums, kept, itemsize))
            emit = summed
        else:
            return None
        return Formula(found, [*gather.invars, other.atom], [gather], emit, moves=True)


def _with_dim(dims: Dims, places: list[int], dim: Axes) -> Dims:
    return tuple(dim if n in places else old for n, old in enumerate(dims))
