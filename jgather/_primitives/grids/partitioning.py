"""Lowers the grid primitives. On a mesh each device runs its own shard, with the kernels.

As for the pair, a grid never moves, except that data parallelism adds up the deposits into a small one.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh

from jgather._backends import grids as backend
from jgather._backends.site import Site
from jgather._base import sharding
from jgather._base.canonical import is_static
from jgather._base.grids import GridCall, Role
from jgather._base.sharding import ArrayType, Spec, mesh_axes
from jgather._primitives.automatic import ByShard
from jgather._primitives.calls import call_of
from jgather._primitives.grids.primitives import PRIMITIVES, bind
from jgather._primitives.meshes import lower_by_shard


def _directly(*operands: jax.Array, tree: Any, site: Site) -> jax.Array:
    return backend.run(call_of(operands, tree), site)


def _by_shard(*operands: Any, tree: Any, spec: Spec, mesh: AbstractMesh, is_automatic: bool) -> ByShard:
    call: GridCall = call_of(operands, tree)
    call = replace(call, result=call.result._replace(spec=spec))
    specs = _work_specs(call, gathers_points=not is_automatic)
    spec, cells = specs[call.result_role], [specs["grid"][axis] for axis in call.cell_axes]
    # Along these mesh axes, each device has only a part of the same elements of the result.
    across = sharding.without(
        tuple(dict.fromkeys(mesh_axes(specs["grid"] + specs["values"]))), mesh_axes(spec)
    )

    def run_shard(*shards: jax.Array) -> jax.Array:
        shape = sharding.shard_shape(call.result.shape, spec, mesh)
        own = replace(call_of(shards, tree), result=ArrayType(shape, call.result.dtype, ((),) * len(shape)))
        if any(cells):
            firsts = [
                lax.axis_index(names) * n if names else 0
                for names, n in zip(cells, own.cells_shape, strict=True)
            ]
            own = replace(own, origin=jnp.array(firsts, jnp.int32))
        if not across:
            return bind(own)
        # The parts stay wide until they have met, so that the result is rounded once.
        start = own.grid if call.operation == "deposit" else None
        whole = lax.psum(bind((own if start is None else replace(own, grid=None)).unrounded()), across)
        return (whole if start is None else whole + start.astype(whole.dtype)).astype(call.result.dtype)

    present = {role: role for role in specs if getattr(call, role) is not None}
    roles = jax.tree.leaves(replace(call, directions=("coords",) * len(call.directions), **present))  # type: ignore[arg-type]
    return ByShard(lambda *shards: [run_shard(*shards)], [specs[role] for role in roles], [spec])


def _work_specs(call: GridCall, gathers_points: bool) -> dict[Role, Spec]:
    """Splits under which each device can work alone: the grid's, then the points' on the mesh axes left."""
    grid = call.result.spec if call.operation == "deposit" else sharding.spec_of(call.grid)
    first, last = call.cell_axes.start, call.cell_axes.stop
    batch, cells, channels = grid[:first], grid[first:last], grid[last:]
    rank = call.coords.ndim - 1
    # Splitting the points of a deposit makes the devices add up whole grids.
    is_whole = call.operation == "deposit" and (any(cells) or (gathers_points and _has_few_points(call)))
    values = call.result.spec if call.values is None else sharding.spec_of(call.values)
    wishes = [sharding.spec_of(call.coords)[:rank], values[:rank]]
    # The cells and channels come last, so that merging keeps their mesh axes for them.
    leading = sharding.merged_spec(
        [
            (*batch, *[()] * (rank - first), *cells, *channels),
            *(wish[:first] if is_whole else wish for wish in wishes),
        ]
    )[:rank]
    return {
        "grid": (*leading[:first], *cells, *channels),
        "coords": (*leading, ()),
        "values": (*leading, *channels),
    }


def _has_few_points(call: GridCall) -> bool:
    counts = math.prod(call.sizes), math.prod(call.points_shape)
    return is_static(counts) and counts[0] > counts[1] * call.corners


for _primitive in PRIMITIVES.values():
    lower_by_shard(_primitive, _directly, _by_shard)
