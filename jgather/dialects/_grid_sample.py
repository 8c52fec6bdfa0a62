"""The `grid_sample` of PyTorch and ONNX: channels first, and points from -1 to 1, innermost axis first."""

import math
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from jgather._base import dtypes, sharding
from jgather._base.canonical import Plan
from jgather._base.grids import MAX_DEPTH, AnyBoundary
from jgather._base.splines import AnyMethod
from jgather._operators.gathers import gather
from jgather._operators.grids import read_between
from jgather.dialects._reflection import fold

PADDINGS = ("zeros", "border", "reflection")
METHODS: dict[str, AnyMethod] = {
    "nearest": "nearest",
    **dict.fromkeys(("linear", "bilinear"), "linear"),
    **dict.fromkeys(("cubic", "bicubic"), "sharp cubic"),
}


class Sampling(NamedTuple):
    method: AnyMethod
    padding: str
    align_corners: bool
    # Whether the nearest cell is found before the reflection. Halves round to even, so the order shows.
    rounds_first: bool

    @property
    def pads_the_point(self) -> bool:
        """Whether the padding moves a point into the image. For a cubic, it moves each cell instead."""
        return self.padding != "zeros" and self.method != "sharp cubic"

    @property
    def boundary(self) -> AnyBoundary:
        if self.padding == "reflection" and not self.pads_the_point:
            return "mirror" if self.align_corners else "reflect"
        return "fill" if self.padding == "zeros" else "clip"


def grid_sample(operator: str, image: jax.Array, grid: jax.Array, sampling: Sampling) -> jax.Array:
    def refuse(rule: str) -> NoReturn:
        raise ValueError(
            f"{operator}: {rule}. Got an input of shape {image.shape} and a grid of shape {grid.shape}."
        )

    depth = image.ndim - 2
    if not 1 <= depth <= MAX_DEPTH:
        refuse(f"the input must be [batch, channels, *cells], with 1 to {MAX_DEPTH} axes of cells")
    if grid.ndim != image.ndim or grid.shape[0] != image.shape[0] or grid.shape[-1] != depth:
        refuse(
            f"for an input [batch, channels, *cells], the grid must be [batch, *points, {depth}], with the "
            "same batch and rank"
        )
    if 0 in image.shape[2:]:
        refuse("the input has no cells to read")
    if not jnp.issubdtype(grid.dtype, jnp.floating):
        raise TypeError(f"{operator}: the grid must hold floats from -1 to 1, got {grid.dtype}.")
    return _sample(image, grid, sampling, Plan(operator, 1))


@partial(jax.jit, static_argnums=(2, 3))
def _sample(image: jax.Array, grid: jax.Array, sampling: Sampling, plan: Plan) -> jax.Array:
    with sharding.on_one_mesh(image, grid) as (image, grid):
        sizes = image.shape[2:]
        grid = sharding.unshard(grid, [grid.ndim - 1]).astype(dtypes.accumulator(grid.dtype))
        coords = [
            _in_cells(x, size, sampling)
            for x, size in zip(jnp.unstack(grid, axis=-1)[::-1], sizes, strict=True)
        ]
        if sampling.method == "nearest":
            return _nearest(image, coords)
        cells, points = jnp.moveaxis(image, 1, -1), jnp.stack(coords, -1)
        values = read_between(cells, points, plan, sampling.method, sampling.boundary)
        return jnp.moveaxis(values, -1, 1).astype(image.dtype)


def _in_cells(x: jax.Array, size: Any, sampling: Sampling) -> jax.Array:
    """The coordinate in cells, which is infinite only where that is to read NaN."""
    last = jnp.asarray(size - 1, x.dtype)
    x = (x + 1) * (last / 2) if sampling.align_corners else (x + 1) * ((last + 1) / 2) - 0.5
    if sampling.method == "nearest" and sampling.rounds_first:
        x = jnp.rint(x)
    if sampling.padding == "reflection":
        if not sampling.pads_the_point:
            return x
        x = fold(x, size, repeats_edge=not sampling.align_corners)
    low, high = (0, last) if sampling.pads_the_point else (-2, last + 2)
    # As in PyTorch, a coordinate on the border has no gradient.
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _nearest(image: jax.Array, coords: list[jax.Array]) -> jax.Array:
    """Reads each channel's plane by one flat index, so nothing is transposed."""
    sizes = image.shape[2:]
    cells = [jnp.rint(lax.stop_gradient(x)) for x in coords]
    is_nan = jnp.isnan(sum(cells))
    ids = jnp.zeros_like(is_nan, int)
    for cell, size in zip(cells, sizes, strict=True):
        ids = jnp.where((ids >= 0) & (cell >= 0) & (cell < size), ids * size + cell.astype(int), -1)
    planes = sharding.unshard(image, range(2, image.ndim)).reshape(*image.shape[:2], math.prod(sizes))
    fill = jnp.where(is_nan, dtypes.poison(image.dtype), jnp.zeros((), image.dtype))[:, None]
    return gather(planes, ids, 2, batch_dims=1, mode="fill", fill_value=fill, wrap_negative=False)
