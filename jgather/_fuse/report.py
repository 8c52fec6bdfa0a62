"""`explain`: what `fuse` did with each gather and scatter."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jgather._fuse.calling import check_callable, program_of
from jgather._fuse.lowering import REASONS
from jgather._fuse.matching import Blend, Match, Read, why_left
from jgather._fuse.outlining import BODIES, Outliner
from jgather._fuse.reductions import route_of
from jgather._fuse.region import Region, region_p
from jgather._jaxpr.access import is_indexing
from jgather._jaxpr.inlining import Inliner
from jgather._jaxpr.known import doubt, doubt_on_jax
from jgather._jaxpr.walking import Graph, evaluate, opened


@dataclass(frozen=True)
class Entry:
    """One use of a gather or scatter. A gather with several consumers has an entry for each."""

    source: str  # The user's file and line.
    operation: str
    became: str | None = None  # None if it was left alone.
    backend: str = "xla"  # Or "native", for jgather's kernels.
    reason: str = ""

    def __str__(self) -> str:
        where = "native CPU kernel" if self.backend == "native" else "XLA"
        fate = f"{self.became}, on {where}" if self.became else "left alone"
        return f"{self.source}\n  {self.operation} -> {fate}{f': {self.reason}' if self.reason else ''}"


@dataclass(frozen=True)
class Report:
    entries: tuple[Entry, ...]

    def __str__(self) -> str:
        if not self.entries:
            return "The function has no gather or scatter."
        lines = [str(entry).split("\n") for entry in self.entries]
        by_source: dict[str, list[str]] = {}
        for source, fate in lines:
            by_source.setdefault(source, []).append(fate)
        return "\n".join("\n".join([source, *_counted(fates)]) for source, fates in by_source.items())

    __repr__ = __str__


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """A printable report on `fuse(f)` for these arguments. It traces and lowers `f`, and runs nothing.

    >>> report = jgather.explain(lambda x, ids: x[ids].sum(1), jnp.ones((9, 64)), jnp.zeros((100, 8), int))
    >>> [(entry.operation, entry.became) for entry in report.entries]
    [('gather of float32[100,8,64] from [9,64]', 'edge sum')]

    Each of its `entries` is a gather or scatter, with its `source` line, its `operation`, what it `became`
    (None if it was left alone), its `backend` ("native" or "xla") and any `reason`. To see the backward pass
    too, explain `jax.grad(f)`. Arrays may be given as `jax.ShapeDtypeStruct`.
    """
    check_callable("explain", f)
    program, operands = program_of("explain", f, args, kwargs)
    if reason := doubt_on_jax():
        return Report(tuple(_left(Inliner().flatten(program.jaxpr), reason)))
    outliner = Outliner()
    program = outliner.rewrite(program)
    reasons: dict[Region, str | None] = {}
    token = REASONS.set(reasons)
    try:
        lowered = jax.jit(lambda *leaves: evaluate(program, *leaves)).lower(*operands)
    finally:
        REASONS.reset(token)
    reporter = _Reporter(outliner.matches, reasons, _functions_with_kernels(lowered.as_text()))
    return Report(tuple(reporter.entries(opened(program)[0])))


class _Reporter:
    def __init__(
        self, matches: dict[Region, Match], reasons: dict[Region, str | None], with_kernels: set[str]
    ) -> None:
        self._matches, self._reasons, self._with_kernels = matches, reasons, with_kernels
        self._inliner = Inliner()
        self._seen: set[Jaxpr] = set()

    def entries(self, jaxpr: Jaxpr) -> Iterator[Entry]:
        if jaxpr in self._seen:
            return
        self._seen.add(jaxpr)
        has_regions = any(eqn.primitive is region_p for eqn in jaxpr.eqns)
        graph = Graph(jaxpr if has_regions else self._inliner.flatten(jaxpr))
        for eqn in graph.eqns:
            if eqn.primitive is region_p:
                yield from self._of_region(eqn, graph)
            elif is_indexing(eqn):
                yield _entry(eqn, reason=why_left(eqn) or "")
            else:
                for body in jaxprs_in_params(eqn.params):
                    is_known = eqn.primitive.name in BODIES
                    reason = f"it is inside `{eqn.primitive.name}`, which fuse does not know"
                    yield from self.entries(body) if is_known else _left(body, reason)

    def _of_region(self, call: JaxprEqn, graph: Graph) -> Iterator[Entry]:
        region = call.params["region"]
        match = self._matches[region]
        if isinstance(match, Read):
            became = "gather" if match.table is match.root.invars[0] else "gather, then the cast"
            users = [user for user in graph.users[call.outvars[0]] if user.primitive is not region_p]
            cause = next(filter(None, map(doubt, users)), "no sum takes them as whole rows")
            yield _entry(match.root, became, reason=f"its rows are stored, because {cause}")
            return
        if isinstance(match, Blend):
            reason = "XLA fuses them, and their derivative stores no rows"
            for eqn in filter(is_indexing, region.jaxpr.eqns):
                yield _entry(eqn, "sum of weighted lookups", reason=reason)
            return
        is_native = region.name in self._with_kernels
        reason = self._reasons.get(region) or "no kernel is faster here"
        for eqn in filter(is_indexing, region.jaxpr.eqns):
            yield _entry(eqn, _kind(match), "native" if is_native else "xla", "" if is_native else reason)


def _kind(match: Any) -> str:
    kinds = []
    for _, reduction in match.reductions:
        routes = [route for product in reduction.term if (route := route_of(product, reduction))]
        kinds += ["edge dot" if route.is_dot else f"edge {reduction.combine}" for route in routes]
        kinds += [] if routes else [f"scatter {reduction.combine}"]
    is_in_place = match.starts and match.reductions[0][1].combine == "sum"
    return " and ".join(dict.fromkeys(kinds)) + (" onto an array" if is_in_place else "")


def _left(jaxpr: Jaxpr, reason: str) -> Iterator[Entry]:
    for eqn in jaxpr.eqns:
        if is_indexing(eqn):
            yield _entry(eqn, reason=reason)
        for body in jaxprs_in_params(eqn.params):
            yield from _left(body, reason)


def _entry(eqn: JaxprEqn, became: str | None = None, backend: str = "xla", reason: str = "") -> Entry:
    name = eqn.primitive.name
    table: Any = eqn.invars[0].aval
    rows: Any = (eqn.outvars[0] if name == "gather" else eqn.invars[2]).aval
    shapes = [f"[{','.join(map(str, array.shape))}]" for array in (rows, table)]
    operation = f"{name} of {rows.dtype.name}{shapes[0]} {'from' if name == 'gather' else 'into'} {shapes[1]}"
    return Entry(source_info_util.summarize(eqn.source_info) or "?", operation, became, backend, reason)


def _counted(lines: list[str]) -> list[str]:
    return [line + (f" ({n} times)" if (n := lines.count(line)) > 1 else "") for line in dict.fromkeys(lines)]


def _functions_with_kernels(module: str) -> set[str]:
    """The functions of a lowered program that call a kernel, themselves or through others."""
    bodies = dict(re.findall(r"func\.func \w+ @([\w.]+)(.*?)(?=func\.func |\Z)", module, re.DOTALL))
    callers: dict[str, list[str]] = {}
    for name, body in bodies.items():
        for called in re.findall(r"\bcall @([\w.]+)", body):
            callers.setdefault(called, []).append(name)
    waiting = [name for name, body in bodies.items() if "custom_call @jgather" in body]
    found = set(waiting)
    while waiting:
        new = set(callers.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found
