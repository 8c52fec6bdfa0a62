"""Replaces calls by their bodies, so that a match can span them. JAX wraps much of `jnp` in `jit`."""

import os
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Var

from jgather._jaxpr.access import is_indexing
from jgather._jaxpr.walking import REGION, Atom, callee, opened

_SHORT = 32  # Equations. A call this short may be a step between a lookup and its sum, as `jnp.where` is.
_LONG = 4096  # Calls that nest and repeat would grow without bound.
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


class Inliner:
    """Remembers each body, so that one that is called many times is flattened once."""

    def __init__(self) -> None:
        self._flat: dict[Jaxpr, Jaxpr] = {}

    def flatten(self, jaxpr: Jaxpr) -> Jaxpr:
        if jaxpr not in self._flat:
            self._flat[jaxpr] = self._flattened(jaxpr)
        return self._flat[jaxpr]

    def _flattened(self, jaxpr: Jaxpr) -> Jaxpr:
        eqns: list[JaxprEqn] = []
        renamed: dict[Var, Atom] = {}
        for eqn in jaxpr.eqns:
            eqn = eqn.replace(invars=_rename(eqn.invars, renamed))
            if _is_only_a_call(eqn):
                original, consts = opened(callee(eqn))
                body = self.flatten(original)
                indexes = any(is_indexing(inner) for inner in body.eqns)
                fits = len(body.eqns) <= (_LONG if indexes else _SHORT)
                if fits and all(inner.ctx == eqn.ctx for inner in body.eqns):
                    renamed.update(zip(eqn.outvars, _copy(eqn, body, consts, eqns), strict=True))
                    continue
            eqns.append(eqn)
        return jaxpr.replace(eqns=eqns, outvars=_rename(jaxpr.outvars, renamed), debug_info=jaxpr.debug_info)


def _is_only_a_call(eqn: JaxprEqn) -> bool:
    """Whether the call has no effect, and asks for no sharding, layout or compiler option."""
    if eqn.primitive.name == REGION:
        return True
    if eqn.primitive.name != "jit" or eqn.effects or eqn.params["compiler_options_kvs"]:
        return False
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    has_layout = any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
    return not has_layout and not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def _copy(call: JaxprEqn, body: Jaxpr, consts: Sequence[Any], eqns: list[JaxprEqn]) -> list[Atom]:
    """Appends the body to `eqns` with variables of its own, and returns its results."""
    renamed: dict[Var, Atom] = dict(zip(body.invars, call.invars, strict=True))

    def fresh(old: Sequence[Var]) -> list[Var]:
        new = [DropVar(var.aval) if isinstance(var, DropVar) else Var(var.aval) for var in old]
        renamed.update(zip(old, new, strict=True))
        return new

    if consts:
        # The caller may be a loop's body, which can hold no constants, so they keep a call of their own.
        with call.ctx.manager:
            (holder,) = jax.make_jaxpr(jax.jit(lambda: list(consts)))().eqns
        eqns.append(holder.replace(outvars=fresh(body.constvars)))
    # JAX traces its own functions once, so their equations name the line of whoever called first.
    is_jaxs_own = _JAX_FOLDER in (body.debug_info.func_src_info or "")
    for eqn in body.eqns:
        origin = call.source_info if is_jaxs_own else eqn.source_info
        source = origin.replace(name_stack=call.source_info.name_stack + eqn.source_info.name_stack)
        operands = _rename(eqn.invars, renamed)
        eqns.append(eqn.replace(invars=operands, outvars=fresh(eqn.outvars), source_info=source))
    return _rename(body.outvars, renamed)


def _rename(atoms: Sequence[Atom], renamed: dict[Var, Atom]) -> list[Atom]:
    return [renamed.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]
