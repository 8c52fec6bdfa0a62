"""Lowers a region: rewritten by the rules where that gains, and otherwise as it was written."""

import functools
from contextvars import ContextVar
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jgather._backends.choice import why_no_edge_kernels
from jgather._backends.site import Site
from jgather._base.upgrades import warn_once
from jgather._fuse import meshes, rewriting
from jgather._fuse.graph import jaxpr_of, simplified
from jgather._fuse.inlining import Inliner
from jgather._fuse.masks import with_selects
from jgather._fuse.region import Region, region_p
from jgather._fuse.rewriting import Record, Setting
from jgather._fuse.rules import RULES
from jgather._jaxpr.walking import bind, evaluate
from jgather._primitives.compiling import lower_through, x64_for

# Where `explain` collects the decisions on each region.
RECORDS: ContextVar[dict[Region, Record] | None] = ContextVar("records", default=None)


def _run(*operands: jax.Array, region: Region, site: Site) -> list[jax.Array]:
    records = RECORDS.get()
    options = region.options
    setting = Setting(why_no_edge_kernels(site.on_a_shard), options.memory, options.keeps_bits, site)
    with x64_for(var.aval for eqn in region.jaxpr.eqns for var in eqn.outvars):
        original = _local(Inliner(keeps_derivatives=False).flatten(region.jaxpr), operands)
        mesh = meshes.automatic_mesh(original)
        jaxpr = meshes.made_automatic(original, mesh, operands) if mesh else original
        # Once more, for the products that were within a `custom_jvp`.
        graph = functools.partial(simplified, with_selects(jaxpr).eqns, jaxpr.outvars, region.slices)
        try:
            record = rewriting.apply(RULES, graph, setting, numbered=records is not None)
        except (
            Exception
        ) as error:  # The user's own equations are always right, so a rule's fault stops nothing.
            reason = f"a rewrite failed, which is a fault in jgather: {error!r}"
            warn_once("is leaving a part of a fused function as it is", reason)
            record = Record(setting._replace(why_no_kernels=reason), graph())
        if records is not None:
            records[region] = record
        if not record.made:
            return evaluate(original, *operands)
        jaxpr = jaxpr_of(jaxpr.invars, record.graph.outputs, record.graph.equations())
        with x64_for(record.graph.types()):
            return meshes.run_as(original, jaxpr, mesh, operands) if mesh else evaluate(jaxpr, *operands)


def _local(jaxpr: Jaxpr, operands: Any) -> Jaxpr:
    """Inside `shard_map`, with types that do not say which values vary. No rule then has to care."""

    def step(eqn: JaxprEqn, operands: list[Any]) -> Any:
        return operands if eqn.primitive.name == "pvary" else bind(eqn, operands)

    arrays: list[Any] = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    if not any(var.aval.manual_axis_type.varying for var in arrays):
        return jaxpr
    return jax.make_jaxpr(lambda *operands: evaluate(jaxpr, *operands, step=step))(*operands).jaxpr


lower_through(region_p, _run, is_local=True)
