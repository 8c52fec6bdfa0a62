"""What a piece of a program costs, before and after a rewrite. Every threshold of `fuse` is here.

Times are nanoseconds on two x86 cores, fitted to the benchmarks. Only their ratios decide anything.
"""

import itertools
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jgather._fuse.analysis.primitives import Kind, is_float, kind_of
from jgather._fuse.graph import Graph
from jgather._jaxpr.access import is_indexing, values_of, windows_of
from jgather._jaxpr.walking import Atom, variables

SMALL = 2**14  # Looked-up elements. So few cost less than the fusion that a kernel would prevent.
# How many times as fast a rewrite must seem, unless it saves much memory. The estimates are rough.
MARGIN = 1.45
_BRIEF, _BRIEF_MARGIN = 2_000_000, 1.6  # They are rougher still on work that takes less than this.

NARROWEST_LOOKED_UP_ROW, NARROWEST_STORED_ROW = 3, 8  # For an edge sum to beat a plain scatter.
NARROWEST_SCATTER = 4  # For the scatter kernel to beat XLA's, when neither has a table to spare.
WIDE_ROW = 8  # From here on the edge kernels beat an edge program.
LARGEST_EDGE_VALUE = 4096  # Elements of one value on one edge. Past this, registers leave the cache.
LONGEST_INNER_AXIS = 16  # An axis of lookups this short may be unrolled within an edge.
MOST_PICKED_AMONG = 9  # Numbers of one edge that a computed index may choose from, by selects.
LARGEST_EDGE_PRODUCT = 1024  # Multiply-adds on one edge. XLA's matrix products are faster on more.
DENSE_PER_LOOKED_UP = 8  # Elements of a loop's largest array, for each that it looks up.
STORED_PER_LOOKED_UP = 4  # The same, if the loop must write that array anyway.
FEWEST_EDGES = 256  # For a loop over them.
FEWEST_LONG_EDGES = 8  # For tiles whose edges have a long axis of lookups each.
LONGEST_EDGE = 2**18  # Looked-up elements of one such. With more, a tile of a few edges leaves the cache.
SPARSEST_SINK = 1  # Elements of a table for each that a loop adds to it.
NARROWEST_MATRIX, ROWS_PER_MATRIX = 8, 4  # For looked-up matrices to be worth grouping their rows.
LARGEST_SPELLED_MATRIX, FEWEST_SPELLED_MATRICES = 3, 4096  # For arithmetic to beat LAPACK's calls.
NARROWEST_MOVE = 8  # A product with a narrower row costs an edge no more than its lookup does.
MOST_SLICES = 6  # Of a matrix product. Each becomes a product of its own, which reads the rows again.
TILE_BYTES = 2**22  # For all the arrays of a tile together.
TILE_PER_COMMON_BYTE = 4  # A tile is longer if that is little beside the weights, which each reads afresh.
COMMON_BYTE = 0.15  # For a tile to read or update one of those.
BYTES_PER_THREAD = 2**18  # XLA splits no less of an array among its threads, so tiles are at least that long.
TILED_SHARE = 0.15  # Of the time. With less in matrix products, edge programs between them gain more.
FAR_TABLE = 2**21  # Bytes. A core's own cache holds little of a larger one.
FAR_ROW = 2.0  # To wait for a row of such a table, or for one that is read out of order.
SHORTEST_TILE = 256  # Lookups. With fewer, the loop costs more than the cache saves.

RARE = 4  # Lookups are rare if the table has this many times their elements.
COPIED_PER_TERM = 2  # Elements in copies of a table, for one scatter of stored terms to beat summing them.
MOST_LOOKUPS_PER_ROW = 4  # With more, a pass over the table is a small part of an update.
COST_OF_A_WEIGHT = 4  # In elements of the table. An update's scale becomes a weight for each lookup.

BYTE = 0.04  # To write one, and read it again.
CACHED_BYTE = 0.02
SAVED_BYTE = 0.3  # The same, when the choice is to store or to recompute: memory counts too.
BOUNDED_BYTE = 2.0  # And when `memory=` has asked for little to be stored.
# Bytes. To store fewer, no matrix product is run again: if no rule then takes it, XLA may run it twice.
LEAST_SAVED_BY_PRODUCTS = 2**24
MOVED_PRODUCT = 1 / 16  # Of a product with looked-up rows, whose work will probably move to the table.
CALL = 15_000  # To start a kernel, or one turn of a loop. The edge kernels start sooner.
MULTIPLY_ADD = 0.02

