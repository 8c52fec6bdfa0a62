"""Rewrites a program so that each stage with a lookup is one region. Types and effects stay as they were."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jgather._fuse import constants, staging
from jgather._fuse.analysis.cuts import compares_floats
from jgather._fuse.analysis.primitives import doubt, doubt_on_types, fits_a_region, has_lookups
from jgather._fuse.graph import Graph, closed, jaxpr_of
from jgather._fuse.inlining import Inliner, copy_body
from jgather._fuse.masks import with_selects
from jgather._fuse.region import Options, Region, region_p
from jgather._fuse.staging import Stage
from jgather._jaxpr.walking import opened, variables

# The parameters that hold the bodies to rewrite. A user's derivative rule is another one, and is left alone.
BODIES = {
    "closed_call": ("call_jaxpr",),
    "cond": ("branches",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_linear_solve": ("jaxprs",),
    "custom_vjp_call": ("call_jaxpr",),
    "eval_jaxpr": ("jaxpr", "call_jaxpr"),
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}

_TERMS = {"reduce_max": 0, "reduce_min": 0, "scatter-max": 2, "scatter-min": 2}


def outline(program: Any, options: Options, late: Collection[Var] = (), is_checked: bool = False) -> Any:
    """The same program with regions, and the very same object if it has no lookup.

    No region mixes what depends on the inputs `late` with what does not. If it `is_checked`, each region's
    equations stay beside it, unused: `checkify` adds its tests to them, and otherwise they are dropped.
    """
    spelled = _with_small_constants_spelled_out(program)
    outlined = _Outliner(spelled, options, late, is_checked).rewrite(spelled)
    return program if outlined is spelled else outlined


def _with_small_constants_spelled_out(program: Any) -> Any:
    jaxpr, consts = opened(program)
    eqns, left = constants.spelled_out(jaxpr.constvars, consts, jaxpr.eqns)
    if not eqns:
        return program
    return closed(jaxpr, left, jaxpr.invars, [*eqns, *jaxpr.eqns])


def bodies_of(eqn: JaxprEqn) -> dict[str, tuple[Any, ...]]:
    held = {key: eqn.params[key] for key in BODIES.get(eqn.primitive.name, ()) if key in eqn.params}
    return {key: value if isinstance(value, tuple) else (value,) for key, value in held.items()}


class _Outliner:
    def __init__(self, program: Any, options: Options, late: Collection[Var], is_checked: bool) -> None:
        self._options, self._is_checked = options, is_checked
        self._inliner, self._values_inliner = Inliner(), Inliner(keeps_derivatives=False)
        self._stages: dict[Jaxpr, list[Stage]] = {}
        self._slices: set[Var] = set()
        self._done: dict[Jaxpr, Jaxpr] = {}
        self._divide(opened(program)[0], late)
        self._compared_apart = _sizes_compared_apart([s.eqns for own in self._stages.values() for s in own])

    def _divide(self, jaxpr: Jaxpr, late: Collection[Var] = ()) -> None:
        if jaxpr not in self._stages:
            flat = with_selects(self._inliner.flatten(jaxpr))
            self._stages[jaxpr] = staging.stages_of(flat, self._is_known, late)
            for eqn in (eqn for stage in self._stages[jaxpr] if not stage.is_open for eqn in stage.eqns):
                for body in (body for own in bodies_of(eqn).values() for body in own if body is not None):
                    self._divide(opened(body)[0])
                    self._slices.update(_slices_in(eqn, opened(body)[0]))

    def _is_known(self, eqn: JaxprEqn) -> bool:
        if eqn.effects:
            return False
        if eqn.primitive.name != "custom_jvp_call":
            return fits_a_region(eqn)
        body, consts = opened(eqn.params["call_jaxpr"])
        inner = self._values_inliner.flatten(body).eqns
        is_plain = all(not doubt(step) and not has_lookups(step) and step.ctx == eqn.ctx for step in inner)
        return is_plain and len(eqn.outvars) == 1 and not consts and not doubt_on_types(eqn)

    def rewrite(self, program: Any) -> Any:
        if program is None:
            return None
        jaxpr, consts = opened(program)
        if jaxpr not in self._done:
            self._done[jaxpr] = self._rewritten(jaxpr)
        if self._done[jaxpr] is jaxpr:
            return program
        return self._done[jaxpr] if program is jaxpr else ClosedJaxpr(self._done[jaxpr], consts)

    def _rewritten(self, jaxpr: Jaxpr) -> Jaxpr:
        flat, stages = self._inliner.flatten(jaxpr), self._stages[jaxpr]
        needed, ties = set(variables(flat.outvars)), staging.ties_of(stages)
        backwards: list[JaxprEqn] = []
        has_changed = False
        for number, stage in reversed(list(enumerate(stages))):
            if stage.is_open:
                results = [var for eqn in stage.eqns for var in eqn.outvars if var in needed]
                old = _in_order(stage.eqns, results)
                again = staging.recomputed(old, stages[:number], ties, self._options.memory)
                new = self._as_region(_in_order([*again, *old], results), results) or old
            else:
                old, new = stage.eqns, [self._within(eqn) for eqn in stage.eqns]
            has_changed |= new != old
            needed.update(var for eqn in new for var in variables(eqn.invars))
            backwards += new[::-1]
        return flat.replace(eqns=backwards[::-1]) if has_changed else jaxpr

    def _within(self, eqn: JaxprEqn) -> JaxprEqn:
        changed = {}
        for key, bodies in bodies_of(eqn).items():
            new = tuple(map(self.rewrite, bodies))
            if any(after is not before for after, before in zip(new, bodies, strict=True)):
                old = eqn.params[key]
                changed[key] = getattr(old, "_make", tuple)(new) if isinstance(old, tuple) else new[0]
        return eqn.replace(params=eqn.params | changed) if changed else eqn

    def _as_region(self, eqns: list[JaxprEqn], results: list[Var]) -> list[JaxprEqn]:
        if not (lookups := staging.lookups_in(eqns)):
            return []
        made = {var for eqn in eqns for var in eqn.outvars}
        inputs = list(dict.fromkeys(v for eqn in eqns for v in variables(eqn.invars) if v not in made))
        is_compared = not self._compared_apart.isdisjoint(_compared_sizes(eqns) | _extreme_sizes(eqns))
        options = replace(self._options, keeps_bits=self._options.keeps_bits or is_compared)
        region = Region(
            jaxpr_of(inputs, results, eqns), options, frozenset(self._slices.intersection(inputs))
        )
        source = lookups[0].source_info.replace(name_stack=lookups[0].source_info.name_stack[:0])
        # JAX makes a mesh's axes automatic around a lookup, but the region's transforms need them explicit.
        model = next((eqn for eqn in eqns if _is_explicit(eqn)), lookups[0])
        call = lookups[0].replace(
            list(inputs), list(results), region_p, {"region": region}, source_info=source, ctx=model.ctx
        )
        return [*(_unused_twin(call) if self._is_checked else ()), call]


def _is_explicit(eqn: Any) -> bool:
    return bool(eqn.outvars[0].aval.sharding.mesh.explicit_axes)


def _in_order(eqns: Sequence[JaxprEqn], results: Sequence[Var]) -> list[JaxprEqn]:
    live = set(Graph(eqns, results).equations())
    return [eqn for eqn in eqns if eqn in live]


def _slices_in(eqn: Any, body: Any) -> list[Var]:
    pairs = zip(eqn.invars, body.invars, strict=True) if eqn.primitive.name == "scan" else ()
    return [
        inner for outer, inner in pairs if getattr(outer.aval, "shape", 0) != getattr(inner.aval, "shape", 0)
    ]


def _unused_twin(call: Any) -> list[JaxprEqn]:
    """Its operands have no tangents, so differentiating it costs nothing."""
    eqns = [call.replace([var], [Var(var.aval)], lax.stop_gradient_p, {}) for var in call.invars]
    copy_body(call.replace([eqn.outvars[0] for eqn in eqns]), call.params["region"].jaxpr, (), eqns)
    return eqns


def _compared_sizes(eqns: Sequence[Any]) -> set[int]:
    return {max(atom.aval.size for atom in eqn.invars) for eqn in eqns if compares_floats(eqn)}


def _extreme_sizes(eqns: Sequence[Any]) -> set[int]:
    return {eqn.invars[_TERMS[eqn.primitive.name]].aval.size for eqn in eqns if eqn.primitive.name in _TERMS}


def _sizes_compared_apart(stages: Sequence[Sequence[JaxprEqn]]) -> set[int]:
    """Of terms whose extreme one stage takes, while another may make them again to find the winners."""
    extremes = set().union(*map(_extreme_sizes, stages))
    return extremes & set().union(*(_compared_sizes(eqns) - _extreme_sizes(eqns) for eqns in stages))
