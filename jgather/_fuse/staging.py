"""Divides a flat program into stages, each of which can be one region.

An equation that `fuse` does not know, such as a loop, an effect or an FFT, is a barrier. It stays outside the
regions, where JAX transforms it as ever, and what needs its results comes in a later stage.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jgather._fuse import cost
from jgather._fuse.analysis import cuts
from jgather._fuse.analysis.cuts import Makers
from jgather._fuse.analysis.one_hots import one_hots
from jgather._fuse.analysis.primitives import Kind, has_lookups, kind_of
from jgather._fuse.analysis.ties import Tie, Ties, ties_in
from jgather._jaxpr.access import is_indexing, values_of
from jgather._jaxpr.walking import descendants, live_equations, variables

_ELEMENTWISE = (Kind.VIEW, Kind.CHEAP, Kind.COSTLY)


class Stage(NamedTuple):
    eqns: list[JaxprEqn]
    is_open: bool  # Otherwise it holds barriers, and stays as it is.


def lookups_in(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """With the comparisons that may stand for one."""
    return [*filter(has_lookups, eqns), *one_hots(eqns)]


def stages_of(jaxpr: Jaxpr, is_known: Callable[[JaxprEqn], bool], late: Collection[Var]) -> list[Stage]:
    """In order. What depends on the inputs `late` shares no stage with what does not."""
    eqns = live_equations(jaxpr)
    known = {eqn for eqn in eqns if is_known(eqn)}
    lookups = (var for eqn in lookups_in(eqns) if eqn in known for var in eqn.outvars)
    after_lookups, after_late = descendants(eqns, lookups), descendants(eqns, late)
    # Open stages have odd ranks. Barriers that need no lookup, such as random numbers, all come first.
    ranks: dict[JaxprEqn, int] = {}
    ready = dict.fromkeys(late, 2 * len(eqns) + 2)
    last_effect = 0
    for eqn in eqns:
        operands = variables(eqn.invars)
        rank = max((ready.get(var, 0) for var in operands), default=0)
        if eqn in known:
            rank |= 1
        elif any(var in after_lookups or var in after_late for var in operands) or (
            eqn.effects and last_effect
        ):
            rank = max(rank + rank % 2, last_effect if eqn.effects else 0, 2)
            last_effect = rank if eqn.effects else last_effect
            after_lookups |= descendants(eqns, eqn.outvars) if eqn.effects else set()
        else:
            rank = 0
        ranks[eqn] = rank
        ready.update(dict.fromkeys(eqn.outvars, rank))
    _move_to_users(eqns, ranks, known, jaxpr, after_late)
    grouped: dict[int, list[JaxprEqn]] = defaultdict(list)
    for eqn in eqns:
        grouped[ranks[eqn]].append(eqn)
    return [Stage(members, rank % 2 == 1) for rank, members in sorted(grouped.items())]


def _move_to_users(
    eqns: Sequence[JaxprEqn], ranks: dict[JaxprEqn, int], known: set[JaxprEqn], jaxpr: Jaxpr, late: set[Var]
) -> None:
    """Moves the first barriers' operands before them, and what XLA would fuse into the stage that uses it."""
    results = set(variables(jaxpr.outvars))
    users: dict[Var, list[JaxprEqn]] = defaultdict(list)
    for eqn in reversed(eqns):
        own = [user for var in eqn.outvars for user in users[var]]
        first = min((ranks[user] for user in own), default=ranks[eqn])
        is_fused = eqn in known and kind_of(eqn) in _ELEMENTWISE and results.isdisjoint(eqn.outvars)
        stays_early = late.isdisjoint(eqn.outvars) and any(not late.isdisjoint(user.outvars) for user in own)
        if first == 0 or (is_fused and first % 2 and not stays_early):
            ranks[eqn] = first
        for var in variables(eqn.invars):
            users[var].append(eqn)


def ties_of(stages: Sequence[Stage]) -> Ties:
    if sum(stage.is_open for stage in stages) < 2:
        return Ties([], set())  # Nothing is computed again.
    barriers = {eqn for stage in stages if not stage.is_open for eqn in stage.eqns}
    return ties_in([eqn for stage in stages for eqn in stage.eqns], barriers.__contains__)


