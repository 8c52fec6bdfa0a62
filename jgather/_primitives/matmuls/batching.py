"""The `vmap` rule. The mapped axis becomes one of lookups where it can, so that no matrix is copied."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jgather._base import sharding
from jgather._primitives.calls import call_of
from jgather._primitives.matmuls.call import MatmulCall
from jgather._primitives.matmuls.primitives import bind, matmul_p


def _batch(
    mapping: Any, operands: Sequence[Any], mapped: Sequence[int | None], *, tree: Any
) -> tuple[jax.Array, int | None]:
    call: MatmulCall = call_of(operands, tree)
    axes: MatmulCall = call_of(mapped, tree)
    if all(axis is None for axis in mapped):
        return bind(call), None
    is_batch = axes.matrices is not None or call.result_role == "matrices"
    place = 0 if is_batch else call.plan.axis
    split = next(
        sharding.spec_of(x)[axis] for x, axis in zip(operands, mapped, strict=True) if axis is not None
    )

    def moved(x: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:
            x, axis = batching.bdim_at_front(x, None, mapping.size, mapping.explicit_mesh_axis), 0
        return jnp.moveaxis(x, axis, place)

    names = ["ids", *(role for role in call.given_roles if is_batch or role != "matrices")]
    shape, spec = call.result.shape, [sharding.without(names, split) for names in call.result.spec]
    result = call.result._replace(
        shape=(*shape[:place], mapping.size, *shape[place:]), spec=(*spec[:place], split, *spec[place:])
    )
    call = call.with_arrays(**{name: moved(getattr(call, name), getattr(axes, name)) for name in names})
    return bind(replace(call, result=result, plan=replace(call.plan, axis=call.plan.axis + is_batch))), place


batching.fancy_primitive_batchers[matmul_p] = _batch
