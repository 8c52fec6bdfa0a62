"""Derivatives of the grid primitives, written with those primitives, so that they nest to any order."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.interpreters import ad

from jgather._base.grids import GridCall
from jgather._base.sharding import ArrayType
from jgather._primitives.calls import call_of
from jgather._primitives.gradient_barrier import gradient_barrier
from jgather._primitives.grids.primitives import PRIMITIVES, bind


def _is_given(tangent: Any) -> bool:
    return tangent is not None and type(tangent) is not ad.Zero


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tree: Any) -> tuple[jax.Array, Any]:
    call, dotted = call_of(primals, tree), call_of(tangents, tree)
    call = replace(call, shares_points=call.operation == "interpolate" and _is_given(dotted.grid))
    result, linear, start = bind(call), replace(call, poison=False), None
    if call.operation == "deposit":
        start = dotted.grid if _is_given(dotted.grid) else None
        linear, dotted = replace(linear, grid=None), replace(dotted, grid=None)
    if call.has_constant_weights:
        dotted = replace(dotted, coords=None)
    dots, structure = jax.tree.flatten(dotted)
    elements = math.prod((*call.batch_shape, *call.points_shape, 2**call.depth, *call.channels_shape))
    terms = _product_rule(linear, call_of(gradient_barrier(dots, elements), structure))
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval()) if start is None else start
    if len(terms) == 1:
        return result, bind(terms[0] if start is None else replace(terms[0], grid=start))
    # The terms stay wide until they have met, so that the tangent is rounded once.
    first, *others = (bind(term.unrounded()) for term in terms)
    total = sum(others, first if start is None else first + start.astype(first.dtype))
    return result, total.astype(result.dtype)


def _product_rule(call: GridCall, dotted: GridCall) -> list[GridCall]:
    """A call for each tangent, which is linear in it."""
    dots = {role: getattr(dotted, role) for role in ("grid", "values")}
    terms = [replace(call, **{role: dot}) for role, dot in dots.items() if _is_given(dot)]
    # The coordinates' tangent replaces no direction, and so becomes one more.
    for place, dot in enumerate((*dotted.directions, dotted.coords)):
        if _is_given(dot):
            terms.append(replace(call, directions=(*_others(call.directions, place), dot)))
    return terms


def _others(directions: tuple[Any, ...], place: int) -> tuple[Any, ...]:
    return directions[:place] + directions[place + 1 :]


def _transpose(cotangent: Any, *operands: Any, tree: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * len(operands)
    call: GridCall = call_of(operands, tree)
    start = call.grid if call.operation == "deposit" else None
    factors = [x for x in operands if ad.is_undefined_primal(x) and x is not start]
    if len(factors) > 1 or ad.is_undefined_primal(call.coords):
        raise TypeError(
            f"{call.plan.operator}: the result is not linear in the coordinates, so this call has no "
            "transpose in them. Use jax.vjp."
        )
    if call.operation == "slopes":
        known = replace(call, directions=(*call.directions, cotangent))
    else:
        known = replace(call, poison=False, **{call.result_role: cotangent})
    cotangents = {id(factor): bind(_solved_for(factor, known)) for factor in factors}
    if ad.is_undefined_primal(start):
        cotangents[id(start)] = cotangent
    return [cotangents.get(id(x)) for x in operands]


def _solved_for(factor: Any, known: GridCall) -> GridCall:
    """The call that gives the cotangent of `factor`, the one unknown operand."""
    known = replace(known, result=ArrayType.of(factor.aval))
    if factor is known.grid:
        return replace(known, operation="deposit", grid=None)
    if factor is known.values:
        return replace(known, operation="interpolate", values=None)
    return replace(
        known, operation="slopes", directions=tuple(x for x in known.directions if x is not factor)
    )


for _primitive in PRIMITIVES.values():
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
