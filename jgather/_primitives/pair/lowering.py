"""Lowers the pair: shard by shard on an explicit mesh, otherwise straight to a back end."""

from typing import Any

import jax

from jgather._backends import pair as backend
from jgather._backends.site import Site
from jgather._base.sharding import mesh_of
from jgather._primitives.compiling import lower_through
from jgather._primitives.pair import partitioning
from jgather._primitives.pair.primitives import gather_p, scatter_p


def _lower(primitive: Any, direct: Any, sharded: Any) -> None:
    def function(*operands: jax.Array, site: Site, **params: Any) -> jax.Array:
        mesh = mesh_of(*operands)
        if not mesh.explicit_axes:
            return direct(*operands, site=site, **params)
        with jax.sharding.use_abstract_mesh(mesh):
            return sharded(*operands, mesh=mesh, **params)

    lower_through(primitive, function)


_lower(gather_p, backend.gather, partitioning.gather)
_lower(scatter_p, backend.scatter, partitioning.scatter)
