"""Replaces calls by their bodies, so that a match can span them. JAX wraps much of `jnp` in `jit`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Var
from jax.extend.core.primitives import transpose_p
from jax.sharding import PartitionSpec

from jgather._fuse import constants
from jgather._fuse.analysis.primitives import doubt_on_types
from jgather._fuse.graph import closed
from jgather._jaxpr.access import is_indexing
from jgather._jaxpr.walking import REGION, Atom, callee, opened, rename

# In equations. Calls that nest and repeat would grow without bound, and JAX lowers a call only once.
_SHORT, _LONG, _LONG_WITH_LOOKUPS, _MANY = 32, 512, 4096, 20_000

OWN_CALL = "jgather_"  # Starts the name of a call that a rewrite made, and that stays whole.


class Inliner:
    """Remembers each body, so that one that is called many times is flattened once."""

    def __init__(self, keeps_derivatives: bool = True) -> None:
        self._flat: dict[Jaxpr, Jaxpr] = {}
        self._keeps_derivatives = keeps_derivatives

    def flatten(self, jaxpr: Jaxpr) -> Jaxpr:
        if jaxpr not in self._flat:
            self._flat[jaxpr] = self._flattened(jaxpr)
        return self._flat[jaxpr]

    def _flattened(self, jaxpr: Jaxpr) -> Jaxpr:
        eqns: list[JaxprEqn] = []
        renamed: dict[Var, Atom] = {}
        for eqn in jaxpr.eqns:
            eqn = eqn.replace(invars=rename(eqn.invars, renamed))
            if (program := self._body(eqn)) is not None:
                original, consts = opened(program)
                body = self.flatten(original)
                longest = _LONG if len(eqns) < _MANY else _SHORT
                longest = _LONG_WITH_LOOKUPS if any(map(is_indexing, body.eqns)) else longest
                fits = (
                    len(body.eqns) <= longest or eqn.primitive.name == REGION or not self._keeps_derivatives
                )
                if fits and all(inner.ctx == eqn.ctx for inner in body.eqns):
                    renamed.update(zip(eqn.outvars, copy_body(eqn, body, consts, eqns), strict=True))
                    continue
            eqns += _with_its_transpose_apart(eqn)
        return jaxpr.replace(eqns=eqns, outvars=rename(jaxpr.outvars, renamed), debug_info=jaxpr.debug_info)

    def _body(self, eqn: JaxprEqn) -> Any | None:
        if eqn.primitive.name == "custom_jvp_call" and not self._keeps_derivatives:
            return eqn.params["call_jaxpr"]
        return callee(eqn) if _is_only_a_call(eqn) else _usual_branch(eqn)


def _usual_branch(eqn: Any) -> Any | None:
    """Of a choice by platform that sets only Pallas's TPU kernels apart, as `jnp.diagonal` makes."""
    if (
        eqn.primitive.name != "cond"
        or eqn.effects
        or eqn.params.get("branches_platforms") != (("mosaic",), None)
    ):
        return None
    branch, consts = opened(eqn.params["branches"][1])
    inputs = [Var(eqn.invars[0].aval), *branch.invars]
    return closed(branch, dict(zip(branch.constvars, consts, strict=True)), inputs, branch.eqns)


def is_own_call(eqn: JaxprEqn, name: str = "") -> bool:
    """Whether a rewrite made it, from a step of that name if one is given."""
    return eqn.primitive.name == "jit" and eqn.params["name"].startswith(OWN_CALL + name)


def _with_its_transpose_apart(eqn: Any) -> list[JaxprEqn]:
    """A reshape may transpose first, which the rules expect to be an equation of its own."""
    if eqn.primitive.name != "reshape" or eqn.params["dimensions"] is None or doubt_on_types(eqn):
        return [eqn]
    order, array = tuple(map(int, eqn.params["dimensions"])), eqn.invars[0].aval
    split = array.sharding.update(spec=PartitionSpec(*(array.sharding.spec[axis] for axis in order)))
    turned = Var(array.update(shape=tuple(array.shape[axis] for axis in order), sharding=split))
    return [
        eqn.replace(outvars=[turned], primitive=transpose_p, params={"permutation": order}),
        eqn.replace(invars=[turned], params=eqn.params | {"dimensions": None}),
    ]


def _is_only_a_call(eqn: JaxprEqn) -> bool:
    """Whether the call has no effect, and asks for no sharding, layout or compiler option."""
    if eqn.primitive.name == REGION:
        return eqn.params["region"].options.memory is None
    if eqn.primitive.name != "jit" or not eqn.invars or eqn.effects or eqn.params["compiler_options_kvs"]:
        return False
    params = eqn.params
    if is_own_call(eqn):
        return False
    shardings = (*params["in_shardings"], *params["out_shardings"])
    has_layout = any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
    return not has_layout and not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def copy_body(call: JaxprEqn, body: Jaxpr, consts: Sequence[Any], eqns: list[JaxprEqn]) -> list[Atom]:
    """Appends the body to `eqns` with variables of its own, and returns its results."""
    renamed: dict[Var, Atom] = dict(zip(body.invars, call.invars, strict=True))

    def fresh(old: Sequence[Var]) -> list[Var]:
        new = [DropVar(var.aval) if isinstance(var, DropVar) else Var(var.aval) for var in old]
        renamed.update(zip(old, new, strict=True))
        return new

    spellings, left = constants.spelled_out(body.constvars, consts, body.eqns)
    if left:
        # The caller may be a loop's body, which can hold no constants, so they keep a call of their own.
        with call.ctx.manager:
            (holder,) = jax.make_jaxpr(jax.jit(lambda: list(left.values())))().eqns
        eqns.append(holder.replace(outvars=fresh(list(left))))
    for eqn in (*spellings, *body.eqns):
        # An equation's source is relative to the call around it.
        inner, outer = eqn.source_info, call.source_info
        both = inner.traceback and outer.traceback and call.primitive.name != REGION
        traceback = inner.traceback + outer.traceback if both else inner.traceback or outer.traceback
        source = inner.replace(traceback=traceback, name_stack=outer.name_stack + inner.name_stack)
        operands = rename(eqn.invars, renamed)
        eqns.append(eqn.replace(invars=operands, outvars=fresh(eqn.outvars), source_info=source))
    return rename(body.outvars, renamed)
