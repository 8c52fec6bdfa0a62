"""Sums, maxima and dots of looked-up rows times factors, for the edge and scatter kernels."""

from jgather._fuse.rules.products.rules import half_sums, products, scatters, wide_products

__all__ = ["half_sums", "products", "scatters", "wide_products"]
