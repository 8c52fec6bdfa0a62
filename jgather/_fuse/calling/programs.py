"""Rewrites and compiles traces, once for all that have the same fingerprint."""

import itertools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, Literal, Var

from jgather._fuse.analysis.primitives import doubt_on_jax
from jgather._fuse.calling.fingerprints import Fingerprint, key_of, literals_of
from jgather._fuse.graph import closed
from jgather._fuse.outlining import outline
from jgather._fuse.region import Options
from jgather._jaxpr.walking import evaluate

_is_fresh: ContextVar[bool] = ContextVar("jgather_trace_is_fresh", default=False)


class StaleTraceError(Exception):
    """`jit` has no program for these types, so the function may trace differently too."""


def rewritten(program: ClosedJaxpr, memory: int | None) -> Any:
    return program if doubt_on_jax() else outline(program, Options(memory), is_checked=True)


class Program:
    """A jaxpr without constants. Those of its literals that are `varying` are its last inputs.

    It ignores the inputs whose numbers are in `fixed`, and has the values there compiled in.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        mark: Fingerprint,
        varying: Sequence[int],
        fixed: dict[int, np.ndarray],
        donated: Sequence[int],
        memory: int | None,
    ) -> None:
        self.varying = varying
        self.fixed = {n: np.array(value) for n, value in fixed.items()}  # The caller may change its own.
        self._literals = mark.literals
        jaxpr = _with_literals_as_inputs(jaxpr, varying)
        others = [n for n in range(len(jaxpr.invars)) if n not in fixed]
        consts = {jaxpr.invars[n]: value for n, value in self.fixed.items()}
        program = closed(jaxpr, consts, [jaxpr.invars[n] for n in others], jaxpr.eqns)

        def fused(*operands: Any) -> list[Any]:
            if not _is_fresh.get():
                raise StaleTraceError
            return evaluate(rewritten(program, memory), *(operands[n] for n in others))

        self.run = jax.jit(fused, donate_argnums=tuple(donated))

    def run_fresh(self, *operands: Any) -> list[Any]:
        """`run`, for a caller that has just traced the function and found this program."""
        token = _is_fresh.set(True)
        try:
            return self.run(*operands)
        finally:
            _is_fresh.reset(token)

    def literals_to_vary(self, mark: Fingerprint) -> list[int]:
        """The literals that must be inputs, for a program to serve both this one's traces and another."""
        pairs = enumerate(zip(self._literals, mark.literals, strict=True))
        return sorted({*self.varying, *(n for n, (old, new) in pairs if old != new)})

    def still_fixed(self, small: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """The constants that can stay compiled in, for a program to serve another trace too."""
        return {n: old for n, old in self.fixed.items() if n in small and key_of(small[n]) == key_of(old)}


def without_constants(jaxpr: Jaxpr, results: Sequence[Any]) -> Jaxpr:
    """The same equations, with the constants as their first inputs."""
    return _jaxpr([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, results, jaxpr)


def donated_inputs(jaxpr: Jaxpr) -> list[int]:
    """The inputs that the function would hand to a `jit` that takes over their memory."""
    calls = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "jit"]
    given = (itertools.compress(eqn.invars, eqn.params["donated_invars"]) for eqn in calls)
    donated = {atom for atom in itertools.chain(*given) if isinstance(atom, Var)}
    return [n for n, var in enumerate(jaxpr.invars) if var in donated]


def _with_literals_as_inputs(jaxpr: Jaxpr, numbers: Sequence[int]) -> Jaxpr:
    if not numbers:
        return jaxpr
    literals, count = literals_of(jaxpr), itertools.count()
    inputs = {n: Var(literals[n].aval) for n in numbers}
    eqns = [
        eqn.replace(invars=[inputs.get(next(count), x) if isinstance(x, Literal) else x for x in eqn.invars])
        for eqn in jaxpr.eqns
    ]
    return _jaxpr([*jaxpr.invars, *inputs.values()], eqns, jaxpr.outvars, jaxpr)


def _jaxpr(inputs: Sequence[Var], eqns: Sequence[Any], results: Sequence[Any], like: Jaxpr) -> Jaxpr:
    names = DebugInfo("fuse", like.debug_info.func_src_info, None, None)
    return Jaxpr([], inputs, results, eqns, like.effects, names, like.is_high)
