"""A sum of products becomes a product of the sum.

segment_sum(weights * (m @ w + b))    segment_sum(weights * m) @ w + segment_sum(weights) * b
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jgather._base.dtypes import accumulator
from jgather._fuse import cost
from jgather._fuse.analysis import axes
from jgather._fuse.analysis.axes import Axes, Dims, among, flat, size, without
from jgather._fuse.analysis.primitives import doubt, is_float
from jgather._fuse.analysis.reading import MOVES, constant, known_maker, place_of, stored
from jgather._fuse.analysis.terms import Factor
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards
from jgather._fuse.rules.moves import algebra
from jgather._fuse.rules.moves.algebra import Formula, Named, Segments
from jgather._fuse.values import Values, opaque
from jgather._jaxpr.walking import Atom

_DEEPEST = 6
_LINEAR = (*algebra.SIGNED, *MOVES, "mul", "div", "select_n", "convert_element_type")


def sums_of_products(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    for eqn in backwards(graph):
        is_a_sum = eqn.primitive.name in ("scatter-add", "reduce_sum") and not doubt(eqn)
        if (
            is_a_sum
            and is_float(eqn.outvars[0])
            and not setting.keeps_bits
            and (found := _rewrite(graph, setting, eqn))
        ):
            yield found


def is_only_summed(graph: Graph, var: Any, depth: int = 0) -> bool:
    """Whether the array is needed for nothing but sums over its leading axes, into fewer numbers."""

    def sums_it(user: Any) -> bool:
        if user.primitive.name == "scatter-add":
            return user.invars[0] is not var and user.outvars[0].aval.size < var.aval.size
        if user.primitive.name == "reduce_sum":
            return var.aval.ndim - 1 not in user.params["axes"]
        return user.primitive.name in _LINEAR and is_only_summed(graph, user.outvars[0], depth + 1)

    return depth < 2 * _DEEPEST and var not in graph.results and all(map(sums_it, graph.users.get(var, ())))


def _rewrite(graph: Graph, setting: Setting, eqn: Any) -> Rewrite | None:
    (result,) = eqn.outvars
    scatters = eqn.primitive.name == "scatter-add"
    terms = eqn.invars[2 if scatters else 0]
    dims = axes.name(terms.aval.shape)
    place = place_of(eqn, dims) if scatters else None
    if terms.aval.size <= cost.SMALL or (scatters and not place):
        return None
    segments = Segments(place, setting.site) if place else None
    summed = (segments.edges,) if segments else tuple(dims[axis] for axis in eqn.params["axes"])
    dtype = accumulator(result.aval.dtype)
    formula = _Planner(graph, summed, segments, dtype).plan(terms, dims, ())
    if not formula.moves:
        return None

    def emit(values: Values) -> list[Any]:
        sums = formula.emit(values)
        if place is None or segments is None:
            kept = tuple(dim for axis, dim in enumerate(dims) if axis not in eqn.params["axes"])
            return [sums.to(kept).astype(result.aval.dtype)]
        total = segments.unpadded(sums).to(place.table_dims)
        if constant(graph, eqn.invars[0]) != 0:
            total += values[eqn.invars[0]].astype(dtype)
        return [total.astype(result.aval.dtype)]

    step = Step([result], [*formula.atoms, *eqn.invars[: 2 * scatters]], emit)
    before = cost.on_xla(graph, formula.replaced[::-1]) + Cost(cost.work(eqn))
    return Rewrite(
        [eqn] * scatters, before, formula.cost, [step], "a sum before the product", calls_kernels=False
    )


class _Scale(NamedTuple):
    """What the terms are multiplied by, divided by, or kept by where it is true or where it is false."""

    operation: str
    factor: Factor

    def applied(self, values: Values, terms: Named) -> Named:
        own, dtype = Named.of(values[self.factor.atom], self.factor.dims), terms.array.dtype
        operations = {
            "mul": lambda x, factor: x * opaque(factor.astype(dtype)),
            "div": lambda x, factor: x / factor.astype(dtype),
            "if": lambda x, mask: jnp.where(mask, x, 0),
            "unless": lambda x, mask: jnp.where(mask, 0, x),
        }
        return algebra.combined(operations[self.operation], terms, own)


Scales = tuple[_Scale, ...]


def _axes_of(scales: Scales) -> Axes:
    return tuple(dict.fromkeys(axis for scale in scales for axis in scale.factor.axes))


class _Planner:
    def __init__(self, graph: Graph, summed: Dims, segments: Segments | None, dtype: np.dtype) -> None:
        self._graph, self._summed, self._segments, self._dtype = graph, summed, segments, dtype

    def plan(self, atom: Atom, dims: Dims, scales: Scales, depth: int = 0) -> Formula:
        whole = stored(self._graph, atom, dims)
        eqn = known_maker(self._graph, whole.atom)
        is_open = eqn and depth < _DEEPEST and not without(flat(self._summed), whole.axes)
        parts = self._apart(eqn, whole, scales, depth) if is_open else None
        return parts if parts and parts.moves else self._as_it_is(whole, scales)

    def _as_it_is(self, whole: Factor, scales: Scales) -> Formula:
        is_the_same_on_all_edges = not among(whole.axes, flat(self._summed))

        def emit(values: Values) -> Named:
            own = Named.of(values[whole.atom].astype(self._dtype), whole.dims)
            if not is_the_same_on_all_edges:
                return self._sum(values, own, scales)
            weights = self._sum(values, algebra.one(self._dtype), scales)
            return self._where_reached(values, algebra.combined(jnp.multiply, weights, own), scales)

        spanned = tuple(dict.fromkeys(_axes_of(scales) + (() if is_the_same_on_all_edges else whole.axes)))
        return Formula(
            self._sum_cost(spanned), [whole.atom, *(scale.factor.atom for scale in scales)], [], emit
        )

    def _sum(self, values: Values, terms: Named, scales: Scales) -> Named:
        for scale in reversed(scales):
            terms = scale.applied(values, terms)
        if self._segments:
            return self._segments.sum(values, terms)
        summed = flat(self._summed)
        total = terms.array.sum([terms.axes.index(axis) for axis in among(terms.axes, summed)])
        repeats = size(without(summed, terms.axes))
        return Named(total * repeats if repeats > 1 else total, without(terms.axes, summed))

    def _sum_cost(self, spanned: Axes) -> Cost:
        if self._segments:
            return self._segments.sum_cost(spanned, self._dtype.itemsize)
        kept = size(without(spanned, flat(self._summed)))
        return Cost(cost.ELEMENT[cost.Kind.REDUCTION] * size(spanned)) + cost.writing(
            kept * self._dtype.itemsize
        )

    def _where_reached(self, values: Values, rows: Named, scales: Scales) -> Named:
        masks = tuple(scale for scale in scales if scale.operation in ("if", "unless"))
        if not masks and not self._segments:
            return rows
        return algebra.where_reached(self._sum(values, algebra.one(self._dtype), masks), rows)

    def _apart(self, eqn: Any, whole: Factor, scales: Scales, depth: int) -> Formula | None:
        name = eqn.primitive.name
        if name not in (*_LINEAR, "dot_general") or not (dims := axes.operand_dims(eqn, whole.dims)):
            return None
        operands = [stored(self._graph, atom, own) for atom, own in zip(eqn.invars, dims, strict=True)]
        if name == "dot_general":
            # An axis along which both operands are only repeated still counts in the product's sum.
            is_lost = without(flat(dims[0]), whole.axes + operands[0].axes + operands[1].axes)
            return None if is_lost else self._product(eqn, whole, operands, scales)
        if name in ("add", "sub") and all(among(x.axes, flat(self._summed)) for x in operands):
            return None  # The terms may be meant to cancel on each edge. Only a bias is summed by itself.
        if name == "select_n":
            zeros = [constant(self._graph, atom) == 0 for atom in eqn.invars[1:]]
            if eqn.invars[0].aval.dtype != np.bool_ or sorted(zeros) != [False, True]:
                return None
            if any(scale.operation in ("mul", "div") for scale in scales):
                return None  # A masked term is then 0 times its weight, which may be NaN.
            scales += (_Scale("if" if zeros[0] else "unless", operands[0]),)
            operands = [operands[2 if zeros[0] else 1]]
        elif name in ("mul", "div"):
            factor = int(name == "div" or size(operands[1].axes) <= size(operands[0].axes))
            scales += (_Scale(name, operands.pop(factor)),)
        if not all(is_float(operand.atom) for operand in operands):
            return None
        formulas = [self.plan(operand.atom, operand.dims, scales, depth + 1) for operand in operands]
        return algebra.joined(
            formulas, eqn, functools.partial(algebra.combined, algebra.SIGNED.get(name, jnp.asarray))
        )

    def _product(
        self, dot: JaxprEqn, whole: Factor, operands: list[Factor], scales: Scales
    ) -> Formula | None:
        summed = flat(self._summed)
        rows, matrix = sorted(operands, key=lambda operand: not among(operand.axes, summed))
        if among(matrix.axes, summed) or among(_axes_of(scales), without(matrix.axes, rows.axes)):
            return None
        if not all(map(is_float, dot.invars)) or not isinstance(whole.atom, Var):
            return None
        if all(axis.size < cost.NARROWEST_MOVE for axis in matrix.axes) or not is_only_summed(
            self._graph, whole.atom
        ):
            return None
        # A scalar waits for the product, or else XLA would store all the scaled rows.
        scalars = tuple(x for x in scales if x.operation in ("mul", "div") and not x.factor.axes)
        sums = self._as_it_is(rows, tuple(x for x in scales if x not in scalars))
        leading = (self._segments.rows,) if self._segments else ()

        def kept() -> Axes:
            first = self._segments.leading if self._segments else ()
            return tuple(dict.fromkeys(first + without(whole.axes + _axes_of(scales), flat(self._summed))))

        def emit(values: Values) -> Named:
            own = Named.of(values[matrix.atom].astype(self._dtype), matrix.dims)
            product = algebra.contracted(sums.emit(values), own, kept(), dot.params["precision"])
            for scalar in reversed(scalars):
                product = scalar.applied(values, product)
            return self._where_reached(values, product, scales)

        moved = algebra.product_cost(
            leading + without(rows.axes, summed), matrix.axes, kept(), self._dtype.itemsize
        )
        moved = self._segments.on_rows(moved) if self._segments else moved
        return Formula(
            sums.cost + moved + self._sum_cost(()),
            [*sums.atoms, matrix.atom, *(x.factor.atom for x in scalars)],
            [dot],
            emit,
            moves=True,
        )
