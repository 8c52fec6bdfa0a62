"""Finds an edge region: the equations around a lookup whose values all run along the same edges."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jgather._fuse import cost
from jgather._fuse.analysis import axes
from jgather._fuse.analysis.axes import Axes, Axis, Dims, among, flat, size
from jgather._fuse.analysis.cuts import is_exact
from jgather._fuse.analysis.primitives import PRIMITIVES, Kind, doubt, kind_of
from jgather._fuse.graph import Graph
from jgather._jaxpr.access import is_indexing, windows_of
from jgather._jaxpr.walking import variables


def has_long_ids(eqn: Any) -> bool:
    """Whether a 64-bit id is cut to 32 bits before it is tested depends on the release of JAX."""
    return eqn.invars[1].aval.dtype.itemsize == 8


class EdgeRegion:
    """Grows from a gather or scatter, `along` some axes of its values, through what is `admitted`.

    An array is *full* if it has all of the edges' axes. Each equation here has a full operand or result.
    """

    def __init__(
        self, graph: Graph, seed: Any, along: list[int], admitted: Callable[["EdgeRegion", JaxprEqn], bool]
    ) -> None:
        self.graph, self._admitted = graph, admitted
        place = 2  # Of the values: a gather's result, and a scatter's last operand.
        shape = (*seed.invars, *seed.outvars)[place].aval.shape
        dims = tuple((Axis(length),) if axis in along else () for axis, length in enumerate(shape))
        self._axes = flat(dims[axis] for axis in along)
        # Only the edges' axes are named, in each operand and then in each result.
        self.dims: dict[JaxprEqn, list[Dims]] = {}
        self._made: dict[Var, Dims] = {}
        self._own: set[JaxprEqn] = set()
        self._waiting: list[tuple[JaxprEqn, int, Dims]] = [(seed, place, dims)]
        while self._waiting:
            self._visit(*self._waiting.pop())

    @property
    def axes(self) -> Axes:
        """A reshape that is met on the way may split one."""
        return flat([self._axes])

    @property
    def count(self) -> int:
        return size(self._axes)

    def edges_in(self, dims: Dims) -> int:
        return size(flat(dims))

    def is_full(self, dims: Dims) -> bool:
        return self.edges_in(dims) == self.count

    def arrays_of(self, eqn: JaxprEqn) -> Iterator[tuple[Any, Dims]]:
        """Each operand and result, with its dims."""
        return zip((*eqn.invars, *eqn.outvars), self.dims[eqn], strict=True)

    def result_dims(self, var: Var) -> Dims:
        return self._made[var]

    def leads_with_edges(self, var: Any) -> bool:
        """Whether an array that the region makes has the edges' axes first, and in their order."""
        dims = (dim for dim, length in zip(self._made[var], var.aval.shape, strict=True) if length > 1)
        return flat(itertools.takewhile(bool, dims)) == self.axes

    def looks_up(self, eqn: JaxprEqn) -> bool:
        """Whether it is a gather or scatter whose indices run along the edges, and not one within an edge."""
        return is_indexing(eqn) and any(self.dims[eqn][1]) and not self.picks_among_few(eqn)

    def picks_among_few(self, eqn: Any) -> bool:
        """Whether each edge indexes a few numbers of its own, as when it permutes a small matrix's rows."""
        if not is_indexing(eqn) or not self.is_full(self.dims[eqn][0]):
            return False
        is_clear = not has_long_ids(eqn) and windows_of(eqn).clamps is not None
        return is_clear and eqn.invars[0].aval.size <= cost.MOST_PICKED_AMONG * self.count

    def is_sink(self, eqn: JaxprEqn) -> bool:
        """Whether it reduces over edges."""
        if self.looks_up(eqn):
            return kind_of(eqn) == Kind.SCATTER
        return not self.is_full(self.dims[eqn][-1])

    def is_inside(self, eqn: JaxprEqn, place: int) -> bool:
        """Whether the region itself computes this operand, edge by edge."""
        atom = eqn.invars[place]
        if not isinstance(atom, Var) or atom not in self._made or (place == 0 and self.looks_up(eqn)):
            return False
        return [flat([dim]) for dim in self._made[atom]] == [flat([dim]) for dim in self.dims[eqn][place]]

    def inner_operands(self, eqn: JaxprEqn) -> list[Var]:
        return variables(atom for place, atom in enumerate(eqn.invars) if self.is_inside(eqn, place))

    def outer_places(self, eqn: JaxprEqn) -> list[int]:
        """Of the operands that it reads from memory. A scatter's table is added afterwards."""
        first = int(self.looks_up(eqn) and kind_of(eqn) == Kind.SCATTER)
        places = range(first, len(eqn.invars))
        return [n for n in places if isinstance(eqn.invars[n], Var) and not self.is_inside(eqn, n)]

    def _visit(self, eqn: JaxprEqn, place: int, dims: Dims) -> None:
        if eqn not in self.dims and not self._join(eqn, place, dims):
            return
        # Much that is otherwise unrelated shares ids and constants, so their users are not sought.
        is_shared = is_exact(eqn) and not self.looks_up(eqn)
        if eqn in self._own or (is_shared and not self._own.intersection(map(self.graph.maker, eqn.invars))):
            return
        self._own.add(eqn)
        for var in eqn.outvars:
            if var in self._made:
                self._waiting += self._uses(var)

    def _uses(self, var: Var) -> Iterator[tuple[JaxprEqn, int, Dims]]:
        for user in self.graph.users.get(var, ()):
            yield user, next(n for n, atom in enumerate(user.invars) if atom is var), self._made[var]

    def _join(self, eqn: JaxprEqn, place: int, dims: Dims) -> bool:
        if doubt(eqn) or (found := self._followed(eqn, place, dims)) is None:
            return False
        self.dims[eqn] = found
        is_table = self.looks_up(eqn) and place in (0, 3)
        if is_table or not self._is_whole_lookup(eqn) or not self._admitted(self, eqn):
            del self.dims[eqn]
            return False
        if not self.is_sink(eqn):
            self._made.update(zip(eqn.outvars, found[len(eqn.invars) :], strict=True))
        for number, (atom, own) in enumerate(zip(eqn.invars, found, strict=False)):
            maker = self.graph.maker(atom)
            if maker and self.is_full(own) and not (number == 0 and self.looks_up(eqn)):
                self._waiting.append((maker, len(maker.invars) + maker.outvars.index(atom), own))  # type: ignore[arg-type]
        return True

    def _is_whole_lookup(self, eqn: JaxprEqn) -> bool:
        return not self.looks_up(eqn) or windows_of(eqn).clamps is not None

    def _followed(self, eqn: JaxprEqn, place: int, dims: Dims) -> list[Dims] | None:
        """None if the equation works along the edges, or mixes them with another axis."""
        signature = PRIMITIVES[eqn.primitive.name].signature
        labels = signature(eqn)[place] if signature else range(len(dims))
        if any(dim and label is None for dim, label in zip(dims, labels, strict=True)):
            return None
        array: Any = (*eqn.invars, *eqn.outvars)[place].aval
        named = tuple(dim or other for dim, other in zip(dims, axes.name(array.shape), strict=True))
        if (found := axes.follow(eqn, place, named)) is None:
            return None
        edges = self.axes
        fine = [[flat([dim]) for dim in own] for own in found]
        if any(0 < len(among(dim, edges)) < len(dim) for own in fine for dim in own):
            return None
        return [tuple(among(dim, edges) for dim in own) for own in fine]
