"""Derivatives of the edge primitives, written with those primitives, so that they nest to any order."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jgather._base import sharding
from jgather._base.edge_counts import divided_by_counts
from jgather._base.edges import EdgeCall, End
from jgather._base.masks import mask_bytes
from jgather._base.sharding import ArrayType
from jgather._primitives.calls import call_of
from jgather._primitives.edges import primitives
from jgather._primitives.edges.primitives import bind, edge_sum
from jgather._primitives.gradient_barrier import gradient_barrier

_ROLES = ("source", "weights", "target")


def _jvp(rule: Any, primals: Sequence[Any], tangents: Sequence[Any], *, tree: Any) -> tuple[Any, Any]:
    call, dotted = call_of(primals, tree), call_of(tangents, tree)
    dots = {role: getattr(dotted, role) for role in _ROLES}
    dots = {role: dot for role, dot in dots.items() if dot is not None and type(dot) is not ad.Zero}
    if dots and rule:
        return rule(call, dots)
    result = bind(call)
    return result, ad.Zero(jax.typeof(result).to_tangent_aval())


def _linear_jvp(call: EdgeCall, dots: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return bind(call), _product_rule(call, dots)


def _product_rule(call: EdgeCall, dots: dict[str, jax.Array]) -> jax.Array:
    """The tangent of a sum or a dot, rounded once."""
    linear, dots = replace(call, poison=False), dict(dots)
    start = None
    if call.operation == "sum":
        linear, start = replace(linear, target=None), dots.pop("target", None)
    if len(dots) > 1:
        linear = linear.returning(call.wide)
        held = gradient_barrier(list(dots.values()), math.prod((*call.edges.shape, *call.row_shape)))
        dots = dict(zip(dots, held, strict=True))
    terms = [replace(linear, **{role: dot}) for role, dot in dots.items()]  # type: ignore[arg-type]
    if len(terms) == 1 and start is not None:
        return bind(replace(terms[0], target=start))
    parts = [*map(bind, terms), *([] if start is None else [start.astype(linear.result.dtype)])]
    return sum(parts[1:], parts[0]).astype(call.result.dtype)


def _extreme_jvp(call: EdgeCall, dots: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The mean tangent of the terms that tie for the extreme. They are compared before any rounding."""
    extremes = bind(call.returning(call.wide))
    call = replace(call, empty_is_zero=False)
    mask_type = ArrayType(
        (*call.edges.shape, mask_bytes(call.row_shape)), np.dtype(np.uint8), (*_edges_spec(call), ())
    )
    mask = bind(replace(call, operation="winners", result=mask_type, target=extremes, poison=False))
    winning = replace(call.returning(call.wide), operation="sum", edges=replace(call.edges, mask=mask))
    ones = jnp.ones(call.row_shape, call.wide)
    ties = edge_sum(ones, None, replace(winning.edges, source=End()), extremes, call.plan)
    tangent = _product_rule(winning, dots) / jnp.maximum(ties, 1)
    return extremes.astype(call.result.dtype), tangent.astype(call.result.dtype)


def _edges_spec(call: EdgeCall) -> sharding.Spec:
    ids = [end.ids for end in (call.edges.source, call.edges.target) if end.ids is not None]
    return sharding.spec_of(ids[0]) if ids else ((),) * len(call.edges.shape)


def _transpose(cotangent: Any, *operands: Any, tree: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * len(operands)
    call = call_of(operands, tree)
    linear = {role: x for role in _ROLES if ad.is_undefined_primal(x := getattr(call, role))}
    factors = [role for role in linear if role != call.result_role]
    if len(factors) > 1 or call.operation not in ("sum", "dot"):
        raise TypeError(
            f"{call.plan.operator}: only a sum or a mean is linear, and in one factor at a time, so this "
            "call has no transpose. Use jax.vjp."
        )
    scaled = divided_by_counts(cotangent, _with_types(call), bind) if call.mean else cotangent
    known = replace(call, weights=scaled) if call.operation == "dot" else replace(call, target=scaled)
    cotangents = {id(linear[role]): _cotangent_of(role, linear[role].aval, known) for role in factors}
    if call.result_role in linear:
        cotangents[id(call.target)] = cotangent
    return [cotangents.get(id(x)) for x in operands]


def _with_types(call: EdgeCall) -> EdgeCall:
    """The call with each unknown operand's type in its place."""
    is_unknown = ad.is_undefined_primal
    return jax.tree.map(lambda x: x.aval if is_unknown(x) else x, call, is_leaf=is_unknown)


def _cotangent_of(role: str, aval: Any, known: EdgeCall) -> jax.Array:
    like = ArrayType.of(aval)
    if like.dtype == jax.dtypes.float0:  # How `linear_transpose` hides the dtype of an integer.
        like = like._replace(dtype=known.result.dtype)
    plain = EdgeCall("sum", like, known.plan, known.edges, known.source, packing=known.packing)
    if role == "weights":
        return bind(replace(plain, operation="dot", target=known.target))
    if role == "target":
        return bind(replace(plain, weights=known.weights))
    return edge_sum(known.target, known.weights, known.edges.reversed(), like, known.plan)


# Which terms win is constant almost everywhere.
for _primitive, _rule in zip(
    primitives.PRIMITIVES, (_linear_jvp, _linear_jvp, _extreme_jvp, None), strict=True
):
    ad.primitive_jvps[_primitive] = partial(_jvp, _rule)
    ad.primitive_transposes[_primitive] = _transpose
