"""The steps that put a plan's loops in the place of its equations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jgather._base.dtypes import accumulator
from jgather._base.loops import COMBINE
from jgather._fuse.analysis.primitives import kind_of
from jgather._fuse.analysis.reading import constant
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Step
from jgather._fuse.rules.common import IDENTITY
from jgather._fuse.rules.loops import sinks
from jgather._fuse.rules.loops.bodies import Body
from jgather._fuse.rules.loops.planning import LoopPlan
from jgather._fuse.values import Values

Run = Callable[[Sequence[jax.Array]], Sequence[jax.Array]]


def steps_of(plan: LoopPlan, runs: Sequence[Run]) -> list[Step]:
    # What only later passes read gets a variable of its own, since XLA may still compute the original.
    stores = [var for own in plan.schedule.passes for var in own.stores]
    stored = {var: var if var in plan.schedule.exported else Var(var.aval) for var in stores}
    steps = []
    for own, body, run in zip(plan.schedule.passes, plan.bodies, runs, strict=True):
        tables: list[Any] = [eqns[0].outvars[0].aval for eqns in body.scatters]
        sums = [Var(table.update(dtype=accumulator(table.dtype))) for table in tables]
        results = [*(stored[var] for var in own.stores), *(eqn.outvars[0] for eqn in body.reductions), *sums]
        inputs = [stored[x.var] if x.var in own.given else x.var for x in body.operands]
        steps.append(Step(results, inputs, functools.partial(_looped, body, inputs, run), "loop"))
        for eqns, total in zip(body.scatters, sums, strict=True):
            # The last of a group gets the sums of all, since the others may be its start.
            steps += [_onto_start(plan.region.graph, eqn, total if eqn is eqns[-1] else None) for eqn in eqns]
    return steps


def _looped(body: Body, inputs: list[Var], run: Run, values: Values) -> list[jax.Array]:
    results = run([values[var] for var in inputs])
    return [outlet.finish(result) for outlet, result in zip(body.outlets, results, strict=True)]


def _onto_start(graph: Graph, scatter: Any, sums: Any) -> Step:
    start, reducer = scatter.invars[0], sinks.REDUCERS[scatter.primitive.name]
    is_neutral = constant(graph, start) == IDENTITY[reducer]

    # A cast of the result gets the sums before they are rounded, as a table's gradient should.
    users = graph.users[scatter.outvars[0]] if sums else []
    casts: list[Any] = [user.outvars[0] for user in users if user.primitive.name == "convert_element_type"]
    results = [*scatter.outvars, *(var for var in casts if sums and var.aval.dtype == sums.aval.dtype)]

    def emit(values: Values) -> list[jax.Array]:
        total = values[start if sums is None else sums]
        if sums is not None and not is_neutral:
            total = COMBINE[reducer](values[start].astype(total.dtype), total)
        return [total.astype(var.aval.dtype) for var in results]

    return Step(results, [start, *([sums] if sums else [])], emit)


def stores_of(plan: LoopPlan, why_apart: Callable[[JaxprEqn], str | None]) -> list[Any]:
    def reason(var: Var) -> str:
        if var not in plan.schedule.exported:
            return "a later pass over the edges needs it"
        if (user := plan.schedule.exported[var]) is None:
            return "the rest of the program needs it"
        return why_apart(user) or (
            "a kernel reads it" if kind_of(user) is None else f"`{user.primitive.name}` reads it"
        )

    graph = plan.region.graph
    return [(graph.maker(var), var, reason(var)) for own in plan.schedule.passes for var in own.stores]
