"""The one form to which every bag, message pass and dot of lookups reduces.

An edge joins a row of a `source` array to a row of a `target` array. Its term is its source row times its
weights, and the operations are

    sum        target[edge] += term              max, min   the same with another reduction
    dot        weights[edge] = source row * target row, summed over the axes that the weights lack
    winners    a mask of the elements where the term equals the target row

Sum and dot are the derivatives of one number, the sum over edges of `source * weights * target`. So each
one's transposes are the other, or a sum along the reversed edges.

    ids                 [*edges]
    offsets             [*edges[:-1], rows]
    source, target      [*some of the edges' axes, rows, *row], without `rows` at an end that has no index
    weights             [*edges, *leading axes of the row, each of which may have length 1]
    mask                [*edges, bytes]: a bit for each element of a row, lowest bit first

An edge that has no row at either end is left out, whatever its weights and its other row hold. So is an
element whose bit is clear.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base.canonical import Plan, Shape, count_from_start, in_range
from jgather._base.dtypes import Digit, accumulator, padding_mark
from jgather._base.packing import Packing
from jgather._base.sharding import ArrayType

Operation = Literal["sum", "max", "min", "dot", "winners"]
Role = Literal["source", "weights", "target", "mask"]

_RESULTS: dict[Operation, Role] = {"dot": "weights", "winners": "mask"}
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class End:
    """Which row of an array each edge touches.

    The array leads with `axes` of the edges. Then `ids` name a row, or `offsets` say where each row's edges
    start along their last axis. With neither, the position along `axes` is the row.
    """

    axes: tuple[int, ...] = field(default=(), metadata=_STATIC)
    ids: Any = None
    offsets: Any = None  # Each is raised to the one before it, and clamped to the edges.
    wrap_negative: bool = field(default=False, metadata=_STATIC)
    marks_padding: bool = field(default=False, metadata=_STATIC)  # With an id that poisons nothing.
    # The ids are known not to change along this many of the edges' last axes.
    constant_axes: int = field(default=0, metadata=_STATIC)

    @property
    def has_index(self) -> bool:
        return self.ids is not None or self.offsets is not None

    @property
    def rank(self) -> int:
        """How many axes of the array come before a row."""
        return len(self.axes) + self.has_index

    def names_a_row(self, rows: Any) -> jax.Array:
        return in_range(self.ids[..., None], (rows,), self)

    def is_padding(self) -> jax.Array:
        return (self.ids == padding_mark(self.ids.dtype)) & self.marks_padding

    @property
    def varying_shape(self) -> Shape:
        """Of the ids, with 1 where they are known to be constant."""
        assert self.ids is not None
        return (*self.ids.shape[: self.ids.ndim - self.constant_axes], *[1] * self.constant_axes)

    def from_start(self, rows: Any) -> jax.Array:
        """The ids, with negative ones wrapped if this end wraps them. Bad ids stay out of range."""
        return count_from_start(self.ids[..., None], (rows,), self)[..., 0]

    def renumbered(self, rows: Any, new_ids: jax.Array) -> "End":
        """This end with `new_ids` where it named a row. Padding and bad ids stay what they were."""
        others = jnp.where(self.is_padding(), padding_mark(new_ids.dtype), new_ids.dtype.type(-1))
        ids = jnp.where(self.names_a_row(rows), new_ids, others)
        return End(self.axes, ids, marks_padding=True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Edges:
    shape: Shape = field(metadata=_STATIC)
    source: End
    target: End
    mask: Any = None

    def reversed(self) -> "Edges":
        return replace(self, source=self.target, target=self.source)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EdgeCall:
    """One operation with its operands. A sum that is given a `target` adds to it, in place."""

    operation: Operation = field(metadata=_STATIC)
    result: ArrayType = field(metadata=_STATIC)
    plan: Plan = field(metadata=_STATIC)  # Of which only the name and the choices of back end apply.
    edges: Edges
    source: Any
    weights: Any = None  # Ones if absent.
    target: Any = None
    # Whether an edge whose source id is bad, and not padding, makes its target NaN, or its dtype's poison.
    poison: bool = field(default=False, metadata=_STATIC)
    # Whether a sum of floats, from ids and without a mask or a start, is divided by the edges that it keeps.
    mean: bool = field(default=False, metadata=_STATIC)
    # Whether an extreme gives 0, and not its identity, in a row that keeps no edge.
    empty_is_zero: bool = field(default=False, metadata=_STATIC)
    # Reads only this digit of each integer in the source, for long division.
    digit: Digit | None = field(default=None, metadata=_STATIC)
    # Of a quantised source, which ids index. Its last axis then holds a record in place of the elements.
    packing: Packing | None = field(default=None, metadata=_STATIC)

    @property
    def result_role(self) -> Role:
        return _RESULTS.get(self.operation, "target")

    def shape_of(self, role: Role) -> Shape:
        return self.result.shape if role == self.result_role else getattr(self, role).shape

    def rows_of(self, role: Role) -> Any:
        """The length of the axis that an end indexes."""
        return self.shape_of(role)[len(getattr(self.edges, role).axes)]

    def all_rows_of(self, role: Role) -> Any:
        """How many rows the array at an end has, through all its leading axes."""
        return math.prod(self.shape_of(role)[: getattr(self.edges, role).rank])

    @property
    def stored_row_shape(self) -> Shape:
        return self.source.shape[self.edges.source.rank :]

    @property
    def row_shape(self) -> Shape:
        stored = self.stored_row_shape
        return stored if self.packing is None else (*stored[:-1], self.packing.width)

    @property
    def heads_shape(self) -> Shape:
        """The axes that weights have beyond the edges', with a 1 for each further axis of the row."""
        has_weights = self.weights is not None or self.operation == "dot"
        own = self.shape_of("weights")[len(self.edges.shape) :] if has_weights else ()
        return (*own, *[1] * (len(self.row_shape) - len(own)))

    @property
    def wide(self) -> np.dtype:
        """The dtype of the arithmetic."""
        arrays = (
            self.source,
            self.weights,
            self.target,
            None if self.operation == "winners" else self.result,
        )
        return accumulator(*(x.dtype for x in arrays if x is not None))

    @property
    def is_empty(self) -> bool:
        """Whether no edge has both of its rows, or the rows have no element."""
        return any(0 in shape for shape in (self.edges.shape, self.source.shape, self.shape_of("target")))

    def returning(self, dtype: Any) -> "EdgeCall":
        return replace(self, result=self.result._replace(dtype=np.dtype(dtype)))