ELEMENT = {Kind.VIEW: 0.01, Kind.CHEAP: 0.04, Kind.COSTLY: 0.25, Kind.REDUCTION: 0.06}
_LOOKUP = {Kind.GATHER: (0.6, 0.12), Kind.SCATTER: (1.0, 0.15)}  # For each row, and for each element.
_PROGRAM_CALLS = 3  # In the time of which an edge program is decoded, and its threads are woken.
_PROGRAM_TIME = 0.9  # For each nanosecond that an edge program reckons for one core.
_UPDATE_CALLS = 2  # For the tests and the waits around an update in place.
_WIDE_ROW_OF_A_TABLE = 32  # Elements.
_NARROW_UPDATE = 20  # For each lookup of an update with narrower rows, whose terms are sorted by row.
_FILLER = 0.15
_ROUNDED_ELEMENT = 0.1
_FRESH_BYTE, _FRESH_BYTES = 0.25, 2**25
_HUGE_PAGE_SHARE = 0.25
_MOST_FUSIONS = 3
_LONGEST_SEARCH = 48  # Values, for a lookup before or after another. It keeps the time for a program linear.
_TURNED_ELEMENT = 1.5
_TESTED_PART = 0.8  # For each further part of an index that XLA scatters by.
_STRIDED_PIECE = 1.0  # For each piece of a window that XLA scatters, if they lie apart in the table.
_UNFUSED_JOIN = 128  # XLA copies stored pieces into a row of so many elements.
_MUCH_LESS = 0.75
_SCATTER_CALLS = 8  # XLA scatters what fits the cache as quickly, with no threads to wake.
_SCATTERED_EDGE = 3.5
_KERNEL_HEAD = 1.5
_XLA_SCATTER = 2.0  # It runs on one thread, and a plain scatter kernel needs its updates stored.
_NARROW_AXIS, _NARROW_ELEMENT = 8, 0.15  # XLA does not vectorise along a shorter last axis.
_NARROW_SUM = 2.0  # For each such row that it sums.
# For each float that XLA hands to the C library, one at a time.
_FROM_THE_C_LIBRARY = {
    **dict.fromkeys(("sin", "cos"), 3.0),
    **dict.fromkeys(("tan", "asin", "acos", "atan", "pow"), 5.0),
    **dict.fromkeys(("cbrt", "atan2", "rem"), 11.0),
}
_NEAR_TABLE, _NEAR_SAVING = 2**19, 0.6
_FUSABLE = (Kind.VIEW, Kind.CHEAP, Kind.COSTLY, Kind.GATHER)


@dataclass(frozen=True)
class Cost:
    time: float = 0.0
    bytes: int = 0  # The most that its arrays hold at once.
    on_huge_pages: int = 0  # Of those bytes. Such memory is several times quicker to fault in.

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.time + other.time, self.bytes + other.bytes, self.on_huge_pages + other.on_huge_pages
        )

    @property
    def total(self) -> float:
        """The time, with that of memory which is too large for the cache and for malloc to keep."""
        fresh = self.bytes - self.on_huge_pages * (1 - _HUGE_PAGE_SHARE)
        return self.time + _FRESH_BYTE * fresh * min(1.0, self.bytes / _FRESH_BYTES) ** 2


def total(costs: Iterable[Cost]) -> Cost:
    return sum(costs, Cost())


def gains(before: Cost, after: Cost) -> str | None:
    """Why a rewrite is not worth making, if it is not."""
    if after.bytes > before.bytes:
        return "that would take more memory"
    saves_much = before.bytes >= _FRESH_BYTES and after.bytes < _MUCH_LESS * before.bytes
    margin = 1.0 if saves_much else _BRIEF_MARGIN if before.total < _BRIEF else MARGIN
    return "XLA is about as fast here" if after.total * margin > before.total else None


def nbytes(atom: Atom) -> int:
    return atom.aval.size * atom.aval.dtype.itemsize


def saved_bytes(atom: Atom) -> int:
    """For the choice between storing and recomputing. A narrower number is moved no faster than a float32."""
    return atom.aval.size * max(atom.aval.dtype.itemsize, 4)


def writing(count: float) -> Cost:
    """Of that many bytes."""
    return Cost(BYTE * count, int(count))


def lookups(kind: Kind, rows: float, elements: float) -> float:
    return _LOOKUP[kind][0] * rows + _LOOKUP[kind][1] * elements


def scatter_kernel(rows: int, elements: int) -> float:
    return _SCATTER_CALLS * CALL + lookups(Kind.SCATTER, rows, elements) * (
        _XLA_SCATTER if elements < NARROWEST_SCATTER * rows else 1
    )


