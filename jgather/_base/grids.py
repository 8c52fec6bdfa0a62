"""The one form to which every read and update between the cells of a grid reduces.

    grid                  [*batch, *cells, *channels]; with the "hash" boundary, `cells` is one axis of rows
    coords, directions    [*batch, *points, depth]
    values                [*batch, *points, *channels]

A point has a few taps on each axis (`splines.py`), and a corner for each choice of taps. A corner's weight is
the product of its shares along the axes, differentiated in the coordinates once along each of the point's
`directions`. The operations are

    interpolate    values[point] = the sum over corners of weight * grid[corner]
    deposit        grid[corner] += weight * values[point]
    slopes         the gradient in `coords` of values[point] · interpolate(grid)[point]

They are the derivatives of one number, the sum of `grid * weight * values`, in the values, the grid and one
more direction. So they are each other's transposes, and a derivative in the coordinates adds a direction.

A point with a coordinate that is not finite is left out, whatever its values and directions hold. So is
a corner whose weight is 0, whatever its cell holds.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base.canonical import Plan, Shape
from jgather._base.dtypes import accumulator
from jgather._base.sharding import ArrayType
from jgather._base.splines import SPLINES, AnyMethod, Spline

Operation = Literal["interpolate", "deposit", "slopes"]
Boundary = Literal["clip", "wrap", "fill", "hash"]
# These serve the dialects. Beyond `a b c` they put `b a b` and `c b a`.
AnyBoundary = Boundary | Literal["mirror", "reflect"]
Role = Literal["grid", "coords", "values"]

# In the order of the enums in kernels/cpu/grids/problem.h.
OPERATIONS: tuple[Operation, ...] = ("interpolate", "deposit", "slopes")
BOUNDARIES: tuple[Boundary, ...] = ("clip", "wrap", "fill", "hash")
ALL_BOUNDARIES: tuple[AnyBoundary, ...] = (*BOUNDARIES, "mirror", "reflect")

PRIMES = (1, 2654435761, 805459861, 3674653429, 2097192037, 1434869437)
MAX_DEPTH = len(PRIMES)

_RESULTS: dict[Operation, Role] = {"interpolate": "values", "deposit": "grid", "slopes": "coords"}
_STATIC = {"static": True}


def period_of(boundary: AnyBoundary, size: Any) -> Any:
    """After how many cells an axis repeats, under a boundary that makes it."""
    if boundary == "mirror":
        return jax.core.max_dim(2 * size - 2, 1)
    return 2 * size if boundary == "reflect" else size


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GridCall:
    """An operation and its operands. The plan's `axis` counts the batch axes."""

    operation: Operation = field(metadata=_STATIC)
    result: ArrayType = field(metadata=_STATIC)
    plan: Plan = field(metadata=_STATIC)
    method: AnyMethod = field(metadata=_STATIC)
    boundary: AnyBoundary = field(metadata=_STATIC)
    sizes: Shape = field(metadata=_STATIC)  # Of the cells' axes, in the whole grid.
    coords: Any
    grid: Any = None  # For a deposit, what it adds to, if not to zeros.
    values: Any = None
    directions: tuple[Any, ...] = ()
    origin: Any = None  # If `grid` is one device's part, its first cell. Other cells count as outside.
    poison: bool = field(default=False, metadata=_STATIC)  # A point that is left out reads NaN, not 0.
    # Whether a derivative's call has the same points. It steers speed only.
    shares_points: bool = field(default=False, metadata=_STATIC)

    @property
    def result_role(self) -> Role:
        return _RESULTS[self.operation]

    @property
    def depth(self) -> int:
        return self.coords.shape[-1]

    @property
    def spline(self) -> Spline:
        return SPLINES[self.method]

    @property
    def corners(self) -> int:
        """Of one point."""
        return self.spline.taps**self.depth

    @property
    def has_constant_weights(self) -> bool:
        """Whether one more derivative in the coordinates would make all the weights 0."""
        return len(self.directions) + (self.operation == "slopes") == self.depth * self.spline.degree

    @property
    def cell_axes(self) -> range:
        return range(self.plan.axis, self.plan.axis + len(self.sizes))

    @property
    def batch_shape(self) -> Shape:
        return self.coords.shape[: self.plan.axis]

    @property
    def points_shape(self) -> Shape:
        return self.coords.shape[self.plan.axis : -1]

    @property
    def cells_shape(self) -> Shape:
        return self.shape_of("grid")[self.cell_axes.start : self.cell_axes.stop]

    @property
    def channels_shape(self) -> Shape:
        return self.shape_of("grid")[self.cell_axes.stop :]

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape_of("grid") or 0 in self.coords.shape

    @property
    def wide(self) -> np.dtype:
        """The dtype of the products and sums."""
        rows = [x.dtype for x in (self.grid, self.values) if x is not None]
        return accumulator(np.float32, *rows, *([] if self.operation == "slopes" else [self.result.dtype]))

    @property
    def weights_dtype(self) -> np.dtype:
        return np.dtype(jnp.finfo(self.wide).dtype)

    def shape_of(self, role: Role) -> Shape:
        return self.result.shape if role == self.result_role else getattr(self, role).shape

    def unrounded(self) -> "GridCall":
        """The same call, for a result that is still to be added to others."""
        return replace(self, result=self.result._replace(dtype=accumulator(self.result.dtype)))
