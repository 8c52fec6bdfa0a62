"""Fused bags: `gather_reduce`, and the one primitive that computes it and all its derivatives."""

from jgather._bags import lowering, rules  # noqa: F401  (These register the rules.)
from jgather._bags.operator import gather_reduce
from jgather._bags.primitive import bag_p
from jgather._bags.rows import table_gradient_rows

__all__ = ["bag_p", "gather_reduce", "table_gradient_rows"]