def picking(rows: int, elements: int, pieces: int) -> float:
    """A gather by XLA, where each row lies in that many pieces."""
    return CALL + lookups(Kind.GATHER, min(rows * pieces, elements), elements)


def testing(elements: int) -> float:
    """To find the numbers that are not finite."""
    return (ELEMENT[Kind.CHEAP] + ELEMENT[Kind.REDUCTION]) * elements


def edge_kernel(heads: int, elements: int, scattered: int, is_dot: bool = False) -> float:
    """A head is the part of an edge's row that has one weight, or gives one dot."""
    rows = _KERNEL_HEAD * heads * (2 if elements < WIDE_ROW * heads else 1) + _SCATTERED_EDGE * scattered
    return CALL * (0.2 + is_dot) + rows + _LOOKUP[Kind.GATHER][1] * elements


def filler(elements: int) -> float:
    """To look at what stands in where a mask leaves a product out, and to branch on it."""
    return CALL + _FILLER * elements


def update(scatters: Iterable[tuple[int, int]]) -> float:
    """What it adds to work in place, for scatters with these numbers of lookups and of elements."""
    narrow = sum(rows for rows, elements in scatters if elements < _WIDE_ROW_OF_A_TABLE * rows)
    return _UPDATE_CALLS * CALL + _NARROW_UPDATE * narrow


def edge_program(nanoseconds_per_edge: float, edges: int) -> float:
    return _PROGRAM_CALLS * CALL + _PROGRAM_TIME * nanoseconds_per_edge * edges


def product(multiply_adds: int, elements: int) -> float:
    return MULTIPLY_ADD * multiply_adds + ELEMENT[Kind.CHEAP] * elements


def looked_up_matrices(count: int, inner: int, outer: int, itemsize: int) -> Cost:
    """For `gather_matmul`, which stores its rows in the order of their matrices."""
    elements = count * (inner + outer)
    return Cost(CALL + product(count * inner * outer, elements)) + writing(2 * elements * itemsize)


def multiply_adds(eqn: Any) -> int:
    contracted = eqn.params["dimension_numbers"][0][0]
    return eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)


def work(eqn: Any) -> float:
    """The time of a known equation's arithmetic, without that of storing its results."""
    kind = kind_of(eqn)
    if kind is None or is_free(eqn):
        return 0.0
    if kind == Kind.PRODUCT:
        return product(multiply_adds(eqn), sum(atom.aval.size for atom in (*eqn.invars, *eqn.outvars)))
    if kind in _LOOKUP:
        return lookups(kind, math.prod(eqn.invars[1].aval.shape[:-1]), values_of(eqn).aval.size)
    return ELEMENT[kind] * sum(x.aval.size for x in (eqn.invars if kind == Kind.REDUCTION else eqn.outvars))


def is_free(eqn: Any) -> bool:
    """Whether its result is its operand's memory."""
    reduces_nothing = (
        eqn.primitive.name == "reduce_sum" and eqn.invars[0].aval.size == eqn.outvars[0].aval.size
    )
    return eqn.primitive.name in ("reshape", "squeeze") or reduces_nothing


def is_fusable(eqn: Any) -> bool:
    if kind_of(eqn) == Kind.PRODUCT:
        return multiply_adds(eqn) == eqn.outvars[0].aval.size  # With no sum, XLA makes it a multiplication.
    if (
        eqn
        and eqn.primitive.name == "concatenate"
        and eqn.params["dimension"] == eqn.outvars[0].aval.ndim - 1
    ):
        return eqn.outvars[0].aval.shape[-1] < _UNFUSED_JOIN
    return kind_of(eqn) in _FUSABLE or (eqn is not None and is_free(eqn))


def is_written(graph: Graph, atom: Atom) -> bool:
    """Whether XLA keeps the array in memory, rather than computing it inside each of its users."""
    maker = graph.maker(atom)
    if maker is None:
        return not isinstance(atom, Var) or atom not in graph.slices
    if not is_fusable(maker) or atom in graph.results:
        return True
    if is_free(maker) and is_written(graph, maker.invars[0]):
        return True
    users = _readers(graph, atom)
    if not all(map(is_fusable, users)):
        return not _is_summed_as_it_is_made(graph, maker, users)
    if maker.primitive.name in ("concatenate", "pad"):  # XLA writes it out if it would be spelled twice.
        return sum(kind_of(user) == Kind.GATHER for user in users) > 1
    if kind_of(maker) == Kind.GATHER and len(users) > 1:
        return _meets_two_fusions(graph, atom)
    return kind_of(maker) == Kind.COSTLY and len(users) > 1


