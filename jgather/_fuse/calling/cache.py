"""What is remembered of one function: its traces, by their arguments, and its programs, by fingerprint."""

import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from jgather._fuse.calling.ambient import ambient_state
from jgather._fuse.calling.arguments import Call
from jgather._fuse.calling.fingerprints import Fingerprint, Same, fingerprint, key_of, literals_of
from jgather._fuse.calling.programs import Program, StaleTraceError, donated_inputs, without_constants
from jgather._fuse.calling.snapshots import USUAL_LIMITS, Limits, Snapshot, Unwatched
from jgather._fuse.calling.tracing import Results, Trace, trace
from jgather._fuse.constants import is_small

_MOST_ENTRIES = 256  # Of each table.
# Past this many traces of a kind, the older ones may keep only so many bytes of constants alive.
_FEWEST_ENTRIES, _MOST_BYTES = 8, 2**28
_BYTES_PER_EQUATION = 2**18  # A checksum of these takes about as long as it does to trace one.
_NEAREST_OBJECTS = 1000
_shape_of = operator.attrgetter("shape", "dtype")


class _Table(OrderedDict[Any, Any]):
    """Forgets its oldest entry when it is full."""

    def put(self, key: Any, value: Any) -> None:
        self[key] = value
        if len(self) > _MOST_ENTRIES:
            self.popitem(last=False)


@dataclass(frozen=True)
class _Entry:
    """A trace, ready to run."""

    program: Program
    mark: Fingerprint
    constants: list[Any]
    literals: list[Any]
    forwarded: dict[int, int]  # For each array result that is an argument's leaf, that leaf's number.
    results: Results
    snapshot: Snapshot | None

    def run(self, run: Callable[..., list[Any]], call: Call, traced: Sequence[int]) -> Any:
        arrays = run(*self.constants, *map(call.leaves.__getitem__, traced), *self.literals)
        for place, n in self.forwarded.items():
            arrays.insert(place, call.leaves[n])
        return self.results.rebuild(arrays, call)


@dataclass
class _Kind:
    """The calls whose arguments have the same structure and Python types."""

    traced: list[int]
    arrays: list[int]
    static: list[int]
    entries: _Table = field(default_factory=_Table)
    limits: Limits = USUAL_LIMITS  # For the next trace's snapshot.

    @classmethod
    def of(cls, call: Call, traced: list[int]) -> "_Kind":
        return cls(traced, call.arrays(), sorted(set(range(len(call.leaves))).difference(traced)))

    def key(self, call: Call) -> Any:
        leaf = call.leaves.__getitem__
        return *map(_shape_of, map(leaf, self.arrays)), *map(key_of, map(leaf, self.static))

    def remember(self, call: Call, entry: _Entry) -> None:
        self.entries.put(self.key(call), entry)
        held = {id(x): x for own in list(self.entries.values()) for x in own.constants}
        older = map(held.get, held.keys() - map(id, entry.constants))
        if len(self.entries) > _FEWEST_ENTRIES and _bytes_in(older) > _MOST_BYTES:
            self.entries.popitem(last=False)


