"""SciPy's `ndimage.map_coordinates`, with the rules of `jax.scipy.ndimage` at the orders that it has."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jgather._base import arguments, dtypes, sharding
from jgather._base.canonical import Plan
from jgather._base.grids import MAX_DEPTH
from jgather._base.straight_through import with_derivative_of
from jgather._operators.gathers import gather_nd
from jgather._operators.grids import read_between
from jgather.dialects import _scipy_splines
from jgather.dialects._reflection import fold

__all__ = ["map_coordinates"]

_OPERATOR = "scipy.map_coordinates"
_PLAN = Plan(_OPERATOR, 0)
_SCIPY_NAMES = {"grid-constant": "constant", "grid-wrap": "wrap", "grid-mirror": "reflect"}
_MODES = ("constant", "nearest", "wrap", "mirror", "reflect", *_SCIPY_NAMES)


def map_coordinates(
    input: ArrayLike,
    coordinates: Sequence[ArrayLike] | ArrayLike,
    order: int = 3,
    mode: str = "constant",
    cval: ArrayLike = 0.0,
    prefilter: bool = True,
) -> jax.Array:
    """Reads `input` at real-valued `coordinates`, one array for each of its axes. They broadcast together.

    >>> image = jnp.array([[0.0, 2.0], [4.0, 6.0]])
    >>> jgather.dialects.scipy.map_coordinates(image, [[0.5, 1.0], [0.5, 1.5]], order=1, cval=10).tolist()
    [3.0, 8.0]

    At orders 0 and 1, results and gradients are those of `jax.scipy.ndimage.map_coordinates`, so `"constant"`
    and `"wrap"` mean what SciPy calls `"grid-constant"` and `"grid-wrap"`. Those names work too. At the
    higher orders, which JAX lacks, every mode has SciPy's own meaning.

    Args:
        input: The result has its dtype. Integers are rounded to the nearest, and halves away from 0.
        coordinates: A sequence of arrays, or one array whose first axis is the sequence.
        order: 0 reads the nearest cell, where halves round away from 0. 1 interpolates linearly; for more
            than six axes that is left to JAX's function. 2 to 5 are splines of that degree, on up to six
            axes. The default is SciPy's.
        mode: What lies beyond `a b c`: `cval` for `"grid-constant"`, `c c c` for `"nearest"`, `a b c` for
            `"grid-wrap"`, `b a b` for `"mirror"`, and `c b a` for `"reflect"` or `"grid-mirror"`. From order
            2 on, `"constant"` gives `cval` for every point beyond the end cells, and `"wrap"` has a period
            of one cell less than the axis.
        cval: A number, which is cast to the dtype of `input`. For an integer `input` from order 2 on, it is
            rounded as SciPy rounds it. It may be traced and differentiated.
        prefilter: Whether a spline passes through the cells, which takes a pass over all of `input` for each
            axis. If not, the cells are the spline's coefficients, and it smooths them.
    """
    data = arguments.array(_OPERATOR, "input", input)
    if not 0 <= (order := arguments.static_int(_OPERATOR, "order", order)) <= 5:
        raise _UnsupportedError(f"{_OPERATOR}: order must lie between 0 and 5, got {order}.")
    if order > 1 and data.ndim > MAX_DEPTH:
        raise _UnsupportedError(
            f"{_OPERATOR}: order {order} takes at most {MAX_DEPTH} axes, got input of shape {data.shape}."
        )
    prefilter = arguments.static_bool(_OPERATOR, "prefilter", prefilter)
    if not isinstance(mode, str) or mode not in _MODES:
        raise _UnsupportedError(
            f"{_OPERATOR}: mode must be one of {', '.join(map(repr, _MODES))}; got {mode!r}."
        )
    own_mode, mode, axes = mode, _SCIPY_NAMES.get(mode, mode), _checked_coordinates(coordinates, data)
    is_spline = order > 1 and 0 not in data.shape
    # SciPy casts `cval` only to pad the input for its prefilter.
    keeps_cval = is_spline and not (prefilter and own_mode == "grid-constant")
    like = jnp.zeros((), float) if keeps_cval and jnp.issubdtype(data.dtype, jnp.integer) else data
    fill = arguments.like_data(_OPERATOR, "cval", cval, like) if mode == "constant" else None
    if fill is not None and fill.ndim:
        raise ValueError(f"{_OPERATOR}: cval must be one number, got shape {fill.shape}.")
    if mode != "constant" and 0 in data.shape and not any(0 in x.shape for x in axes):
        raise ValueError(
            f'{_OPERATOR}: input of shape {data.shape} has no cells, which only "constant" allows.'
        )
    if is_spline:
        return _spline(data, axes, fill, order, own_mode, prefilter)
    if order == 0 or not any(jnp.issubdtype(x.dtype, jnp.floating) for x in axes):
        return _nearest(data, axes, fill, mode)
    # `interpolate` itself reads zeros.
    is_zero = isinstance(cval, int | float | np.number) and cval == 0
    return _linear(data, axes, None if is_zero else fill, mode)


class _UnsupportedError(ValueError, NotImplementedError):
    """JAX's function raises the second, and jgather's others the first."""


def _checked_coordinates(coordinates: Any, data: jax.Array) -> list[jax.Array]:
    count = len(coordinates) if isinstance(coordinates, Sequence) or np.ndim(coordinates) else 0
    if count != data.ndim or not count:
        raise ValueError(
            f"{_OPERATOR}: coordinates must hold one array for each axis of input, which needs at least one; "
            f"got {count} for shape {data.shape}. If each point's coordinates lie along the last axis, use "
            "jnp.moveaxis(coordinates, -1, 0), or jgather.interpolate."
        )
    if isinstance(coordinates, jax.Array):
        coordinates = sharding.unshard(coordinates, [0])
    axes = [arguments.array(_OPERATOR, "coordinates", x) for x in coordinates]
    for x in axes:
        if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
            raise TypeError(f"{_OPERATOR}: coordinates must be real numbers, got {x.dtype}.")
    try:
        jnp.broadcast_shapes(*(x.shape for x in axes))
    except ValueError:
        shapes = ", ".join(str(x.shape) for x in axes)
        raise ValueError(
            f"{_OPERATOR}: the coordinates must broadcast together; got shapes {shapes}."
        ) from None
    return axes


def _stacked(axes: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack(jnp.broadcast_arrays(*axes), -1)


@functools.partial(jax.jit, static_argnums=3)
def _nearest(data: jax.Array, axes: list[jax.Array], fill: jax.Array | None, mode: str) -> jax.Array:
    cells = [(lax.round(x) if jnp.issubdtype(x.dtype, jnp.floating) else x).astype(int) for x in axes]
    if mode in ("mirror", "reflect"):
        cells = [fold(x, n, mode == "reflect") for x, n in zip(cells, data.shape, strict=True)]
    policy: Any = {"constant": "fill", "wrap": "wrap"}.get(mode, "clip")
    return gather_nd(data, _stacked(cells), mode=policy, fill_value=fill, wrap_negative=False)


@functools.partial(jax.jit, static_argnums=3)
def _linear(data: jax.Array, axes: list[jax.Array], fill: jax.Array | None, mode: str) -> jax.Array:
    real = dtypes.accumulator(np.float32, *(x.dtype for x in axes))
    axes = [x.astype(real) for x in axes]
    if data.ndim > MAX_DEPTH:
        grid = data.astype(dtypes.accumulator(data.dtype, real))
        values = jax.scipy.ndimage.map_coordinates(grid, axes, 1, mode)
    else:
        boundary: Any = {"constant": "fill", "nearest": "clip"}.get(mode, mode)
        values = read_between(data, _stacked(axes), _PLAN, "linear", boundary)
    if fill is not None:
        wide = dtypes.accumulator(values.dtype, real)
        values = values.astype(wide) + _read_outside(axes, data.shape, fill.astype(wide))
    return _rounded(values, data.dtype)


def _read_outside(axes: list[jax.Array], sizes: Sequence[Any], fill: jax.Array) -> jax.Array:
    """`fill` times the weight of a point's corners that lie outside. A weight of 0 hides even a NaN."""
    total: Any = 0
    is_finite = jnp.isfinite(fill)
    for x, size in zip(jnp.broadcast_arrays(*axes), sizes, strict=True):
        # On the last cell, only the slope along this axis meets `fill`.
        x = with_derivative_of(x * jnp.where((x == size - 1) & ~is_finite, np.nan, 1).astype(x.dtype), x)
        share = jnp.where(x < 0, -x, jnp.where(x >= size - 1, x - (size - 1), 0))
        total += (1 - total) * jnp.where((x < -1) | (x >= size) | (size == 0), 1, share)
    # Masked before the product, so that a NaN in `fill` stays out of the gradients of other points.
    return total.astype(fill.dtype) * jnp.where((total != 0) | is_finite, fill, 0)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _spline(
    data: jax.Array, axes: list[jax.Array], fill: jax.Array | None, order: int, mode: str, prefilter: bool
) -> jax.Array:
    wide = dtypes.accumulator(data.dtype, dtypes.accumulator(np.float32, *(x.dtype for x in axes)))
    real = jnp.finfo(wide).dtype
    with sharding.on_one_mesh(data, *axes) as (grid, *points):
        points = jnp.broadcast_arrays(*(x.astype(real) for x in points))
        fill = None if fill is None else fill.astype(wide)
        values = _scipy_splines.read(_PLAN, grid.astype(wide), points, fill, order, mode, prefilter)
        # The tails of a spline would make every cell true.
        return values >= 0.5 if data.dtype == np.bool_ else _rounded(values, data.dtype)


def _rounded(values: jax.Array, dtype: np.dtype) -> jax.Array:
    return (lax.round(values) if jnp.issubdtype(dtype, jnp.integer) else values).astype(dtype)
