"""Finds where a program relies on two copies of one value being equal, as in `x >= kth_largest(x)`.

A derivative finds a maximum's winners that way too. If one copy were stored and the other computed again,
they might be rounded differently, and the maximum would equal none of its terms.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jgather._fuse.analysis import cuts
from jgather._fuse.analysis.primitives import FLOATS, Kind, doubt, kind_of
from jgather._fuse.graph import key_of
from jgather._jaxpr.walking import rename

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_GAPS = ("sub", "div")  # Of two equal copies, these give exactly 0 or 1.
_SHARP = ("sqrt", "rsqrt", "pow", "log", "log1p", "sign", "asin", "acos", "acosh", "atanh")  # At 0 or 1.
_KEEP_A_GAP = ("add", "sub", "mul", "div", "neg", "abs", "select_n", "convert_element_type")
_ALSO_COPY = ("convert_element_type", "scatter", "dynamic_update_slice")

# A value's number, with the result of the sort, loop or the like through which it came, if any.
Source = tuple[Var, Var | None]


class Tie(NamedTuple):
    """An equation whose two operands may be copies of the same values."""

    eqn: JaxprEqn
    origins: frozenset[JaxprEqn]  # They compute those values.
    copies: frozenset[Var]  # The arrays on the way from them.


class Ties(NamedTuple):
    plain: list[Tie]  # Whose copies can all be made again.
    once: set[JaxprEqn]  # The origins of the others, which must never be computed again.


def ties_in(eqns: Sequence[Any], is_barrier: Callable[[JaxprEqn], bool] = lambda _: False) -> Ties:
    found = Ties([], set())
    if not (tests := _tests(eqns)):
        return found
    makers = {var: eqn for eqn in eqns for var in eqn.outvars}
    numbers = _numbered(eqns, is_barrier)
    origins: dict[Var, list[JaxprEqn]] = {}
    sources: dict[Var, frozenset[Source]] = {}

    def sources_of(arrays: Sequence[Var]) -> frozenset[Source]:
        return frozenset().union(*(sources.get(var, ()) for var in arrays))

    for eqn in eqns:
        is_opaque = is_barrier(eqn) or (kind_of(eqn) is None and eqn.primitive.name != "custom_jvp_call")
        for var in _floats(eqn.outvars):
            if is_opaque:
                sources[var] = frozenset((value, var) for value, _ in sources_of(_floats(eqn.invars)))
            elif _copies(eqn):
                sources[var] = sources_of(_floats(eqn.invars))
            else:
                sources[var] = frozenset([(numbers[var], None)])
                origins.setdefault(numbers[var], []).append(eqn)
    for eqn in tests:
        left, right = (sources_of([var]) for var in eqn.invars)
        values = {value for value, _ in left} & {value for value, _ in right}
        found.once.update(x for value, via in left ^ right if via and value in values for x in origins[value])
        if shared := {source for source in left & right if source[1] is None}:
            copies, waiting = set(), list(eqn.invars)
            while waiting:
                var = waiting.pop()
                if var not in copies and not shared.isdisjoint(sources.get(var, ())) and _copies(makers[var]):
                    copies.add(var)
                    waiting += _floats(makers[var].invars)
            own = frozenset(x for value, _ in shared for x in origins[value])
            found.plain.append(Tie(eqn, own, frozenset(copies)))
    return found


def _floats(atoms: Sequence[Any]) -> list[Var]:
    return [x for x in atoms if isinstance(x, Var) and str(getattr(x.aval, "dtype", "")) in FLOATS]


def _copies(eqn: JaxprEqn) -> bool:
    return cuts.selects(eqn) or eqn.primitive.name in _ALSO_COPY


def _tests(eqns: Sequence[JaxprEqn]) -> list[Any]:
    """Those whose outcome may hang on whether two floats are exactly equal."""
    tests = []
    sharp: set[Var] = set()
    for eqn in reversed(eqns):
        name, floats = eqn.primitive.name, _floats(eqn.invars)
        is_needed_exactly = not sharp.isdisjoint(eqn.outvars)
        if len(floats) == 2 and (name in _COMPARISONS or (name in _GAPS and is_needed_exactly)):
            tests.append(eqn)
        keeps_a_gap = name in _KEEP_A_GAP or kind_of(eqn) in (Kind.VIEW, Kind.GATHER)
        is_sharp = name in _SHARP or (kind_of(eqn) and cuts.is_decisive(eqn))
        if is_sharp or (keeps_a_gap and is_needed_exactly):
            sharp.update(floats)
    return tests


def _numbered(eqns: Sequence[JaxprEqn], is_barrier: Callable[[JaxprEqn], bool]) -> dict[Any, Any]:
    """For each variable, the first with its value. A program may spell out the same value twice."""
    numbers: dict[Any, Any] = {}
    seen: dict[Hashable, JaxprEqn] = {}
    for eqn in eqns:
        same = eqn.replace(invars=rename(eqn.invars, numbers))
        if eqn.primitive.name == "stop_gradient" and isinstance(same.invars[0], Var):
            first = same.invars
        elif is_barrier(eqn):
            first = eqn.outvars
        else:
            # A function with a rule of its own goes by its operands, which at worst finds a needless tie.
            key = key_of(same.replace(params={}) if doubt(eqn) else same), len(eqn.outvars)
            first = seen.setdefault(key, eqn).outvars
        numbers.update(zip(eqn.outvars, first, strict=True))
    return numbers
