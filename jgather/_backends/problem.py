"""What a kernel is asked to do, as static facts."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from jgather._base.canonical import Purpose

Combine = Literal["sum", "set", "prod", "max", "min"]


@dataclass(frozen=True)
class Problem:
    """A gather or scatter, reshaped (never transposed) to four axes.

    The table is `[batch, outer, rows, width]`, and the values read from it or combined into it are
    `[batch, outer, lookups, width]`. The int32 ids are `[batch, lookups, 1]`, or with `per_column`
    `[batch, lookups, width]`, and then `outer` is 1. No length is 0.

    Ids may hold any value. One outside `[0, rows)`, or `[-rows, rows)` with `wrap_negative`, reads the
    fill value and updates nothing.
    """

    operation: Literal["gather"] | Combine
    table_dtype: np.dtype
    values_dtype: np.dtype  # The table's, or half precision summed into a float32 table.
    batch: int
    outer: int
    rows: int
    lookups: int
    width: int
    per_column: bool = False
    wrap_negative: bool = False
    onto_zeros: bool = False  # A sum's table is known to be zeros, so it need not be read.
    deterministic: bool = False
    # These steer the choice of a method, and never change what it must compute.
    reads_scalar_fill: bool = False  # A gather whose ids may be bad, and that has one fill value.
    has_many_fills: bool = False  # A gather whose fill value is an array, which takes a kernel a second pass.
    has_unequal_repeats: bool = True  # Perhaps, so that XLA must find the last of them for a "set".
    stands_alone: bool = False  # As in `Plan`, as is the next.
    purpose: Purpose = "result"

    @property
    def table_shape(self) -> tuple[int, int, int, int]:
        return (self.batch, self.outer, self.rows, self.width)

    @property
    def values_shape(self) -> tuple[int, int, int, int]:
        return (self.batch, self.outer, self.lookups, self.width)

    @property
    def ids_shape(self) -> tuple[int, int, int]:
        return (self.batch, self.lookups, self.width if self.per_column else 1)
