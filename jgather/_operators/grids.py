"""The operators between the cells: `interpolate` and `deposit`."""

from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jgather._base import arguments, sharding
from jgather._base.canonical import Backend, Plan, Shape, is_static
from jgather._base.dtypes import accumulator, is_key
from jgather._base.grids import BOUNDARIES, MAX_DEPTH, AnyBoundary, Boundary, GridCall, period_of
from jgather._base.limits import MAX_ROWS
from jgather._base.sharding import ArrayType, OutSharding
from jgather._base.splines import METHODS, AnyMethod, Method
from jgather._operators import lookup
from jgather._operators.eager import compiled_when_eager
from jgather._primitives import grids


@compiled_when_eager("grid", "coords")
def interpolate(
    grid: ArrayLike,
    coords: ArrayLike,
    *,
    method: Method = "linear",
    batch_dims: int = 0,
    boundary: Boundary = "clip",
    deterministic: bool = False,
    backend: Backend = "auto",
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Reads between the cells: `out[b..., i..., c...] = grid[b..., *coords[b..., i..., :], c...]`.

    This is `gather_nd` with real-valued tuples, and has its shapes. Cell `i` sits at coordinate `i`, and a
    point reads a weighted sum of the cells around it. A cell whose weight is 0 takes no part, even if it
    holds a NaN. The result is differentiable in the coordinates too; at a kink the derivative is the one
    from the right.

    >>> image = jnp.array([[0.0, 2.0], [4.0, 6.0]])
    >>> jgather.interpolate(image, [[0.5, 0.5], [0.0, 0.25], [9.0, 0.0]]).tolist()
    [3.0, 0.5, 4.0]
    >>> jax.grad(jgather.interpolate, 1)(image, jnp.array([0.5, 0.5])).tolist()
    [4.0, 2.0]
    >>> jgather.interpolate([0.0, 1.0, 4.0, 9.0], [[1.5]], method="cubic").tolist()
    [2.25]

    By default this is `map_coordinates` with `order=1` and PyTorch's `grid_sample`, for any channels, and
    with `boundary="hash"` one level of Instant NGP's encoding.

    Args:
        grid: An array `[*batch, *cells, *channels]`. The result has its dtype, or if it holds integers that
            of the coordinates, at least float32. Half precision is summed in float32 and rounded once.
        coords: An array `[*batch, *points, depth]`, with a depth of 1 to 6. They keep their own precision,
            whatever the grid's. A point with a NaN or infinite coordinate reads NaN and has no gradient.
        method: The weights on each axis. `"nearest"` reads the cell `floor(x + 0.5)`, and `"linear"` two
            cells. `"cubic"` reads four by Keys' rule with a = -0.5, as `jax.image.resize` does, and passes
            through the samples. `"bspline2"` and `"bspline3"` read three and four by the quadratic and cubic
            B-splines, which smooth the samples.
        batch_dims: How many leading axes `grid` and `coords` share, as under `jax.vmap`.
        boundary: What a cell outside the grid is. `"clip"`: the nearest cell. `"wrap"`: the cell modulo the
            axis. `"fill"`: 0. With `"hash"` the grid is `[*batch, rows, *channels]`, and a cell's row is the
            XOR of `cell[i] * prime[i]` in uint32, modulo `rows`, with the primes 1, 2654435761, 805459861,
            3674653429, 2097192037 and 1434869437.
        deterministic: Whether the gradient must have the same bits on every run. On a CPU it always has.
        backend: `"auto"` picks by kind of input, `"xla"` uses only `lax`, and `"native"` uses the CPU
            kernels or raises a `ValueError` that says why it cannot.
        out_sharding: The result's sharding on a mesh. By default it is split like the coordinates.

    Raises:
        ValueError: A shape or an option breaks a rule above, or there is no cell for a point to read.
        TypeError: The coordinates are not real numbers, or are integers that a float might round.
    """
    plan = _checked_options("interpolate", method, batch_dims, boundary, deterministic, backend)
    return sharding.place(read_between(grid, coords, plan, method, boundary), out_sharding, plan.operator)


def read_between(grid: Any, coords: Any, plan: Plan, method: AnyMethod, boundary: AnyBoundary) -> jax.Array:
    """`interpolate`, with the methods and boundaries that only the dialects offer too."""
    return _interpolate(*_checked_arrays(grid, coords, plan, boundary), plan, method, boundary)


@compiled_when_eager("grid", "coords", "values")
def deposit(
    grid: ArrayLike,
    coords: ArrayLike,
    values: ArrayLike,
    *,
    method: Method = "linear",
    batch_dims: int = 0,
    boundary: Boundary = "clip",
    deterministic: bool = False,
    backend: Backend = "auto",
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Adds between the cells: a copy of `grid`, with each point's values shared among the cells around it.

    This is the transpose of `interpolate`, and `scatter_nd` with real-valued tuples: the splat of graphics,
    and the deposit of particle simulations, where the methods `"nearest"`, `"linear"`, `"bspline2"` and
    `"bspline3"` are called NGP, CIC, TSC and PCS. It is differentiable in all three arrays.

    >>> jgather.deposit(jnp.zeros(4), [[0.25], [3.5]], [4.0, 2.0], boundary="wrap").tolist()
    [4.0, 1.0, 0.0, 1.0]

    `grid` must hold floats. `values` are cast to its dtype, and broadcast to the shape that `interpolate`
    would return. A point with a NaN or infinite coordinate deposits nothing, and under `"fill"` a cell
    outside the grid receives nothing. On a mesh the result is split like `grid`. The other options and
    errors are those of `interpolate`.
    """
    name = "deposit"
    plan = _checked_options(name, method, batch_dims, boundary, deterministic, backend)
    grid, coords = _checked_arrays(grid, coords, plan, boundary)
    if not jnp.issubdtype(grid.dtype, jnp.inexact):
        raise TypeError(
            f"{name}: a grid of {grid.dtype} cannot hold shares of a value. Cast it with .astype(float), or "
            "use scatter_nd for whole cells."
        )
    values = arguments.like_data(name, "values", values, grid)
    shape = _values_shape(grid, coords, plan, boundary)
    arguments.assert_broadcasts(name, "values", values.shape, shape, "the points and then the channels")
    return sharding.place(_deposit(grid, coords, values, plan, method, boundary), out_sharding, name)


def _checked_options(
    name: str, method: Any, batch_dims: Any, boundary: Any, deterministic: Any, backend: Any
) -> Plan:
    arguments.one_of(name, "method", method, METHODS)
    arguments.one_of(name, "boundary", boundary, BOUNDARIES)
    return Plan(
        name,
        arguments.static_int(name, "batch_dims", batch_dims),
        deterministic=arguments.static_bool(name, "deterministic", deterministic),
        backend=arguments.one_of(name, "backend", backend, ("auto", "xla", "native")),
    )


def _checked_arrays(grid: Any, coords: Any, plan: Plan, boundary: AnyBoundary) -> tuple[jax.Array, jax.Array]:
    name = plan.operator
    grid = arguments.array(name, "grid", grid)
    if is_key(grid.dtype):
        raise TypeError(f"{name}: the grid must hold numbers, not {grid.dtype}.")
    if isinstance(coords, tuple) and any(getattr(item, "ndim", 0) for item in coords):
        raise TypeError(
            f"{name}: coords is a tuple of arrays, which could be points or axes. Pass one array with each "
            "point's coordinates along its last axis, such as jnp.stack((rows, columns), -1)."
        )
    coords = arguments.exact_array(name, "coords", coords)
    _check_shapes(grid.shape, coords.shape, plan, boundary)
    return grid, _as_floats(name, coords, grid, _sizes(grid, coords, plan, boundary), boundary)


def _check_shapes(grid: Shape, coords: Shape, plan: Plan, boundary: AnyBoundary) -> None:
    def refuse(rule: str) -> NoReturn:
        raise ValueError(f"{plan.operator}: {rule}. Got a grid of shape {grid} and coords of shape {coords}.")

    if not coords or not isinstance(coords[-1], int) or not 1 <= coords[-1] <= MAX_DEPTH:
        refuse(
            f"the last axis of coords must hold each point's 1 to {MAX_DEPTH} coordinates; use "
            "coords[..., None] for one, or jnp.moveaxis(coords, 0, -1) if they come first"
        )
    batch_dims, cell_rank = plan.axis, 1 if boundary == "hash" else coords[-1]
    if not 0 <= batch_dims < len(coords):
        refuse(f"batch_dims must lie between 0 and {len(coords) - 1} for these coords, but is {batch_dims}")
    if len(grid) < batch_dims + cell_rank:
        needed = (
            "an axis of rows" if boundary == "hash" else f"an axis for each of the {cell_rank} coordinates"
        )
        refuse(f"after batch_dims={batch_dims}, the grid needs {needed}")
    if grid[:batch_dims] != coords[:batch_dims]:
        refuse(f"with batch_dims={batch_dims}, the grid and coords must agree on that many leading axes")
    sizes = grid[batch_dims : batch_dims + cell_rank]
    if 0 in sizes and 0 not in coords and boundary != "fill":
        refuse(f'the grid has no cells, which only boundary="fill" allows, not "{boundary}"')
    if is_static(sizes) and max(sizes) > MAX_ROWS:
        refuse("an axis of cells can be at most 2**31 - 2 long")
    if is_static(sizes) and period_of(boundary, max(sizes)) > MAX_ROWS:
        refuse("an axis that is reflected must have fewer than 2**30 cells")


def _as_floats(name: str, coords: Any, grid: jax.Array, sizes: Shape, boundary: AnyBoundary) -> jax.Array:
    """The coordinates, at least as precise as they were and as the grid's sums."""
    least = jnp.finfo(accumulator(np.float32, grid.dtype)).dtype
    if jnp.issubdtype(coords.dtype, jnp.floating):
        return jnp.asarray(coords, jax.dtypes.canonicalize_dtype(accumulator(least, coords.dtype)))
    if not jnp.issubdtype(coords.dtype, jnp.integer):
        raise TypeError(f"{name}: coords must be real numbers, got {coords.dtype}.")
    limit = 2 ** (jnp.finfo(least).nmant + 1)
    is_known = isinstance(coords, np.ndarray)
    is_exact = (
        ((coords >= -limit) & (coords <= limit)).all() if is_known else jnp.iinfo(coords.dtype).max <= limit
    )
    cells_are_exact = boundary != "hash" and is_static(sizes) and max(sizes) <= limit
    if not (is_exact or cells_are_exact):
        raise TypeError(
            f"{name}: coords are {coords.dtype}, and {least} might round them to other cells. Use gather_nd "
            "or scatter_nd for whole cells, or cast them with .astype(float)."
        )
    if boundary == "wrap" and not is_exact and coords.size:
        coords = coords % np.array(sizes, coords.dtype, ndmin=coords.ndim)
    return jnp.asarray(coords.astype(least))


def _sizes(grid: jax.Array, coords: Any, plan: Plan, boundary: AnyBoundary) -> Shape:
    return grid.shape[plan.axis : plan.axis + (1 if boundary == "hash" else coords.shape[-1])]


def _values_shape(grid: jax.Array, coords: jax.Array, plan: Plan, boundary: AnyBoundary) -> Shape:
    return (*coords.shape[:-1], *grid.shape[plan.axis + len(_sizes(grid, coords, plan, boundary)) :])


@partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _interpolate(
    grid: jax.Array, coords: jax.Array, plan: Plan, method: AnyMethod, boundary: AnyBoundary
) -> jax.Array:
    sizes = _sizes(grid, coords, plan, boundary)
    with sharding.on_one_mesh(grid, coords) as (grid, coords):
        points, own = sharding.spec_of(coords)[:-1], sharding.spec_of(grid)
        channels = own[plan.axis + len(sizes) :]
        like_grid = (*own[: plan.axis], *[()] * (len(points) - plan.axis), *channels)
        result = ArrayType(
            _values_shape(grid, coords, plan, boundary),
            grid.dtype if jnp.issubdtype(grid.dtype, jnp.inexact) else coords.dtype,
            sharding.merged_spec([(*points, *[()] * len(channels)), like_grid]),
        )
        return grids.bind(
            GridCall("interpolate", result, plan, method, boundary, sizes, coords, grid, poison=True)
        )


@partial(jax.jit, static_argnums=(3, 4, 5), inline=True)
def _deposit(
    grid: jax.Array,
    coords: jax.Array,
    values: jax.Array,
    plan: Plan,
    method: AnyMethod,
    boundary: AnyBoundary,
) -> jax.Array:
    sizes = _sizes(grid, coords, plan, boundary)
    with sharding.on_one_mesh(grid, coords, values) as (grid, coords, values):
        values = lookup.spread(values, _values_shape(grid, coords, plan, boundary))
        return grids.bind(
            GridCall("deposit", ArrayType.of(grid), plan, method, boundary, sizes, coords, grid, values)
        )
