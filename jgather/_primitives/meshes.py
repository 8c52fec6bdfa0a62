"""Runs a primitive on a mesh, explicit or automatic, as its family's one rule splits it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh

from jgather._backends.site import Site
from jgather._base import sharding
from jgather._primitives.automatic import ByShard, calls_a_kernel, on_one_device, take_over
from jgather._primitives.calls import call_of
from jgather._primitives.compiling import lower_through

_LARGE_RESULT = 2**16  # Elements.


def lower_by_shard(
    primitive: Primitive, direct: Callable[..., jax.Array], split: Callable[..., ByShard]
) -> None:
    lower_through(primitive, functools.partial(run_by_shard, primitive, direct, split))


def run_by_shard(
    primitive: Primitive,
    direct: Callable[..., jax.Array],
    split: Callable[..., ByShard],
    *operands: jax.Array,
    site: Site,
    **params: Any,
) -> jax.Array:
    """`direct(*operands, site=..., **params)`, or on a mesh what `split(*their types, ...)` makes of it.

    `split` is also given `spec`, the split of the result, the `mesh`, and whether that `is_automatic`.
    """
    mesh = sharding.mesh_of(*operands)
    if mesh.explicit_axes:
        with jax.sharding.use_abstract_mesh(mesh):
            types = list(map(jax.typeof, operands))
            spec = sharding.spec_of(primitive.abstract_eval(*types, **params)[0])
            plan = split(*types, spec=spec, mesh=mesh, is_automatic=False, **params)
            return sharding.reshard(on_shards(plan, mesh, operands), spec, mesh)
    if not site.stand_ins:
        return direct(*operands, site=site, **params)

    call = call_of(operands, params["tree"]) if "tree" in params else None
    backend = (call.plan if call else params["plan"]).backend
    alone = on_one_device(functools.partial(direct, site=site.on_a_shard, **params), operands)
    # Even without a kernel: XLA's own collectives may drop a NaN from an extreme, and move a split table.
    is_extreme = getattr(call, "operation", params.get("combine")) in ("max", "min")
    is_large = alone.out_avals[0].size >= _LARGE_RESULT
    if backend == "xla" or not (calls_a_kernel(alone) or is_extreme or is_large):
        return direct(*operands, site=replace(site, stand_ins=()), **params)

    def as_xla_split_it(types: Sequence[Any], results: Sequence[Any], mesh: AbstractMesh) -> ByShard:
        return split(*types, spec=sharding.spec_of(results[0]), mesh=mesh, is_automatic=True, **params)

    on_xla = direct(*operands, site=site, **params)
    return take_over([on_xla], operands, as_xla_split_it, site, insists=backend == "native")[0]


def on_shards(plan: ByShard, mesh: AbstractMesh, operands: Sequence[jax.Array]) -> jax.Array:
    """The plan's one result, on an explicit mesh."""
    return jax.shard_map(
        lambda *shards: plan.function(*shards)[0],
        mesh=mesh,
        in_specs=tuple(map(sharding.partition_spec, plan.operands)),
        out_specs=sharding.partition_spec(plan.results[0]),
        axis_names=frozenset(mesh.explicit_axes),
        check_vma=False,
    )(*(sharding.reshard(x, spec, mesh) for x, spec in zip(operands, plan.operands, strict=True)))
