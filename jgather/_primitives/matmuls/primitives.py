"""The primitive and its type. It takes the leaves of a `MatmulCall`, and its `tree`."""

from dataclasses import replace
from typing import Any

import chex
import jax
import numpy as np

from jgather._base import sharding
from jgather._base.canonical import Plan
from jgather._base.sharding import ArrayType
from jgather._primitives.calls import bind_leaves, call_of, result_type
from jgather._primitives.compiling import compiled_primitive
from jgather._primitives.matmuls.call import ROLES, MatmulCall

matmul_p = compiled_primitive("jgather_matmul")


def grouped_product(
    x: jax.Array,
    matrices: jax.Array,
    ids: jax.Array,
    dtype: Any,
    plan: Plan,
    *,
    transposed: bool = False,
    precision: Any = None,
) -> jax.Array:
    """`out[i] = x[i] @ matrices[ids[i]]`, or with the matrix `transposed`. A bad id gives zeros."""
    axis = -2 if transposed else -1
    lookups = sharding.merged_spec([sharding.spec_of(x)[:-1], sharding.spec_of(ids)])
    spec = (*lookups, sharding.without(sharding.spec_of(matrices)[axis], sharding.mesh_axes(lookups)))
    result = ArrayType((*ids.shape, matrices.shape[axis]), np.dtype(dtype), spec)
    call = MatmulCall(
        "x" if transposed else "y", result, replace(plan, axis=0), precision, ids, None, matrices
    )
    return bind(call.with_arrays(**{"y" if transposed else "x": x}))


def grouped_outer(
    x: jax.Array, y: jax.Array, ids: jax.Array, count: Any, dtype: Any, plan: Plan, *, precision: Any = None
) -> jax.Array:
    """`out[g]`, for each of `count` groups, is the sum of `outer(x[i], y[i])` where `ids[i] == g`."""
    result = ArrayType((count, x.shape[-1], y.shape[-1]), np.dtype(dtype), ((),) * 3)
    return bind(MatmulCall("matrices", result, replace(plan, axis=0), precision, ids, x=x, y=y))


def bind(call: MatmulCall) -> jax.Array:
    return bind_leaves(matmul_p, call)


@matmul_p.def_abstract_eval
def _checked_type(*operands: Any, tree: Any) -> Any:
    call: MatmulCall = call_of(operands, tree)
    lookups, (count, k, n) = call.ids.shape, call.shape_of("matrices")[-3:]
    expected = [(*lookups, k), (*lookups[: call.plan.axis], count, k, n), (*lookups, n)]
    chex.assert_equal([tuple(call.shape_of(role)) for role in ROLES], expected)
    return result_type(call.result, operands)
