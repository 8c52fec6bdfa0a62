"""Finds the edge regions that loops can run, and weighs each choice of edge axes."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jgather._backends.site import Site
from jgather._base.limits import MAX_ROWS
from jgather._fuse import cost
from jgather._fuse.analysis.axes import flat
from jgather._fuse.analysis.edge_regions import EdgeRegion, has_long_ids
from jgather._fuse.analysis.primitives import is_float
from jgather._fuse.analysis.reading import constant
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rules.loops import passes, sinks
from jgather._fuse.rules.loops.addressing import Lookup, axis_of_examples, groups_along
from jgather._fuse.rules.loops.bodies import Body
from jgather._jaxpr.access import is_indexing, values_of, windows_of

_SUMMED_DTYPES = ("float32", "float64", "bfloat16", "int32", "uint32", "int64", "uint64")


class LoopPlan(NamedTuple):
    region: EdgeRegion
    schedule: passes.Schedule
    bodies: list[Body]
    before: Cost
    memory: Cost  # Of what the loops read from and write to memory.

    @property
    def lookups(self) -> list[JaxprEqn]:
        return [eqn for eqn in self.schedule.replaced if self.region.looks_up(eqn)]

    @property
    def lookups_per_edge(self) -> int:
        ids: list[Any] = [eqn.invars[1].aval for eqn in self.lookups]
        return max(math.prod(own.shape[:-1]) for own in ids) // self.region.count

    @property
    def is_mostly_dense(self) -> bool:
        """As a cross entropy is, with one lookup among many numbers. XLA is at its best there."""
        made: list[Any] = [
            var for eqn in self.schedule.replaced for var in eqn.outvars if not self.region.is_sink(eqn)
        ]
        looked_up = sum(values_of(eqn).aval.size for eqn in self.lookups)
        stored: list[Any] = [var for own in self.schedule.passes for var in own.stores]
        return any(var.aval.size > cost.DENSE_PER_LOOKED_UP * looked_up for var in made) or any(
            var.aval.size > cost.STORED_PER_LOOKED_UP * looked_up for var in stored
        )

    @property
    def has_separate_examples(self) -> bool:
        """Whether each group of consecutive edges has its own rows in every table, as under `vmap`."""
        pairs = (pair for body in self.bodies for pair in zip(body.operands, body.groups(), strict=False))
        counts = [groups for operand, groups in pairs if operand.table]
        return min(counts, default=1) > 1

    @property
    def gain(self) -> float:
        return self.before.total - self.memory.total - self.work

    @property
    def locality(self) -> float:
        """What it saves to finish with one example's rows before the next's, less what that order costs."""
        region = self.region
        far = (eqn for eqn in self.lookups if cost.nbytes(eqn.invars[0]) > cost.FAR_TABLE)
        # Examples that are outermost already are often images, whose reads are near each other anyway.
        lookups = (
            Lookup(region, eqn)
            for eqn in far
            if region.is_sink(eqn) or flat(region.dims[eqn][2]) != region.axes
        )
        near = sum(math.prod(x.ids_shape) for x in lookups if groups_along(x.row_dims, region.axes) > 1)
        tables = (x.table for body in self.bodies for x in body.operands if x.table and not x.is_looked_up)
        unordered = sum(table.rows_shape[0] == region.count for table in tables)
        unordered += len(_transposed(region, self.schedule))
        return cost.FAR_ROW * region.count * (near - unordered)

    @property
    def work(self) -> float:
        eqns = [eqn for own in self.schedule.passes for eqn in own.eqns]
        return sum(cost.work(eqn) + cost.CACHED_BYTE * passes.reading(self.region, eqn) for eqn in eqns)


def plans(
    graph: Graph,
    fits: Callable[[EdgeRegion, JaxprEqn], bool],
    is_repeatable: bool,
    byte_cost: float,
    site: Site,
    allows_long_edges: Callable[[EdgeRegion], bool] | None = None,
) -> Iterator[LoopPlan]:
    """For each region, the choice of edge axes that seems to gain the most. Large lookups come first."""
    seeds = [eqn for eqn in graph.equations() if is_indexing(eqn) and not cost.is_small([eqn])]
    tried: set[JaxprEqn] = set()
    for seed in sorted(seeds, key=lambda eqn: -values_of(eqn).aval.size):
        if seed in tried or not graph.is_live(seed):
            continue
        admitted = lambda region, eqn: _can_loop(region, eqn) and fits(region, eqn)  # noqa: E731
        choices = list(_choices_of_edges(seed))
        if is_repeatable and cost.nbytes(seed.invars[0]) > cost.FAR_TABLE:
            choices += _led_by_examples(axis_of_examples(graph, seed), choices)
        regions = [EdgeRegion(graph, seed, along, admitted) for along in choices]
        if allows_long_edges:
            long = (EdgeRegion(graph, seed, along, admitted) for along in _long_choices(seed, choices))
            regions += filter(allows_long_edges, long)
        found = [_plan(region, is_repeatable, byte_cost) for region in regions if region.dims]
        # A mesh probably splits the examples, so there they stay among the edges' axes, however few they are.
        found = [plan for plan in found if site.stand_ins and plan.has_separate_examples] or found
        if best := max(found, key=lambda plan: plan.gain + is_repeatable * plan.locality, default=None):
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


def _long_choices(seed: JaxprEqn, choices: list[list[int]]) -> Iterator[list[int]]:
    """A long edge has all the lookups at one place of the leading axes, such as a point's neighbours."""
    shape = values_of(seed).aval.shape
    for count in range(len(choices[0]) - 1, 0, -1) if choices else ():
        along = choices[0][:count]
        if along not in choices and math.prod(shape[axis] for axis in along) >= cost.FEWEST_LONG_EDGES:
            yield along


