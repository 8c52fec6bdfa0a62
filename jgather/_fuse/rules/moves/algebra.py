"""Arrays with named axes, and the lookups and sums by segment that the moves are written in."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jgather._backends.site import Site
from jgather._fuse import cost
from jgather._fuse.analysis.axes import Axes, Axis, Dims, align, among, arrange, flat, size, without
from jgather._fuse.analysis.terms import Place
from jgather._fuse.cost import Cost
from jgather._fuse.values import Values
from jgather._jaxpr.walking import Atom, context_of


class Taken(NamedTuple):
    """The table that an array was looked up in."""

    table: jax.Array
    ids: Hashable  # Equal for those whose tables can be added first, and looked up once.
    take: Callable[[jax.Array], "Named"]


class Named(NamedTuple):
    array: jax.Array  # With one axis for each name.
    axes: Axes
    terms: tuple["Named", ...] = ()  # If it is a sum that a later one may regroup.
    taken: Taken | None = None

    @classmethod
    def of(cls, array: jax.Array, dims: Dims) -> "Named":
        return cls(array.reshape([axis.size for axis in flat(dims)]), flat(dims))

    def to(self, dims: Dims) -> jax.Array:
        return arrange(self.array, self.axes, dims)


def combined(operation: Callable[..., jax.Array], *parts: Named) -> Named:
    """Element by element, with the axes of all the parts."""
    widest = max(parts, key=lambda part: part.array.size)
    axes = tuple(dict.fromkeys(axis for part in (widest, *parts) for axis in part.axes))
    return Named(operation(*(align(part.array, part.axes, axes) for part in parts)), axes)


def added(*parts: Named) -> Named:
    """The smallest terms first, so that those of the rows are not added on every edge."""
    by_ids: dict[Hashable, Named] = {}
    for number, term in enumerate(term for part in parts for term in part.terms or [part]):
        key = term.taken.ids if term.taken else number
        twin = by_ids[key].taken if key in by_ids else None
        by_ids[key] = twin.take(twin.table + term.taken.table) if twin and term.taken else term
    terms = sorted(by_ids.values(), key=lambda term: term.array.size)
    return functools.reduce(functools.partial(combined, jnp.add), terms)._replace(terms=tuple(terms))


def negated(part: Named) -> Named:
    return part.taken.take(-part.taken.table) if part.taken else Named(-part.array, part.axes)


def contracted(first: Named, second: Named, kept: Axes, precision: Any) -> Named:
    numbers = {axis: n for n, axis in enumerate(dict.fromkeys(first.axes + second.axes))}
    axes = among(kept, numbers)
    labels = [[numbers[axis] for axis in own] for own in (first.axes, second.axes, axes)]
    return Named(
        jnp.einsum(first.array, labels[0], second.array, labels[1], labels[2], precision=precision), axes
    )


def product_cost(first: Axes, second: Axes, kept: Axes, itemsize: int) -> Cost:
    # An axis that only one operand has, and that is not kept, is summed first.
    both = set(among(first, second + kept) + among(second, first + kept))
    time = cost.product(size(both), size(first) + size(second) + size(among(kept, both)))
    return Cost(time) + cost.writing(size(among(kept, both)) * itemsize)


class Formula(NamedTuple):
    """One way to compute a part of a product or a sum."""

    cost: Cost
    atoms: Sequence[Atom]  # What it reads.
    replaced: Sequence[JaxprEqn]
    emit: Callable[[Values], Named]
    moves: bool = False


def joined(formulas: Sequence[Formula], eqn: JaxprEqn, join: Callable[..., Named]) -> Formula:
    return Formula(
        cost.total(formula.cost for formula in formulas),
        [atom for formula in formulas for atom in formula.atoms],
        [eqn, *(other for formula in formulas for other in formula.replaced)],
        lambda values: join(*(formula.emit(values) for formula in formulas)),
        any(formula.moves for formula in formulas),
    )


SIGNED: dict[str, Callable[..., jax.Array]] = {
    "add": jnp.add,
    "add_any": jnp.add,
    "sub": jnp.subtract,
    "neg": jnp.negative,
}


class Segments:
    """A table's rows, with one more at each end for the ids that fall outside it.

    A lookup clamps such ids and its transpose drops them. In this form both share one sum by segment.
    On a mesh every device has all these rows, since split ones would all have to shift by one.
    """

    def __init__(self, place: Place, site: Site) -> None:
        self._place, self._site = place, site
        self.rows = Axis(place.access.row_count + 2)

    @property
    def batches(self) -> Axes:
        return among(self._place.axes, self._place.shared)

    @property
    def edges(self) -> Axes:
        return without(self._place.axes, self.batches)

    @property
    def leading(self) -> Axes:
        return (*self.batches, self.rows)

    def _ids(self, values: Values) -> jax.Array:
        access, indices = self._place.access, values[self._place.indices]
        if len(access.components) == len(access.indexed) == 1 and indices.dtype == np.int32:
            ids = lax.clamp(np.int32(-1), indices[..., 0], np.int32(access.row_count))
        else:
            ids = access.rows(indices)
        return align(ids + np.int32(1), self._place.axes, self.batches + self.edges)[..., None]

    def padded(self, table: Named, fill: float) -> Named:
        """The table, with what a bad id reads at each end."""
        row, axis = without(self._place.shared, self.batches), len(self.batches)
        array = table.to((*((a,) for a in self.batches), self._place.indexed, *((a,) for a in row)))
        array = self._site.whole(array, [axis])
        ends = [lax.index_in_dim(array, end, axis) for end in (0, array.shape[axis] - 1)]
        if not self._place.access.clamps:
            ends = [jnp.full_like(end, fill) for end in ends]
        return Named(jnp.concatenate([ends[0], array, ends[1]], axis), self.leading + row)

    def unpadded(self, sums: Named) -> Named:
        """The sums, with those of the bad ids dropped or added to the nearest rows."""
        row, axis = without(sums.axes, self.leading), len(self.batches)
        array = jnp.moveaxis(sums.to(tuple((a,) for a in self.leading + row)), axis, 0)
        array = self._site.whole(array, [0])
        inner = array[1:-1]
        if self._place.access.clamps:
            number = lax.broadcasted_iota(np.int32, inner.shape, 0)
            inner += jnp.where(number == 0, array[:1], 0) + jnp.where(number == len(inner) - 1, array[-1:], 0)
        return Named.of(jnp.moveaxis(inner, 0, axis), (self.batches, self._place.indexed, row))

    def take(self, values: Values, table: Named, gather: JaxprEqn) -> Named:
        row, first = without(table.axes, self.leading), len(self.batches + self.edges)
        array, batches = table.to(tuple((a,) for a in self.leading + row)), tuple(range(len(self.batches)))
        windows, indexed = tuple(range(first, first + len(row))), (len(batches),)
        numbers = lax.GatherDimensionNumbers(windows, indexed, indexed, batches, batches)
        sizes = (1,) * len(self.leading) + array.shape[len(self.leading) :]
        place, access, axes = self._place, self._place.access, self.batches + self.edges + row
        meaning = access.components, access.clamps, tuple((a, access.shape[a]) for a in access.indexed)
        key = place.indices if isinstance(place.indices, Var) else self, meaning, place.axes, axes

        def take(array: jax.Array) -> Named:
            with context_of(gather):
                rows = lax.gather(array, self._ids(values), numbers, sizes, mode="clip")
            return Named(rows, axes, taken=Taken(array, key, take))

        return take(array)

    def sum(self, values: Values, terms: Named) -> Named:
        edges = self.batches + self.edges
        row, batches = without(terms.axes, edges), tuple(range(len(self.batches)))
        windows, indexed = tuple(range(len(edges), len(edges + row))), (len(batches),)
        numbers = lax.ScatterDimensionNumbers(windows, indexed, indexed, batches, batches)
        zeros = jnp.zeros([axis.size for axis in self.leading + row], terms.array.dtype)
        updates = terms.to(tuple((axis,) for axis in edges + row))
        return Named(lax.scatter_add(zeros, self._ids(values), updates, numbers), self.leading + row)

    def on_rows(self, work: Cost) -> Cost:
        """Each device of a mesh repeats work on the rows, but has only its share of the edges."""
        repeats = self._site.devices if self._site.partitioned and not self.batches else 1
        return Cost(work.time * repeats, work.bytes)

    def sum_cost(self, axes: Axes, itemsize: int) -> Cost:
        edges = self.batches + self.edges
        width = size(without(axes, edges))
        time = cost.lookups(cost.Kind.SCATTER, size(edges), size(edges) * width)
        # The sums are written twice: with the rows for bad ids, and without.
        return Cost(time) + cost.writing(2 * size(self.leading) * width * itemsize)


def one(dtype: np.dtype) -> Named:
    return Named(jnp.ones((), dtype), ())


def where_reached(counts: Named, rows: Named) -> Named:
    """A row that no edge reaches takes no part, even if it holds a NaN."""
    return combined(lambda count, x: jnp.where(count > 0, x, 0), counts, rows)
