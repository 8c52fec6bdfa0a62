"""Divides an edge region into passes. One ends where every edge must have been seen, as in a softmax."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jgather._base.dtypes import is_half
from jgather._fuse import cost
from jgather._fuse.analysis import cuts
from jgather._fuse.analysis.cuts import Makers
from jgather._fuse.analysis.edge_regions import EdgeRegion
from jgather._fuse.analysis.ties import ties_in
from jgather._jaxpr.walking import variables


@dataclass
class Pass:
    eqns: list[JaxprEqn]  # In order, with the sinks.
    given: list[Var]  # What earlier passes stored for it.
    rounded: set[Var]  # The values that are rounded to their dtype where they are made.
    stores: list[Var] = field(default_factory=list)


@dataclass
class Schedule:
    passes: list[Pass]
    exported: dict[Var, JaxprEqn | None]  # What is stored for the rest of the program, with one of its users.
    replaced: list[JaxprEqn]  # The equations that XLA no longer runs.


def schedule(region: EdgeRegion, is_repeatable: bool, byte_cost: float) -> Schedule:
    """If the back end `is_repeatable`, an equation gives the same bits in each pass that computes it."""
    everything = region.graph.equations()
    eqns = [eqn for eqn in everything if eqn in region.dims]
    left_to_xla = _cheap_to_repeat(region, eqns)
    exported, kept = _needed_outside(region, eqns, left_to_xla)
    roots: dict[int, list[JaxprEqn]] = defaultdict(list)
    for eqn, level in _levels(region, everything, left_to_xla).items():
        if region.is_sink(eqn) or any(var in exported for var in eqn.outvars):
            roots[level].append(eqn)
    makers = {var: eqn for eqn in eqns if not region.is_sink(eqn) for var in eqn.outvars}
    # Half precision is rounded where it is stored, so what follows from it may differ between passes.
    is_repeatable &= not any(is_half(var.aval.dtype) for var in makers)  # type: ignore[attr-defined]
    together = set() if is_repeatable else {var for tie in ties_in(eqns).plain for var in tie.copies}
    once = set() if is_repeatable else _computed_once(region, eqns, makers)
    rounded = _rounded(region, eqns, makers)

    def divide(later_needs: Sequence[Container[Var]]) -> list[Pass]:
        """Each pass in turn chooses what it is given. What a later one needs is stored anyway."""
        first_made: dict[Var, Pass] = {}
        passes: list[Pass] = []

        def storing(var: Var) -> float:
            if var not in first_made or var in together:
                return cuts.NEVER
            is_stored = var in first_made[var].stores or any(
                var in own for own in later_needs[len(passes) + 1 :]
            )
            return cost.saved_bytes(var) * (cost.CACHED_BYTE if is_stored else byte_cost)

        def computing(eqn: JaxprEqn) -> float:
            if eqn in once and eqn.outvars[0] in first_made:
                return cuts.NEVER / 1e3
            return cost.work(eqn) + cost.CACHED_BYTE * reading(region, eqn)

        for _, own in sorted(roots.items()):
            needed = [var for eqn in own for var in region.inner_operands(eqn)]
            chosen = cuts.cheapest_cut(needed, makers, region.inner_operands, storing, computing) | set(own)
            run = [eqn for eqn in eqns if eqn in chosen]
            given = [var for eqn in run for var in region.inner_operands(eqn) if makers[var] not in chosen]
            passes.append(Pass(run, list(dict.fromkeys(given)), rounded))
            for var in passes[-1].given:
                first_made[var].stores += [] if var in first_made[var].stores else [var]
            passes[-1].stores += [var for eqn in own for var in eqn.outvars if var in exported]
            first_made = {var: passes[-1] for eqn in run for var in eqn.outvars} | first_made
        return passes

    passes = divide([])
    if sum(map(bool, needs := _new_needs(passes))) > 1:
        passes = min(passes, divide(needs), key=stored_bytes)
    return Schedule(passes, exported, [eqn for eqn in eqns if eqn not in kept])


def _new_needs(passes: list[Pass]) -> list[set[Var]]:
    """What each pass is the first to be given."""
    return [set(own.given).difference(*(x.given for x in passes[:n])) for n, own in enumerate(passes)]


def stored_bytes(passes: list[Pass]) -> int:
    return sum(cost.nbytes(var) for own in passes for var in own.stores)


def reading(region: EdgeRegion, eqn: JaxprEqn) -> int:
    """The bytes that all the edges together read from this equation's operands in memory, tables apart."""
    places = [
        n for n in region.outer_places(eqn) if any(region.dims[eqn][n]) and (n or not region.looks_up(eqn))
    ]
    return sum(
        region.count * cost.nbytes(eqn.invars[n]) // region.edges_in(region.dims[eqn][n]) for n in places
    )