class Cache(Unwatched):
    def __init__(self, memory: int | None) -> None:
        self._memory = memory
        self._kinds, self._programs = _Table(), _Table()

    def run(self, f: Callable[..., Any], call: Call) -> Any:
        kind = self._kind(name := call.kind())
        entry = kind.entries.get(kind.key(call)) if kind else None
        if entry and not entry.snapshot.holds():
            entry = None
        # Inside another trace, `f` always runs, since a library may be waiting for its Python effects.
        if kind and entry and call.is_top_level and not ambient_state():
            try:
                return entry.run(entry.program.run, call, kind.traced)
            except StaleTraceError:
                entry = None
        found = trace("fuse", f, call, kind.traced, kind.limits) if kind else trace("fuse", f, call)
        if kind is None or kind.traced != found.traced:
            self._kinds.put(name, kind := _Kind.of(call, found.traced))
        entry = self._entry(found, call, entry)
        kind.limits = _worth_recording(found, entry.mark, call)
        if entry.snapshot and not any(isinstance(x, jax.core.Tracer) for x in entry.constants):
            kind.remember(call, entry)
        return entry.run(entry.program.run_fresh, call, found.traced)

    def _kind(self, name: Any) -> _Kind | None:
        try:
            return self._kinds.get(name)
        except ValueError:  # JAX cannot compare two trees that have different arrays in a static field.
            self._kinds.clear()
            return None

    def _entry(self, found: Trace, call: Call, earlier: _Entry | None) -> _Entry:
        whole, constants = found.program.jaxpr, list(found.program.consts)
        jaxpr = without_constants(whole, whole.outvars)
        donated = [n for n in donated_inputs(jaxpr) if n >= len(constants)] if call.is_top_level else []
        forwarded = _forwarded(found, call, {jaxpr.invars[n] for n in donated})
        jaxpr = without_constants(
            whole, [x for place, x in enumerate(whole.outvars) if place not in forwarded]
        )
        mark = fingerprint(jaxpr, with_rules=not call.is_top_level)
        if earlier and earlier.mark.structure == mark.structure:
            # Nothing that the function can reach has changed, so its new rules and callbacks do as the old.
            mark = mark._replace(functions=earlier.mark.functions)
        program = self._program(jaxpr, mark, constants, donated)
        if call.is_top_level:
            constants = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in constants]
        literals = literals_of(jaxpr)
        varying = [literals[n].val for n in program.varying]
        return _Entry(program, mark, constants, varying, forwarded, found.results, found.snapshot)

    def _program(self, jaxpr: Any, mark: Fingerprint, constants: list[Any], donated: list[int]) -> Program:
        """A number or a small array that differs between two traces becomes an input."""
        key = mark.structure, mark.functions, tuple(donated)
        program = self._programs.get(key)
        small = {n: x for n, x in enumerate(constants) if is_small(x)}
        varying, fixed = (
            (program.literals_to_vary(mark), program.still_fixed(small)) if program else ([], small)
        )
        if program is None or varying != program.varying or len(fixed) < len(program.fixed):
            self._programs.put(key, program := Program(jaxpr, mark, varying, fixed, donated, self._memory))
        return program

    def __reduce__(self) -> Any:
        return Cache, (self._memory,)


def _worth_recording(found: Trace, mark: Fingerprint, call: Call) -> Limits:
    """As much as is quicker to check at each call than it is to do without a snapshot, and trace anew."""
    if found.reaches_too_much:
        return USUAL_LIMITS._replace(objects=_NEAREST_OBJECTS)
    if any(isinstance(function, Same) for function in mark.functions):
        return USUAL_LIMITS._replace(bytes=math.inf)  # Without a snapshot, it would be compiled anew too.
    if not call.is_top_level:
        return USUAL_LIMITS
    traced = _BYTES_PER_EQUATION * len(found.program.eqns)
    return USUAL_LIMITS._replace(bytes=USUAL_LIMITS.bytes + traced)


def _bytes_in(arrays: Iterable[Any]) -> int:
    return sum(getattr(x, "nbytes", 0) for x in arrays)


def _forwarded(found: Trace, call: Call, donated: set[Var]) -> dict[int, int]:
    """The results that are untouched arguments. A model's floats stay floats, and no array is copied."""
    jaxpr = found.program.jaxpr
    direct = {numbers.start for _, structure, numbers in call.each_argument() if structure.num_nodes == 1}
    kept = {
        var: n
        for var, n in zip(jaxpr.invars, found.traced, strict=True)
        if var not in donated
        and (
            n >= call.plain_count
            or isinstance(call.leaves[n], jax.Array)
            or _is_field(call.leaves[n], n, direct)
        )
    }
    return {place: kept[x] for place, x in enumerate(jaxpr.outvars) if isinstance(x, Var) and x in kept}


def _is_field(leaf: Any, number: int, direct: set[int]) -> bool:
    return type(leaf) in (int, float) and number not in direct
