"""Lowers the bag primitive: shard by shard on an explicit mesh, otherwise to a kernel or to XLA."""

from functools import partial

import jax

from jgather._backends.choice import site_refusal
from jgather._backends.site import Site
from jgather._bags import finishing, partitioning, xla
from jgather._bags.primitive import FACTORS, Call, bag_p
from jgather._primitive import lower_through
from jgather._sharding import mesh_of


def _lower(*operands: jax.Array, call: Call, names: tuple[str, ...], site: Site) -> jax.Array:
    arrays, mesh = dict(zip(names, operands, strict=True)), mesh_of(*operands)
    if mesh.explicit_axes:
        with jax.sharding.use_abstract_mesh(mesh):
            return partitioning.run(call, arrays, mesh)
    reason = site_refusal(site, call.plan.backend) or "there is no kernel for bags"
    if call.plan.backend == "native" and call.result in FACTORS:
        raise ValueError(
            f'{call.plan.operator}: backend="native" has no kernel for this sum of {call.dtype}: {reason}. '
            'Pass backend="auto" to use XLA where no kernel can run.'
        )
    return finishing.around_plain_call(partial(xla.run, site=site), call, arrays)


lower_through(bag_p, _lower)