def _is_summed_as_it_is_made(graph: Graph, maker: Any, users: list[JaxprEqn | None]) -> bool:
    """XLA's sums can do simple arithmetic on arrays in memory."""
    whole = [x for x in maker.invars if x.aval.size == maker.outvars[0].aval.size]
    is_only_summed = all(user and user.primitive.name == "reduce_sum" for user in users)
    return kind_of(maker) == Kind.CHEAP and is_only_summed and all(is_written(graph, x) for x in whole)


def _meets_two_fusions(graph: Graph, var: Var) -> bool:
    """Whether the element-wise work on it ends in more than one array."""
    ends: set[Var] = set()
    waiting, seen = [var], {var}
    while waiting and len(ends) < 2:
        users = graph.users.get(own := waiting.pop(), ())
        if own in graph.results or not all(map(is_fusable, users)):
            ends.add(own)
            continue
        later = [x for user in users for x in user.outvars if x not in seen]
        seen.update(later)
        waiting += later
    return len(ends) > 1


def _held_for_ids(graph: Graph, eqn: JaxprEqn) -> int:
    """XLA computes each lookup's ids from the start, as down a tree, so it keeps every gather on the way."""
    if kind_of(eqn) != Kind.GATHER:
        return 0
    chosen: set[JaxprEqn] = set()
    waiting, seen = list(eqn.outvars), set(eqn.outvars)
    while waiting and len(chosen) < 2 and len(seen) < _LONGEST_SEARCH:
        users = graph.users.get(own := waiting.pop(), ())
        chosen.update(user for user in users if is_indexing(user) and user.invars[1] is own)
        later = [x for user in users if is_fusable(user) and not is_indexing(user) for x in user.outvars]
        waiting += [x for x in later if x not in seen]
        seen.update(later)
    return nbytes(eqn.outvars[0]) if len(chosen) > 1 else 0


def _readers(graph: Graph, var: Var) -> list[JaxprEqn | None]:
    """Its users, past those that change only its shape. None stands for the rest of the program."""
    found: list[JaxprEqn | None] = [None] if var in graph.results else []
    for user in graph.users.get(var, ()):
        found += _readers(graph, user.outvars[0]) if is_free(user) else [user]
    return found


def written_bytes(graph: Graph, eqn: JaxprEqn) -> int:
    if is_free(eqn):
        return 0
    if kind_of(eqn) == Kind.SCATTER or _adds_scatters(graph, eqn):
        return 0  # It works in place, on an array that is counted where it is made.
    return sum(nbytes(var) for var in eqn.outvars if var in graph.users and is_written(graph, var))


def _adds_scatters(graph: Graph, eqn: JaxprEqn) -> bool:
    """XLA makes a sum of scatters into one scatter, of all their updates."""
    if eqn.primitive.name != "add_any":
        return False
    makers = [graph.maker(var) for var in variables(eqn.invars) if graph.is_used_once(var)]
    names = sorted(maker.primitive.name for maker in makers if maker)
    return names in (["add_any", "scatter-add"], ["scatter-add"] * 2)


def on_xla(graph: Graph, eqns: Iterable[JaxprEqn], byte: float = BYTE) -> Cost:
    """Of the equations as they stand, which are in order."""
    places = {eqn: place for place, eqn in enumerate(dict.fromkeys(eqns))}
    written = {eqn: written_bytes(graph, eqn) for eqn in places}
    held = {eqn: written[eqn] or _held_for_ids(graph, eqn) for eqn in places}
    joined = {eqn: _joined_ids(graph, eqn, places) for eqn in places}
    # An array is held until the last fusion that reads it.
    ends: dict[JaxprEqn, int] = {}
    fusions: dict[JaxprEqn, set[JaxprEqn]] = {}  # What is not written is computed again in each.
    changes = [0] * (len(places) + 2)
    for eqn, place in reversed(places.items()):
        users = [user for var in eqn.outvars for user in graph.users.get(var, ())]
        reads = (places[u] if written.get(u) else ends.get(u, len(places)) for u in users)
        ends[eqn] = max(reads, default=len(places))
        changes[place] += held[eqn] + joined[eqn]
        changes[place + 1] -= joined[eqn]
        changes[ends[eqn] + 1] -= held[eqn]
        is_fused = is_fusable(eqn) and not written[eqn] and users
        fusions[eqn] = set().union(*(fusions.get(user, {user}) for user in users)) if is_fused else {eqn}
        fusions[eqn] = set(itertools.islice(fusions[eqn], _MOST_FUSIONS))
        ends[eqn] = ends[eqn] if is_fusable(eqn) else place
    time = sum(_time_on_xla(eqn) * len(fusions[eqn]) for eqn in places)
    time += byte * sum(held.values()) + (byte + _NARROW_ELEMENT / 4) * sum(joined.values())
    return Cost(time, max(itertools.accumulate(changes)))


