"""Runs a backward pass, and notes which of its arrays are sums of a few rows.

Every equation still runs, so each array keeps its dense value and nothing that uses it can go wrong. A note
is only ever a second, true description of that value. Dead-code elimination then drops the dense work.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jgather._base import sharding
from jgather._base.canonical import Plan, Shape
from jgather._jaxpr import walking
from jgather._jaxpr.access import access_of
from jgather._primitives import edges, pair
from jgather._primitives.calls import call_of
from jgather._primitives.gradient_barrier import gradient_barrier_p
from jgather.sparse import _control_flow, _lookups
from jgather.sparse._addends import compact, unstacked
from jgather.sparse._notes import ZERO, Note, Notes, Results, Sum, plus

_KEEP_VALUES = ("copy", "device_put", "mesh_cast", "name", "pvary", "reshard", "sharding_constraint")
_GATHER_OF_PSUM = {"psum": "varying", "psum_invariant": "invarying"}


class Interpreter:
    """Follows the arrays that have one of the tables' `shapes`."""

    def __init__(self, shapes: Collection[Shape]) -> None:
        self._shapes = shapes
        self._plans: list[Plan] = []

    def plan(self, operator: str) -> Plan:
        """For summing the lookups: with their back end if they agree, and in a fixed order if any asked."""
        backends = {plan.backend for plan in self._plans}
        backend = backends.pop() if len(backends) == 1 else "auto"
        return Plan(
            operator, 0, deterministic=any(plan.deterministic for plan in self._plans), backend=backend
        )

    def run(self, program: Any, args: Sequence[Any], notes: Notes) -> Results:
        """The outputs of a jaxpr, closed or not, and a note on each."""

        def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
            return list(zip(*self._step(eqn, *_apart(operands)), strict=True))

        noted = zip(args, notes, strict=True)
        return _apart(walking.evaluate(program, *noted, step=step, lift=_noted_constant))

    def _step(self, eqn: JaxprEqn, args: Sequence[Any], notes: Notes) -> Results:
        name = eqn.primitive.name
        if eqn.primitive is gradient_barrier_p:
            return args, notes
        makes_table = any(getattr(var.aval, "shape", None) in self._shapes for var in eqn.outvars)
        if makes_table and (body := walking.callee(eqn)):
            if eqn.params.get("prevent_cse"):
                # What keeps XLA from sharing a rematerialised block with the forward pass.
                args = lax.optimization_barrier(args)
            return self.run(body, args, notes)
        if makes_table and name in _control_flow.RULES and "branches_platforms" not in eqn.params:
            return _control_flow.RULES[name](self.run, eqn, args, notes)
        results = walking.bind(eqn, args)
        if name in _KEEP_VALUES:
            return results, notes
        if name in ("broadcast_in_dim", "convert_element_type") and notes[0] is ZERO:
            return results, [ZERO]
        if not makes_table:
            return results, [eqn] * len(results)
        if name in _GATHER_OF_PSUM:
            return results, [_over_devices(eqn, note) for note in notes]
        return results, [self._note_on_table(eqn, args, notes) or eqn] * len(results)

    def _note_on_table(self, eqn: JaxprEqn, args: Sequence[Any], notes: Notes) -> Note:
        name, params = eqn.primitive.name, eqn.params
        result: Any = eqn.outvars[0].aval
        if name in ("add_any", "add") and all(np.shape(arg) == result.shape for arg in args):
            return plus(*notes)
        if name == "convert_element_type":
            are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (args[0], result))
            return notes[0] if are_floats else None
        start: Note = ZERO
        addends = None
        if eqn.primitive is pair.scatter_p and params["combine"] == "sum":
            self._plans.append(params["plan"])
            start = ZERO if params["onto_zeros"] else notes[0]
            addends = _lookups.of_scatter(result.shape, args[1], args[2], params["plan"])
        elif eqn.primitive is edges.edge_sum_p:
            call = call_of(args, params["tree"])
            self._plans.append(call.plan)
            # The array that a sum starts from is its last operand.
            start, addends = ZERO if call.target is None else notes[-1], _lookups.of_edge_sum(call)
        elif name == "scatter-add":
            start, addends = notes[0], _lookups.of_lax_scatter(access_of(eqn), args[1], args[2])
        elif name == "dynamic_update_slice" and notes[0] is ZERO:
            addends = _lookups.of_row_slices(result.shape, args[2:], args[1])
        elif name == "pad" and notes[1] is ZERO and np.min(params["padding_config"]) >= 0:
            addends = _lookups.of_row_slices(
                result.shape, [low for low, *_ in params["padding_config"]], args[0]
            )
        return plus(start, Sum((addends,))) if addends else None


def _apart(noted: Sequence[tuple[Any, Note]]) -> Results:
    return [value for value, _ in noted], [note for _, note in noted]


def _noted_constant(value: Any, aval: Any) -> tuple[Any, Note]:
    is_known = not isinstance(value, jax.Array) and np.ndim(value) == 0
    return value, ZERO if is_known and jnp.issubdtype(aval.dtype, jnp.number) and value == 0 else None


def _over_devices(eqn: JaxprEqn, note: Note) -> Note:
    """A sum over devices holds every device's addends."""
    axes = eqn.params["axes"]
    if not isinstance(note, Sum):
        return note
    if note.carry or eqn.params.get("axis_index_groups") or any(isinstance(axis, int) for axis in axes):
        return eqn
    leaves, tree = jax.tree.flatten(tuple(map(compact, note.addends)))
    gathered = lax.all_gather(sharding.vary_together(*leaves), axes, to=_GATHER_OF_PSUM[eqn.primitive.name])
    return Sum(tuple(map(unstacked, jax.tree.unflatten(tree, gathered))))