def _cheap_to_repeat(region: EdgeRegion, eqns: list[JaxprEqn]) -> set[JaxprEqn]:
    """Those that XLA runs too if it needs their results. They round nothing, and less is stored that way."""
    found: set[JaxprEqn] = set()
    computed: set[Var] = set()  # From something that only the loops compute.
    for eqn in eqns:
        inner = [var for var in region.inner_operands(eqn) if var in computed]
        is_larger = sum(map(cost.nbytes, inner)) < sum(map(cost.nbytes, eqn.outvars))
        if not region.is_sink(eqn) and cuts.is_exact(eqn) and is_larger:
            found.add(eqn)
        if eqn not in found or inner:
            computed.update(eqn.outvars)
    return found


def _needed_outside(
    region: EdgeRegion, eqns: list[JaxprEqn], left_to_xla: set[JaxprEqn]
) -> tuple[dict[Var, JaxprEqn | None], set[JaxprEqn]]:
    """The values to store, and the equations that XLA keeps."""
    exported: dict[Var, JaxprEqn | None] = {}
    kept: set[JaxprEqn] = set()

    def reads_memory(user: JaxprEqn, var: Var) -> bool:
        if user not in region.dims or user in kept:
            return True
        return any(atom is var and not region.is_inside(user, n) for n, atom in enumerate(user.invars))

    for eqn in reversed(eqns):
        for var in () if region.is_sink(eqn) else eqn.outvars:
            user = next((user for user in region.graph.users.get(var, ()) if reads_memory(user, var)), None)
            if (user or var in region.graph.results) and eqn in left_to_xla:
                kept.add(eqn)
            elif user or var in region.graph.results:
                exported[var] = user
    return exported, kept


def _levels(region: EdgeRegion, eqns: list[JaxprEqn], left_to_xla: set[JaxprEqn]) -> dict[JaxprEqn, int]:
    """The first pass in which each of the region's equations can run."""
    levels: dict[JaxprEqn, int] = {}
    in_memory: dict[Any, int] = defaultdict(int)  # How many passes must end before XLA has the array.
    for eqn in eqns:
        ready = max((in_memory[var] for var in variables(eqn.invars)), default=0)
        if eqn in region.dims:
            inner = (levels[region.graph.maker(var)] for var in region.inner_operands(eqn))  # type: ignore[index]
            levels[eqn] = max((0, *inner, *(in_memory[eqn.invars[n]] for n in region.outer_places(eqn))))
            if eqn not in left_to_xla:
                start = variables(eqn.invars[:1]) if region.looks_up(eqn) else []
                ready = max([levels[eqn] + 1, *(in_memory[var] for var in start)])
        in_memory.update(dict.fromkeys(eqn.outvars, ready))
    return levels


def _computed_once(region: EdgeRegion, eqns: list[JaxprEqn], makers: Makers) -> set[JaxprEqn]:
    """Those whose last bit matters: steps, and terms that may be compared with their extreme or sort."""
    users = [*_extremes(region, eqns), *filter(cuts.ranks, region.graph.equations())]
    return set(filter(cuts.is_a_step, eqns)) | cuts.origins(users, makers)


def _rounded(region: EdgeRegion, eqns: list[JaxprEqn], makers: Makers) -> set[Var]:
    """A loop keeps half precision wide. These it must round, so that all who use one see the same number."""
    found = cuts.origins([*_extremes(region, eqns), *filter(cuts.is_decisive, eqns)], makers)
    return {var for eqn in found for var in eqn.outvars if is_half(var.aval.dtype)}  # type: ignore[attr-defined]


def _extremes(region: EdgeRegion, eqns: list[JaxprEqn]) -> list[JaxprEqn]:
    return [eqn for eqn in eqns if region.is_sink(eqn) and cuts.is_extreme(eqn)]
