"""Finds the arrays that a loop only moves on by a step, as a simulation does its particles.

Such a state is usually donated, or carried by a loop, and XLA would copy a kernel's result into its memory.
"""

from typing import Any

from jgather._fuse.graph import Graph
from jgather._fuse.rules.loops.planning import LoopPlan
from jgather._jaxpr.walking import variables

_DEEPEST = 4


def overwritten(plan: LoopPlan) -> dict[int, int]:
    """For each store of the last pass that may take an operand's memory, that operand's place."""
    graph, operands = plan.region.graph, plan.bodies[-1].operands
    spent = {
        x.var: place
        for place, x in enumerate(operands)
        if x.is_streamed
        and x.var.aval.shape == x.shape(plan.region.count)
        and graph.maker(x.var) is None
        and x.var not in graph.results
        and set(graph.users[x.var]) <= set(plan.schedule.replaced)
        and [other.var for other in operands].count(x.var) == 1
    }
    found = {}
    store: Any
    for number, store in enumerate(plan.schedule.passes[-1].stores):
        starts = [var for var in _terms(graph, store) if var in spent and var.aval == store.aval]
        if store in graph.results and starts:
            found[number] = spent.pop(starts[0])
    return found


def _terms(graph: Graph, var: Any, depth: int = _DEEPEST) -> list[Any]:
    maker = graph.maker(var)
    if maker is None or not depth or maker.primitive.name not in ("add", "sub", "rem"):
        return [var]
    return [term for operand in variables(maker.invars) for term in _terms(graph, operand, depth - 1)]
