"""Reads a value as products that are zero except where an id names a class, as those with `one_hot` are."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jgather._base.dtypes import accumulator
from jgather._fuse import cost
from jgather._fuse.analysis import axes
from jgather._fuse.analysis.axes import Axes, Dims, among, flat, size, without
from jgather._fuse.analysis.counters import counts_along
from jgather._fuse.analysis.primitives import is_float
from jgather._fuse.analysis.reading import MOVES, constant, known_maker, stored
from jgather._fuse.analysis.terms import Factor, Mask, Product
from jgather._fuse.graph import Graph
from jgather._fuse.masks import casts_a_test
from jgather._jaxpr.walking import descendants, variables

# These bound the work for one value, which keeps the time for a program linear.
_MOST_STEPS, _MOST_SPIKES = 48, 4


def one_hots(eqns: Sequence[Any]) -> list[JaxprEqn]:
    """The equations that probably compare ids with the numbers of all classes."""
    moves = (eqn for eqn in eqns if eqn.primitive.name in (*MOVES, "convert_element_type"))
    counters = {eqn.outvars[0] for eqn in eqns if eqn.primitive.name == "iota"}
    counters |= descendants(moves, counters)
    distances = {eqn.invars[0] for eqn in eqns if eqn.primitive.name == "abs" and variables(eqn.invars)}
    return [
        eqn
        for eqn in eqns
        if (
            eqn.primitive.name in ("eq", "ne")
            or (eqn.primitive.name == "sub" and eqn.outvars[0] in distances)
        )
        and len(counters.intersection(variables(eqn.invars))) == 1
        and jnp.issubdtype(eqn.invars[0].aval.dtype, np.integer)
    ]


class Hot(NamedTuple):
    mask: Any  # Whether the id names the class.
    ids: Factor
    dim: Axes  # Along which the classes are counted.
    ignores_sign_bit: bool  # As `abs(classes - ids) > 0` does, when that overflows.

    @property
    def classes(self) -> Axes:
        return flat([self.dim])

    def is_same(self, other: "Hot") -> bool:
        own, theirs = self.mask.test, other.mask.test
        return own.atom is theirs.atom and own.axes == theirs.axes


@dataclass(frozen=True, eq=False)
class Spike:
    """A product that is present only where all its ids name their classes, summed along further axes."""

    product: Product = field(default_factory=Product)
    hots: tuple[Hot, ...] = ()
    summed: Axes = ()

    def __mul__(self, other: "Spike") -> "Spike":
        new = tuple(hot for hot in other.hots if not any(map(hot.is_same, self.hots)))
        return Spike(self.product * other.product, self.hots + new, self.summed + other.summed)

    def is_present_under(self, hots: Sequence[Hot]) -> bool:
        return not self.product.masks and all(any(map(own.is_same, hots)) for own in self.hots)


class Sparse(NamedTuple):
    spikes: tuple[Spike, ...]
    spoilers: tuple[Factor, ...] = ()  # These multiply the zeros too, which makes NaN unless they are finite.

    @property
    def is_zero_or_one(self) -> bool:
        first, *others = self.spikes
        return first.product.constant == 1 and not (first.product.factors or first.summed or others)

    @property
    def may_cancel(self) -> bool:
        """Whether it is a difference whose terms, if they were summed apart, would be rounded apart."""
        signs = {spike.product.constant for spike in self.spikes}
        return len(signs) > 1 and any(spike.product.factors for spike in self.spikes)

    def is_finite_beside(self, other: "Sparse") -> bool:
        """Whether it is, but for its spoilers, wherever a spike of the other is absent."""
        with_factors = (spike for spike in self.spikes if spike.product.factors)
        return all(x.is_present_under(own.hots) for own in with_factors for x in other.spikes)


def summed_terms(graph: Graph, eqn: Any, result_dims: Dims) -> Sparse | None:
    """Of a sum along axes, or of a matrix product."""
    return _Reader(graph, eqn.outvars[0].aval.dtype).summed(eqn, result_dims)


def _times(first: Sparse, second: Sparse, spoilers: Iterable[Factor]) -> Sparse | None:
    spikes = tuple(a * b for a in first.spikes for b in second.spikes)
    return Sparse(spikes, tuple(spoilers)) if len(spikes) <= _MOST_SPIKES else None


def _everywhere(**parts: Any) -> Sparse:
    return Sparse((Spike(Product(**parts)),))


class _Reader:
    """Each method gives None for a value that it does not know to be sparse."""

    def __init__(self, graph: Graph, dtype: np.dtype) -> None:
        self._graph, self._dtype, self._steps = graph, dtype, 0

    def summed(self, eqn: Any, result_dims: Dims) -> Sparse | None:
        dims = axes.operand_dims(eqn, result_dims)
        assert dims
        operands = [stored(self._graph, *pair) for pair in zip(eqn.invars, dims, strict=True)]
        if len(operands) == 1:
            along, terms = without(flat(dims[0]), flat(result_dims)), self._read(operands[0])
        else:
            along = flat(dims[0][axis] for axis in eqn.params["dimension_numbers"][0][0])
            terms = self._multiplied(eqn, operands, (*flat(result_dims), *along))
        return terms and terms._replace(
            spikes=tuple(replace(x, summed=x.summed + along) for x in terms.spikes)
        )

    def _read(self, value: Factor) -> Sparse | None:
        self._steps += 1
        eqn: Any = known_maker(self._graph, value.atom)
        if eqn is None or len(eqn.outvars) > 1 or self._steps > _MOST_STEPS:
            return None
        found = self._parts(eqn, value)
        return found if found and (found.is_zero_or_one or self._can_compute(value.atom)) else None

    def _can_compute(self, atom: Any) -> bool:
        """In the sum's own type. That would not wrap as narrow integers do, nor hold a wider float."""
        if self._dtype.kind in "iu":
            return atom.aval.dtype == self._dtype
        return is_float(atom) and atom.aval.dtype.itemsize <= accumulator(self._dtype).itemsize

    def _parts(self, eqn: Any, value: Factor) -> Sparse | None:
        name = eqn.primitive.name
        if name in ("reduce_sum", "dot_general"):
            return self._still_sparse(self.summed(eqn, value.dims))
        if not (operands := self._operands(eqn, value.dims)):
            return None
        if name == "convert_element_type":
            return self._read(operands[0])
        if name == "mul":
            return self._multiplied(eqn, operands, value.axes)
        if name == "and" and value.atom.aval.dtype == np.bool_:
            return self._where(Mask(operands[0], True), operands[1])
        if name == "select_n" and len(operands) == 3 and eqn.invars[0].aval.dtype == np.bool_:
            if self._is_zero(eqn.invars[1], unless=eqn.invars[0]):
                return self._where(Mask(operands[0], True), operands[2])
            return (
                self._where(Mask(operands[0], False), operands[1]) if self._is_zero(eqn.invars[2]) else None
            )
        if name in ("neg", "div", "add", "add_any", "sub") and (first := self._read(operands[0])):
            return self._arithmetic(name, first, operands[-1])
        return self._tested(Mask(value, True))

    def _operands(self, eqn: Any, result_dims: Dims) -> list[Factor]:
        dims = axes.operand_dims(eqn, result_dims) or []
        return [stored(self._graph, *pair) for pair in zip(eqn.invars, dims, strict=False)]

    def _tested(self, mask: Any) -> Sparse | None:
        """Ones where a comparison, or its negation, comes out as the mask wants."""
        eqn: Any = known_maker(self._graph, mask.test.atom)
        if eqn is None or (name := eqn.primitive.name) not in ("not", "eq", "ne", "gt"):
            return None
        first, *_ = self._operands(eqn, mask.test.dims)
        if name == "not":
            return self._passing(Mask(first, not mask.wanted)) if first.atom.aval.dtype == np.bool_ else None
        wants_equal = mask.wanted if name == "eq" else not mask.wanted  # `gt` is read only as `ne` with zero.
        if wants_equal and name != "gt":
            return self._hot(mask, eqn, mask.test.dims)
        if not self._is_zero(eqn.invars[1]):
            return None
        if not wants_equal:
            return found if (found := self._read(first)) and found.is_zero_or_one else None
        # TensorFlow Probability tests `abs(classes - ids) > 0`.
        distance: Any = known_maker(self._graph, first.atom)
        if distance and distance.primitive.name == "abs":
            (signed,) = self._operands(distance, first.dims)
            difference = known_maker(self._graph, signed.atom)
            if difference and difference.primitive.name == "sub":
                return self._hot(mask, difference, signed.dims)
        return None

    def _passing(self, mask: Any) -> Sparse | None:
        if mask.wanted:
            return self._read(mask.test)
        self._steps += 1
        return self._tested(mask) if self._steps <= _MOST_STEPS else None

    def _arithmetic(self, name: str, first: Sparse, other: Factor) -> Sparse | None:
        negative = _everywhere(constant=-1)
        if name == "neg":
            return _times(first, negative, first.spoilers)
        if name == "div":
            divisor = replace(other, divides=True)
            quotient = _times(first, _everywhere(factors=(divisor,)), (*first.spoilers, divisor))
            return quotient if is_float(other.atom) else None
        second = self._read(other)
        if second and name == "sub":
            second = _times(second, negative, second.spoilers)
        if not second or len(first.spikes + second.spikes) > _MOST_SPIKES:
            return None
        return Sparse(first.spikes + second.spikes, first.spoilers + second.spoilers)

    def _hot(self, mask: Mask, eqn: Any, result_dims: Dims) -> Sparse | None:
        dims, operands = axes.operand_dims(eqn, result_dims) or [], self._operands(eqn, result_dims)
        for counter, own, ids in zip(eqn.invars, dims, operands[::-1], strict=True):
            for axis, dim in enumerate(own):
                if dim and not among(flat([dim]), ids.axes) and counts_along(self._graph, counter, axis):
                    return Sparse((Spike(hots=(Hot(mask, ids, dim, eqn.primitive.name == "sub"),)),))
        return None

    def _still_sparse(self, total: Sparse | None) -> Sparse | None:
        """As a bag of words is, or the choice of two experts."""
        for spike in total.spikes if total else ():
            classes = [axis for hot in spike.hots for axis in hot.classes]
            if among(classes, flat([spike.summed])) or size(spike.summed) * cost.RARE > size(set(classes)):
                return None
        return total

    def _multiplied(self, eqn: Any, operands: Sequence[Factor], order: Axes) -> Sparse | None:
        # XLA makes a `where` of a product with booleans, unless it has to repeat or transpose them alone.
        is_elementwise = eqn.primitive.name == "mul" or all(x.aval.size == size(order) for x in eqn.invars)
        for mask, other in (operands, operands[::-1]) if is_elementwise else ():
            is_as_stored = size(mask.axes) == size(order) and mask.axes in (flat([order]), other.axes)
            if is_as_stored and (test := self._before_its_cast(mask)):
                return self._where(Mask(test, True), other)
        parts = [self._read(operand) for operand in operands]
        if not any(parts):
            return None
        spoilers = [spoiler for part in parts if part for spoiler in part.spoilers]
        spoilers += [
            operand
            for operand, own, other in zip(operands, parts, parts[::-1], strict=True)
            if other and is_float(operand.atom) and not (own and own.is_finite_beside(other))
        ]
        first, second = (own or self._dense(x) for own, x in zip(parts, operands, strict=True))
        return _times(first, second, spoilers)

    def _where(self, mask: Mask, value: Factor) -> Sparse | None:
        """`value` under the mask, and zero elsewhere."""
        condition, inner = self._passing(mask), self._read(value)
        hots = condition.spikes[0].hots if condition else ()
        if inner and inner.spoilers and not all(x.is_present_under(hots) for x in inner.spikes):
            inner = None
        if not condition and not inner:
            return None
        return _times(condition or _everywhere(masks=(mask,)), inner or self._dense(value), ())

    def _dense(self, value: Factor) -> Sparse:
        is_one = constant(self._graph, value.atom) == 1
        return _everywhere(factors=() if is_one else (value,))

    def _before_its_cast(self, mask: Factor) -> Factor | None:
        eqn: Any = known_maker(self._graph, mask.atom)
        return stored(self._graph, eqn.invars[0], mask.dims) if eqn and casts_a_test(eqn) else None

    def _is_zero(self, atom: Any, unless: Any = None) -> bool:
        """`masks.with_selects` uses the cast of a test for the zeros where it fails."""
        eqn = known_maker(self._graph, atom)
        is_its_cast = eqn and eqn.primitive.name == "convert_element_type" and eqn.invars[0] is unless
        return bool(is_its_cast) or constant(self._graph, atom) == 0
