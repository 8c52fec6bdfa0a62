"""Differentiable gather and scatter operators for JAX."""

from jgather import shapes
from jgather._gathers import gather, gather_elements, gather_nd
from jgather._indices.counting import count_out_of_range
from jgather._scatters import scatter, scatter_elements, scatter_nd

__all__ = [
    "count_out_of_range",
    "gather",
    "gather_elements",
    "gather_nd",
    "scatter",
    "scatter_elements",
    "scatter_nd",
    "shapes",
]