def recomputed(
    stage: Sequence[JaxprEqn], before: Sequence[Stage], ties: Ties, memory: int | None
) -> list[JaxprEqn]:
    """The equations of the stages `before` that this one should run again, so that less is stored for it."""
    homes = {eqn: number for number, other in enumerate(before) if other.is_open for eqn in other.eqns}
    earlier = list(homes)
    own = {var for eqn in stage for var in eqn.outvars}
    needed = [var for eqn in stage for var in variables(eqn.invars) if var not in own]
    lookups = [eqn for eqn in earlier if kind_of(eqn) == Kind.GATHER]
    linear = [eqn for eqn in earlier if kind_of(eqn) == Kind.VIEW or eqn.primitive.name in ("add", "sub")]
    rows = descendants(linear, (eqn.outvars[0] for eqn in lookups))
    has_rows = any(map(is_indexing, stage)) or not descendants(earlier, rows).isdisjoint(needed)
    if not has_rows and not one_hots([*earlier, *stage]):
        return []
    makers = {var: eqn for eqn in earlier for var in eqn.outvars}
    once = set(ties.once)
    if not has_rows:
        cheap = [eqn for eqn in earlier if kind_of(eqn) in (Kind.VIEW, Kind.CHEAP)]
        hot = descendants(cheap, (eqn.outvars[0] for eqn in one_hots(earlier)))
        once.update(eqn for eqn in earlier if hot.isdisjoint(eqn.outvars) and not cuts.is_exact(eqn))
    at_stake = sum(cost.nbytes(var) for var in set(needed) if var in makers)
    if memory is None and at_stake < cost.LEAST_SAVED_BY_PRODUCTS:
        once.update(eqn for eqn in earlier if kind_of(eqn) == Kind.PRODUCT and _is_by_a_matrix(eqn))
    if memory is None and cost.is_small(filter(is_indexing, (*earlier, *stage))):
        # Probably no rule will apply, and XLA may then compute such a function twice, in a slower way.
        once.update(eqn for eqn in earlier if kind_of(eqn) == Kind.COSTLY)
    if memory is None and has_rows:
        once.update(_dense_work(earlier, stage, rows))
    together: set[Var] = set()  # Copies that are made again, from one version of what they copy.

    def storing(var: Var) -> float:
        return cuts.NEVER if var in together and var in makers else cost.SAVED_BYTE * cost.saved_bytes(var)

    def computing(eqn: JaxprEqn) -> float:
        if eqn.primitive.name == "custom_jvp_call" and eqn not in once:  # Such as `relu`.
            return cost.CACHED_BYTE * sum(map(cost.nbytes, eqn.outvars))
        is_dear = kind_of(eqn) in (None, Kind.SCATTER) and together.isdisjoint(eqn.outvars)
        if is_dear or eqn in once:
            return cuts.NEVER / 1e3
        return cost.work(eqn) * (cost.MOVED_PRODUCT if _multiplies_rows(eqn, rows) else 1)

    while True:
        chosen = cuts.cheapest_cut(needed, makers, lambda eqn: variables(eqn.invars), storing, computing)
        again = [eqn for eqn in earlier if eqn in chosen]
        torn = _torn_ties(ties.plain, [*again, *stage], makers, homes)
        copies = {var for tie in torn for var in tie.copies} - together
        origins = {eqn for tie in torn if together.issuperset(tie.copies) for eqn in tie.origins}
        stored = origins if copies else origins | _torn_steps(again, earlier, needed)
        if not copies and stored <= once:
            return again
        together |= copies
        once |= stored


def _dense_work(earlier: Sequence[Any], stage: Sequence[JaxprEqn], rows: set[Var]) -> list[JaxprEqn]:
    """What is slow to compute again, and so large beside the lookups that no rule will take it."""
    dear = [eqn for eqn in earlier if kind_of(eqn) in (Kind.COSTLY, Kind.PRODUCT)]
    of_rows = (eqn for eqn in dear if _multiplies_rows(eqn, rows))
    # With one matrix for all the rows, a product may move to the table and so become a lookup itself.
    lookups = [eqn.outvars[0] for eqn in of_rows if not eqn.params["dimension_numbers"][1][0]]
    lookups += [values_of(eqn) for eqn in (*earlier, *stage) if is_indexing(eqn)]
    most = cost.DENSE_PER_LOOKED_UP * sum(var.aval.size for var in lookups)
    return [eqn for eqn in dear if eqn.outvars[0].aval.size > most]


def _multiplies_rows(eqn: JaxprEqn, rows: set[Var]) -> bool:
    return kind_of(eqn) == Kind.PRODUCT and not rows.isdisjoint(variables(eqn.invars))


def _is_by_a_matrix(product: Any) -> bool:
    return cost.multiply_adds(product) >= cost.NARROWEST_MOVE * max(x.aval.size for x in product.invars)


def _torn_ties(
    ties: Sequence[Tie], piece: Sequence[JaxprEqn], makers: Makers, homes: Mapping[JaxprEqn, int]
) -> list[Tie]:
    """Those of a piece of the program whose operands might come from two versions of one value."""
    here = set(piece)
    made = {var: eqn for eqn in piece for var in eqn.outvars}

    def is_torn(tie: Tie) -> bool:
        on_the_way = tie.copies.union(*(eqn.outvars for eqn in tie.origins))
        versions: set[int | None] = set()  # The stage that stored each, or None for this piece's own.
        seen, waiting = set(), variables(tie.eqn.invars)
        while waiting:
            if (var := waiting.pop()) in seen or var not in on_the_way:
                continue
            seen.add(var)
            if var in made and var in tie.copies:
                waiting += variables(made[var].invars)
            elif var in made or var in makers:
                versions.add(None if var in made else homes[makers[var]])
        return len(versions) > 1

    return [tie for tie in ties if tie.eqn in here and is_torn(tie)]


def _torn_steps(
    again: Sequence[JaxprEqn], earlier: Sequence[JaxprEqn], needed: Sequence[Var]
) -> set[JaxprEqn]:
    """Steps that might come out otherwise this time, beside stored values that hold the first outcome."""
    made = {var for eqn in again for var in eqn.outvars}
    stored = {*needed, *(var for eqn in again for var in variables(eqn.invars))} - made
    sums = (var for eqn in again if not cuts.is_exact(eqn) and not cuts.is_a_step(eqn) for var in eqn.outvars)
    rounded = descendants(again, sums)
    steps = [eqn for eqn in again if cuts.is_a_step(eqn) and not rounded.isdisjoint(variables(eqn.invars))]
    return {eqn for eqn in steps if not stored.isdisjoint(descendants(earlier, eqn.outvars))}
