"""Lowers the pair: shard by shard on an explicit mesh, otherwise straight to a back end."""

from jgather._backends import pair as backend
from jgather._primitives.compiling import lower_by_shard
from jgather._primitives.pair import partitioning
from jgather._primitives.pair.primitives import gather_p, scatter_p

lower_by_shard(gather_p, backend.gather, partitioning.gather)
lower_by_shard(scatter_p, backend.scatter, partitioning.scatter)
