"""Takes whole rows where a program repeats one id for each column, as ports of `torch.gather` do."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jgather._fuse import cost
from jgather._fuse.analysis.counters import components, counted_axes, is_repeated_along
from jgather._fuse.analysis.primitives import doubt
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards
from jgather._fuse.values import Values
from jgather._jaxpr.access import Windows, is_indexing, windows_of, with_windows
from jgather._jaxpr.walking import bind


def repeated_ids(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    for eqn in backwards(graph):
        if setting.why_no_kernels or not is_indexing(eqn) or doubt(eqn) or cost.is_small([eqn]):
            continue
        if widened := _widened(graph, eqn):
            steps, regret = [_step(graph, eqn, widened)], _regret(eqn, widened)
            yield Rewrite(
                [eqn], Cost(), Cost(), steps, "whole rows", is_needed=True, calls_kernels=False, regret=regret
            )


def _regret(old: JaxprEqn, new: Windows) -> Callable[[Graph], bool] | None:
    """XLA may be slower with a window that comes before the indexed axes, so a later rule must take that."""
    if new.pieces == 1:
        return None
    return lambda graph: any(x.primitive is old.primitive and windows_of(x) == new for x in graph.equations())


def _widened(graph: Graph, eqn: Any) -> Windows | None:
    """The same lookup, with windows where its ids do not vary, and batches for other counted axes."""
    old = windows_of(eqn)
    parts = dict(zip(old.components, components(graph, eqn), strict=False))

    def is_repeated(table_axis: int, axis: int) -> bool:
        others = [part for own, part in parts.items() if own != table_axis] or eqn.invars[1:2]
        return all(is_repeated_along(graph, part, old.lookups.index(axis)) for part in others)

    in_step = {x: axis for x, axis in (old.batches | counted_axes(graph, eqn)).items() if x not in old.sliced}
    spanned = {x: axis for x, axis in in_step.items() if old.values[axis] > 1 and is_repeated(x, axis)}
    new = old._replace(
        components=tuple(x for x in old.components if x not in in_step),
        sliced=dict(sorted((old.sliced | spanned).items())),
        batches={x: axis for x, axis in sorted(in_step.items()) if x not in spanned},
        lookups=tuple(axis for axis in old.lookups if axis not in spanned.values()),
    )
    # A window has its axes in the table's order, and a batch axis runs in step with one other.
    is_in_order = list(new.sliced.values()) == sorted(new.sliced.values())
    are_apart = len(set(in_step.values())) == len(in_step)
    return new if spanned and new.components and is_in_order and are_apart else None


def _step(graph: Graph, eqn: Any, new: Windows) -> Step:
    old = windows_of(eqn)
    table, indices, *updates = eqn.invars
    parts = [indices]
    if new.components != old.components:
        parts = [
            x
            for axis, x in zip(old.components, components(graph, eqn), strict=True)
            if axis in new.components
        ]
    first = tuple(slice(None) if axis in new.lookups else 0 for axis in old.lookups)
    shape = [old.values[axis] for axis in new.lookups]

    def emit(values: Values) -> Sequence[jax.Array]:
        ids = jnp.concatenate([values[part][first].reshape(*shape, -1) for part in parts], -1)
        return bind(with_windows(eqn, new), [values[table], ids, *(values[x] for x in updates)])

    return Step(eqn.outvars, [table, *parts, *updates], emit)
