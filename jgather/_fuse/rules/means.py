"""Divides long float16 sums before rounding them, since they may overflow where their mean does not."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jgather._fuse.analysis.primitives import Kind, kind_of
from jgather._fuse.analysis.reading import known_maker
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards
from jgather._fuse.values import Values
from jgather._jaxpr.walking import Atom, bind

_STALLS = 2048  # With more terms than this, JAX's own float16 sum can stop growing.
_DEEPEST = 6


def may_stall(eqn: Any) -> bool:
    """Whether the equation is a sum that JAX may keep finite only by losing terms."""
    is_a_sum = eqn.primitive.name in ("scatter-add", "scatter-sub") and _is_float16(eqn.outvars[0])
    return is_a_sum and math.prod(eqn.invars[1].aval.shape[:-1]) > _STALLS


def float16_means(graph: Graph, _: Setting) -> Iterator[Rewrite]:
    for eqn in backwards(graph):
        if eqn.primitive.name == "div" and (widened := _back_to_sums(graph, eqn.outvars[0], _DEEPEST)):
            yield Rewrite((), Cost(), Cost(), [_step(eqn, widened)], "a mean in float32", is_needed=True)


def _is_float16(atom: Atom) -> bool:
    return atom.aval.dtype == np.float16


def _back_to_sums(graph: Graph, atom: Atom, depth: int) -> dict[Any, JaxprEqn]:
    """The maker of each value on the way from such sums to this one."""
    eqn = known_maker(graph, atom)
    if eqn is None or not _is_float16(atom) or len(eqn.outvars) > 1:
        return {}
    if eqn.primitive.name == "scatter-add" and may_stall(eqn):
        return {atom: eqn}
    names_a_dtype = any(isinstance(value, np.dtype) for value in eqn.params.values())
    if not depth or names_a_dtype or kind_of(eqn) not in (Kind.VIEW, Kind.CHEAP, Kind.COSTLY, Kind.GATHER):
        return {}
    found = {var: maker for x in eqn.invars for var, maker in _back_to_sums(graph, x, depth - 1).items()}
    return found | {atom: eqn} if found else {}


def _step(root: JaxprEqn, makers: dict[Any, JaxprEqn]) -> Step:
    def wide(values: Values, atom: Atom) -> jax.Array:
        eqn = next((maker for var, maker in makers.items() if var is atom), None)
        if eqn is None:
            return values[atom].astype(np.float32) if _is_float16(atom) else values[atom]
        operands: Any = [wide(values, operand) for operand in eqn.invars]
        if kind_of(eqn) == Kind.SCATTER:
            table, ids, terms = operands
            return lax.scatter_add(
                table, ids, terms, eqn.params["dimension_numbers"], mode=eqn.params["mode"]
            )
        return bind(eqn, operands)[0]

    inputs = [
        atom for eqn in makers.values() for atom in eqn.invars if all(atom is not var for var in makers)
    ]
    return Step(root.outvars, inputs, lambda values: [wide(values, root.outvars[0]).astype(np.float16)])
