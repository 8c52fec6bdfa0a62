"""Writes a sum of products with `one_hot` as the gather or the scatter that it stands for."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgather._base.dtypes import accumulator
from jgather._base.limits import MAX_ROWS
from jgather._fuse import cost
from jgather._fuse.analysis import axes
from jgather._fuse.analysis.axes import Axes, Axis, Dims, align, among, arrange, flat, size, without
from jgather._fuse.analysis.one_hots import Hot, Sparse, Spike, one_hots, summed_terms
from jgather._fuse.analysis.primitives import FLOATS, Kind, doubt, is_float, kind_of
from jgather._fuse.analysis.reading import constant
from jgather._fuse.analysis.terms import Factor
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards
from jgather._fuse.rules.common import PLAN
from jgather._fuse.values import Values, multiplied
from jgather._jaxpr.access import named_place
from jgather._jaxpr.walking import Atom, descendants, variables
from jgather._primitives import pair

_SUMMED_DTYPES = (*FLOATS, "int32", "int64", "uint32", "uint64")


def products_with_one_hots(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    if setting.why_no_kernels or setting.keeps_bits:
        return
    eqns = graph.equations()
    later = descendants(eqns, (eqn.outvars[0] for eqn in one_hots(eqns)))
    eqn: Any
    for eqn in backwards(graph):
        is_a_sum = eqn.primitive.name in ("reduce_sum", "dot_general") and eqn.outvars[0] in later
        if is_a_sum and not doubt(eqn) and eqn.outvars[0].aval.dtype.name in _SUMMED_DTYPES:
            dims = axes.name(eqn.outvars[0].aval.shape)
            if (terms := summed_terms(graph, eqn, dims)) and (found := _rewrite(graph, eqn, terms, dims)):
                yield found


class _Lookups:
    """One spike, with each axis of classes replaced by the axes of the ids that choose along it.

    Its terms have the axes `[*before, *scattered, *after, *reduced]`, and its result has the `targets`, which
    are classes, in place of the scattered ones.
    """

    def __init__(self, spike: Spike, result: Axes) -> None:
        self._product = spike.product
        self._ids: dict[Axis, Axes] = {}  # For each axis of classes, the axes along which its ids vary.
        self._hots: list[Hot] = []
        self._masks: list[Any] = list(spike.product.masks)
        for hot in sorted(spike.hots, key=lambda hot: (hot.ids.atom.aval.size, -size(hot.classes))):
            if among(hot.classes, (*self._ids, *self._edges)):
                self._masks.append(hot.mask)  # Other ids have chosen along its classes already.
            else:
                self._ids |= dict.fromkeys(hot.classes, self._picked_axes(hot.ids))
                self._hots.append(hot)
        self.targets = among(result, self._ids)
        choosing = {axis for target in self.targets for axis in self._ids[target]}
        present = {axis for x in self._factors for axis in self._picked_axes(x)}.union(self._edges)
        summed, kept = without(flat([spike.summed]), self._ids), among(result, present)
        self._repeats = size(without(summed, present))  # How often the sum takes each term.
        self._scattered, self._reduced = among(summed, choosing), without(among(summed, present), choosing)
        # Rows are quickest to scatter, but few terms are quicker to transpose than many sums.
        has_few_terms = size(self._scattered) < size(self.targets)
        leading = result[: result.index(self.targets[0])] if has_few_terms else ()
        self._before = among(kept, (*choosing, *leading))
        self._after = without(kept, self._before)
        self.axes = (*self._before, *self._scattered, *self._after, *self._reduced)
        self.result = (*self._before, *self.targets, *self._after)

    @property
    def _edges(self) -> Axes:
        return tuple(dict.fromkeys(axis for own in self._ids.values() for axis in own))

    @property
    def _factors(self) -> list[Factor]:
        return [*self._product.factors, *(mask.test for mask in self._masks)]

    @property
    def _looked_up(self) -> list[Factor]:
        return [x for x in self._factors if among(x.axes, self._ids)]

    @property
    def adds_terms(self) -> bool:
        return bool(self._scattered or self._reduced)

    @property
    def looks_up_matrices(self) -> bool:
        """Whether it multiplies each row by the matrix that its id names, which a later rule does well."""
        looked_up = self._looked_up
        if self.targets or len(self._factors) != 2 or len(looked_up) != 1:
            return False
        window = without(looked_up[0].axes, self._ids)
        inner, outer = among(window, self._reduced), without(window, self._reduced)
        is_whole = size(self._picked_axes(looked_up[0])) == size(self.axes)
        return is_whole and min(size(inner), size(outer)) >= cost.NARROWEST_MATRIX

    def atoms(self) -> list[Atom]:
        return [*(x.atom for x in self._factors), *(hot.ids.atom for hot in self._hots)]

    def _picked_axes(self, factor: Factor) -> Axes:
        ids = dict.fromkeys(x for axis in among(factor.axes, self._ids) for x in self._ids[axis])
        return (*ids, *without(factor.axes, (*self._ids, *ids)))

    def cost(self, dtype: np.dtype) -> Cost:
        edges, terms, rows = size(self._edges), size(self.axes), size(without(self.axes, self._reduced))
        if self.looks_up_matrices:
            return cost.looked_up_matrices(edges, size(self._reduced), max(rows // edges, 1), dtype.itemsize)
        time = sum(cost.picking(edges, size(self._picked_axes(x)), self._pieces(x)) for x in self._looked_up)
        time += cost.ELEMENT[Kind.CHEAP] * terms * len(self._factors)
        stored = 0
        if self._reduced:
            time, stored = time + cost.ELEMENT[Kind.REDUCTION] * terms, terms
        if self.targets:
            time += cost.scatter_kernel(size((*self._before, *self._scattered)), rows)
            stored += 0 if [x.axes for x in self._factors] == [self.axes] else rows
        return Cost(time) + cost.writing(stored * accumulator(dtype).itemsize)

    def _pieces(self, factor: Factor) -> int:
        """Of what one id takes, where the classes are not the first of its axes."""
        last = max(map(factor.axes.index, among(factor.axes, self._ids)))
        return size(without(factor.axes[:last], (*self._ids, *self._edges)))

    def emit(self, values: Values, dtype: np.dtype) -> jax.Array:
        places, tests = self._places(values)
        tests += [self._picked(values, mask.test, places) == mask.wanted for mask in self._masks]
        terms = self._terms(values, places, dtype)
        reduced = [self.axes.index(axis) for axis in self._reduced]
        is_kept = functools.reduce(operator.and_, tests, jnp.ones((1,) * len(self.axes), bool))
        if any(is_kept.shape[axis] > 1 for axis in reduced):
            terms, tests = jnp.where(is_kept, terms, 0), []
        terms = jnp.broadcast_to(terms, [axis.size for axis in self.axes])
        terms = terms.sum(reduced, dtype) if reduced else terms
        terms = jnp.where(is_kept.squeeze(reduced), terms, 0) if tests else terms
        return self._summed_by_class(terms, [places[x] for x in self.targets]) if self.targets else terms

    def _places(self, values: Values) -> tuple[dict[Axis, jax.Array], list[jax.Array]]:
        """The int32 ids along each axis of classes, and the tests of those that no scatter will test."""
        places: dict[Axis, jax.Array] = {}
        tests = []
        for hot in self._hots:
            ids = self._picked(values, hot.ids, places)
            ids = ids & np.array(np.iinfo(ids.dtype).max, ids.dtype) if hot.ignores_sign_bit else ids
            ids = named_place(ids, size(hot.classes))
            if without(hot.classes, self.targets):
                tests.append(ids >= 0)
            for axis in hot.classes[:0:-1]:
                ids, places[axis] = jnp.divmod(ids, np.int32(axis.size))
            places[hot.classes[0]] = ids
        return places, tests

    def _terms(self, values: Values, places: dict[Axis, jax.Array], dtype: np.dtype) -> jax.Array:
        ordered = sorted(self._product.factors, key=lambda x: (x.divides, size(self._picked_axes(x))))
        terms = multiplied(None, ((x, self._picked(values, x, places).astype(dtype)) for x in ordered))
        terms = jnp.ones((1,) * len(self.axes), dtype) if terms is None else terms
        scale = int(self._product.constant) * self._repeats
        return terms if scale == 1 else terms * np.array(scale).astype(dtype)

    def _picked(self, values: Values, factor: Factor, places: dict[Axis, jax.Array]) -> jax.Array:
        """At the classes that the ids name, with one axis for each of the terms' axes."""
        own, chosen = factor.axes, among(factor.axes, self._ids)
        if not chosen:
            return align(values[factor.atom], own, self.axes)
        edges = tuple(x for x in self.axes if any(x in self._ids[axis] for axis in chosen))
        batches, window = among(own, edges), without(own, (*edges, *chosen))
        indexed = tuple(map(own.index, chosen))
        numbers = lax.GatherDimensionNumbers(
            tuple(range(len(edges), len(edges) + len(window))),
            indexed,
            indexed,
            tuple(map(own.index, batches)),
            tuple(map(edges.index, batches)),
        )
        ids = jnp.stack(jnp.broadcast_arrays(*(places[axis] for axis in chosen)), -1)
        rows = lax.gather(
            values[factor.atom].reshape([axis.size for axis in own]),
            ids.reshape(*(axis.size for axis in edges), -1),
            numbers,
            [axis.size if axis in window else 1 for axis in own],
            mode="clip",
        )
        return align(rows, (*edges, *window), self.axes)

    def _summed_by_class(self, terms: jax.Array, places: Sequence[jax.Array]) -> jax.Array:
        """By jgather's scatter, since a class may get so many terms that XLA's would drift."""
        ids = jnp.stack(jnp.broadcast_arrays(*places), -1)
        ids = ids.reshape(*ids.shape[: terms.ndim], -1)
        zeros = jnp.zeros([axis.size for axis in self.result], terms.dtype)
        plan = replace(PLAN, axis=len(self._before), stands_alone=True)
        return pair.scatter(zeros, ids, terms, plan, onto_zeros=True)


