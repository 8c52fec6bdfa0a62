"""Runs an edge region on XLA, a tile of edges at a time."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax

from jgather._base.loops import Loop
from jgather._fuse import cost
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Refusal, Rewrite, Setting
from jgather._fuse.rules.loops import tiling
from jgather._fuse.rules.loops.edge_programs import suits_a_program
from jgather._fuse.rules.loops.emitting import steps_of, stores_of
from jgather._fuse.rules.loops.planning import plans


def tiles(graph: Graph, setting: Setting) -> Iterator[Rewrite | Refusal]:
    """For regions that an edge program could not hold. Accelerators get them only if `memory` asks."""
    if setting.keeps_bits or (setting.memory is None and setting.platform != "cpu") or setting.is_partitioned:
        return
    byte_cost = cost.SAVED_BYTE if setting.memory is None else cost.BOUNDED_BYTE
    for plan in plans(graph, lambda *_: True, is_repeatable=False, byte_cost=byte_cost):
        region, graph = plan.region, plan.region.graph
        unsuited = [eqn for eqn in region.dims if not suits_a_program(region, eqn)]
        is_mostly_unsuited = sum(map(cost.work, unsuited)) >= cost.TILED_SHARE * plan.before.time
        if plan.is_mostly_dense and setting.memory is None:
            continue
        if not (setting.why_no_kernels or is_mostly_unsuited or (unsuited and setting.memory)):
            continue
        budget = min(setting.memory or math.inf, cost.TILE_BYTES if setting.platform == "cpu" else math.inf)
        after, runs = plan.memory, []
        largest = 0
        for own, body in zip(plan.schedule.passes, plan.bodies, strict=True):
            on_xla = cost.on_xla(
                graph, [eqn for eqn in own.eqns if not region.is_sink(eqn)], cost.CACHED_BYTE
            )
            length = int(max(cost.SHORTEST_TILE, budget * region.count / max(on_xla.bytes, 1)))
            largest = max(largest, on_xla.bytes * min(length, region.count) // region.count)
            sums = sum(cost.work(eqn) for eqn in own.eqns if region.is_sink(eqn))
            turns = cost.CALL * math.ceil(region.count / length)
            after += Cost(on_xla.time + sums + turns)
            runs.append(functools.partial(_tiled, body.loop, length))
        after += Cost(bytes=largest)
        is_needed = setting.memory is not None and max(setting.memory, after.bytes) < plan.before.bytes
        steps, stores = steps_of(plan, runs), stores_of(plan, lambda _: None)
        yield Rewrite(
            plan.lookups,
            plan.before,
            after,
            steps,
            "tiles",
            is_needed,
            stores=stores,
            calls_kernels=False,
        )


def _tiled(loop: Callable[[], Loop], length: int, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    return tiling.run(loop(), operands, length)
