"""Runs an edge region on XLA, a tile of edges at a time."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from jgather._backends.cpu.calling import usable_cores
from jgather._base.loops import Loop
from jgather._fuse import cost
from jgather._fuse.analysis.edge_regions import EdgeRegion
from jgather._fuse.analysis.primitives import Kind, kind_of
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Refusal, Rewrite, Setting
from jgather._fuse.rules.loops import passes, tiling
from jgather._fuse.rules.loops.edge_programs import suits_a_program
from jgather._fuse.rules.loops.emitting import Run, steps_of, stores_of
from jgather._fuse.rules.loops.planning import LoopPlan, plans
from jgather._fuse.rules.loops.sharing import shared, why_not_shared
from jgather._fuse.rules.loops.sinks import size_on_an_edge
from jgather._jaxpr.access import values_of


def tiles(graph: Graph, setting: Setting) -> Iterator[Rewrite | Refusal]:
    """For regions that an edge program could not hold. Accelerators get them only if `memory` asks."""
    for plan in _plans(graph, setting) if setting.memory or setting.site.platform == "cpu" else ():
        unsuited = [eqn for eqn in plan.region.dims if not suits_a_program(plan.region, eqn)]
        is_mostly_unsuited = sum(map(cost.work, unsuited)) >= cost.TILED_SHARE * plan.before.time
        if plan.is_mostly_dense and setting.memory is None:
            continue
        if setting.why_no_kernels or is_mostly_unsuited or (unsuited and setting.memory):
            reason = why_not_shared(plan.region, setting.site)
            yield Refusal(plan.lookups, reason) if reason else _rewrite(plan, setting)


def tiles_for_a_bound(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    """For regions that are still above `memory`, since an edge program would not have been faster."""
    for plan in _plans(graph, setting) if setting.memory and not setting.why_no_kernels else ():
        if not why_not_shared(plan.region, setting.site) and (found := _rewrite(plan, setting)).is_needed:
            yield found


def _plans(graph: Graph, setting: Setting) -> Iterable[LoopPlan]:
    if setting.keeps_bits or setting.site.on_a_shard.partitioned:
        return ()
    byte_cost = cost.SAVED_BYTE if setting.memory is None else cost.BOUNDED_BYTE
    allows_long_edges = _suits_long_edges if setting.memory is None else lambda _: True
    return plans(graph, _fits_a_tile, False, byte_cost, setting.site, allows_long_edges)


def _suits_long_edges(region: EdgeRegion) -> bool:
    """Not if its arithmetic has other axes outermost, as attention with a looked-up bias has its heads.

    Each tile would transpose those arrays, which XLA may not even store in the plain program.
    """
    looked_up = (values_of(eqn).aval.size for eqn in region.dims if region.looks_up(eqn))
    arithmetic = (x for x in region.dims if kind_of(x) in (Kind.CHEAP, Kind.COSTLY) and not region.is_sink(x))
    return max(looked_up, default=0) <= cost.LONGEST_EDGE * region.count and all(
        region.leads_with_edges(var) for eqn in arithmetic for var in eqn.outvars
    )


def _fits_a_tile(region: EdgeRegion, eqn: Any) -> bool:
    """Not if each edge would need its own copy of a matrix that several share, or that several sum into."""
    if kind_of(eqn) != Kind.PRODUCT:
        return True
    arrays = region.arrays_of(eqn)
    sizes = [(size_on_an_edge(atom, dims), region.is_full(dims)) for atom, dims in arrays if any(dims)]
    _, largest_is_the_edges_own = max(sizes)
    return largest_is_the_edges_own


def _rewrite(plan: LoopPlan, setting: Setting) -> Rewrite:
    region = plan.region
    inner = [[eqn for eqn in own.eqns if not region.is_sink(eqn)] for own in plan.schedule.passes]
    costs = [cost.on_xla(region.graph, eqns, cost.CACHED_BYTE) for eqns in inner]
    held = max(own.bytes for own in costs)
    widest = max((cost.nbytes(var) for eqns in inner for eqn in eqns for var in eqn.outvars), default=held)
    common = [_bytes_for_every_tile(region, own.eqns) for own in plan.schedule.passes]
    # With one length for all passes, XLA compiles their equal parts once.
    turns = _turns(plan, held, widest, max(common), setting)
    sums = sum(cost.work(eqn) for eqn in region.dims if region.is_sink(eqn))
    after = plan.memory + Cost(sum(own.time + cost.CALL * turns for own in costs) + sums)
    after += Cost(cost.COMMON_BYTE * sum(common) * (turns - 1))
    stored = passes.stored_bytes(plan.schedule.passes)
    after += Cost(bytes=held // turns, on_huge_pages=0 if setting.why_no_kernels else stored)
    is_needed = setting.memory is not None and max(setting.memory, after.bytes) < plan.before.bytes
    has_kernels = not setting.why_no_kernels
    prepare = functools.partial(_prepared, math.ceil(region.count / turns), has_kernels)
    runs = [
        shared(body, functools.partial(_tiled, body.loop, turns, has_kernels), prepare, setting.site)
        for body in plan.bodies
    ]
    steps, stores = steps_of(plan, runs), stores_of(plan, lambda _: None)
    return Rewrite(
        plan.lookups, plan.before, after, steps, "tiles", is_needed, stores=stores, calls_kernels=False
    )


def _bytes_for_every_tile(region: EdgeRegion, eqns: Iterable[Any]) -> int:
    """Of the weights of products, and of their gradients."""
    products = (eqn for eqn in eqns if kind_of(eqn) == Kind.PRODUCT)
    return sum(cost.nbytes(atom) for eqn in products for atom, dims in region.arrays_of(eqn) if not any(dims))


def _turns(plan: LoopPlan, held: int, widest: int, common: int, setting: Setting) -> int:
    """How many tiles there are, if all the edges hold `held` bytes, and `widest` in one array."""
    count, tile_bytes = plan.region.count, max(cost.TILE_BYTES, cost.TILE_PER_COMMON_BYTE * common)
    for_memory = math.ceil(held / (setting.memory or math.inf))
    for_cache = math.ceil(held / tile_bytes) if setting.site.platform == "cpu" else 1
    for_threads = widest // (cost.BYTES_PER_THREAD * max(usable_cores(), 2))
    most = min(math.ceil(count * plan.lookups_per_edge / cost.SHORTEST_TILE), count)
    turns = max(min(max(for_memory, min(for_cache, for_threads)), most), 1)
    # Tiles that divide the edges evenly need no mask.
    return next((n for n in range(turns, max(for_memory - 1, turns * 2 // 3), -1) if count % n == 0), turns)


def _prepared(length: int, has_kernels: bool, part: Loop) -> Run:
    """For one device's share of the edges, in tiles that are no longer than on one device."""
    return functools.partial(_tiled, lambda: part, math.ceil(part.count / length), has_kernels)


def _tiled(
    loop: Callable[[], Loop], turns: int, has_kernels: bool, operands: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    return tiling.run(loop(), operands, turns, has_kernels)
