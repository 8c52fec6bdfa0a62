"""Derivatives of the primitive, written with the primitive, so that they nest to any order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.interpreters import ad

from jgather._base.sharding import ArrayType
from jgather._primitives.calls import call_of
from jgather._primitives.matmuls.call import MatmulCall
from jgather._primitives.matmuls.primitives import bind, matmul_p


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tree: Any) -> tuple[jax.Array, jax.Array]:
    call: MatmulCall = call_of(primals, tree)
    dots = {role: getattr(call_of(tangents, tree), role) for role in call.given_roles}
    terms = [call.with_arrays(**{role: dot}) for role, dot in dots.items() if type(dot) is not ad.Zero]
    if len(terms) == 1:
        return bind(call), bind(terms[0])
    # The terms stay wide until they have met, so that the tangent is rounded once.
    first, second = (bind(term.unrounded()) for term in terms)
    return bind(call), (first + second).astype(call.result.dtype)


def _transpose(cotangent: Any, *operands: Any, tree: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * len(operands)
    call: MatmulCall = call_of(operands, tree)
    role, *others = (role for role in call.given_roles if ad.is_undefined_primal(getattr(call, role)))
    if others:
        raise TypeError(
            f"{call.plan.operator}: the result is not linear in x and matrices together, so it has no "
            "transpose in both. Use jax.vjp."
        )
    unknown = getattr(call, role)
    solved = replace(call, result_role=role, result=ArrayType.of(unknown.aval))
    result = bind(solved.with_arrays(**{role: None, call.result_role: cotangent}))
    return [result if x is unknown else None for x in operands]


ad.primitive_jvps[matmul_p] = _jvp
ad.primitive_transposes[matmul_p] = _transpose
