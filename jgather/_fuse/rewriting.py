"""The one form of a rewrite, and the driver that weighs, applies and records each."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var
from jax.extend.core.primitives import copy_p

from jgather._backends.site import Site
from jgather._fuse import cost
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph, simplified
from jgather._fuse.inlining import OWN_CALL, Inliner, copy_body
from jgather._fuse.values import Values
from jgather._jaxpr.walking import Atom, descendants, variables
from jgather._primitives.compiling import x64_for


class Setting(NamedTuple):
    """Where a region will run, and what its user asked for."""

    why_no_kernels: str | None
    memory: int | None
    keeps_bits: bool
    site: Site


class Step(NamedTuple):
    """Computes `results` anew. `emit` may ask its values for the `inputs`, and for what follows from them."""

    results: Sequence[Var]
    inputs: Sequence[Atom]
    emit: Callable[[Values], Sequence[jax.Array]]
    call: str = ""  # With a name, it stays one call, which later rules do not look into.


@dataclass(frozen=True)
class Rewrite:
    """What a rule matched, what that costs before and after, how to emit it, and how to describe it."""

    lookups: Sequence[JaxprEqn]  # The gathers and scatters that it takes over.
    before: Cost
    after: Cost
    steps: Sequence[Step]
    became: str
    is_needed: bool = False  # For exactness or for `memory=`, whatever it costs.
    listings: Callable[[], list[str]] | None = None
    stores: Sequence[tuple[JaxprEqn, Var, str]] = ()  # Edges' arrays that it writes: maker, array and reason.
    calls_kernels: bool = True
    # The equations that `before` counts, if it trusts other rewrites to take over their other uses.
    counted: Sequence[JaxprEqn] = ()
    obstacle: str = ""  # What kept it from doing more, which a user should hear if it is turned down.
    regret: Callable[[Graph], bool] | None = None  # Whether it has lost time, given the finished graph.


class Refusal(NamedTuple):
    lookups: Sequence[JaxprEqn]
    reason: str

    @classmethod
    def of(cls, lookups: Sequence[JaxprEqn], became: str, reason: str, obstacle: str = "") -> "Refusal":
        """For a rewrite that was weighed."""
        article = "an " if became.startswith("edge ") else ""
        return cls(lookups, f"as {article}{became}, {reason}{obstacle and f', since {obstacle}'}")


# A rule is given the graph again after each rewrite that it yields has been applied, or turned down.
Rule = Callable[[Graph, Setting], Iterable[Rewrite | Refusal]]
Bet = tuple[Var, str]  # A value by which to know a rewrite that relies on later ones, and what it became.


@dataclass
class Record:
    """The decisions on one region."""

    setting: Setting
    graph: Graph
    made: list[tuple[Rewrite, list[str]]] = field(default_factory=list)  # Each with its calls' names.
    refusals: dict[Any, str] = field(default_factory=dict)  # The first reason, by the lookup's result.
    bets: dict[Bet, Callable[[Graph], bool]] = field(default_factory=dict)  # Each with its regret.


_NUMBERS = itertools.count()
_MOST_TRIES = 3


def backwards(graph: Graph) -> Iterator[JaxprEqn]:
    """Last to first, without those that a rewrite has meanwhile made needless."""
    return filter(graph.is_live, reversed(graph.equations()))


def apply(
    rules: Sequence[Rule], fresh_graph: Callable[[], Graph], setting: Setting, numbered: bool = False
) -> Record:
    """Calls are `numbered` only for a report, so that a program is otherwise always lowered to one text.

    A rewrite may gain only if later ones follow it up, as when looked-up rows lose their other uses too. If
    they do not, the rules are tried again without it.
    """
    lost: set[Bet] = set()
    for _ in range(_MOST_TRIES):
        record = _tried(rules, Record(setting, fresh_graph()), lost, numbered)
        if not (regretted := {bet for bet, regret in record.bets.items() if regret(record.graph)}):
            break
        lost |= regretted
    return record


def _tried(rules: Sequence[Rule], record: Record, lost: Container[Bet], numbered: bool) -> Record:
    for rule in rules:
        count = len(record.made)
        with x64_for(record.graph.types()):
            for found in rule(record.graph, record.setting):
                if isinstance(found, Rewrite) and (reason := _why_not(record, found, lost)):
                    found = Refusal.of(found.lookups, found.became, reason, found.obstacle)
                _enter(record, found, numbered)
        if len(record.made) > count:
            record.graph = simplified(record.graph.equations(), record.graph.outputs, record.graph.slices)
    return record


def _why_not(record: Record, rewrite: Rewrite, lost: Container[Bet]) -> str | None:
    if rewrite.regret:
        if (bet := (rewrite.steps[0].results[0], rewrite.became)) in lost:
            return "no later rewrite would take it"
        record.bets[bet] = rewrite.regret
    if rewrite.is_needed:
        return None
    reason = cost.gains(rewrite.before, rewrite.after)
    # Without kernels more rows stay, and moving a product still spares its other arrays.
    if reason or not rewrite.counted or record.setting.why_no_kernels:
        return reason
    graph, result = record.graph, rewrite.steps[0].results[0]
    own = graph.only_for(result, rewrite.counted)
    shared = [eqn for eqn in rewrite.counted if eqn not in own]
    looked_up = [eqn.outvars[0] for eqn in shared if eqn in rewrite.lookups]
    rows = [*looked_up, *descendants(shared, looked_up)]
    if rows and cost.gains(cost.on_xla(graph, own), rewrite.after):
        if (bet := (rows[0], rewrite.became)) in lost:
            return "it gains nothing, since the rest of the program needs the rows"
        record.bets[bet] = lambda last: any(x in last.users and cost.is_written(last, x) for x in rows)
    return None


def _enter(record: Record, found: Rewrite | Refusal, numbered: bool) -> None:
    if isinstance(found, Refusal):
        for eqn in found.lookups:
            record.refusals.setdefault(eqn.outvars[0], found.reason)
    else:
        # Splicing changes the equations that it replaces.
        kept = replace(found, lookups=[eqn.replace() for eqn in found.lookups])
        record.made.append((kept, _splice(record.graph, found, numbered)))


def _splice(graph: Graph, rewrite: Rewrite, numbered: bool) -> list[str]:
    names = [
        s.call and f"{OWN_CALL}{s.call}{f'_{next(_NUMBERS)}' if numbered else ''}" for s in rewrite.steps
    ]
    model = next(filter(None, (graph.maker(var) for step in rewrite.steps for var in step.results)))
    traced = [_traced(graph, step, name, model) for step, name in zip(rewrite.steps, names, strict=True)]
    graph.redefine([eqn for eqns in traced for eqn in eqns])
    return list(filter(None, names))


def _traced(graph: Graph, step: Step, name: str, model: JaxprEqn) -> list[JaxprEqn]:
    inputs: list[Any] = list(dict.fromkeys(variables(step.inputs)))

    def function(*arrays: jax.Array) -> Sequence[jax.Array]:
        return step.emit(Values(graph, dict(zip(inputs, arrays, strict=True))))

    function.__name__ = function.__qualname__ = name or "rewritten"
    with model.ctx.manager, x64_for(var.aval for var in inputs):
        program = jax.make_jaxpr(jax.jit(function) if name else function)(*(var.aval for var in inputs))
    eqns: list[JaxprEqn] = []
    body = Inliner(keeps_derivatives=False).flatten(program.jaxpr)
    results = copy_body(model.replace(invars=inputs), body, program.consts, eqns)
    var: Any
    for var, result in zip(step.results, results, strict=True):
        assert (var.aval.shape, var.aval.dtype) == (result.aval.shape, result.aval.dtype), (
            var.aval,
            result.aval,
        )
        eqns.append(model.replace([result], [var], copy_p, {}))
    return eqns
