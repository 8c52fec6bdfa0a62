"""Keeps long float16 sums finite where JAX's are. Those stop growing, where an exact sum would overflow."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jgather._fuse.analysis.cuts import selects
from jgather._fuse.analysis.primitives import Kind, doubt, kind_of
from jgather._fuse.analysis.reading import constant, known_maker, uncast
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards
from jgather._fuse.values import Values, only_if
from jgather._jaxpr.walking import Atom, bind, variables

_STALLS = 2048  # With more terms than this, JAX's own float16 sum can stop growing.
_DEEPEST = 6


def _may_stall(eqn: Any) -> bool:
    """Whether the equation is a sum that JAX may keep finite only by losing terms."""
    is_a_sum = eqn.primitive.name in ("scatter-add", "scatter-sub") and _is_float16(eqn.outvars[0])
    return is_a_sum and not doubt(eqn) and math.prod(eqn.invars[1].aval.shape[:-1]) > _STALLS


def unrounded_float16_sums(graph: Graph, _: Setting) -> Iterator[Rewrite]:
    """Keeps a sum in float32 until it is divided, or for good if it is only cast to a wider float."""
    eqn: Any
    for eqn in backwards(graph):
        is_a_mean = eqn.primitive.name == "div"
        is_a_cast = eqn.primitive.name == "convert_element_type" and selects(eqn)
        if (is_a_mean or is_a_cast) and (makers := _back_to_sums(graph, eqn.invars[0], _DEEPEST - 1)):
            last = eqn.outvars[0] if is_a_mean else eqn.invars[0]
            if is_a_mean or all(map(graph.is_used_once, makers)):
                step = _unrounded(eqn.outvars[0], last, _back_to_sums(graph, last, _DEEPEST))
                yield Rewrite((), Cost(), Cost(), [step], "a sum in float32", is_needed=True)


def float16_overflows(graph: Graph, _: Setting) -> Iterator[Rewrite]:
    """Later rules make the sums exact. If one then overflows, it and those beside and after it are JAX's own.

    A ratio of two sums that have both stalled is often right, and that of one of each kind is not.
    """
    steps: list[Step] = []
    overflows: list[Var] = []
    for sums in _side_by_side(graph):
        exact = [Var(eqn.outvars[0].aval) for eqn in sums]
        steps += [_again(eqn, var) for eqn, var in zip(sums, exact, strict=True)]
        steps.append(_any_overflow(exact, overflows))
        overflows = list(steps[-1].results)
        steps += [_exact_unless(graph, overflows[0], eqn, var) for eqn, var in zip(sums, exact, strict=True)]
    if steps:
        yield Rewrite((), Cost(), Cost(), steps, "a guarded sum", is_needed=True)


def _side_by_side(graph: Graph) -> list[list[Any]]:
    """The sums that may stall, in groups that need only earlier groups."""
    groups: dict[int, list[Any]] = defaultdict(list)
    depths: dict[Var, int] = defaultdict(int)
    for eqn in graph.equations():
        depth = max((depths[var] for var in variables(eqn.invars)), default=0)
        if _may_stall(eqn):
            groups[depth].append(eqn)
        depths.update(dict.fromkeys(eqn.outvars, depth + _may_stall(eqn)))
    return [groups[depth] for depth in sorted(groups)]


def _again(scatter: JaxprEqn, result: Var) -> Step:
    return Step([result], scatter.invars, lambda x: bind(scatter, [x[atom] for atom in scatter.invars]))


def _any_overflow(sums: list[Var], earlier: list[Var]) -> Step:
    def emit(values: Values) -> list[jax.Array]:
        tests = [*(jnp.isinf(values[var]).any() for var in sums), *(values[var] for var in earlier)]
        return [functools.reduce(operator.or_, tests)]

    return Step([Var(jax.core.ShapedArray((), np.bool_))], [*sums, *earlier], emit, "overflow")


def _exact_unless(graph: Graph, overflows: Var, scatter: Any, exact: Var) -> Step:
    (result,) = scatter.outvars

    def emit(values: Values) -> list[jax.Array]:
        return [only_if(values[overflows], lambda _: values.apart()[result], values[exact])]

    return Step([result], [overflows, exact, *_sources(graph, scatter)], emit, "stalled")


def _sources(graph: Graph, scatter: Any) -> list[Var]:
    """What the scatter can be computed from, with no array of its terms."""
    lookups = math.prod(scatter.invars[1].aval.shape[:-1])
    found: list[Any] = []
    waiting: list[Any] = variables(scatter.invars)
    seen = set(waiting)
    while waiting:
        eqn = known_maker(graph, var := waiting.pop())
        is_constant = constant(graph, var) is not None
        is_terms = var.aval.size >= lookups and var is not scatter.invars[0] and kind_of(eqn) != Kind.SCATTER
        if eqn is None or not (is_terms or is_constant):
            found.append(var)
        elif kind_of(eqn) == Kind.GATHER:
            found += variables([uncast(graph, eqn.invars[0]), eqn.invars[1]])
        else:
            waiting += [operand for operand in variables(eqn.invars) if operand not in seen]
            seen.update(waiting)
    return found


def _is_float16(atom: Atom) -> bool:
    return atom.aval.dtype == np.float16


def _back_to_sums(graph: Graph, atom: Atom, depth: int) -> dict[Any, JaxprEqn]:
    """The maker of each value on the way from such sums to this one."""
    eqn = known_maker(graph, atom)
    if eqn is None or not _is_float16(atom) or len(eqn.outvars) > 1:
        return {}
    if eqn.primitive.name == "scatter-add" and _may_stall(eqn):
        return {atom: eqn}
    names_a_dtype = any(isinstance(value, np.dtype) for value in eqn.params.values())
    if not depth or names_a_dtype or kind_of(eqn) not in (Kind.VIEW, Kind.CHEAP, Kind.COSTLY, Kind.GATHER):
        return {}
    found = {var: maker for x in eqn.invars for var, maker in _back_to_sums(graph, x, depth - 1).items()}
    return found | {atom: eqn} if found else {}


def _unrounded(result: Any, last: Var, makers: dict[Any, JaxprEqn]) -> Step:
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
    return Step([result], inputs, lambda values: [wide(values, last).astype(result.aval.dtype)])
