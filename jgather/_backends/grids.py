"""Runs a grid call, for one device or for XLA to partition, on the back end chosen for it."""

from dataclasses import replace

import jax

from jgather._backends.choice import choose
from jgather._backends.cpu.grids import GridProblem
from jgather._backends.pair import scatter_with_xla
from jgather._backends.site import Site, xla_flags_ask_for_determinism
from jgather._backends.xla import grids as xla
from jgather._base.canonical import is_static
from jgather._base.grids import GridCall


def run(call: GridCall, site: Site) -> jax.Array:
    if xla_flags_ask_for_determinism():
        call = replace(call, plan=replace(call.plan, deterministic=True))
    if call.is_empty:
        return xla.run(call, site, scatter_with_xla)
    problem = GridProblem(call) if is_static((*call.shape_of("grid"), *call.coords.shape)) else None
    choice = choose("grids", problem, site, call.plan.backend)
    choice.insist(call.plan, f"a {call.shape_of('grid')} grid")
    return choice.kernels.run(problem) if choice.kernels else xla.run(call, site, scatter_with_xla)
