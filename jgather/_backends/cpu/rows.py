"""The CPU kernels on the rows of a sparse gradient: which calls they take, and the call itself."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgather._backends.cpu import calling
from jgather._backends.cpu.calling import DTYPES
from jgather._backends.site import Site
from jgather._base.limits import MAX_COUNT
from jgather._base.rows import Grouping, Recipe, RowCall, TableShape
from jgather._base.rules import Decay, Direction

# In the order of the enum in kernels/cpu/rows/problem.h.
_OPERATIONS = ("group", "values", "used", "squares", "flaws", "add", "decay", "decay squares")


class RowProblem(NamedTuple):
    call: RowCall | Grouping
    rows: int


def refusal(problem: RowProblem) -> str | None:
    """Why no kernel can run `problem` on this machine, if none can."""
    call = problem.call
    if isinstance(reason := calling.load(), str):
        return reason
    if isinstance(call, RowCall) and (misfit := _misfit(call)):
        return misfit
    fields = _fields(call)
    if max(fields["lookups"], fields["width"]) > MAX_COUNT or calling.scratch_bytes(calling.ROWS, fields) < 0:
        return "there is no CPU kernel for these types and sizes"
    return None


def why_prefer_xla(problem: RowProblem, site: Site) -> str | None:
    """None: XLA takes several passes for each of these, however few the slots."""
    return None


def run(problem: RowProblem, result: Any) -> jax.Array:
    """An array of the type of `result`. For a grouping, that is the groups."""
    call = problem.call
    if isinstance(call, Grouping):
        return calling.call(calling.ROWS, _fields(call), [call.ids], result)
    recipe, direction = _recipe(call), _direction(call)
    terms, coefficients = recipe.terms, _packed(_coefficients(call), call.seed)
    arrays = [recipe.groups, terms.source, terms.picks, terms.weights, terms.mask, coefficients]
    arrays += [direction.momentum, direction.squares, call.target]
    operands = [jnp.zeros(0, np.uint8) if x is None else x for x in arrays]
    return calling.call(calling.ROWS, _fields(call), operands, result, call.target is not None)


def _recipe(call: RowCall) -> Recipe:
    assert call.slots.recipe
    return call.slots.recipe


def _direction(call: RowCall) -> Direction:
    return _recipe(call).direction or Direction(None)


def _misfit(call: RowCall) -> str | None:
    terms, direction, table = _recipe(call).terms, _direction(call), call.slots.table
    wide = [x for x in (terms.weights, direction.squares) if x is not None]
    narrow = [x for x in (terms.source, direction.momentum, call.target) if x is not None]
    if any(x.dtype != np.float32 for x in wide) or any(x.dtype.name not in DTYPES for x in narrow):
        return "the CPU kernels work in float32"
    states = (x for x in (direction.squares, call.target) if x is not None)
    if any(x.shape not in (table.shape, table.shape[: table.row_axes]) for x in states):
        return "the CPU kernels keep state for each element or each row"
    return None


def _coefficients(call: RowCall) -> list[Any]:
    """The `Coefficients` of kernels/cpu/rows/problem.h, less the seed."""
    recipe, direction, decay = _recipe(call), _direction(call), call.decay or Decay()
    sums = (recipe.scale, 1.0 if direction.gain is None else direction.gain)
    state = (direction.momentum_gain, direction.squares_gain, direction.eps_root, direction.eps)
    return [recipe.is_live, *sums, *state, recipe.last_scale, decay.decay, decay.gain]


@jax.jit  # Traced and lowered once for all tables.
def _packed(coefficients: list[Any], seed: jax.Array | None) -> jax.Array:
    words = lax.bitcast_convert_type(jnp.stack([jnp.asarray(x, np.float32) for x in coefficients]), np.uint32)
    return jnp.append(words, np.uint32(0) if seed is None else seed)


def _fields(call: RowCall | Grouping) -> calling.Fields:
    """The `RowProblem` of kernels/cpu/rows/problem.h."""
    if isinstance(call, Grouping):
        sizes = {"rows": call.rows, "slots": call.slots, "lookups": call.ids.size, "is_grouped": 1}
        return {name: 0 for name in calling.field_names(calling.ROWS) if name != "max_threads"} | sizes
    recipe, direction, table = _recipe(call), _direction(call), call.slots.table
    terms, slots, width = recipe.terms, call.slots.ids.size, math.prod(table.row_shape)
    operation = "values" if call.operation in ("sums", "directed") else call.operation
    return {
        "operation": _OPERATIONS.index(
            "decay squares" if call.decay and call.decay.is_squared else operation
        ),
        "rows": table.rows,
        "slots": slots,
        "width": width,
        "lookups": recipe.groups.size - 2 * slots - 1 if recipe.is_grouped else slots,
        "is_grouped": recipe.is_grouped,
        "source_dtype": _dtype(terms.source),
        "source_rows": len(terms.source),
        "has_picks": terms.picks is not None,
        "heads": 0 if terms.weights is None else math.prod(terms.weights.shape[1:]),
        "has_mask": terms.mask is not None,
        "reads_lookups": direction.gain is not None,
        "has_momentum": direction.momentum is not None,
        "momentum_dtype": _dtype(direction.momentum),
        "squares_width": 0 if direction.squares is None else _width(direction.squares, table),
        "rests_at_zero": direction.rests_at_zero,
        "target_dtype": _dtype(call.target),
        "target_width": width if call.target is None else _width(call.target, table),
        "is_stochastic": call.seed is not None,
        "start": calling.STARTS.index("zeros" if call.target is None else "in place"),
    }


def _width(x: jax.Array, table: TableShape) -> int:
    return math.prod(x.shape[table.row_axes :])


def _dtype(x: jax.Array | None) -> int:
    return DTYPES.index("float32" if x is None else x.dtype.name)
