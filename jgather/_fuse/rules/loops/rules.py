"""The two ways to run a loop: as an edge program on the CPU kernel, and a tile of edges at a time on XLA."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jgather._backends.cpu import programs
from jgather._base.dtypes import accumulator
from jgather._base.limits import MAX_ROWS
from jgather._base.loops import Loop
from jgather._fuse import cost
from jgather._fuse.analysis.edge_regions import EdgeRegion
from jgather._fuse.analysis.primitives import Kind, is_float, kind_of
from jgather._fuse.analysis.reading import constant
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Refusal, Rewrite, Setting, Step
from jgather._fuse.rules.loops import passes, sinks, tiling
from jgather._fuse.rules.loops.bodies import Body, is_constant
from jgather._fuse.values import Values
from jgather._jaxpr.access import is_indexing, values_of, windows_of

Found = Iterator[Rewrite | Refusal]
Run = Callable[[Sequence[jax.Array]], Sequence[jax.Array]]

_COMBINE = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}
_SUMMED_DTYPES = ("float32", "float64", "bfloat16", "int32")


class _Plan(NamedTuple):
    region: EdgeRegion
    schedule: passes.Schedule
    bodies: list[Body]
    before: Cost
    memory: Cost  # Of what the loops read from and write to memory.

    @property
    def lookups(self) -> list[JaxprEqn]:
        return [eqn for eqn in self.schedule.replaced if self.region.looks_up(eqn)]

    @property
    def is_mostly_dense(self) -> bool:
        """As a cross entropy is, with one lookup among many numbers. XLA is at its best there."""
        made: list[Any] = [
            var for eqn in self.schedule.replaced for var in eqn.outvars if not self.region.is_sink(eqn)
        ]
        looked_up = sum(values_of(eqn).aval.size for eqn in self.lookups)
        return any(var.aval.size > cost.DENSE_PER_LOOKED_UP * looked_up for var in made)

    @property
    def work(self) -> float:
        eqns = [eqn for own in self.schedule.passes for eqn in own.eqns]
        return sum(cost.work(eqn) + cost.CACHED_BYTE * passes.reading(self.region, eqn) for eqn in eqns)


def edge_programs(graph: Graph, setting: Setting) -> Found:
    if setting.why_no_kernels or setting.keeps_bits:
        return
    for plan in _plans(graph, _fits_a_program, is_repeatable=True, byte_cost=cost.SAVED_BYTE):
        if plan.is_mostly_dense:
            yield Refusal(plan.lookups, "the work around it is mostly dense, which XLA runs well")
            continue
        # Compiling takes time, so a rough estimate comes first.
        if reason := cost.gains(plan.before, plan.memory + Cost(plan.work / cost.MARGIN)):
            yield Refusal(plan.lookups, f"as an edge program, {reason}")
            continue
        compiled: list[Any] = [programs.compile_loop(body.loop()) for body in plan.bodies]
        if reason := next((program for program in compiled if isinstance(program, str)), None):
            yield Refusal(plan.lookups, f"it cannot be an edge program: {reason}")
            continue
        time = (
            sum(program.nanoseconds_per_edge for program in compiled) * plan.region.count * cost.PROGRAM_TIME
        )
        runs = [functools.partial(programs.run, program) for program in compiled]
        listings = functools.partial(_listings, compiled)
        after = plan.memory + Cost(time, max(program.scratch_bytes for program in compiled))
        steps, stores = _steps(plan, runs), _stores(plan, _why_not_in_a_program)
        yield Rewrite(
            plan.lookups, plan.before, after, steps, "edge program", listings=listings, stores=stores
        )


def _listings(compiled: list[Any]) -> list[str]:
    return [program.listing() for program in compiled]


def tiles(graph: Graph, setting: Setting) -> Found:
    """For regions that an edge program could not hold. Accelerators get them only if `memory` asks."""
    if setting.keeps_bits or (setting.memory is None and setting.platform != "cpu") or setting.is_partitioned:
        return
    byte_cost = cost.SAVED_BYTE if setting.memory is None else cost.BOUNDED_BYTE
    for plan in _plans(graph, lambda *_: True, is_repeatable=False, byte_cost=byte_cost):
        region, graph = plan.region, plan.region.graph
        unsuited = [eqn for eqn in region.dims if not _suits_a_program(region, eqn)]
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
        steps, stores = _steps(plan, runs), _stores(plan, lambda _: None)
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


def _plans(
    graph: Graph, fits: Callable[[EdgeRegion, JaxprEqn], bool], is_repeatable: bool, byte_cost: float
) -> Iterator[_Plan]:
    """For each region, the choice of edge axes that seems to gain the most. Large lookups come first."""
    seeds = [eqn for eqn in graph.equations() if is_indexing(eqn) and not cost.is_small([eqn])]
    tried: set[JaxprEqn] = set()
    for seed in sorted(seeds, key=lambda eqn: -values_of(eqn).aval.size):
        if seed in tried or not graph.is_live(seed):
            continue
        admitted = lambda region, eqn: _can_loop(region, eqn) and fits(region, eqn)  # noqa: E731
        regions = [EdgeRegion(graph, seed, along, admitted) for along in _choices_of_edges(seed)]
        plans = [_plan(region, is_repeatable, byte_cost) for region in regions if region.dims]
        if best := max(
            plans, key=lambda plan: plan.before.total - plan.memory.total - plan.work, default=None
        ):
            tried.update(eqn for eqn in best.region.dims if best.region.looks_up(eqn))
            if best.lookups:
                yield best


def _choices_of_edges(seed: JaxprEqn) -> Iterator[list[int]]:
    """All the axes along which the indices vary, and then fewer: the corners of a cell may be one edge."""
    windows = windows_of(seed)
    along = [axis for axis in windows.lookups if windows.values[axis] > 1]
    while along and math.prod(windows.values[axis] for axis in along) >= cost.FEWEST_EDGES:
        yield along
        short = [axis for axis in along if windows.values[axis] <= cost.LONGEST_INNER_AXIS]
        along = [axis for axis in along if axis != short[-1]] if short else []


def _can_loop(region: EdgeRegion, eqn: Any) -> bool:
    if max(atom.aval.size for atom in (*eqn.invars, *eqn.outvars)) > MAX_ROWS:
        return False
    result = eqn.outvars[0].aval
    if region.is_sink(eqn):
        is_a_test = eqn.primitive.name in ("reduce_and", "reduce_or") and result.dtype == np.bool_
        is_a_number = result.dtype.name in _SUMMED_DTYPES and eqn.primitive.name not in (
            "reduce_and",
            "reduce_or",
        )
        if eqn.primitive.name not in sinks.REDUCERS or not (is_a_test or is_a_number):
            return False
    if not region.looks_up(eqn):
        return True
    if eqn.primitive.name == "gather":
        # Whether a 64-bit id is cut to 32 bits before it is tested depends on the release of JAX.
        is_unclear = eqn.invars[1].aval.dtype.itemsize == 8 and not windows_of(eqn).clamps
        has_fill = windows_of(eqn).clamps or is_float(eqn.outvars[0]) or eqn.params["fill_value"] is not None
        return has_fill and not is_unclear and not cost.is_updated_in_place(region.graph, eqn)
    # A loop writes a whole table of sums, where the scatter kernels can update a few rows in place.
    return values_of(eqn).aval.size * cost.SPARSEST_SINK >= result.size


def _why_not_in_a_program(eqn: JaxprEqn) -> str | None:
    return programs.why_unsupported(eqn) if kind_of(eqn) else None


def _fits_a_program(region: EdgeRegion, eqn: Any) -> bool:
    arrays = zip((*eqn.invars, *eqn.outvars), region.dims[eqn], strict=True)
    largest = max(sinks.size_on_an_edge(atom, dims) for atom, dims in arrays if region.is_full(dims))
    return largest <= cost.LARGEST_EDGE_VALUE and _suits_a_program(region, eqn)


def _suits_a_program(region: EdgeRegion, eqn: Any) -> bool:
    if kind_of(eqn) == Kind.PRODUCT and cost.multiply_adds(eqn) > cost.LARGEST_EDGE_PRODUCT * region.count:
        return False
    # Within an edge, values are registers, so the places that are read must be known.
    is_within = is_indexing(eqn) and not region.looks_up(eqn)
    first = {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(eqn.primitive.name, len(eqn.invars))
    places = eqn.invars[1:2] if is_within else eqn.invars[first:]
    return all(is_constant(region.graph, atom) for atom in places) and not programs.why_unsupported(eqn)


def _plan(region: EdgeRegion, is_repeatable: bool, byte_cost: float) -> _Plan:
    graph, schedule = region.graph, passes.schedule(region, is_repeatable, byte_cost)
    bodies = [Body(region, own) for own in schedule.passes]
    operands = dict.fromkeys(operand for body in bodies for operand in body.operands)
    stored = {var for own in schedule.passes for var in own.stores}
    read = (
        _before_a_transpose(graph, x.var) if x.is_looked_up else x.var
        for x in operands
        if x.var not in stored
    )
    memory = cost.forcing(graph, read)
    memory += cost.writing(sum(cost.nbytes(x.var) for x in operands if x.table and x.table.is_copied))
    memory += cost.writing(sum(outlet.bytes for body in bodies for outlet in body.outlets))
    # XLA too writes a table for each scatter that starts afresh.
    firsts = [eqns[0] for body in bodies for eqns in body.scatters]
    tables = cost.writing(
        sum(cost.nbytes(x.outvars[0]) for x in firsts if constant(graph, x.invars[0]) is not None)
    )
    before = cost.on_xla(graph, schedule.replaced) + tables
    return _Plan(region, schedule, bodies, before, memory + Cost(cost.CALL * len(bodies)))


def _before_a_transpose(graph: Graph, table: Var) -> Any:
    maker = graph.maker(table)
    return maker.invars[0] if maker and maker.primitive.name == "transpose" else table


def _stores(plan: _Plan, why_apart: Callable[[JaxprEqn], str | None]) -> list[Any]:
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


def _steps(plan: _Plan, runs: Sequence[Run]) -> list[Step]:
    # What only later passes read gets a variable of its own, since XLA may still compute the original.
    stores = [var for own in plan.schedule.passes for var in own.stores]
    stored = {var: var if var in plan.schedule.exported else Var(var.aval) for var in stores}
    steps = []
    for own, body, run in zip(plan.schedule.passes, plan.bodies, runs, strict=True):
        tables: list[Any] = [eqns[0].outvars[0].aval for eqns in body.scatters]
        sums = [Var(table.update(dtype=accumulator(table.dtype))) for table in tables]
        results = [*(stored[var] for var in own.stores), *(eqn.outvars[0] for eqn in body.reductions), *sums]
        inputs = [stored[x.var] if x.var in own.given else x.var for x in body.operands]
        steps.append(
            Step(results, inputs, functools.partial(_looped, plan.region.count, body, inputs, run), "loop")
        )
        for eqns, total in zip(body.scatters, sums, strict=True):
            # The last of a group gets the sums of all, since the others may be its start.
            steps += [_onto_start(plan.region.graph, eqn, total if eqn is eqns[-1] else None) for eqn in eqns]
    return steps


def _looped(count: int, body: Body, inputs: list[Var], run: Run, values: Values) -> list[jax.Array]:
    arrays = [
        operand.prepared(values[var], count) for operand, var in zip(body.operands, inputs, strict=True)
    ]
    return [outlet.finish(result) for outlet, result in zip(body.outlets, run(arrays), strict=True)]


def _onto_start(graph: Graph, scatter: Any, sums: Any) -> Step:
    start, reducer = scatter.invars[0], sinks.REDUCERS[scatter.primitive.name]
    is_neutral = constant(graph, start) == {"sum": 0, "max": -np.inf, "min": np.inf}[reducer]

    # A cast of the result gets the sums before they are rounded, as a table's gradient should.
    users = graph.users[scatter.outvars[0]] if sums else []
    casts: list[Any] = [user.outvars[0] for user in users if user.primitive.name == "convert_element_type"]
    results = [*scatter.outvars, *(var for var in casts if sums and var.aval.dtype == sums.aval.dtype)]

    def emit(values: Values) -> list[jax.Array]:
        total = values[start if sums is None else sums]
        if sums is not None and not is_neutral:
            total = _COMBINE[reducer](values[start].astype(total.dtype), total)
        return [total.astype(var.aval.dtype) for var in results]

    return Step(results, [start, *([sums] if sums else [])], emit)
