"""Chooses between XLA and a platform's kernels, from static facts, and says why."""

from typing import NamedTuple

from jgather._backends import cpu, cuda
from jgather._backends.problem import Kernels, Problem
from jgather._backends.site import Site
from jgather._canonical import Backend

_KERNELS: dict[str, Kernels] = {"cpu": cpu, "cuda": cuda}
_MAX_ROWS = 2**31 - 2


class Choice(NamedTuple):
    kernels: Kernels | None  # None means XLA.
    reason: str


def site_refusal(site: Site, backend: Backend) -> str | None:
    """Why no kernel of any kind may run at `site`, if none may."""
    if backend == "xla":
        return 'backend="xla" was asked for'
    if site.for_export:
        return "an exported program holds only StableHLO, so that it runs anywhere"
    if site.partitioned:
        return "XLA cannot split a kernel over an automatic mesh; use an explicit mesh or jax.shard_map"
    if site.platform not in _KERNELS:
        return "there are kernels only for CPUs and NVIDIA GPUs"
    return None


def choose(problem: Problem | None, site: Site, backend: Backend) -> Choice:
    """The back end for `problem`, which is None when its shapes are symbolic."""
    if reason := site_refusal(site, backend):
        return Choice(None, reason)
    if problem is None:
        return Choice(None, "kernels need static shapes")
    if problem.rows > _MAX_ROWS:
        return Choice(None, f"the kernels index at most 2**31 - 2 rows, not {problem.rows}")
    kernels = _KERNELS[site.platform]
    if reason := kernels.refusal(problem):
        return Choice(None, reason)
    if backend == "native":
        return Choice(kernels, 'backend="native" was asked for')
    if reason := kernels.drawback(problem):
        return Choice(None, reason)
    return Choice(kernels, f"the {site.platform.upper()} kernels are faster for this kind of input")
