"""Lowers the pair: shard by shard on an explicit mesh, otherwise straight to a back end."""

from typing import Any

import jax

from jgather._backends import dispatch
from jgather._backends.site import Site
from jgather._pair import partitioning
from jgather._pair.primitives import gather_p, scatter_p
from jgather._primitive import lower_through
from jgather._sharding import mesh_of


def _lower(primitive: Any, direct: Any, sharded: Any) -> None:
    def function(*operands: jax.Array, site: Site, **params: Any) -> jax.Array:
        mesh = mesh_of(*operands)
        if not mesh.explicit_axes:
            return direct(*operands, site=site, **params)
        with jax.sharding.use_abstract_mesh(mesh):
            return sharded(*operands, mesh=mesh, **params)

    lower_through(primitive, function)


_lower(gather_p, dispatch.gather, partitioning.gather)
_lower(scatter_p, dispatch.scatter, partitioning.scatter)
