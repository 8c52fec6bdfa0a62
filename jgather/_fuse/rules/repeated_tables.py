"""Uses one table where a program repeats it for each lookup, as ports of `expand` and `torch.gather` do.

In PyTorch that repetition is free. In JAX its gradient scatters into all the copies, and then sums them.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax

from jgather._base.dtypes import accumulator
from jgather._fuse import cost
from jgather._fuse.analysis import axes
from jgather._fuse.analysis.axes import among, flat, without
from jgather._fuse.analysis.counters import is_repeated_along
from jgather._fuse.analysis.primitives import doubt
from jgather._fuse.analysis.reading import constant, known_maker, stored
from jgather._fuse.analysis.terms import Factor, Place, Product
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards
from jgather._fuse.rules.products import plain
from jgather._fuse.rules.products.matching import why_left
from jgather._fuse.rules.products.reductions import Reduction
from jgather._fuse.values import Values
from jgather._jaxpr.access import access_of, windows_of, with_windows
from jgather._jaxpr.walking import bind


def repeated_tables(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    if setting.why_no_kernels or setting.keeps_bits:
        return
    eqn: Any
    for eqn in backwards(graph):
        find = _FINDERS.get(eqn.primitive.name)
        if find and not doubt(eqn) and eqn.invars[0].aval.size > cost.SMALL and (found := find(graph, eqn)):
            yield found


def _gather_from_copies(graph: Graph, eqn: Any) -> Rewrite | None:
    table, indices = eqn.invars
    old = windows_of(eqn)
    copies = [axis for axis in old.batches if old.table[axis] > 1 and is_repeated_along(graph, table, axis)]
    if not copies:
        return None
    new = old._replace(batches={axis: own for axis, own in old.batches.items() if axis not in copies})
    first = tuple(slice(1 if axis in copies else None) for axis in range(len(old.table)))

    def emit(values: Values) -> Sequence[jax.Array]:
        return bind(with_windows(eqn, new), [values[table][first], values[indices]])

    steps = [Step(eqn.outvars, eqn.invars, emit)]
    return Rewrite([eqn], Cost(), Cost(), steps, "a lookup in one table", is_needed=True, calls_kernels=False)


def _sum_of_copies(graph: Graph, eqn: Any) -> Rewrite | None:
    """For a sum of scatters onto zeros, along some of their batch axes."""
    named = axes.name(eqn.invars[0].aval.shape)
    source = stored(graph, eqn.invars[0], named, lambda move: _only_rearranges(graph, move))
    tables, dims = source.atom, source.dims
    scatters = _scatters_onto_zeros(graph, tables)
    terms = sum(scatter.invars[2].aval.size for scatter in scatters)
    if not scatters or tables.aval.size < cost.COPIED_PER_TERM * terms:
        return None
    summed = flat(named[axis] for axis in eqn.params["axes"])
    batches = set.intersection(*(set(windows_of(scatter).batches) for scatter in scatters))
    copies = {axis for axis in batches if dims[axis] and not without(flat([dims[axis]]), summed)}
    if not copies:
        return None
    left = flat(dim for axis, dim in enumerate(dims) if axis not in copies)

    def emit(values: Values) -> Sequence[jax.Array]:
        total: Any = None
        for scatter in scatters:
            total = _added(total, scatter, copies, values)
        total = axes.arrange(total, left, [among(flat([dim]), left) for dim in named])
        return [total.sum(eqn.params["axes"]).astype(tables.aval.dtype)]

    steps = [Step(eqn.outvars, [x for scatter in scatters for x in scatter.invars[1:]], emit, "sum")]
    return Rewrite(scatters, Cost(), Cost(), steps, "scatter sum into one table", is_needed=True)


def _added(total: jax.Array | None, scatter: Any, copies: Collection[int], values: Values) -> jax.Array:
    """A row now gets the terms of all its copies, which XLA's scatter would let drift."""
    _, indices, updates = scatter.invars
    old, dims = access_of(scatter), axes.name(updates.aval.shape)
    assert old
    shape = tuple(1 if axis in copies else length for axis, length in enumerate(old.shape))
    access = replace(old, shape=shape, shared=tuple(pair for pair in old.shared if pair[0] not in copies))
    target, product = Place.of(access, indices, dims), Product(factors=(Factor(updates, dims),))
    reduction = Reduction("sum", (product,), dims, target.table_dims, target)
    return plain.reduce(product, reduction, total, values, accumulator(updates.aval.dtype))


def _only_rearranges(graph: Graph, move: Any) -> bool:
    """Whether it repeats nothing, and nothing else needs its result."""
    return graph.is_used_once(move.outvars[0]) and move.invars[0].aval.size == move.outvars[0].aval.size


def _scatters_onto_zeros(graph: Graph, total: Any) -> list[Any]:
    """The scatters of whole rows whose sum is the array, if nothing else needs them."""
    found, waiting = [], [total]
    while waiting:
        if constant(graph, atom := waiting.pop()) == 0:
            continue
        maker = known_maker(graph, atom) if graph.is_used_once(atom) else None
        if maker and maker.primitive.name == "add_any":
            waiting += maker.invars
        elif maker and maker.primitive.name == "scatter-add" and not why_left(maker):
            found.append(maker)
            waiting.append(maker.invars[0])
        else:
            return []
    return found


_FINDERS = {"gather": _gather_from_copies, "reduce_sum": _sum_of_copies}
