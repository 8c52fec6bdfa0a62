"""How a pass's results leave its loop, and become the arrays of the program again."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jgather._base import loops
from jgather._base.dtypes import accumulator, widened
from jgather._fuse import cost
from jgather._fuse.analysis.axes import Axes, Dims, flat, size
from jgather._fuse.analysis.edge_regions import EdgeRegion
from jgather._fuse.graph import Graph
from jgather._fuse.rules.loops.addressing import Lookup, Position, shape_on_an_edge
from jgather._jaxpr.walking import bind

REDUCERS: dict[str, loops.Reducer] = {
    **dict.fromkeys(("scatter-add", "scatter-sub", "reduce_sum", "dot_general"), "sum"),
    **dict.fromkeys(("scatter-max", "reduce_max", "reduce_or"), "max"),
    **dict.fromkeys(("scatter-min", "reduce_min", "reduce_and"), "min"),
}

Operands = Callable[[JaxprEqn], list[Any]]  # An equation's operands on one edge.


class Outlet(NamedTuple):
    sink: loops.Sink
    outputs: Callable[[Operands, Position], Sequence[jax.Array]]  # The body's, for this sink.
    finish: Callable[[jax.Array], jax.Array]  # From the loop's result to the program's.
    bytes: int


def _in_place_of(array: jax.Array, leading: Axes, shape: Sequence[int], dims: Dims) -> jax.Array:
    """From `[*leading, *what is not an edge axis]`, to the shape that has those axes as `dims` says."""
    inner = [length for length, dim in zip(shape, dims, strict=True) if not dim]
    others = iter(range(len(leading), len(leading) + len(inner)))
    order = [n for dim in dims for n in ([leading.index(a) for a in flat([dim])] if dim else [next(others)])]
    return array.reshape([*(axis.size for axis in leading), *inner]).transpose(order).reshape(shape)


def store(region: EdgeRegion, var: Any, value: Callable[[], jax.Array]) -> Outlet:
    def finish(array: jax.Array) -> jax.Array:
        return _in_place_of(array, region.axes, var.aval.shape, region.result_dims(var))

    return Outlet(loops.Store(), lambda *_: [value()], finish, cost.nbytes(var))


def reduction(region: EdgeRegion, eqn: Any) -> Outlet:
    """The equation itself reduces what lies within an edge, and the sink does the rest."""
    result, dims, reducer = eqn.outvars[0].aval, region.dims[eqn][-1], REDUCERS[eqn.primitive.name]
    kept = tuple(axis for axis in region.axes if axis in flat(dims))

    def term(operands: Operands) -> jax.Array:
        wide = (
            {"preferred_element_type": accumulator(result.dtype)}
            if eqn.primitive.name == "dot_general"
            else {}
        )
        (value,) = bind(eqn.replace(params=eqn.params | wide), list(map(widened, operands(eqn))))
        return value.astype(np.int32) if value.dtype == np.bool_ else value

    def finish(array: jax.Array) -> jax.Array:
        return _in_place_of(array, kept, result.shape, dims).astype(result.dtype)

    def by_position(operands: Operands, position: Position) -> list[jax.Array]:
        return [position.along(kept).reshape(1), term(operands).reshape(1, -1)]

    nbytes = cost.nbytes(eqn.outvars[0])
    if kept:
        return Outlet(
            loops.Scatter(size(kept), reducer, kept == region.axes[: len(kept)]), by_position, finish, nbytes
        )
    # Edge programs have no contraction with a batch, and hold no product so large.
    if eqn.primitive.name == "dot_general" and (
        not eqn.params["dimension_numbers"][1][0] or result.size > cost.LARGEST_EDGE_PRODUCT
    ):
        sizes = [size_on_an_edge(atom, own) for atom, own in zip(eqn.invars, region.dims[eqn], strict=False)]
        if result.size > sum(sizes):
            sink = loops.Contraction(eqn.params["precision"])
            return Outlet(sink, lambda operands, _: _factors(eqn, operands(eqn)), finish, nbytes)
    return Outlet(loops.Total(reducer), lambda operands, _: [term(operands)], finish, nbytes)


def size_on_an_edge(atom: Any, dims: Dims) -> int:
    return int(np.prod(shape_on_an_edge(atom.aval.shape, dims)))


def _factors(dot: Any, operands: list[jax.Array]) -> list[jax.Array]:
    dtype = accumulator(dot.outvars[0].aval.dtype)
    found = []
    for array, contracted, batch in zip(operands, *dot.params["dimension_numbers"], strict=True):
        leading = [math.prod(array.shape[axis] for axis in own) for own in (batch, contracted) if own]
        moved = jnp.moveaxis(array, (*batch, *contracted), range(len(batch) + len(contracted)))
        found.append(moved.reshape(*leading, -1).astype(dtype))
    return found


def scatters(region: EdgeRegion, eqns: Sequence[Any]) -> Outlet:
    """Of scatters into tables with one layout, whose results are only added together."""
    lookups = [Lookup(region, eqn) for eqn in eqns]
    table = lookups[0].table

    def outputs(operands: Operands, position: Position) -> list[jax.Array]:
        parts = []
        for eqn, lookup in zip(eqns, lookups, strict=True):
            _, indices, values = operands(eqn)
            parts.append(
                lookup.written(indices, -values if eqn.primitive.name == "scatter-sub" else values, position)
            )
        return [jnp.concatenate(own) for own in zip(*parts, strict=True)]

    sink = loops.Scatter(table.rows_shape[0], REDUCERS[eqns[0].primitive.name])
    return Outlet(
        sink,
        outputs,
        lambda rows: widened(table.from_rows(rows)),
        cost.nbytes(eqns[0].outvars[0]) * (1 + table.is_copied),
    )


def final_sum(graph: Graph, scatter: JaxprEqn) -> tuple[Var, tuple[int, ...]]:
    """The last array that this scatter's result is only added into, and how it is transposed on the way."""
    var: Any = scatter.outvars[0]
    order = tuple(range(var.aval.ndim))
    while REDUCERS[scatter.primitive.name] == "sum" and graph.is_used_once(var):
        user: Any = graph.users[var][0]
        name = user.primitive.name
        is_start = name in ("scatter-add", "scatter-sub") and user.invars[0] is var
        is_added = name in ("add", "add_any") and user.outvars[0].aval.shape == var.aval.shape
        if name == "transpose":
            order = tuple(order[axis] for axis in user.params["permutation"])
        elif not (is_start or is_added):
            break
        var = user.outvars[0]
    return var, order
