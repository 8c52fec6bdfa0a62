"""Runs an edge region on the CPU kernel that interprets edge programs."""

import functools
from collections.abc import Iterator
from typing import Any

from jax.extend.core import JaxprEqn

from jgather._backends.cpu import programs
from jgather._base.loops import Loop
from jgather._fuse import cost
from jgather._fuse.analysis.edge_regions import EdgeRegion
from jgather._fuse.analysis.primitives import Kind, kind_of
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Refusal, Rewrite, Setting
from jgather._fuse.rules.loops import sinks
from jgather._fuse.rules.loops.bodies import is_constant
from jgather._fuse.rules.loops.emitting import Run, steps_of, stores_of
from jgather._fuse.rules.loops.overwriting import overwritten
from jgather._fuse.rules.loops.planning import LoopPlan, plans
from jgather._fuse.rules.loops.sharing import shared, why_not_shared
from jgather._jaxpr.access import is_indexing

_NAME = "edge program"


def edge_programs(graph: Graph, setting: Setting) -> Iterator[Rewrite | Refusal]:
    if setting.why_no_kernels or setting.keeps_bits:
        return
    # On a mesh XLA may keep one pass and not another, and it rounds in its own way.
    is_repeatable = not setting.site.stand_ins
    for plan in plans(graph, _fits_a_program, is_repeatable, cost.SAVED_BYTE, setting.site):
        if reason := why_not_shared(plan.region, setting.site):
            yield Refusal(plan.lookups, reason)
            continue
        if plan.is_mostly_dense:
            yield Refusal(plan.lookups, "the work around it is mostly dense, which XLA runs well")
            continue
        obstacle = _obstacle(plan)
        # Compiling takes time, so a rough estimate comes first.
        if reason := cost.gains(plan.before, plan.memory + Cost(plan.work / cost.MARGIN)):
            yield Refusal.of(plan.lookups, _NAME, reason, obstacle)
            continue
        compiled: list[Any] = [programs.compile_loop(body.loop()) for body in plan.bodies]
        if reason := next((program for program in compiled if isinstance(program, str)), None):
            yield Refusal(plan.lookups, f"it cannot be an edge program: {reason}")
            continue
        time = sum(cost.edge_program(program.nanoseconds_per_edge, plan.region.count) for program in compiled)
        alone = [functools.partial(programs.run, program) for program in compiled]
        alone[-1] = functools.partial(alone[-1], overwritten=overwritten(plan))
        runs = [shared(*pair, _prepared, setting.site) for pair in zip(plan.bodies, alone, strict=True)]
        listings = functools.partial(_listings, compiled)
        after = plan.memory + Cost(time, max(program.scratch_bytes for program in compiled))
        steps, stores = steps_of(plan, runs), stores_of(plan, _why_not_in_a_program)
        yield Rewrite(
            plan.lookups,
            plan.before,
            after,
            steps,
            _NAME,
            listings=listings,
            stores=stores,
            obstacle=obstacle,
        )


def _prepared(loop: Loop) -> Run | None:
    program = programs.compile_loop(loop)
    return None if isinstance(program, str) else functools.partial(programs.run, program)


def _listings(compiled: list[Any]) -> list[str]:
    return [program.listing() for program in compiled]


def _why_not_in_a_program(eqn: JaxprEqn) -> str | None:
    return programs.why_unsupported(eqn) if kind_of(eqn) else None


def _obstacle(plan: LoopPlan) -> str:
    """Why the region ends at an operation that no program can hold, if it does."""
    streamed = (x.var for body in plan.bodies for x in body.operands if x.is_streamed)
    neighbours = (*plan.schedule.exported.values(), *map(plan.region.graph.maker, streamed))
    return next(filter(None, map(_why_not_in_a_program, filter(None, neighbours))), "")


def _fits_a_program(region: EdgeRegion, eqn: Any) -> bool:
    arrays = region.arrays_of(eqn)
    largest = max(sinks.size_on_an_edge(atom, dims) for atom, dims in arrays if region.is_full(dims))
    return largest <= cost.LARGEST_EDGE_VALUE and suits_a_program(region, eqn)


def suits_a_program(region: EdgeRegion, eqn: Any) -> bool:
    if kind_of(eqn) == Kind.PRODUCT and cost.multiply_adds(eqn) > cost.LARGEST_EDGE_PRODUCT * region.count:
        return False
    # Within an edge, values are registers, so the places that are read must be known, or few.
    is_within = is_indexing(eqn) and not region.looks_up(eqn) and not region.picks_among_few(eqn)
    first = {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(eqn.primitive.name, len(eqn.invars))
    places = eqn.invars[1:2] if is_within else eqn.invars[first:]
    return all(is_constant(region.graph, atom) for atom in places) and not programs.why_unsupported(eqn)
