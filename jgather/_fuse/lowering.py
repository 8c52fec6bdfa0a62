"""Lowers a region: through the kernels where they will run and gain, and otherwise as it was written."""

from contextvars import ContextVar
from typing import Any

import jax

from jgather._backends.choice import why_no_edge_kernels
from jgather._backends.site import Site
from jgather._base import ordering
from jgather._fuse.matching import Blend, Read, Total, cover
from jgather._fuse.region import Region, region_p
from jgather._fuse.totals import compute_total
from jgather._fuse.values import Values
from jgather._jaxpr.access import is_indexing
from jgather._jaxpr.walking import Graph, bind, variables
from jgather._primitives.compiling import lower_through, x64_for

SMALL = 2**14  # Elements. So few cost less than the fusion that a kernel would prevent.

# Where `explain` collects why each region was not made faster.
REASONS: ContextVar[dict[Region, str | None] | None] = ContextVar("reasons", default=None)


def _why_not_faster(region: Region, site: Site) -> str | None:
    """Why only exactness is worth a change here, if it is."""
    moved: list[Any] = [
        eqn.outvars[0] if eqn.primitive.name == "gather" else eqn.invars[2]
        for eqn in region.jaxpr.eqns
        if is_indexing(eqn)
    ]
    if reason := why_no_edge_kernels(site):
        return reason
    if all(isinstance(atom.aval.size, int) and atom.aval.size <= SMALL for atom in moved):
        return "it is too small to gain"
    return None


def _run(*operands: jax.Array, region: Region, site: Site) -> jax.Array:
    reason = _why_not_faster(region, site)
    if (noted := REASONS.get()) is not None:
        noted[region] = reason

    def function(*operands: jax.Array) -> jax.Array:
        graph = Graph(region.jaxpr)
        values = Values(graph, dict(zip(region.jaxpr.invars, operands, strict=True)))
        if not reason:
            _await_unused_inputs(region, graph, values)
        for step in cover(graph, for_speed=not reason):
            if isinstance(step, Total):
                values.store(step.root.outvars[0], compute_total(step, values))
            elif isinstance(step, Read):
                values.store(step.root.outvars[0], _read(step, values))
            else:
                values.run(step.root if isinstance(step, Blend) else step)
        return values[region.jaxpr.outvars[0]]

    function.__name__ = function.__qualname__ = region.name  # So that `explain` can find it.
    with x64_for(var.aval for eqn in region.jaxpr.eqns for var in eqn.outvars):
        return jax.jit(function)(*operands)


def _await_unused_inputs(region: Region, graph: Graph, values: Values) -> None:
    """They were read from the table, which XLA would copy unless they are known to precede its update."""
    awaited = [values[var] for var in region.jaxpr.invars if var not in graph.users]
    written = [eqn.invars[1] for eqn in graph.eqns if eqn.primitive.name.startswith("scatter")]
    if awaited and (indices := variables(written)):
        for var, ids in zip(indices, ordering.after([values[var] for var in indices], awaited), strict=True):
            values.store(var, ids)


def _read(match: Read, values: Values) -> jax.Array:
    result: Any = match.root.outvars[0].aval
    return bind(match.root, [values[match.table], values[match.root.invars[1]]])[0].astype(result.dtype)


lower_through(region_p, _run)
