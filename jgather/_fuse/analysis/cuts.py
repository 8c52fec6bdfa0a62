"""Chooses which values a later piece of a program is given, and which it computes again."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jgather._fuse.analysis.primitives import Kind, is_float, kind_of
from jgather._jaxpr.walking import descendants, variables

Makers = Mapping[Var, JaxprEqn]

NEVER = 1e18  # A cost that is paid only if there is no other way.

_EXTREMES = (
    "max",
    "min",
    "clamp",
    "reduce_max",
    "reduce_min",
    "scatter-max",
    "scatter-min",
    "cummax",
    "cummin",
)
_EQUALITIES = ("eq", "ne", "ge", "le")
_STEPS = ("floor", "ceil", "round", "rem", "argmax", "argmin")


def cheapest_cut(
    needed: Iterable[Var],
    makers: Makers,
    operands: Callable[[JaxprEqn], Sequence[Var]],
    storing: Callable[[Var], float],
    computing: Callable[[JaxprEqn], float],
) -> set[JaxprEqn]:
    """The equations to run so that `needed` is known, at the least cost. What they do not make is stored.

    This is a minimum cut. A variable on the source's side is needed, and an equation there is run.
    """
    room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def join(tail: Hashable, head: Hashable, capacity: float) -> None:
        room[tail][head] = capacity
        room[head].setdefault(tail, 0.0)

    waiting = list(dict.fromkeys(needed))
    seen: set[Hashable] = set(waiting)
    for var in waiting:
        join("source", var, math.inf)
    while waiting:
        var = waiting.pop()
        eqn = makers.get(var)
        join(var, eqn or "sink", storing(var))
        if eqn and eqn not in seen:
            seen.add(eqn)
            join(eqn, "sink", computing(eqn))
            for operand in operands(eqn):
                join(eqn, operand, math.inf)
                waiting += [] if operand in seen else [operand]
                seen.add(operand)
    while True:
        reached, has_flowed = _push_flow(room)
        if not has_flowed:
            return {node for node in reached if isinstance(node, JaxprEqn)}


def _push_flow(room: dict[Hashable, dict[Hashable, float]]) -> tuple[set[Hashable], bool]:
    """One search from the source, which fills every path to the sink that it comes across."""
    reached: set[Hashable] = {"source"}
    path, onward, has_flowed = ["source"], [iter(room["source"])], False
    while path:
        tail = path[-1]
        head: Any = next((node for node in onward[-1] if room[tail][node] > 0 and node not in reached), None)
        if head is None:
            del path[-1], onward[-1]
        elif head != "sink":
            reached.add(head)
            path.append(head)
            onward.append(iter(room[head]))
        else:
            steps = list(zip(path, [*path[1:], head], strict=True))
            flow, has_flowed = min(room[a][b] for a, b in steps), True
            for a, b in steps:
                room[a][b] -= flow
                room[b][a] += flow
            full = next(number for number, (a, b) in enumerate(steps) if room[a][b] <= 0)
            reached.difference_update(path[full + 1 :])
            del path[full + 1 :], onward[full + 1 :]
    return reached, has_flowed


def is_extreme(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _EXTREMES


def compares_floats(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _EQUALITIES and len(variables(eqn.invars)) == 2 and is_float(eqn.invars[0])


def compared_extremes(eqns: Sequence[JaxprEqn]) -> set[Var]:
    """The maxima and minima that are tested for equality, and their copies on the way to the test.

    That is how a derivative finds the winners. A stored extreme might equal none of its terms, if those were
    computed again and rounded otherwise, so the two must be computed together.
    """
    selecting = [eqn for eqn in eqns if selects(eqn) or eqn.primitive.name == "convert_element_type"]
    extremes = (var for eqn in selecting if eqn.primitive.name in _EXTREMES for var in eqn.outvars)
    copies = descendants(selecting, filter(is_float, extremes))
    tested = {var for eqn in eqns if compares_floats(eqn) for var in variables(eqn.invars)} & copies
    for eqn in reversed(selecting):
        if not tested.isdisjoint(eqn.outvars):
            tested.update(var for var in variables(eqn.invars) if var in copies and is_float(var))
    return tested


def ranks(eqn: JaxprEqn) -> bool:
    """Whether it sorts. A program may compare the terms with one of the results, as in `x >= kth`."""
    return eqn.primitive.name in ("sort", "top_k")


def origins(users: Sequence[JaxprEqn], makers: Makers) -> set[JaxprEqn]:
    """The equations that compute the floats which reach these users, past those that only select them."""
    found, seen, waiting = set(), set(users), list(users)
    while waiting:
        for var in filter(is_float, variables(waiting.pop().invars)):
            if (maker := makers.get(var)) and not selects(maker):
                found.add(maker)
            elif maker and maker not in seen:
                seen.add(maker)
                waiting.append(maker)
    return found


def selects(eqn: JaxprEqn) -> bool:
    """Whether each element of the result is an operand's, but for its sign."""
    if eqn.primitive.name == "convert_element_type":
        old, new = (atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars))  # type: ignore[attr-defined]
        return is_float(eqn.invars[0]) and is_float(eqn.outvars[0]) and old.itemsize < new.itemsize
    is_plain = kind_of(eqn) in (Kind.VIEW, Kind.GATHER) or eqn.primitive.name in ("select_n", "neg", "abs")
    return is_plain or is_extreme(eqn)


def is_decisive(eqn: JaxprEqn) -> bool:
    """Whether the last bit of a float operand can change the result by more than its own last bit."""
    is_a_comparison = eqn.primitive.name in (*_EQUALITIES, "lt", "gt") and is_float(eqn.invars[0])
    return is_a_comparison or is_a_step(eqn)


def is_a_step(eqn: JaxprEqn) -> bool:
    """Whether the result jumps when a float changes by its last bit, as the number of a point's cell does."""
    if not eqn.invars or not is_float(eqn.invars[0]):
        return False
    truncates = eqn.primitive.name == "convert_element_type" and not is_float(eqn.outvars[0])
    return truncates or eqn.primitive.name in _STEPS


def is_exact(eqn: JaxprEqn) -> bool:
    """Whether every back end gives the same bits."""
    return kind_of(eqn) in (Kind.VIEW, Kind.GATHER) or (
        kind_of(eqn) in (Kind.CHEAP, Kind.COSTLY) and not any(map(is_float, (*eqn.invars, *eqn.outvars)))
    )
