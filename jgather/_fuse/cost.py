"""What a piece of a program costs, before and after a rewrite. Every threshold of `fuse` is here.

Times are nanoseconds on two x86 cores, fitted to the benchmarks. Only their ratios decide anything.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jgather._fuse.analysis.primitives import Kind, kind_of
from jgather._fuse.graph import Graph
from jgather._jaxpr.access import values_of
from jgather._jaxpr.walking import Atom, variables

SMALL = 2**14  # Looked-up elements. So few cost less than the fusion that a kernel would prevent.
MARGIN = 1.3  # How many times as fast a rewrite must seem, since the estimates are rough.

NARROWEST_LOOKED_UP_ROW, NARROWEST_STORED_ROW = 3, 8  # For an edge sum to beat a plain scatter.
WIDE_ROW = 8  # From here on the edge kernels beat an edge program.
LARGEST_EDGE_VALUE = 4096  # Elements of one value on one edge. Past this, registers leave the cache.
LONGEST_INNER_AXIS = 16  # An axis of lookups this short may be unrolled within an edge.
LARGEST_EDGE_PRODUCT = 1024  # Multiply-adds on one edge. XLA's matrix products are faster on more.
FEWEST_EDGES = 256  # For a loop over them.
SPARSEST_SINK = 1  # Elements of a table for each that a loop adds to it.
NARROWEST_DIFFERENCE = 16  # Narrower rows are often coordinates, whose differences must be taken first.
TILE_BYTES = 2**22  # For all the arrays of a tile together.
SHORTEST_TILE = 256  # Edges. With fewer, the loop costs more than the cache saves.

RARE = 4  # Lookups are rare if the table has this many times their elements.
MOST_LOOKUPS_PER_ROW = 4  # With more, a pass over the table is a small part of an update.
COST_OF_A_WEIGHT = 4  # In elements of the table. An update's scale becomes a weight for each lookup.

BYTE = 0.15  # To write one to memory, and read it again.
CACHED_BYTE = 0.03
SAVED_BYTE = 0.3  # The same, when the choice is to store or to recompute: memory counts too.
BOUNDED_BYTE = 2.0  # And when `memory=` has asked for little to be stored.
CALL = 3_000  # To start a kernel, or one turn of a loop.
MULTIPLY_ADD = 0.02
THREADS = 2

ELEMENT = {Kind.VIEW: 0.01, Kind.CHEAP: 0.04, Kind.COSTLY: 0.4, Kind.REDUCTION: 0.06}
_LOOKUP = {Kind.GATHER: (0.6, 0.12), Kind.SCATTER: (1.0, 0.15)}  # For each row, and for each element.
_XLA_SCATTER = 2.0  # It runs on one thread, and a plain scatter kernel needs its updates stored.
_NARROW_AXIS, _NARROW_ELEMENT = 8, 0.15  # XLA does not vectorise along a shorter last axis.
_FREE_VIEWS = ("reshape", "squeeze")
_FUSABLE = (Kind.VIEW, Kind.CHEAP, Kind.COSTLY, Kind.GATHER)


@dataclass(frozen=True)
class Cost:
    time: float = 0.0
    bytes: int = 0  # Of the arrays that are written to memory.

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.time + other.time, self.bytes + other.bytes)


def total(costs: Iterable[Cost]) -> Cost:
    return sum(costs, Cost())


def gains(before: Cost, after: Cost) -> str | None:
    """Why a rewrite is not worth making, if it is not."""
    if after.bytes > before.bytes:
        return "that would take more memory"
    return "XLA is about as fast here" if after.time * MARGIN > before.time else None


def nbytes(atom: Atom) -> int:
    return atom.aval.size * atom.aval.dtype.itemsize


def writing(count: float) -> Cost:
    """Of that many bytes."""
    return Cost(BYTE * count, int(count))


def lookups(kind: Kind, rows: float, elements: float) -> float:
    return _LOOKUP[kind][0] * rows + _LOOKUP[kind][1] * elements


def product(multiply_adds: int, elements: int) -> float:
    return MULTIPLY_ADD * multiply_adds + ELEMENT[Kind.CHEAP] * elements


def multiply_adds(eqn: Any) -> int:
    contracted = eqn.params["dimension_numbers"][0][0]
    return eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)


def work(eqn: Any) -> float:
    """The time of a known equation's arithmetic, without that of storing its results."""
    kind = kind_of(eqn)
    if kind is None or eqn.primitive.name in _FREE_VIEWS:
        return 0.0
    if kind == Kind.PRODUCT:
        return product(multiply_adds(eqn), sum(atom.aval.size for atom in (*eqn.invars, *eqn.outvars)))
    if kind in _LOOKUP:
        return lookups(kind, math.prod(eqn.invars[1].aval.shape[:-1]), values_of(eqn).aval.size)
    return ELEMENT[kind] * sum(x.aval.size for x in (eqn.invars if kind == Kind.REDUCTION else eqn.outvars))


