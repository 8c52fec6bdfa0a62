"""Derivatives and `vmap` for the bag primitive, written with that primitive, so that they nest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jgather._bags.primitive import FACTORS, TABLES, Arrays, Call, bag_p, bind
from jgather._base import sharding
from jgather._base.dtypes import accumulator


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, call: Call, names: tuple[str, ...]
) -> tuple[Any, Any]:
    arrays = dict(zip(names, primals, strict=True))
    dots = {name: dot for name, dot in zip(names, tangents, strict=True) if type(dot) is not ad.Zero}
    if call.result == "maxima":
        return _maxima_jvp(call, arrays, dots)
    result = bind(call, arrays)
    # Which lookups reach a maximum is constant almost everywhere.
    dots = {name: dot for name, dot in dots.items() if name in FACTORS}
    if not dots:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, _product_rule(call.returning(call.result, result), arrays, dots)


def _product_rule(call: Call, arrays: Arrays, dots: Arrays) -> jax.Array:
    term = call if len(dots) == 1 else replace(call, dtype=accumulator(call.dtype))
    first, *others = (bind(term, arrays | {name: dot}) for name, dot in dots.items())
    return sum(others, first).astype(call.dtype)


def _maxima_jvp(call: Call, arrays: Arrays, dots: Arrays) -> tuple[jax.Array, jax.Array]:
    """The mean tangent of the lookups that tie. They are compared before any rounding."""
    maxima = bind(replace(call, dtype=accumulator(call.dtype)), arrays)
    fixed = {name: jax.lax.stop_gradient(x) for name, x in (arrays | {"maxima": maxima}).items()}
    ties = bind(call.returning("ties", maxima), fixed)
    factors = {name: arrays[f"max_{name}"] for name in FACTORS if f"max_{name}" in arrays}
    dots = {name.removeprefix("max_"): dot for name, dot in dots.items()}
    sums = _product_rule(call.returning("bags", maxima), fixed | factors, dots)
    return maxima.astype(call.dtype), (sums / jnp.maximum(ties, 1)).astype(call.dtype)


def _transpose(cotangent: Any, *operands: Any, call: Call, names: tuple[Any, ...]) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * len(operands)
    arrays = dict(zip(names, operands, strict=True))
    linear = [name for name in names if ad.is_undefined_primal(arrays[name])]
    if len(linear) != 1 or linear[0] not in FACTORS:
        raise TypeError(
            f"{call.plan.operator}: only a sum or a mean is linear, in data or in weights but not in both "
            "at once, so this call has no transpose. Use jax.vjp."
        )
    wanted = call.returning(linear[0], arrays.pop(linear[0]).aval)
    result = bind(wanted, arrays | {call.result: cotangent})
    return [result if name in linear else None for name in names]


def _batch(
    mapping: Any, operands: Sequence[Any], mapped: Sequence[Any], *, call: Call, names: tuple[str, ...]
) -> tuple[jax.Array, int | None]:
    """The mapped axis becomes one more batch axis, which an unmapped table goes without."""
    arrays, axes = (dict(zip(names, each, strict=True)) for each in (operands, mapped))
    if all(axis is None for axis in mapped):
        return bind(call, arrays), None
    has_axis = {"max_table": axes.get("max_table") is not None}
    has_axis["table"] = has_axis["max_table"] or axes.get("table") is not None or call.result == "table"
    for name in names:
        if name not in TABLES or has_axis[name]:
            arrays[name] = batching.bdim_at_front(
                arrays[name], axes[name], mapping.size, mapping.explicit_mesh_axis
            )
    split = sharding.spec_of(arrays["ids"])[0]
    call = replace(
        call,
        shape=(mapping.size, *call.shape),
        spec=(split, *(sharding.without(mesh_axes, split) for mesh_axes in call.spec)),
        table_batch=(has_axis["table"], *call.table_batch),
        max_table_batch=(has_axis["max_table"], *call.max_table_batch),
    )
    return bind(call, arrays), 0


ad.primitive_jvps[bag_p] = _jvp
ad.primitive_transposes[bag_p] = _transpose
batching.fancy_primitive_batchers[bag_p] = _batch
