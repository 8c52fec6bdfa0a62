"""Chooses how an edge call is split over a mesh, so that each device can work alone.

As for the pair, a table never moves, except that data parallelism adds up the gradients of a small one.
Where the arrays at both ends want one mesh axis, the one that ids index keeps it, or else the larger. If
ids index the other too, its looked-up rows are fetched to every device.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from jgather._base import sharding
from jgather._base.canonical import is_static
from jgather._base.edges import EdgeCall, End, Role
from jgather._base.sharding import ArrayType, Spec, mesh_axes

Names = tuple[str, ...]
EndRole = Literal["source", "target"]
_END_ROLES: tuple[EndRole, ...] = ("source", "target")


@dataclass(frozen=True)
class Splits:
    """The mesh axes that split each kind of axis."""

    edges: Spec
    rows: dict[str, Names]  # At each end.
    row: Spec
    fetched: dict[str, Names]  # The rows of a table that stays split, while the edges see all that they name.

    @property
    def used(self) -> Names:
        return mesh_axes((*self.edges, *self.rows.values(), *self.row))

    def spec_of(self, role: Role, call: EdgeCall) -> Spec:
        if role == "mask":
            return (*self.edges, ())
        if role == "weights":
            heads = call.shape_of("weights")[len(self.edges) :]
            return (
                *self.edges,
                *(() if n == 1 else names for n, names in zip(heads, self.row, strict=False)),
            )
        end = getattr(call.edges, role)
        return (
            *(self.edges[axis] for axis in end.axes),
            *[self.fetched.get(role, self.rows[role])] * end.has_index,
            *self.row,
        )

    def specs_of_operands(self, call: EdgeCall) -> EdgeCall:
        """The call with a `PartitionSpec` in place of each array."""

        def spec(x: Any, role: Role) -> Any:
            return None if x is None else sharding.partition_spec(self.spec_of(role, call))

        def index_spec(end: End) -> End:
            if end.offsets is not None:
                return replace(end, offsets=sharding.partition_spec((*self.edges[:-1], ())))
            return end if end.ids is None else replace(end, ids=sharding.partition_spec(self.edges))

        edges = call.edges
        edges = replace(
            edges,
            source=index_spec(edges.source),
            target=index_spec(edges.target),
            mask=spec(edges.mask, "mask"),
        )
        source, weights, target = (
            spec(call.source, "source"),
            spec(call.weights, "weights"),
            spec(call.target, "target"),
        )
        return replace(call, edges=edges, source=source, weights=weights, target=target)


def choose_splits(call: EdgeCall, gathers_edges: bool) -> Splits:
    """Only if it `gathers_edges` does each device take them all, to spare adding up a larger result."""
    edges: list[Names] = [()] * len(call.edges.shape)
    row: list[Names] = [()] * len(call.row_shape)
    rows: dict[str, Names] = dict.fromkeys(_END_ROLES, ())

    fetched: dict[str, Names] = {}

    def claim(places: Any, place: Any, names: Names) -> None:
        taken = mesh_axes((*edges, *rows.values(), *row, *fetched.values()))
        places[place] = places[place] or sharding.without(names, taken)

    tables = sorted(_END_ROLES, key=lambda role: _precedence(call, role), reverse=True)
    for role in tables:
        end, spec = getattr(call.edges, role), _type_at(call, role).spec
        if role == tables[0] or (end.ids is not None and tables[0] != call.result_role):
            for axis, names in zip(end.axes, spec, strict=False):
                claim(edges, axis, names)
            # A quantised record stays whole.
            for axis, names in enumerate(spec[end.rank : -1 if call.packing else None]):
                claim(row, axis, names)
        if _is_better_fetched(call, role, mesh_axes(rows.values()), mesh_axes((*edges, *row))):
            fetched[role] = _split_of_rows(call, role)
        elif end.ids is not None:
            claim(rows, role, _split_of_rows(call, role))

    must_stay_whole = _axes_that_would_move_a_table(call, rows["target"], gathers_edges)
    for axes, spec in _specs_along_edges(call):
        for axis, names in zip(axes, spec, strict=False):
            claim(edges, axis, () if axis in must_stay_whole else names)
    return Splits(tuple(edges), rows, tuple(row), fetched)


def _type_at(call: EdgeCall, role: EndRole) -> ArrayType:
    return call.result if role == call.result_role else ArrayType.of(getattr(call, role))


def _split_of_rows(call: EdgeCall, role: EndRole) -> Names:
    """Of the axis that an end's ids index, if it has any."""
    end = getattr(call.edges, role)
    return () if end.ids is None else _type_at(call, role).spec[len(end.axes)]


def _can_be_fetched(call: EdgeCall, role: EndRole) -> bool:
    """Whether it is a split table with more rows than there are lookups."""
    end, shape = getattr(call.edges, role), _type_at(call, role).shape
    if role == call.result_role or not _split_of_rows(call, role):
        return False
    return is_static((*shape, *end.ids.shape)) and math.prod(end.varying_shape) < math.prod(shape[: end.rank])


def _is_better_fetched(call: EdgeCall, role: EndRole, of_rows: Names, of_others: Names) -> bool:
    """Than to gather the whole table, or to add up a larger result of which each device has a part."""
    names = set(_split_of_rows(call, role))
    if not _can_be_fetched(call, role) or names & set(of_others):
        return False
    if names & set(of_rows):
        return True
    if call.result_role != "target" or call.edges.target.ids is None or not is_static(call.result.shape):
        return False
    return math.prod(call.edges.source.varying_shape) < call.all_rows_of("target")


def _precedence(call: EdgeCall, role: EndRole) -> tuple[bool, bool, int, int]:
    end, shape = getattr(call.edges, role), _type_at(call, role).shape
    has_split_rows = bool(_split_of_rows(call, role))
    # A broadcast end has the fewest rows to fetch.
    ease_of_fetching = 1 + end.constant_axes if _can_be_fetched(call, role) else 0
    return has_split_rows, end.ids is not None, -ease_of_fetching, math.prod(shape) if is_static(shape) else 0


def _axes_that_would_move_a_table(call: EdgeCall, rows_split: Names, gathers_edges: bool) -> list[int]:
    """Splitting an axis that the result lacks makes the devices add up whole results."""
    end = call.edges.target
    if call.result_role != "target" or not end.has_index:
        return []
    lacking = [axis for axis in range(len(call.edges.shape)) if axis not in end.axes]
    rows, edges = call.rows_of("target"), math.prod(call.edges.shape[axis] for axis in lacking)
    return lacking if rows_split or (gathers_edges and is_static((rows, edges)) and rows > edges) else []


def _specs_along_edges(call: EdgeCall) -> list[tuple[Any, Spec]]:
    """The axes of the edges that each array leads with, and its split."""
    every_axis, ends = range(len(call.edges.shape)), (call.edges.source, call.edges.target)
    per_edge = [x for x in (*(end.ids for end in ends), call.weights) if x is not None]
    at_ends = [(end.axes, _type_at(call, role).spec) for end, role in zip(ends, _END_ROLES, strict=True)]
    return [*((every_axis, sharding.spec_of(x)) for x in per_edge), *at_ends]
