"""Uses one table where a program repeats it for each lookup, as ports of `expand` and `torch.gather` do.

In PyTorch that repetition is free. In JAX its gradient scatters into all the copies, and then sums them.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jgather._fuse import cost
from jgather._fuse.analysis import axes
from jgather._fuse.analysis.counters import is_repeated_along
from jgather._fuse.analysis.primitives import doubt
from jgather._fuse.analysis.reading import before_move, constant, known_maker
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards
from jgather._fuse.values import Values
from jgather._jaxpr.access import windows_of, with_windows
from jgather._jaxpr.walking import bind


def repeated_tables(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    for eqn in backwards(graph):
        find = _STEPS.get(eqn.primitive.name)
        if setting.why_no_kernels or setting.keeps_bits or find is None or doubt(eqn):
            continue
        if eqn.invars[0].aval.size > cost.SMALL and (step := find(graph, eqn)):  # type: ignore[attr-defined]
            yield Rewrite((), Cost(), Cost(), [step], "one table", is_needed=True)


def _with_one_table(eqn: Any, copies: Collection[int]) -> Any:
    """The lookup, for a table that has length 1 on these batch axes."""
    old = windows_of(eqn)
    batches = {axis: own for axis, own in old.batches.items() if axis not in copies}
    return with_windows(eqn, old._replace(batches=batches))


def _gather(graph: Graph, eqn: Any) -> Step | None:
    table, indices = eqn.invars
    shape = table.aval.shape
    copies = [x for x in windows_of(eqn).batches if shape[x] > 1 and is_repeated_along(graph, table, x)]
    first = tuple(slice(1 if axis in copies else None) for axis in range(len(shape)))

    def emit(values: Values) -> Sequence[jax.Array]:
        return bind(_with_one_table(eqn, copies), [values[table][first], values[indices]])

    return Step(eqn.outvars, eqn.invars, emit) if copies else None


def _sum(graph: Graph, eqn: Any) -> Step | None:
    """Of scatters onto zeros, along some of their batch axes."""
    total, named = eqn.invars[0], axes.name(eqn.invars[0].aval.shape)
    dims = named
    while (maker := known_maker(graph, total)) and graph.is_used_once(total):
        if (moved := before_move(maker, dims)) is None or maker.invars[0].aval.size != total.aval.size:  # type: ignore[attr-defined]
            break
        total, dims = maker.invars[0], moved
    scatters, summed = (
        _scatters_onto_zeros(graph, total),
        axes.flat(named[axis] for axis in eqn.params["axes"]),
    )
    copies = [
        axis
        for axis, dim in enumerate(dims)
        if dim
        and not axes.without(axes.flat([dim]), summed)
        and all(axis in windows_of(x).batches for x in scatters)
    ]
    if not scatters or not copies:
        return None
    left = [() if axis in copies else dim for axis, dim in enumerate(dims)]

    def emit(values: Values) -> list[jax.Array]:
        def add(table: jax.Array, scatter: Any) -> jax.Array:
            return bind(_with_one_table(scatter, copies), [table, *(values[x] for x in scatter.invars[1:])])[
                0
            ]

        table = functools.reduce(add, scatters, jnp.zeros(axes.shape_of(tuple(left)), total.aval.dtype))
        own = axes.flat(left)
        table = axes.arrange(table, own, [axes.among(axes.flat([dim]), own) for dim in named])
        return list(bind(eqn, [table]))

    return Step(eqn.outvars, [x for scatter in scatters for x in scatter.invars[1:]], emit)


def _scatters_onto_zeros(graph: Graph, total: Any) -> list[Any]:
    """Those whose sum is the array, if nothing else needs them."""
    found, waiting = [], [total]
    while waiting:
        atom = waiting.pop()
        if constant(graph, atom) == 0:
            continue
        maker = known_maker(graph, atom)
        name = maker.primitive.name if maker and graph.is_used_once(atom) else None
        if maker is None or name not in ("scatter-add", "add_any"):
            return []
        found += [maker] if name == "scatter-add" else []
        waiting += maker.invars[: 1 if name == "scatter-add" else 2]
    return found


_STEPS = {"gather": _gather, "reduce_sum": _sum}
