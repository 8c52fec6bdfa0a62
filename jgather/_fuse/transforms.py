"""Derivatives and `vmap` of a region: JAX transforms its equations, and the outcome is outlined afresh."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var, set_current_trace
from jax.interpreters import partial_eval

from jgather._fuse.inlining import Inliner
from jgather._fuse.outlining import outline
from jgather._fuse.region import Region, region_p
from jgather._jaxpr.walking import descendants, evaluate, variables
from jgather._primitives.composite import define_transforms


def _meaning(*_: Any, region: Region) -> Any:
    return region.jaxpr


def _outlined(program: Any, tangents: Sequence[Var], *, region: Region) -> Any:
    """The tangents get regions of their own, so reverse mode saves their operands and not the rows."""
    if tangents:
        flat = Inliner().flatten(program.jaxpr)
        values = variables(flat.outvars[: len(region.jaxpr.outvars)])
        if not descendants(flat.eqns, tangents).isdisjoint(values):
            return program  # A user's rule gives both from one call, which only JAX can take apart.
    return outline(program, region.options, tangents)


def _known_part_first(trace: Any, *tracers: Any, region: Region) -> Any:
    """Results that need only known operands stay known, as `linear_transpose` and `scan` expect."""
    jaxpr = region.jaxpr
    unknown = [var for var, x in zip(jaxpr.invars, tracers, strict=True) if not x.is_known()]
    if not unknown or descendants(jaxpr.eqns, unknown).issuperset(variables(jaxpr.outvars)):
        return trace.default_process_primitive(region_p, tracers, {"region": region})
    with set_current_trace(trace):
        return evaluate(outline(jaxpr, region.options, unknown), *tracers)


define_transforms(region_p, _meaning, _outlined)
partial_eval.custom_partial_eval_rules[region_p] = _known_part_first
