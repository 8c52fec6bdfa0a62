"""Gives a sum its own copy of a broadcast factor. On a CPU, XLA writes out one that the sum shares."""

from collections.abc import Iterator
from typing import Any

from jgather._fuse import cost
from jgather._fuse.analysis import axes
from jgather._fuse.analysis.primitives import is_float
from jgather._fuse.analysis.reading import known_maker, stored
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.inlining import is_own_call
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards
from jgather._fuse.values import Values, opaque
from jgather._jaxpr.walking import bind, variables


def broadcasts_in_sums(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    """Such arrays may be most of what is left of a program's memory, once its rows are no longer stored."""
    if setting.site.platform != "cpu" or not any(map(is_own_call, graph.equations())):
        return
    for eqn in backwards(graph):
        product: Any = known_maker(graph, eqn.invars[0]) if eqn.primitive.name == "reduce_sum" else None
        if not product or product.primitive.name != "mul" or not all(map(is_float, product.invars)):
            continue
        (terms,) = product.outvars
        if terms.aval.size > cost.SMALL and graph.is_used_once(terms):
            repeated = [atom for atom in variables(product.invars) if _is_shared(graph, atom, terms)]
            if len(repeated) == 1:
                step = _step(product, repeated[0])
                yield Rewrite((), Cost(), Cost(), [step], "a sum with its own factor", is_needed=True)


def _is_shared(graph: Graph, factor: Any, terms: Any) -> bool:
    source = stored(graph, factor, axes.name(factor.aval.shape)).atom
    is_repeated = 1 < source.aval.size < terms.aval.size
    return is_repeated and not (graph.is_used_once(factor) and graph.is_used_once(source))


def _step(product: Any, factor: Any) -> Step:
    def emit(values: Values) -> Any:
        return bind(product, [opaque(values[x]) if x is factor else values[x] for x in product.invars])

    return Step(list(product.outvars), product.invars, emit)
