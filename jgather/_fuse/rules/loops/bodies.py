"""Turns a pass into a `Loop`: the user's own equations for one edge, with the edges' axes at length 1."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jgather._base.loops import Loop, Scatter
from jgather._fuse import cost
from jgather._fuse.analysis.axes import Dims, among, flat
from jgather._fuse.analysis.edge_regions import EdgeRegion
from jgather._fuse.graph import Graph, jaxpr_of
from jgather._fuse.inlining import Inliner
from jgather._fuse.rules.loops import addressing, sinks
from jgather._fuse.rules.loops.addressing import Lookup, Position, Table, shape_on_an_edge
from jgather._fuse.rules.loops.passes import Pass
from jgather._fuse.values import Values, opaque
from jgather._jaxpr.walking import Atom, bind, context_of, variables

# The parameters that give a length for each axis of the result, and those that do so for the first operand.
_RESULT_SHAPES = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes"}
_OPERAND_SHAPES = {"slice": "limit_indices", "dynamic_slice": "slice_sizes", "gather": "slice_sizes"}


class Operand(NamedTuple):
    """An array in memory, in the form in which a loop takes it."""

    var: Any
    is_streamed: bool = False
    table: Table | None = None
    is_looked_up: bool = False

    def shape(self, count: int) -> tuple[int, ...]:
        if self.is_streamed:
            return count, self.var.aval.size // count
        return self.table.rows_shape if self.table else self.var.aval.shape

    def prepared(self, array: jax.Array, count: int) -> jax.Array:
        return self.table.to_rows(array) if self.table else array.reshape(self.shape(count))


def is_constant(graph: Graph, atom: Atom) -> bool:
    """Whether the program spells out this small array, so that a body can hold it."""
    waiting, budget = variables([atom]), 64
    while waiting and budget:
        var: Any = waiting.pop()
        maker, budget = graph.maker(var), budget - 1
        if maker is None or not cost.is_fusable(maker) or var.aval.size > cost.LARGEST_EDGE_VALUE:
            return False
        waiting += variables(maker.invars)
    return not waiting


def _rounded(half: jax.Array) -> jax.Array:
    if half.dtype == np.float16:  # `reduce_precision` would make zeros of its subnormals.
        return lax.bitcast_convert_type(lax.bitcast_convert_type(half, np.uint16), half.dtype)
    return opaque(half)


class Body:
    def __init__(self, region: EdgeRegion, own: Pass) -> None:
        self._region, self._pass = region, own
        self._known: dict[Var, Any] = {}
        self._arrays: dict[Operand, jax.Array] = {}
        self._position: Any = None
        places = [(eqn, place) for eqn in own.eqns for place in self._in_memory(eqn)]
        operands = dict.fromkeys(self._operand(eqn, place) for eqn, place in places)
        self.operands = sorted(operands, key=lambda operand: not operand.is_streamed)
        self.reductions = [eqn for eqn in own.eqns if region.is_sink(eqn) and not region.looks_up(eqn)]
        groups: dict[Any, list[JaxprEqn]] = defaultdict(list)
        for eqn in own.eqns:
            if region.is_sink(eqn) and region.looks_up(eqn):
                total = sinks.final_sum(region.graph, eqn)
                groups[total, Lookup(region, eqn).table, sinks.REDUCERS[eqn.primitive.name]].append(eqn)
        self.scatters = list(groups.values())
        self.outlets = [
            *(sinks.store(region, var, lambda var=var: self._known[var]) for var in own.stores),  # type: ignore[misc]
            *(sinks.reduction(region, eqn) for eqn in self.reductions),
            *(sinks.scatters(region, eqns) for eqns in self.scatters),
        ]

    def prepared(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """The loop's operands, from the program's arrays."""
        return [x.prepared(array, self._region.count) for x, array in zip(self.operands, arrays, strict=True)]

    def loop(self) -> Loop:
        count = self._region.count
        types = [
            jax.ShapeDtypeStruct(operand.shape(count)[operand.is_streamed :], operand.var.aval.dtype)
            for operand in self.operands
        ]
        with self._pass.eqns[0].ctx.manager:
            program = jax.make_jaxpr(self._on_one_edge)(jax.ShapeDtypeStruct((), np.int32), *types)
        assert not program.consts
        jaxpr = Inliner(keeps_derivatives=False).flatten(program.jaxpr)
        body = jaxpr_of(jaxpr.invars, jaxpr.outvars, Graph(jaxpr.eqns, jaxpr.outvars).equations())
        streamed = sum(operand.is_streamed for operand in self.operands)
        grouped = (
            outlet.sink._replace(groups=groups) if isinstance(outlet.sink, Scatter) else outlet.sink
            for outlet, groups in zip(self.outlets, self.groups()[len(self.operands) :], strict=True)
        )
        return Loop(count, body, streamed, tuple(grouped))

    def groups(self) -> list[int]:
        """For each operand and then each sink, how many groups of consecutive edges have their own rows."""
        region, found = self._region, dict.fromkeys(self.operands, 0)

        def groups_along(dims: Sequence[Any]) -> int:
            return addressing.groups_along(dims, region.axes)

        for eqn in self._pass.eqns:
            for place in self._in_memory(eqn):
                operand = self._operand(eqn, place)
                pairs = zip(region.dims[eqn][place], operand.var.aval.shape, strict=True)
                dims = (
                    Lookup(region, eqn).row_dims if operand.is_looked_up else [x for x, n in pairs if n > 1]
                )
                own = region.count if operand.is_streamed else groups_along(dims)
                found[operand] = math.gcd(found[operand], own)
        kept = (among(region.axes, flat(region.dims[eqn][-1])) for eqn in self.reductions)
        return [
            *found.values(),
            *[region.count] * len(self._pass.stores),
            *(groups_along([axes]) for axes in kept),
            *(math.gcd(*(groups_along(Lookup(region, x).row_dims) for x in eqns)) for eqns in self.scatters),
        ]

    def _in_memory(self, eqn: JaxprEqn) -> list[int]:
        region = self._region
        given = [
            n for n, atom in enumerate(eqn.invars) if region.is_inside(eqn, n) and atom in self._pass.given
        ]
        return given + [n for n in region.outer_places(eqn) if not self._is_spelled_out(eqn, n)]

    def _is_spelled_out(self, eqn: JaxprEqn, place: int) -> bool:
        is_table = place == 0 and self._region.looks_up(eqn)
        is_uniform = not is_table and not any(self._region.dims[eqn][place])
        return is_uniform and is_constant(self._region.graph, eqn.invars[place])

    def _operand(self, eqn: JaxprEqn, place: int) -> Operand:
        var: Any = eqn.invars[place]
        dims = self._region.dims[eqn][place]
        if place == 0 and self._region.looks_up(eqn):
            return Operand(var, table=Lookup(self._region, eqn).table, is_looked_up=True)
        if not any(dims):
            return Operand(var)
        table = addressing.table_by_position(var.aval.shape, dims)
        if flat(dims) == self._region.axes and table.rows_shape[0] == self._region.count:
            return Operand(var, is_streamed=True)
        return Operand(var, table=table)

    def _on_one_edge(self, edge: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        self._position = Position(edge, self._region.axes)
        self._arrays = dict(zip(self.operands, arrays, strict=True))
        for eqn in self._pass.eqns:
            if not self._region.is_sink(eqn):
                with context_of(eqn):
                    for var, result in zip(eqn.outvars, self._results(eqn), strict=True):
                        self._known[var] = _rounded(result) if var in self._pass.rounded else result
        outputs = [
            output for outlet in self.outlets for output in outlet.outputs(self._values, self._position)
        ]
        self._known, self._arrays, self._position = {}, {}, None  # No tracer may outlive its trace.
        return outputs

    def _values(self, eqn: JaxprEqn) -> list[Any]:
        """The operands on one edge. A lookup's table is whole, and a scatter's is absent."""
        in_memory = self._in_memory(eqn)
        found: list[Any] = []
        atom: Atom
        for place, (atom, dims) in enumerate(zip(eqn.invars, self._region.dims[eqn], strict=False)):
            if place in in_memory:
                is_table = place == 0 and self._region.looks_up(eqn)
                operand = self._operand(eqn, place)
                found.append(self._arrays[operand] if is_table else self._read(operand, dims))
            elif self._region.is_inside(eqn, place):
                found.append(self._known[atom])
            else:
                is_start = place == 0 and self._region.looks_up(eqn)
                found.append(None if is_start else Values(self._region.graph, {})[atom])
        return found

    def _read(self, operand: Operand, dims: Dims) -> jax.Array:
        array = self._arrays[operand]
        if operand.table:
            return addressing.read_by_position(array, operand.table, dims, self._position)
        return array.reshape(shape_on_an_edge(operand.var.aval.shape, dims))

    def _results(self, eqn: Any) -> Sequence[jax.Array]:
        name, dims, operands = eqn.primitive.name, self._region.dims[eqn], self._values(eqn)
        result = eqn.outvars[0].aval
        shape = shape_on_an_edge(result.shape, dims[len(operands)])
        if self._region.looks_up(eqn):
            fill = np.asarray(np.nan if eqn.params["fill_value"] is None else eqn.params["fill_value"])
            with np.errstate(all="ignore"):
                fill = fill.astype(result.dtype)
            return [Lookup(self._region, eqn).read(operands[0], operands[1], self._position, fill[()])]
        if name == "iota" and (along := dims[0][eqn.params["dimension"]]):
            return [jnp.broadcast_to(self._position.along(along).astype(result.dtype), shape)]
        resized = {_RESULT_SHAPES[name]: shape} if name in _RESULT_SHAPES else {}
        if key := _OPERAND_SHAPES.get(name):
            resized = {key: shape_on_an_edge(eqn.params[key], dims[0])}
        return bind(eqn.replace(params=eqn.params | resized), operands)