def is_fusable(eqn: JaxprEqn | None) -> bool:
    return kind_of(eqn) in _FUSABLE


def is_written(graph: Graph, atom: Atom) -> bool:
    """Whether XLA keeps the array in memory, rather than computing it inside each of its users."""
    maker = graph.maker(atom)
    if maker is None or not is_fusable(maker) or atom in graph.results:
        return True
    if maker.primitive.name in _FREE_VIEWS and is_written(graph, maker.invars[0]):
        return True
    users = _readers(graph, atom)
    is_shared = kind_of(maker) == Kind.COSTLY and len(users) > 1
    return is_shared or not all(map(is_fusable, users))


def _readers(graph: Graph, var: Var) -> list[JaxprEqn | None]:
    """Its users, past those that change only its shape. None stands for the rest of the program."""
    found: list[JaxprEqn | None] = [None] if var in graph.results else []
    for user in graph.users.get(var, ()):
        found += _readers(graph, user.outvars[0]) if user.primitive.name in _FREE_VIEWS else [user]
    return found


def written_bytes(graph: Graph, eqn: JaxprEqn) -> int:
    if eqn.primitive.name in _FREE_VIEWS:
        return 0
    if kind_of(eqn) == Kind.SCATTER:
        return 0  # It works in place, on an array that is counted where it is made.
    return sum(nbytes(var) for var in eqn.outvars if var in graph.users and is_written(graph, var))


def on_xla(graph: Graph, eqns: Iterable[Any]) -> Cost:
    """Of the equations as they stand."""
    cost = Cost()
    for eqn in eqns:
        time = work(eqn) * (_XLA_SCATTER if kind_of(eqn) == Kind.SCATTER else 1)
        widest = max((atom.aval for atom in (*eqn.invars[:1], *eqn.outvars)), key=lambda array: array.size)
        last = next((length for length in reversed(widest.shape) if length > 1), 1)
        if last < _NARROW_AXIS and kind_of(eqn) not in _LOOKUP and eqn.primitive.name not in _FREE_VIEWS:
            time += _NARROW_ELEMENT * widest.size
        cost += Cost(time) + writing(written_bytes(graph, eqn))
    return cost


def forcing(graph: Graph, atoms: Iterable[Atom]) -> Cost:
    """Of making these the operands of a kernel. XLA must then write out those that it would have fused."""
    forced = [var for var in dict.fromkeys(variables(atoms)) if not is_written(graph, var)]
    return total(writing(nbytes(var)) for var in forced)


def has_rare_lookups(eqn: Any) -> bool:
    return values_of(eqn).aval.size * RARE <= eqn.invars[0].aval.size


def is_small(eqns: Iterable[JaxprEqn]) -> bool:
    return all(values_of(eqn).aval.size <= SMALL for eqn in eqns)


def is_updated_in_place(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether the program itself writes a few rows of this lookup's table.

    XLA does that in place, with the reads in the same pass. A kernel among them would make it copy the table.
    """
    table = eqn.invars[0]
    users = graph.users.get(table, ()) if isinstance(table, Var) else ()
    if not any(kind_of(u) == Kind.SCATTER and u.invars[0] is table and has_rare_lookups(u) for u in users):
        return False
    while (maker := graph.maker(table)) and kind_of(maker) == Kind.SCATTER:
        table = maker.invars[0]
    return not (maker and maker.primitive.name == "broadcast_in_dim")
