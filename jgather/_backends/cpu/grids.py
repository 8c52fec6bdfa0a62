"""The CPU kernels of grids: which problems they take, where they beat XLA, and the call itself."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jgather._backends.cpu import calling
from jgather._backends.cpu.calling import DTYPES
from jgather._backends.site import Site
from jgather._base.dtypes import is_half
from jgather._base.grids import ALL_BOUNDARIES, MAX_DEPTH, OPERATIONS, GridCall
from jgather._base.limits import MAX_COUNT
from jgather._base.splines import SPLINES

_MAX_DIRECTIONS = 4
_TINY = 32  # Elements at all the corners. XLA compiles a loop over so few into one function.
_WIDE_CHANNELS = 64
_CORNERS_TO_REPAY_A_CELL = 0.5  # A fresh cell is cleared, written, and read again for the sum.
_CONVERSIONS_PER_CORNER = 4  # Converting so many elements takes as long as a kernel saves on a corner.
_MANY_AXES, _POINTS_TO_REPAY_A_PASS = 4, 4096
_ALMOST_HALF = np.nextafter(np.float32(0.5), np.float32(0))  # A sum with a whole half could round up a cell.


class GridProblem(NamedTuple):
    """A call with static shapes, none of whose lengths is 0."""

    call: GridCall

    @property
    def rows(self) -> int:
        return math.prod(self.call.cells_shape)

    @property
    def corners(self) -> int:
        """In one example."""
        return math.prod(self.call.points_shape) * self.call.corners


def refusal(problem: GridProblem) -> str | None:
    """Why no kernel can run `problem` on this machine, if none can."""
    if isinstance(reason := calling.load(), str):
        return reason
    if problem.call.wide != problem.call.weights_dtype:
        return f"there is no CPU kernel for a grid of {problem.call.wide}"
    if len(problem.call.directions) > _MAX_DIRECTIONS:
        return f"the CPU kernels take derivatives in the coordinates up to order {_MAX_DIRECTIONS}"
    if problem.rows * math.prod(problem.call.channels_shape) > MAX_COUNT:
        return "the CPU kernels take fewer than 2**31 elements in each example's grid"
    return None


def why_prefer_xla(problem: GridProblem, site: Site) -> str | None:
    """Why `backend="auto"` should leave a runnable `problem` to XLA, if it should."""
    call = problem.call
    elements = math.prod((*call.batch_shape, problem.corners, *call.channels_shape))
    # XLA needs a pass over the whole grid to add in half precision.
    if elements <= _TINY and (call.operation != "deposit" or call.result.dtype == call.wide):
        return "a point or two cost less than the fusion that a kernel would prevent"
    if call.operation == "interpolate" and _blends_two_wide_rows(call):
        return "XLA blends two wide rows as quickly, and fuses that with its neighbours"
    if call.operation != "deposit":
        converted = problem.rows * math.prod(call.channels_shape)
        are_few = problem.corners < min(problem.rows, converted / _CONVERSIONS_PER_CORNER)
        if call.grid.dtype != _stored_dtype(call) and are_few:
            return f"the kernels would convert the whole {call.grid.dtype} grid for a few points"
        return None
    is_sparse = problem.corners < _CORNERS_TO_REPAY_A_CELL * problem.rows
    if is_sparse and call.result.dtype != call.wide:
        return "the kernels would sum a few points in a float32 copy of the whole grid"
    if is_sparse and call.grid is None and not call.plan.stands_alone:
        return "XLA adds in place to the other terms of a sum, where a kernel would write a grid for each"
    return None


def run(problem: GridProblem) -> jax.Array:
    if _gains_from_shared_cells(problem):
        return run(GridProblem(_on_one_axis(problem))).reshape(problem.call.result.shape)
    call, stored = problem.call, _stored_dtype(problem.call)
    values_dtype = _values_dtype(call)
    sizes, held = ((*shape, *[1] * MAX_DEPTH)[:MAX_DEPTH] for shape in (call.sizes, call.cells_shape))
    in_place = call.operation == "deposit" and call.grid is not None
    fields = {
        "operation": OPERATIONS.index(call.operation),
        "method": list(SPLINES).index(call.method),
        "boundary": ALL_BOUNDARIES.index(call.boundary),
        "grid_dtype": DTYPES.index(stored.name),
        "values_dtype": DTYPES.index(values_dtype.name),
        "coords_dtype": DTYPES.index(call.coords.dtype.name),
        "batch": math.prod(call.batch_shape),
        "points": math.prod(call.points_shape),
        "depth": call.depth,
        "width": math.prod(call.channels_shape),
        **{f"size{axis}": length for axis, length in enumerate(sizes)},
        **{f"held{axis}": length for axis, length in enumerate(held)},
        "has_origin": call.origin is not None,
        "directions": len(call.directions),
        "poison": call.poison,
        "start": calling.STARTS.index("in place" if in_place else "zeros"),
    }
    directions = (*call.directions, *[None] * _MAX_DIRECTIONS)[:_MAX_DIRECTIONS]
    values = None if call.values is None else call.values.astype(values_dtype)
    grid = None if call.grid is None else call.grid.astype(stored)
    operands = [
        jnp.zeros(0, np.int32) if x is None else x
        for x in (call.coords, call.origin, *directions, values, grid)
    ]
    dtypes = {"grid": stored, "values": values_dtype, "coords": call.coords.dtype}
    like = jax.ShapeDtypeStruct(call.result.shape, dtypes[call.result_role])
    return calling.call(calling.GRIDS, fields, operands, like, in_place).astype(call.result.dtype)


def _gains_from_shared_cells(problem: GridProblem) -> bool:
    """Whether finding the nearest cells is most of the work, and a derivative would repeat it."""
    call = problem.call
    is_simple = call.method == "nearest" and call.boundary == "clip" and call.origin is None
    is_exact = call.coords.dtype == np.float32 and problem.rows <= 2**24
    is_dense = problem.corners >= max(_CORNERS_TO_REPAY_A_CELL * problem.rows, _POINTS_TO_REPAY_A_PASS)
    return call.shares_points and call.depth >= _MANY_AXES and is_simple and is_exact and is_dense


def _on_one_axis(problem: GridProblem) -> GridCall:
    """The call with each point at the number of its nearest cell, which XLA finds once for equal points."""
    call = problem.call
    numbers = jnp.zeros(call.coords.shape[:-1], np.float32)
    for x, size in zip(jnp.unstack(call.coords, axis=-1), call.sizes, strict=True):
        # The last term makes a NaN of a coordinate that is not finite.
        numbers = numbers * size + jnp.clip(jnp.floor(x + _ALMOST_HALF), 0, size - 1) + x * 0
    shape = (*call.batch_shape, problem.rows, *call.channels_shape)
    return replace(
        call,
        result=call.result._replace(shape=shape) if call.operation == "deposit" else call.result,
        sizes=(problem.rows,),
        coords=numbers[..., None],
        grid=None if call.grid is None else call.grid.reshape(shape),
    )


def _blends_two_wide_rows(call: GridCall) -> bool:
    is_wide = math.prod(call.channels_shape) >= _WIDE_CHANNELS and call.grid.dtype == call.wide
    return call.corners == 2 and is_wide and not call.plan.stands_alone


def _stored_dtype(call: GridCall) -> np.dtype:
    """Of the grid, as the kernel has it."""
    is_readable = call.operation != "deposit" and (is_half(call.grid.dtype) or call.grid.dtype == np.uint8)
    return call.grid.dtype if is_readable and call.wide == np.float32 else call.wide


def _values_dtype(call: GridCall) -> np.dtype:
    own = call.result.dtype if call.values is None else call.values.dtype
    return own if is_half(own) else call.wide
