"""A program without effects, as a graph that rewrites can change."""

from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, JaxprEqn, Var

from jgather._fuse.analysis.primitives import doubt
from jgather._jaxpr.walking import Atom, rename, variables


def jaxpr_of(inputs: Sequence[Var], results: Sequence[Atom], eqns: Sequence[JaxprEqn]) -> Jaxpr:
    return Jaxpr([], inputs, results, eqns, debug_info=DebugInfo("fuse", "region", None, None))


def closed(
    like: Jaxpr, consts: dict[Var, Any], inputs: Sequence[Var], eqns: Sequence[JaxprEqn]
) -> ClosedJaxpr:
    """A program with the results and effects of another."""
    names = DebugInfo("fuse", like.debug_info.func_src_info, None, None)
    jaxpr = Jaxpr(list(consts), inputs, like.outvars, eqns, like.effects, names, like.is_high)
    return ClosedJaxpr(jaxpr, list(consts.values()))


class Graph:
    """The equations that the outputs need, with each variable's maker and users."""

    def __init__(
        self, eqns: Iterable[JaxprEqn], outputs: Sequence[Atom], slices: Container[Var] = ()
    ) -> None:
        self.slices = slices  # The inputs that XLA reads straight from a larger array, as in a `scan`.
        self.outputs = list(outputs)
        self.results = set(variables(outputs))
        self._makers = {var: eqn for eqn in eqns for var in eqn.outvars}
        self.users: dict[Var, list[JaxprEqn]] = {var: [] for var in self.results}
        self._order: list[JaxprEqn] | None = None
        for eqn in self.equations():
            self._link(eqn)

    def equations(self) -> list[JaxprEqn]:
        if self._order is None:
            self._order = self.cut(self.outputs, ())[1]
        return list(self._order)

    def types(self) -> list[Any]:
        return [var.aval for var in self.users]

    def maker(self, atom: Atom) -> JaxprEqn | None:
        return self._makers.get(atom) if isinstance(atom, Var) else None

    def is_live(self, eqn: JaxprEqn) -> bool:
        return any(var in self.users and self._makers.get(var) is eqn for var in eqn.outvars)

    def is_used_once(self, var: Var) -> bool:
        return var not in self.results and len(self.users[var]) == 1

    def cut(self, results: Iterable[Atom], known: Container[Var]) -> tuple[list[Var], list[JaxprEqn]]:
        """The inputs and, in order, the equations that make `results`, going back no further than `known`."""
        inputs: dict[Var, None] = {}
        eqns: dict[JaxprEqn, None] = {}
        waiting: list[tuple[Var, bool]] = [(var, False) for var in variables(results)[::-1]]
        while waiting:
            var, has_operands = waiting.pop()
            eqn = self._makers.get(var)
            if eqn is None or var in known:
                inputs[var] = None
            elif has_operands:
                eqns[eqn] = None
            elif eqn not in eqns:
                waiting += [(var, True), *((operand, False) for operand in variables(eqn.invars)[::-1])]
        return list(inputs), list(eqns)

    def only_for(self, result: Var, eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
        """Those of the equations, which are in order, that nothing needs but `result`."""
        found: set[JaxprEqn] = set()
        for eqn in reversed(eqns):
            others = [var for var in eqn.outvars if var is not result]
            if all(var not in self.results and found.issuperset(self.users.get(var, ())) for var in others):
                found.add(eqn)
        return [eqn for eqn in eqns if eqn in found]

    def redefine(self, eqns: Sequence[JaxprEqn]) -> None:
        """Makes these the makers of their results, and forgets what is then unused."""
        self._order = None
        replaced = {self._makers[var]: None for eqn in eqns for var in eqn.outvars if var in self._makers}
        replaced = {eqn: None for eqn in replaced if self.is_live(eqn)}
        self._makers.update((var, eqn) for eqn in eqns for var in eqn.outvars)
        for eqn in replaced:
            eqn.outvars = [var if self._makers[var] is eqn else Var(var.aval) for var in eqn.outvars]
        waiting = [eqn for eqn in eqns if self.is_live(eqn)]
        while waiting:
            eqn = waiting.pop()
            for var in variables(eqn.invars):
                if (maker := self._makers.get(var)) and not self.is_live(maker):
                    waiting.append(maker)
                self.users.setdefault(var, []).append(eqn)
        waiting = [eqn for eqn in replaced if not self.is_live(eqn)]
        while waiting:
            eqn = waiting.pop()
            for var in variables(eqn.invars):
                self.users[var].remove(eqn)
                if not self.users[var] and var not in self.results:
                    del self.users[var]
                    if (maker := self._makers.get(var)) and not self.is_live(maker):
                        waiting.append(maker)

    def _link(self, eqn: JaxprEqn) -> None:
        for var in variables(eqn.invars):
            self.users.setdefault(var, []).append(eqn)


def simplified(eqns: Iterable[JaxprEqn], outputs: Sequence[Atom], slices: Container[Var]) -> Graph:
    """The same values with no copies and nothing computed twice, in equations that are the graph's own."""
    same: dict[Var, Atom] = {}
    seen: dict[Hashable, JaxprEqn] = {}
    kept = []

    for eqn in eqns:
        eqn = eqn.replace(invars=rename(eqn.invars, same))
        if changes_nothing(eqn):
            same[eqn.outvars[0]] = eqn.invars[0]
        elif not doubt(eqn) and (first := seen.setdefault(key_of(eqn), eqn)) is not eqn:
            same.update(zip(eqn.outvars, first.outvars, strict=True))
        else:
            kept.append(eqn)
    return Graph(kept, rename(outputs, same), slices)


def changes_nothing(eqn: Any) -> bool:
    if eqn.primitive.name not in ("copy", "stop_gradient", "reshape", "convert_element_type") or doubt(eqn):
        return False
    old, new = eqn.invars[0].aval, eqn.outvars[0].aval
    return (old.shape, old.dtype) == (new.shape, new.dtype)


def key_of(eqn: Any) -> Hashable:
    """Equal for equations that compute the same from the same operands."""
    operands = tuple(
        atom if isinstance(atom, Var) else (atom.aval, np.asarray(atom.val).tobytes()) for atom in eqn.invars
    )
    # The text tells 0.0 from -0.0, and makes NaN equal to itself.
    params = tuple(
        (key, repr(value))
        for key, value in sorted(eqn.params.items())
        if key not in ("update_jaxpr", "sharding", "out_sharding")
    )
    has_own_rule = eqn.primitive.name == "scatter" and eqn.params.get("update_jaxpr")
    return eqn.primitive, operands, params, has_own_rule, eqn.ctx