def _joined_ids(graph: Graph, eqn: Any, counted: Container[JaxprEqn]) -> int:
    """The bytes of a lookup's own indices, in which XLA joins their parts and their places along batches."""
    if kind_of(eqn) not in _LOOKUP:
        return 0
    windows, maker = windows_of(eqn), graph.maker(eqn.invars[1])
    batches = sum(windows.table[axis] > 1 for axis in windows.batches)
    is_joined = maker is not None and maker.primitive.name == "concatenate" and maker not in counted
    parts = len(windows.components) + batches if batches or is_joined else 0
    return 4 * parts * math.prod(eqn.invars[1].aval.shape[:-1])


def _time_on_xla(eqn: Any) -> float:
    if kind_of(eqn) == Kind.SCATTER:
        *rows, parts = eqn.invars[1].aval.shape
        return work(eqn) * _XLA_SCATTER + _striding(eqn) + _TESTED_PART * (parts - 1) * math.prod(rows)
    if kind_of(eqn) == Kind.GATHER:
        return work(eqn)
    widest = max((atom.aval for atom in (*eqn.invars[:1], *eqn.outvars)), key=lambda array: array.size)
    last = next((length for length in reversed(widest.shape) if length > 1), 1)
    narrow = _NARROW_ELEMENT * widest.size if last < _NARROW_AXIS and not is_free(eqn) else 0
    if eqn.primitive.name == "reduce_sum" and widest.ndim > 1 and widest.shape[-1] < _NARROW_AXIS:
        narrow += _NARROW_SUM * widest.size / widest.shape[-1]
    called = _FROM_THE_C_LIBRARY.get(eqn.primitive.name, 0) * is_float(eqn.outvars[0])
    return work(eqn) + narrow + called * widest.size


def _striding(scatter: JaxprEqn) -> float:
    """Where a window comes before the indexed axes, as under `vmap` with shared ids."""
    windows = windows_of(scatter)
    if windows.pieces == 1:
        return 0.0
    rows = math.prod(windows.values[axis] for axis in windows.lookups)
    # XLA first transposes the values.
    return _STRIDED_PIECE * rows * windows.pieces + BYTE * 4 * math.prod(windows.values)


def spared_by_the_cache(eqns: Iterable[Any]) -> float:
    """How much sooner than `on_xla` says XLA copies wide rows, to and from tables in a core's own cache."""
    near = [eqn for eqn in eqns if kind_of(eqn) in _LOOKUP and nbytes(eqn.invars[0]) <= _NEAR_TABLE]
    wide = [
        x
        for x in near
        if values_of(x).aval.size >= _WIDE_ROW_OF_A_TABLE * math.prod(x.invars[1].aval.shape[:-1])
    ]
    return _NEAR_SAVING * sum(map(_time_on_xla, wide))


def forcing(graph: Graph, atoms: Iterable[Atom]) -> Cost:
    """Of making these the operands of a kernel. XLA must then write out those that it would have fused."""
    forced = [var for var in dict.fromkeys(variables(atoms)) if not is_written(graph, var)]
    return total(writing(nbytes(var)) + Cost(_rounding(var)) for var in forced)


def _rounding(atom: Atom) -> float:
    """Within a fusion, XLA skips the rounding of bfloat16."""
    return _ROUNDED_ELEMENT * atom.aval.size * (atom.aval.dtype.name == "bfloat16")


def turning(graph: Graph, atoms: Iterable[Atom]) -> Cost:
    """Of making these values lead with their window. A gather's result leads with its ids in XLA's memory."""
    waiting: list[Any] = variables(atoms)
    seen: set[Var] = set()
    while waiting and len(seen) < _LONGEST_SEARCH:
        maker: Any = graph.maker(var := waiting.pop())
        if kind_of(maker) == Kind.GATHER:
            return Cost(_TURNED_ELEMENT * var.aval.size)
        seen.add(var)
        waiting += [x for x in variables(maker.invars) if x not in seen] if is_fusable(maker) else []
    return Cost()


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
