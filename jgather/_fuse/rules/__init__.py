"""The rewrites, in the order in which they are tried. Each is a `rewriting.Rule`."""

from jgather._fuse.rewriting import Rule
from jgather._fuse.rules.broadcasts import broadcasts_in_sums
from jgather._fuse.rules.casts import casts_after_lookups
from jgather._fuse.rules.float16 import float16_overflows, unrounded_float16_sums
from jgather._fuse.rules.loops import edge_programs, tiles, tiles_for_a_bound
from jgather._fuse.rules.matrices import looked_up_matrices
from jgather._fuse.rules.moves import products_of_lookups, slices_of_products, sums_of_products
from jgather._fuse.rules.one_hots import products_with_one_hots
from jgather._fuse.rules.ordering import reads_before_updates
from jgather._fuse.rules.products import half_sums, products, scatters, wide_products
from jgather._fuse.rules.repeated_ids import repeated_ids
from jgather._fuse.rules.repeated_tables import repeated_tables
from jgather._fuse.rules.small_matrices import small_matrices
from jgather._fuse.rules.sparse_matrices import sparse_matrices

RULES: tuple[Rule, ...] = (
    sparse_matrices,
    products_with_one_hots,
    repeated_ids,
    repeated_tables,
    small_matrices,
    unrounded_float16_sums,
    float16_overflows,
    slices_of_products,
    sums_of_products,
    products_of_lookups,
    looked_up_matrices,
    wide_products,
    tiles,
    edge_programs,
    tiles_for_a_bound,
    products,
    scatters,
    half_sums,
    reads_before_updates,
    casts_after_lookups,
    broadcasts_in_sums,
)
