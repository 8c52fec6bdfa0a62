"""`explain`: prints the decisions that were recorded while a fused function was lowered."""

import os
import re
import site
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jgather._fuse import cost
from jgather._fuse.analysis.primitives import Kind, doubt, doubt_on_jax, has_lookups, kind_of
from jgather._fuse.calling import check_callable, program_of
from jgather._fuse.graph import Graph
from jgather._fuse.inlining import is_own_call
from jgather._fuse.lowering import RECORDS
from jgather._fuse.outlining import BODIES, outline
from jgather._fuse.region import Options, Region, region_p
from jgather._fuse.rewriting import Record
from jgather._fuse.rules.products.matching import why_left
from jgather._jaxpr.access import is_indexing, values_of
from jgather._jaxpr.walking import evaluate, live_equations, opened, variables

_OURS = (os.path.dirname(jax.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_DEMO = os.path.join(_OURS[1], "_demo")
_PYTHON = sysconfig.get_path("stdlib") + os.sep
_LIBRARIES = tuple(folder + os.sep for folder in (*site.getsitepackages(), site.getusersitepackages()))
_MOST_LISTED = 10


@dataclass(frozen=True)
class Entry:
    """One use of a gather or scatter. A gather with several consumers has an entry for each."""

    source: str  # The user's file and line, and then the library's if it was called through one.
    operation: str
    became: str | None = None  # None if it was left alone.
    backend: str = "xla"  # Or "native", for jgather's kernels.
    reason: str = ""

    def __str__(self) -> str:
        where = "native CPU kernel" if self.backend == "native" else "XLA"
        fate = f"{self.became}, on {where}" if self.became else "left alone"
        return f"{self.source}\n  {self.operation} -> {fate}{f': {self.reason}' if self.reason else ''}"


@dataclass(frozen=True)
class Stored:
    """An array with a row for each lookup that is still written to memory."""

    source: str
    array: str
    bytes: int
    reason: str

    def __str__(self) -> str:
        return f"  {self.bytes:,} bytes, {self.array}, at {self.source}: {self.reason}"


@dataclass(frozen=True)
class Report:
    entries: tuple[Entry, ...]
    stored: tuple[Stored, ...] = ()  # Largest first.
    listings: tuple[str, ...] = ()  # The instructions of each edge program.

    def __str__(self) -> str:
        if not self.entries:
            return "The function has no gather or scatter."
        stored = _counted(list(map(str, self.stored)))
        more = [f"  and {len(stored) - _MOST_LISTED} smaller ones"] if stored[_MOST_LISTED:] else []
        lines = (
            ["Still stored:", *stored[:_MOST_LISTED], *more] if stored else ["No looked-up rows are stored."]
        )
        by_source: dict[str, list[str]] = {}
        for source, fate in (str(entry).split("\n") for entry in self.entries):
            by_source.setdefault(source, []).append(fate)
        for source, fates in by_source.items():
            lines += [source, *_counted(fates)]
        return "\n".join(lines)

    __repr__ = __str__


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """A printable report on `fuse(f)` for these arguments. It traces and lowers `f`, and runs nothing.

    >>> report = jgather.explain(lambda x, ids: x[ids].sum(1), jnp.ones((9, 64)), jnp.zeros((100, 8), int))
    >>> [(entry.operation, entry.became) for entry in report.entries]
    [('gather of float32[100,8,64] from [9,64]', 'edge sum')]

    Its `stored` are the arrays of looked-up rows that are still written to memory, largest first, each with
    its `source` line, `array`, `bytes` and `reason`. Each of its `entries` is a gather or scatter, with its
    `source` line, its `operation`, what it `became` (None if it was left alone), its `backend` ("native" or
    "xla") and any `reason`. Its `listings` are the instructions of each edge program.

    To see the backward pass too, explain `jax.grad(f)`. To see what `memory=` does, explain the fused
    function. Arrays may be given as `jax.ShapeDtypeStruct`.
    """
    check_callable("explain", f)
    program, operands = program_of("explain", f, args, kwargs)
    if reason := doubt_on_jax():
        return Report(tuple(_left(program.jaxpr, reason, None)))
    program = outline(program, Options())
    records: dict[Region, Record] = {}
    token = RECORDS.set(records)
    try:
        lowered = jax.jit(lambda *leaves: evaluate(program, *leaves)).lower(*operands)
    finally:
        RECORDS.reset(token)
    reporter = _Reporter(records, _functions_with_kernels(lowered.as_text()))
    entries = tuple(reporter.entries(opened(program)[0], None))
    stored = sorted(reporter.stored, key=lambda array: -array.bytes)
    return Report(entries, tuple(stored), tuple(reporter.listings))


class _Reporter:
    """`outer` is the traceback of the calls around a body, to which its equations' own are relative."""

    def __init__(self, records: dict[Region, Record], with_kernels: set[str]) -> None:
        self._with_kernels = with_kernels
        # Lowering may drop a region's unused results, and so make another region of the same equations.
        self._records = {eqn: record for region, record in records.items() for eqn in region.jaxpr.eqns}
        self._seen: set[Any] = set()
        self.stored: list[Stored] = []
        self.listings: list[str] = []

    def entries(self, jaxpr: Jaxpr, outer: Any) -> Iterator[Entry]:
        if jaxpr in self._seen:
            return
        self._seen.add(jaxpr)
        for eqn in live_equations(jaxpr):
            if eqn.primitive is region_p:
                own = reversed(eqn.params["region"].jaxpr.eqns)
                if record := next((self._records[inner] for inner in own if inner in self._records), None):
                    yield from self._of_region(record, outer)
            elif has_lookups(eqn):
                yield _entry(eqn, outer, reason=doubt(eqn) or "it only prepares what fuse cannot take")
            else:
                for body in jaxprs_in_params(eqn.params):
                    reason = f"it is inside `{eqn.primitive.name}`, which fuse does not know"
                    inner = _traceback(eqn, outer)
                    is_known = eqn.primitive.name in BODIES
                    yield from self.entries(body, inner) if is_known else _left(body, reason, inner)

    def _of_region(self, record: Record, outer: Any) -> list[Entry]:
        found = []
        for rewrite, names in record.made:
            is_native = not self._with_kernels.isdisjoint(names)
            reason = record.setting.why_no_kernels or "no kernel is faster here"
            backend, reason = (
                ("native", "") if is_native else ("xla", reason if rewrite.calls_kernels else "")
            )
            found += [(eqn, _entry(eqn, outer, rewrite.became, backend, reason)) for eqn in rewrite.lookups]
            self.listings += rewrite.listings() if rewrite.listings else []
            self.stored += [_stored(eqn, var, outer, why) for eqn, var, why in rewrite.stores]
        left = list(filter(has_lookups, record.graph.equations()))
        found += [(eqn, _entry(eqn, outer, reason=_why_left(eqn, record))) for eqn in left]
        for var, why in _written_rows(record.graph, left).items():
            self.stored.append(_stored(record.graph.maker(var), var, outer, why))
        return [entry for _, entry in sorted(found, key=lambda pair: _place(pair[0], outer))]


def _why_left(eqn: JaxprEqn, record: Record) -> str:
    if record.setting.keeps_bits:
        return "another part of the program compares its values for equality"
    reason = record.setting.why_no_kernels or record.refusals.get(eqn.outvars[0])
    if not is_indexing(eqn):
        return (
            reason
            or "fuse takes sparse matrices with no dense axes, and whose batch axes the other operand has too"
        )
    is_small = cost.is_small([eqn])
    return (
        why_left(eqn) or reason or ("it is too small to gain" if is_small else "XLA fuses it with its users")
    )


def _written_rows(graph: Graph, lookups: list[JaxprEqn]) -> dict[Var, str]:
    """The arrays that XLA writes between the remaining lookups and the next reductions, and why."""
    waiting = [values_of(eqn) for eqn in lookups if is_indexing(eqn)]
    found: dict[Var, str] = {}
    seen: set[Var] = set()
    while waiting:
        var = waiting.pop()
        maker = graph.maker(var)
        if maker is None or var in seen or var not in graph.users:
            continue
        seen.add(var)
        users = graph.users[var]
        if cost.written_bytes(graph, maker):
            reader = next((user for user in users if not cost.is_fusable(user)), None)
            name = reader and ("a kernel" if is_own_call(reader) else f"`{reader.primitive.name}`")
            found[var] = f"{name} reads it" if name else "the rest of the program needs it"
        for user in users:
            if kind_of(user) not in (None, Kind.SCATTER, Kind.REDUCTION):
                outputs: list[Any] = variables(user.outvars)
                waiting += [out for out in outputs if out.aval.shape[:1] == var.aval.shape[:1]]
    return found


def _left(jaxpr: Jaxpr, reason: str, outer: Any) -> Iterator[Entry]:
    for eqn in live_equations(jaxpr):
        if has_lookups(eqn):
            yield _entry(eqn, outer, reason=reason)
        for body in jaxprs_in_params(eqn.params):
            yield from _left(body, reason, _traceback(eqn, outer))


def _shape(atom: Any) -> str:
    return f"[{','.join(map(str, atom.aval.shape))}]"


def _entry(eqn: Any, outer: Any, became: str | None = None, backend: str = "xla", reason: str = "") -> Entry:
    name = eqn.primitive.name
    if is_indexing(eqn):
        rows, way = values_of(eqn), "from" if name == "gather" else "into"
        operation = f"{name} of {rows.aval.dtype.name}{_shape(rows)} {way} {_shape(eqn.invars[0])}"
    else:
        operation = f"{name} to {eqn.outvars[0].aval.dtype.name}{_shape(eqn.outvars[0])}"
    return Entry(_source(eqn, outer), operation, became, backend, reason)


def _stored(eqn: Any, var: Any, outer: Any, reason: str) -> Stored:
    return Stored(_source(eqn, outer), f"{var.aval.dtype.name}{_shape(var)}", cost.nbytes(var), reason)


def _traceback(eqn: JaxprEqn, outer: Any) -> Any:
    own = eqn.source_info.traceback
    return own + outer if own and outer else own or outer


def _is_plumbing(file: str) -> bool:
    return file.startswith(_OURS) and not file.startswith(_DEMO)


def _frames(eqn: JaxprEqn, outer: Any) -> list[Any]:
    """The innermost frame in the user's own files, and then the innermost in a library that it called."""
    traceback = _traceback(eqn, outer)
    frames = [frame for frame in (traceback.frames if traceback else ()) if not _is_plumbing(frame.file_name)]
    frames = [f for f in frames if f.file_name.startswith(_LIBRARIES) or not f.file_name.startswith(_PYTHON)]
    own = next((frame for frame in frames if not frame.file_name.startswith(_LIBRARIES)), None)
    return frames[:1] if own is None or own is frames[0] else [own, frames[0]]


def _place(eqn: JaxprEqn, outer: Any) -> list[tuple[str, int]]:
    return [(frame.file_name, frame.line_num) for frame in _frames(eqn, outer)]


def _source(eqn: JaxprEqn, outer: Any) -> str:
    def line(frame: Any) -> str:
        folder = next((folder for folder in _LIBRARIES if frame.file_name.startswith(folder)), "")
        return (
            f"{frame.file_name.removeprefix(folder)}:{frame.line_num} ({frame.function_name.split('.')[-1]})"
        )

    return ", through ".join(map(line, _frames(eqn, outer))) or "?"


def _counted(lines: list[str]) -> list[str]:
    return [line + (f" ({n} times)" if (n := lines.count(line)) > 1 else "") for line in dict.fromkeys(lines)]


_KERNEL = "custom_call @jgather|jgather_interface"  # On an automatic mesh, XLA may still keep the call.


def _functions_with_kernels(module: str) -> set[str]:
    """The functions of a lowered program that call a kernel, themselves or through others."""
    bodies = dict(re.findall(r"func\.func \w+ @([\w.]+)(.*?)(?=func\.func |\Z)", module, re.DOTALL))
    callers: dict[str, list[str]] = {}
    for name, body in bodies.items():
        for called in re.findall(r"\bcall @([\w.]+)", body):
            callers.setdefault(called, []).append(name)
    waiting = [name for name, body in bodies.items() if re.search(_KERNEL, body)]
    found = set(waiting)
    while waiting:
        new = set(callers.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found
