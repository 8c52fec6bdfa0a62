"""Lowers the primitive. On a mesh each device groups its own lookups, and no matrix moves."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh

from jgather._backends.site import Site
from jgather._base import sharding
from jgather._base.dtypes import rounded
from jgather._base.sharding import ArrayType, Spec, mesh_axes
from jgather._primitives.automatic import ByShard
from jgather._primitives.calls import call_of
from jgather._primitives.matmuls import methods
from jgather._primitives.matmuls.call import MatmulCall, Role
from jgather._primitives.matmuls.primitives import bind, matmul_p
from jgather._primitives.meshes import lower_by_shard


def _directly(*operands: jax.Array, tree: Any, site: Site) -> jax.Array:
    return methods.run(call_of(operands, tree), site)


def _by_shard(*operands: Any, tree: Any, spec: Spec, mesh: AbstractMesh, is_automatic: bool) -> ByShard:
    call: MatmulCall = call_of(operands, tree)
    call = replace(call, result=call.result._replace(spec=spec))
    specs = _work_specs(call)
    spec, groups = specs[call.result_role], specs["matrices"][-3]
    # Along these mesh axes, each device has only a part of the same elements of the result.
    used = tuple(dict.fromkeys(mesh_axes(specs["matrices"] + specs["ids"])))
    across = sharding.without(used, mesh_axes(spec))

    def run_shard(*shards: jax.Array) -> jax.Array:
        shape = sharding.shard_shape(call.result.shape, spec, mesh)
        own = replace(call_of(shards, tree), result=ArrayType(shape, call.result.dtype, ((),) * len(shape)))
        if groups:
            first = (lax.axis_index(groups) * own.shape_of("matrices")[-3]).astype(own.ids.dtype)
            own = replace(own, ids=jnp.maximum(own.ids, -1) - first)
        # The parts stay wide until they have met, so that the result is rounded once.
        return rounded(lax.psum(bind(own.unrounded()), across), call.result.dtype) if across else bind(own)

    return ByShard(
        lambda *shards: [run_shard(*shards)], [specs[name] for name in ("ids", *call.given_roles)], [spec]
    )


def _work_specs(call: MatmulCall) -> dict[str, Spec]:
    """Splits under which each device can work alone: the matrices', then the lookups' on the axes left."""

    def spec_of(role: Role) -> Spec:
        return call.result.spec if role == call.result_role else sharding.spec_of(getattr(call, role))

    batch, own = spec_of("matrices")[:-3], spec_of("matrices")[-3:]
    whole = ((),) * (call.ids.ndim - len(batch))
    # The matrices' own axes come last, so that merging keeps their mesh axes for them.
    wishes = spec_of("x")[:-1], spec_of("y")[:-1], sharding.spec_of(call.ids)
    lookups = sharding.merged_spec([(*batch, *whole, *own), *wishes])[:-3]
    return {
        "ids": lookups,
        "x": (*lookups, own[1]),
        "matrices": (*lookups[: len(batch)], *own),
        "y": (*lookups, own[2]),
    }


lower_by_shard(matmul_p, _directly, _by_shard)
