"""Moves matrix products from the edges to the rows, which are fewer. This is algebra, for any device."""

from jgather._fuse.rules.moves.after_lookups import products_of_lookups
from jgather._fuse.rules.moves.before_sums import sums_of_products
from jgather._fuse.rules.moves.slices import slices_of_products

__all__ = ["products_of_lookups", "slices_of_products", "sums_of_products"]