def _rewrite(graph: Graph, eqn: Any, terms: Sparse, dims: Dims) -> Rewrite | None:
    (result,) = eqn.outvars
    last_order = _last_order(graph, result, dims)
    parts = [_Lookups(spike, last_order) for spike in terms.spikes]
    spoilers = {(id(x.atom), x.axes, x.divides): x for x in terms.spoilers if _may_spoil(graph, x)}.values()
    tested = [spoiler.atom for spoiler in spoilers]
    inputs = [*(atom for part in parts for atom in part.atoms()), *tested]
    if max(atom.aval.size for atom in (result, *inputs)) > MAX_ROWS:
        return None
    if is_float(result) and terms.may_cancel and any(part.adds_terms for part in parts):
        return None
    scatters = any(part.targets for part in parts)
    if scatters and any(part.looks_up_matrices for part in parts):
        return None  # No later rule would see that gather.
    replaced = graph.cut([result], set(variables(inputs)))[1]
    # Other sums that share the array of zeros and ones will probably lose it too.
    before = Cost(
        cost.on_xla(graph, graph.only_for(result, replaced)).time, cost.on_xla(graph, replaced).bytes
    )
    passes = [*tested, result] if scatters and tested else tested
    after = cost.total(part.cost(result.aval.dtype) for part in parts) + cost.forcing(graph, tested)
    after += cost.writing(cost.nbytes(result)) + Cost(cost.testing(sum(x.aval.size for x in passes)))

    def emit(values: Values) -> Sequence[jax.Array]:
        dtype = accumulator(result.aval.dtype)
        order = (*parts[0].result, *without(flat(dims), parts[0].result))
        total = functools.reduce(operator.add, (align(x.emit(values, dtype), x.result, order) for x in parts))
        for spoiler in spoilers:  # An id may name the infinity, which then stays one.
            total = jnp.where(_is_spoiled(spoiler, order, values, dtype) & ~jnp.isinf(total), np.nan, total)
        total = jnp.broadcast_to(total.astype(result.aval.dtype), [axis.size for axis in order])
        return [arrange(total, order, dims)]

    step = Step([result], inputs, emit, "sum" if scatters else "")
    became = "a scatter sum by class" if scatters else "a lookup by class"
    return Rewrite([eqn], before, after, [step], became, calls_kernels=scatters, regret=_regret(parts))


