"""Chooses between XLA and a platform's kernels, for every family, from static facts, and says why."""

from typing import Any, NamedTuple, Protocol

from jgather._backends import cuda, exporting
from jgather._backends.cpu import calling
from jgather._backends.cpu import edges as cpu_edges
from jgather._backends.cpu import grids as cpu_grids
from jgather._backends.cpu import hot_sums as cpu_hot_sums
from jgather._backends.cpu import pair as cpu_pair
from jgather._backends.cpu import rows as cpu_rows
from jgather._backends.cpu import statistics as cpu_statistics
from jgather._backends.site import Site
from jgather._base.canonical import Backend, Plan
from jgather._base.limits import MAX_ROWS


class Kernels(Protocol):
    """One family's kernels on one platform. A module with these functions satisfies it."""

    def refusal(self, problem: Any) -> str | None:
        """Why no kernel can run `problem` on this machine, if none can."""

    def why_prefer_xla(self, problem: Any, site: Site) -> str | None:
        """Why `backend="auto"` should leave a runnable `problem` to XLA, if it should."""

    @property
    def run(self) -> Any:
        """The function from a problem and its operands to the result."""


_KERNELS: dict[str, dict[str, Kernels]] = {
    "pair": {"cpu": cpu_pair, "cuda": cuda},
    "hot sums": {"cpu": cpu_hot_sums},
    "edges": {"cpu": cpu_edges},
    "grids": {"cpu": cpu_grids},
    "rows": {"cpu": cpu_rows},
    "statistics": {"cpu": cpu_statistics},
}
_HARDWARE = {"cpu": "CPUs", "cuda": "NVIDIA GPUs"}


class Choice(NamedTuple):
    kernels: Kernels | None  # None means XLA.
    reason: str
    is_final: bool = True  # Otherwise kernels may still take over, once the shards are known.

    def insist(self, plan: Plan, work: str) -> None:
        """Keeps the promise of `backend="native"`, but not in the StableHLO that is saved beside kernels."""
        is_on_xla = self.kernels is None and self.is_final
        if plan.backend == "native" and is_on_xla and exporting.part.value != "portable":
            raise ValueError(
                f'{plan.operator}: backend="native" has no kernel for {work}: {self.reason}. '
                'Pass backend="auto" to use XLA where no kernel can run.'
            )


def choose(family: str, problem: Any, site: Site, backend: Backend) -> Choice:
    """The back end for `problem`, which is None when its shapes are symbolic."""
    if reason := _site_refusal(family, site, backend):
        return Choice(None, reason, is_final=not site.stand_ins)
    if problem is None:
        return Choice(None, "kernels need static shapes")
    if problem.rows > MAX_ROWS:
        return Choice(None, f"the kernels index at most 2**31 - 2 rows, not {problem.rows}")
    kernels = _KERNELS[family][site.platform]
    if reason := kernels.refusal(problem):
        return Choice(None, reason)
    if backend == "native":
        return Choice(kernels, 'backend="native" was asked for')
    if reason := kernels.why_prefer_xla(problem, site):
        return Choice(None, reason)
    return Choice(kernels, f"the {site.platform.upper()} kernels are faster for this kind of input")


def why_no_edge_kernels(site: Site) -> str | None:
    """Why every edge call at this site would go to XLA, if it would."""
    library = _site_refusal("edges", site, "auto") or calling.load()
    return library if isinstance(library, str) else None


def _site_refusal(family: str, site: Site, backend: Backend) -> str | None:
    if backend == "xla":
        return 'backend="xla" was asked for'
    if site.kernel_ban:
        return site.kernel_ban
    if site.for_export and (exporting.part.value != "kernels" or site.platform != "cpu"):
        return (
            "an exported program holds only StableHLO, so that it runs anywhere; jgather.serving.export "
            "keeps the CPU kernels"
        )
    if site.partitioned:
        return "XLA cannot split a kernel over this automatic mesh; make all its axes explicit or manual"
    if site.platform not in _KERNELS[family]:
        return f"there are kernels only for {' and '.join(_HARDWARE[name] for name in _KERNELS[family])}"
    return None
