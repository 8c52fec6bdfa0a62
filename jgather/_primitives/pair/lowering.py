"""Lowers the pair: shard by shard on a mesh, otherwise straight to a back end."""

import jax

from jgather._backends import pair as backend
from jgather._backends.site import Site
from jgather._base import sharding
from jgather._base.canonical import Plan
from jgather._primitives.compiling import lower_through
from jgather._primitives.meshes import lower_by_shard
from jgather._primitives.pair import partitioning
from jgather._primitives.pair.primitives import gather_p, scatter_p


def _gather(table: jax.Array, ids: jax.Array, fill: jax.Array, *, plan: Plan, site: Site) -> jax.Array:
    """On an automatic mesh it stays with XLA, which fuses it with its neighbours."""
    mesh = sharding.mesh_of(table, ids, fill)
    if not mesh.explicit_axes:
        return backend.gather(table, ids, fill, plan=plan, site=site)
    with jax.sharding.use_abstract_mesh(mesh):
        return partitioning.gather(table, ids, fill, plan, mesh)


lower_through(gather_p, _gather)
lower_by_shard(scatter_p, backend.scatter, partitioning.scatter)
