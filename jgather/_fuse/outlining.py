"""Rewrites a program so that each match is one region. Types and effects stay, so no loop needs a rule."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jgather._fuse.matching import Match, Total, cover
from jgather._fuse.region import Region, region_p
from jgather._jaxpr.inlining import Inliner
from jgather._jaxpr.known import is_float
from jgather._jaxpr.walking import Graph, evaluate, opened, variables

# The parameters that hold the bodies to rewrite. A user's derivative rule is another one, and is left alone.
BODIES = {
    "closed_call": ("call_jaxpr",),
    "cond": ("branches",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
    "eval_jaxpr": ("jaxpr", "call_jaxpr"),
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}
_EQUALITIES = ("eq", "ne", "ge", "le")


class Outliner:
    def __init__(self) -> None:
        self._inliner = Inliner()
        self._done: dict[Jaxpr, Jaxpr] = {}
        self._searched: set[Jaxpr] = set()
        self._compared: set[int] = set()
        self.matches: dict[Region, Match] = {}

    def rewrite(self, program: Any) -> Any:
        """The same program, and the very same object if it has no match."""
        jaxpr, consts = opened(program)
        if jaxpr not in self._done:
            self._find_comparisons(jaxpr)
            self._done[jaxpr] = self._rewritten(jaxpr)
        if self._done[jaxpr] is jaxpr:
            return program
        return self._done[jaxpr] if program is jaxpr else ClosedJaxpr(self._done[jaxpr], consts)

    def _find_comparisons(self, jaxpr: Jaxpr) -> None:
        if jaxpr in self._searched:
            return
        self._searched.add(jaxpr)
        for eqn in jaxpr.eqns:
            operands: list[Any] = variables(eqn.invars)
            if eqn.primitive.name in _EQUALITIES and len(operands) == 2 and is_float(operands[0]):
                self._compared.update(operand.aval.size for operand in operands)
            for body in jaxprs_in_params(eqn.params):
                self._find_comparisons(body)

    def _rewritten(self, jaxpr: Jaxpr) -> Jaxpr:
        flat = self._inliner.flatten(jaxpr)
        graph = Graph(flat)
        steps = cover(graph, compared=self._compared)
        eqns: list[JaxprEqn] = []
        readers: dict[Var, list[JaxprEqn]] = {}
        for step in steps:
            eqns.append(
                self._within(step) if isinstance(step, JaxprEqn) else self._outline(graph, step, readers)
            )
            for var in variables(eqns[-1].invars):
                readers.setdefault(var, []).append(eqns[-1])
        return (
            jaxpr
            if all(new is old for new, old in zip(eqns, steps, strict=True))
            else flat.replace(eqns=eqns)
        )

    def _within(self, eqn: JaxprEqn) -> JaxprEqn:
        changed = {}
        for key in eqn.params.keys() & BODIES.get(eqn.primitive.name, ()):
            old = eqn.params[key]
            bodies = old if isinstance(old, tuple) else (old,)
            new = tuple(map(self.rewrite, bodies))
            if any(after is not before for after, before in zip(new, bodies, strict=True)):
                changed[key] = new if isinstance(old, tuple) else new[0]
        return eqn.replace(params=eqn.params | changed) if changed else eqn

    def _outline(self, graph: Graph, match: Match, readers: dict[Var, list[JaxprEqn]]) -> JaxprEqn:
        (result,) = match.root.outvars
        inputs, eqns = graph.cut(result, set(variables(match.atoms())))
        inputs += [var for var in _to_await(match, readers) if var not in inputs]
        region = Region.of(inputs, eqns, result, f"fused_{len(self.matches)}")
        self.matches[region] = match
        return match.root.replace(primitive=region_p, invars=list(inputs), params={"region": region})


def _to_await(match: Match, readers: dict[Var, list[JaxprEqn]]) -> list[Var]:
    """What was read from the array that a match may overwrite, unless a copy of it would be smaller."""
    if not isinstance(match, Total) or len(match.starts) != 1 or not isinstance(match.starts[0].atom, Var):
        return []
    table: Any = match.starts[0].atom
    read: list[Any] = [
        var for eqn in readers.pop(table, ()) if eqn.primitive is region_p for var in eqn.outvars
    ]
    return list(dict.fromkeys(read)) if sum(var.aval.size for var in read) < table.aval.size else []


def run_outlined(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, with its matches as regions."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    results = evaluate(Outliner().rewrite(program), *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
