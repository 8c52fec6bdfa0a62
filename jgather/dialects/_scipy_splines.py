"""SciPy's `map_coordinates` at orders 2 to 5: a prefilter, and then a B-spline.

A B-spline smooths its cells. The prefilter undoes that beforehand, so that the curve passes through them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgather._base import sharding
from jgather._base.canonical import Plan, is_static
from jgather._base.grids import AnyBoundary
from jgather._base.splines import SPLINES, AnyMethod
from jgather._operators.gathers import gather
from jgather._operators.grids import read_between
from jgather.dialects._reflection import fold

METHODS: dict[int, AnyMethod] = {2: "bspline2", 3: "bspline3", 4: "bspline4", 5: "bspline5"}

# For each of SciPy's modes, the boundary of the prefilter and that of the spline.
_BOUNDARIES: dict[str, tuple[AnyBoundary, AnyBoundary]] = {
    "constant": ("mirror", "mirror"),
    "grid-constant": ("mirror", "clip"),
    "nearest": ("reflect", "clip"),
    "wrap": ("mirror", "mirror"),
    "grid-wrap": ("wrap", "wrap"),
    "mirror": ("mirror", "mirror"),
    "reflect": ("reflect", "reflect"),
    "grid-mirror": ("reflect", "reflect"),
}
_MARGIN = 12  # Cells that SciPy adds at each end, for the modes that its prefilter has no boundary for.
_BLOCK = 32  # Cells that one matrix product filters.
_FARTHEST = 64  # No cell has an effect at this distance that float64 can hold.


def read(
    plan: Plan, grid: jax.Array, axes: list[jax.Array], fill: Any, order: int, mode: str, prefilter: bool
) -> jax.Array:
    """`grid`, `fill` and the coordinates in `axes` are floats, and the last have one shape."""
    filter_boundary, boundary = _BOUNDARIES[mode]
    grid, sizes, margin = sharding.whole(grid), grid.shape, 0
    if prefilter and mode in ("nearest", "grid-constant"):
        margin = _MARGIN
        grid = jnp.pad(grid, margin, "edge") if mode == "nearest" else _framed(grid, fill, margin)
    for _ in sizes if prefilter else ():
        grid = _filter_first_axis(grid, METHODS[order], filter_boundary)
    if mode == "grid-constant":
        grid, margin = _framed(grid, fill, 1), margin + 1
    moved = list(map(_wrapped, axes, sizes)) if mode == "wrap" else [x + margin for x in axes]
    values = read_between(grid, jnp.stack(moved, -1), plan, METHODS[order], boundary)
    if mode != "constant":
        return values
    outside = [(x < 0) | (x > size - 1) for x, size in zip(axes, sizes, strict=True)]
    return jnp.where(functools.reduce(jnp.logical_or, outside), fill, values)


def _framed(grid: jax.Array, fill: jax.Array, margin: int) -> jax.Array:
    return lax.pad(grid, fill, [(margin, margin, 0)] * grid.ndim)


def _wrapped(x: jax.Array, size: Any) -> jax.Array:
    """SciPy's `"wrap"`, in which the first cell and the last lie on one place."""
    period = jnp.asarray(jax.core.max_dim(size - 1, 1), x.dtype)
    rest = lax.rem(x, period)  # Exact, however far the point is.
    return jnp.where(x < 0, rest + period, jnp.where(x > period, rest, x))


def _filter_first_axis(grid: jax.Array, method: AnyMethod, boundary: AnyBoundary) -> jax.Array:
    """The prefilter along the first axis, which comes out as the last.

    SciPy runs a recurrence along each line. Its effect dies out within a few dozen cells, so here a band
    matrix does the same to a block of cells at a time, which vectorises and transposes well.
    """
    size, response = grid.shape[0], _response(method, float(jnp.finfo(grid.dtype).eps))
    block = min(size, _BLOCK) if is_static((size,)) else _BLOCK
    band = np.stack([np.pad(response, (cell, block - 1 - cell)) for cell in range(block)], 1)
    blocks = (size + block - 1) // block
    cells = block * jnp.arange(blocks)[:, None] + (jnp.arange(len(band)) - len(response) // 2)[None]
    cells = cells % size if boundary == "wrap" else fold(cells, size, boundary == "reflect")
    windows = gather(grid, cells, mode="clip", wrap_negative=False)
    filtered = jnp.einsum("bw...,wc->...bc", windows, band.astype(grid.dtype), precision="highest")
    return lax.slice_in_dim(filtered.reshape(*grid.shape[1:], blocks * block), 0, size, axis=-1)


@functools.cache
def _response(method: AnyMethod, eps: float) -> np.ndarray:
    """What the prefilter makes of a single 1 among zeros, as far out as that exceeds the rounding."""
    spline, count = SPLINES[method], 2 * _FARTHEST + 1
    fraction, smoothing = spline.taps % 2 / 2, np.zeros((count, count))
    for tap in range(spline.taps):
        x = 1 - fraction if spline.is_mirrored(tap) else fraction
        smoothing += np.polyval(spline.coefficients(tap, 0)[::-1], x) * np.eye(
            count, k=tap - spline.taps_below
        )
    response = np.linalg.solve(smoothing, np.eye(count)[_FARTHEST])
    return response[np.abs(response) > eps / 8]