def _regret(parts: Sequence[_Lookups]) -> Callable[[Graph], bool] | None:
    """XLA would store each row's matrix, so a later rule must take that gather."""
    sizes = {size(part.axes) for part in parts if part.looks_up_matrices}

    def is_left(eqn: Any) -> bool:
        return kind_of(eqn) == Kind.GATHER and eqn.outvars[0].aval.size in sizes

    return (lambda graph: any(map(is_left, graph.equations()))) if sizes else None


def _last_order(graph: Graph, var: Any, dims: Dims) -> Axes:
    """Of an array's axes, once it has been transposed. The gradient of a product often is, at once."""
    while var not in graph.results and [x.primitive.name for x in graph.users[var]] == ["transpose"]:
        (user,) = graph.users[var]
        (var,), dims = user.outvars, tuple(dims[axis] for axis in user.params["permutation"])
    return flat(dims)


def _may_spoil(graph: Graph, factor: Factor) -> bool:
    number = constant(graph, factor.atom)
    return number is None or not np.isfinite(number) or number == 0


def _is_spoiled(factor: Factor, result: Axes, values: Values, dtype: np.dtype) -> jax.Array:
    """Where a sum would have multiplied a zero by a number that is not finite."""
    array = values[factor.atom].astype(dtype).reshape([axis.size for axis in factor.axes])
    array = 1 / array if factor.divides else array
    # XLA sums this as it reads. For a product with zero, it would store an array of zeros.
    sums = (array - array).sum([n for n, axis in enumerate(factor.axes) if axis not in result])
    return align(jnp.isnan(sums), among(factor.axes, result), result)
