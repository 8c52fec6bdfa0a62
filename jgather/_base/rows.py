"""The form of work on the distinct rows of a sparse gradient.

The rows lie in slots, by rising id, and spare slots follow. Their values are described twice: as an array,
and by a recipe that sums them from a pooled cotangent. Kernels follow the recipe, so that the array is never
made and spare slots cost nothing. Everything else reads the array. XLA drops whichever goes unused.

    sums          each slot's sum of the terms whose `lookup_ids` name its row
    directed      the values, through the recipe's direction
    used          the values, but spare slots may hold anything
    squares       each slot's sum of squares
    flaws         for each slot, 1 if a value is not finite, and otherwise 0
    add           `target[ids] += values`, rounded once, and stochastically if there is a seed other than 0
    decay         `target[ids] = decay.of(target[ids], values)`
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax

from jgather._base.canonical import Plan, Shape
from jgather._base.rules import Decay, Direction

Operation = Literal["sums", "directed", "used", "squares", "flaws", "add", "decay"]

_STATIC = {"static": True}


class TableShape(NamedTuple):
    """A table whose ids count through its first `row_axes` axes."""

    shape: Shape
    row_axes: int = 1

    @property
    def rows(self) -> Any:
        """Also the id of a spare slot."""
        return math.prod(self.shape[: self.row_axes])

    @property
    def row_shape(self) -> Shape:
        return self.shape[self.row_axes :]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Terms:
    """A row for each lookup: `source[picks] * weights`, under a mask, as for edges."""

    source: Any
    picks: Any = None  # If absent, each row of the source serves as many consecutive lookups.
    weights: Any = None  # [lookups, *some leading axes of a row]
    mask: Any = None  # [lookups, bytes]

    def are_the_source(self, lookups: int) -> bool:
        return (
            len(self.source) == lookups and self.picks is None and self.weights is None and self.mask is None
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recipe:
    """A slot's value is `last_scale * direction.of(scale * sum of its terms)`. Unless live, all are spare."""

    # Each slot's id. If `is_grouped`, then where each slot's lookups start and the last one's end, and then
    # the lookups in that order. If not, each slot has one term.
    groups: Any
    terms: Terms
    is_grouped: bool = field(default=False, metadata=_STATIC)
    scale: Any = 1.0
    direction: Direction | None = None
    last_scale: Any = 1.0
    is_live: Any = True


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Slots:
    table: TableShape = field(metadata=_STATIC)
    plan: Plan = field(metadata=_STATIC)  # Of which only the name and the choices of back end apply.
    ids: Any
    values: Any
    recipe: Recipe | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowCall:
    operation: Operation = field(metadata=_STATIC)
    slots: Slots  # With a recipe. For "sums" they have no values, and for "directed" those before it.
    lookup_ids: Any = None
    target: Any = None
    decay: Decay | None = None
    seed: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Grouping:
    """Gives the distinct rows that `ids` name, in as many slots as there can be, and a recipe's groups."""

    ids: Any  # Each is a row, or `rows` for none.
    rows: int = field(metadata=_STATIC)
    plan: Plan = field(metadata=_STATIC)

    @property
    def slots(self) -> int:
        return min(self.ids.size, self.rows)