def _led_by_examples(axis: int | None, choices: list[list[int]]) -> list[list[int]]:
    return [
        [axis, *(x for x in along if x != axis)]
        for along in choices
        if axis is not None and axis in along[1:]
    ]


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
        is_unclear = has_long_ids(eqn) and not windows_of(eqn).clamps
        has_fill = windows_of(eqn).clamps or is_float(eqn.outvars[0]) or eqn.params["fill_value"] is not None
        return has_fill and not is_unclear and not cost.is_updated_in_place(region.graph, eqn)
    # A loop writes a whole table of sums, where the scatter kernels can update a few rows in place.
    sizes = (values_of(scatter).aval.size for scatter in _with_the_same_sum(region.graph, eqn))
    return any(size * cost.SPARSEST_SINK >= result.size for size in itertools.accumulate(sizes))


def _with_the_same_sum(graph: Graph, scatter: JaxprEqn) -> Iterator[JaxprEqn]:
    """The scatter, and then those whose results are added to its own, as for the other corners of a cell."""
    yield scatter
    total = sinks.final_sum(graph, scatter)
    for eqn in graph.equations():
        if eqn is not scatter and eqn.primitive is scatter.primitive and sinks.final_sum(graph, eqn) == total:
            yield eqn


def _plan(region: EdgeRegion, is_repeatable: bool, byte_cost: float) -> LoopPlan:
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
    before = (
        cost.on_xla(graph, schedule.replaced) + tables + Cost(-cost.spared_by_the_cache(schedule.replaced))
    )
    memory += cost.writing(sum(map(cost.nbytes, _transposed(region, schedule))))
    return LoopPlan(region, schedule, bodies, before, memory + Cost(cost.CALL * len(bodies)))


def _transposed(region: EdgeRegion, schedule: passes.Schedule) -> list[Var]:
    """What the loops store in another order than the program's."""
    return [var for own in schedule.passes for var in own.stores if not region.leads_with_edges(var)]


def _before_a_transpose(graph: Graph, table: Var) -> Any:
    maker = graph.maker(table)
    return maker.invars[0] if maker and maker.primitive.name == "transpose" else table
