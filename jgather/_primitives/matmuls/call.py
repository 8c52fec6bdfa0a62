"""The one form of every product with looked-up matrices.

    ids         [*batch, *lookups]
    x           [*batch, *lookups, k]
    matrices    [*batch, count, k, n]
    y           [*batch, *lookups, n]

A call has two of the last three and computes the other. Each is a derivative of one number, the sum over
lookups of `x @ matrices[id] @ y`, so the three calls are each other's transposes. A lookup whose id is out of
range takes no part, whatever its rows hold. Negative ids are out of range.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import numpy as np

from jgather._base.canonical import Plan, Shape
from jgather._base.dtypes import accumulator
from jgather._base.sharding import ArrayType

Role = Literal["x", "matrices", "y"]
ROLES: tuple[Role, ...] = ("x", "matrices", "y")

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MatmulCall:
    result_role: Role = field(metadata=_STATIC)
    result: ArrayType = field(metadata=_STATIC)
    plan: Plan = field(metadata=_STATIC)  # Its `axis` is the number of batch axes.
    precision: Any = field(metadata=_STATIC)
    ids: Any
    x: Any = None
    matrices: Any = None
    y: Any = None

    @property
    def given_roles(self) -> list[Role]:
        return [role for role in ROLES if role != self.result_role]

    def shape_of(self, role: Role) -> Shape:
        return self.result.shape if role == self.result_role else getattr(self, role).shape

    @property
    def wide(self) -> np.dtype:
        """The dtype of the sums."""
        return accumulator(self.result.dtype, *(getattr(self, role).dtype for role in self.given_roles))

    def unrounded(self) -> "MatmulCall":
        return replace(self, result=self.result._replace(dtype=self.wide))

    def with_arrays(self, **arrays: Any) -> "MatmulCall":
        return replace(self, **arrays)
