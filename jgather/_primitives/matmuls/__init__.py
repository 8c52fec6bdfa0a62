"""Products of rows with looked-up matrices, and their gradient in the matrices, with all their rules."""

from jgather._primitives.matmuls import batching, derivatives, partitioning  # noqa: F401  (These register rules.)
from jgather._primitives.matmuls.primitives import grouped_outer, grouped_product

__all__ = ["grouped_outer", "grouped_product"]
