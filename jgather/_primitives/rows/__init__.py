"""Work on the distinct rows of a sparse gradient, in the form that `jgather._base.rows` describes."""

from jgather._primitives.rows.operations import (
    add,
    after,
    decay,
    directed,
    is_finite,
    only_if,
    scaled,
    settled,
    squares_by_slot,
    stored_in,
    sum_by_row,
)
from jgather._primitives.rows.plain import each_row_once, picks_of, read, sum_terms, without_spares, write

__all__ = [
    "add",
    "after",
    "decay",
    "directed",
    "each_row_once",
    "is_finite",
    "only_if",
    "picks_of",
    "read",
    "scaled",
    "settled",
    "squares_by_slot",
    "stored_in",
    "sum_by_row",
    "sum_terms",
    "without_spares",
    "write",
]
