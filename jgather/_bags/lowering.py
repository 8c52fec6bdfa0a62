"""Lowers the bag primitive: shard by shard on an explicit mesh, otherwise to a kernel or to XLA."""

from functools import partial

import jax

from jgather._backends.choice import _site_refusal
from jgather._backends.site import Site
from jgather._bags import cpu, finishing, partitioning, xla
from jgather._bags.primitive import FACTORS, Arrays, Call, bag_p, is_empty
from jgather._base.sharding import mesh_of
from jgather._primitives.compiling import lower_through


def _lower(*operands: jax.Array, call: Call, names: tuple[str, ...], site: Site) -> jax.Array:
    arrays, mesh = dict(zip(names, operands, strict=True)), mesh_of(*operands)
    if mesh.explicit_axes:
        with jax.sharding.use_abstract_mesh(mesh):
            return partitioning.run(call, arrays, mesh)
    if not is_empty(call, arrays):
        reason = _refusal(call, arrays, site)
        if reason is None:
            return cpu.run(call, arrays)
        if call.plan.backend == "native" and call.result in FACTORS:
            raise ValueError(
                f'{call.plan.operator}: backend="native" has no kernel for this sum: {reason}. '
                'Pass backend="auto" to use XLA where no kernel can run.'
            )
    return finishing.around_plain_call(partial(xla.run, site=site), call, arrays)


def _refusal(call: Call, arrays: Arrays, site: Site) -> str | None:
    if reason := _site_refusal("pair", site, call.plan.backend):
        return reason
    return cpu.refusal(call, arrays) if site.platform == "cpu" else "only CPUs have kernels for bags"


lower_through(bag_p, _lower)
