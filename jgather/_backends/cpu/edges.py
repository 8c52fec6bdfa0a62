"""The CPU kernels of edges: which problems they take, where they beat XLA, and the call itself."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgather._backends.cpu import calling
from jgather._backends.cpu.calling import DTYPES
from jgather._backends.flat_edges import EdgeProblem
from jgather._backends.site import Site
from jgather._base.dtypes import accumulator, is_half
from jgather._base.edges import EdgeCall, End, Role
from jgather._base.limits import MAX_COUNT

_INDEXINGS = ("ids", "offsets", "runs")  # In the order of the enum in kernels/cpu/edges/problem.h.
_SOURCES = {
    "float32": ("float32", "bfloat16", "float16", "int32", "int8", "uint8"),
    "float64": ("float64",),
    "int32": ("int32",),
}

_TINY = (1024, 2**14)  # Edges and work.
_TINY_LOOKUPS = (calling.MOST_PLAIN_ADDITIONS, 2**18)  # XLA gathers and scatters quicker than it sums bags.
_ROWS_PER_RARE_EDGE = 3
_SMALL_SCATTER = 2**16  # Elements.
_NARROW_WIDTH = 8
_MASKED_WIDTH = 32  # XLA unpacks the mask of a wider row slowly.
_WORK_PER_ELEMENT = 4  # Beside a plain scatter's: XLA must also gather, weigh and store the element.


def refusal(problem: EdgeProblem) -> str | None:
    """Why no kernel can run `problem` on this machine, if none can."""
    if isinstance(reason := calling.load(), str):
        return reason
    call = _narrow_end_first(problem.call)
    only_reduces = call.result_role == "target" and call.digit is None
    if call.source.dtype.name not in _SOURCES.get(call.wide.name, ()) or (
        call.wide == np.int32 and not only_reduces
    ):
        return f"there is no CPU kernel for this {call.operation} of {call.source.dtype} in {call.wide}"
    if max(math.prod(call.edges.shape), math.prod(call.row_shape)) >= MAX_COUNT:
        return "the CPU kernels take fewer than 2**31 - 1 edges, and elements in a row"
    return None


def why_prefer_xla(problem: EdgeProblem, site: Site) -> str | None:
    """Why `backend="auto"` should leave a runnable `problem` to XLA, if it should."""
    call, edges = problem.call, math.prod(problem.call.edges.shape)
    is_scatter = call.operation == "sum" and call.edges.target.ids is not None
    if is_scatter and call.result.dtype == jnp.bfloat16:
        return None  # XLA widens the whole table for any scatter into it.
    if is_scatter and call.target is not None and call.weights is not None:
        return None  # XLA would round the start once for each term.
    if call.packing:
        return None  # XLA decodes element by element, which loses from a few rows on.
    if _is_a_product(call):
        return "with nothing to add up, this is a product of lookups, which XLA fuses with its neighbours"
    if call.operation in ("max", "min"):
        return None  # XLA needs a second pass to find a NaN.
    if _has_offsets(call) and not call.plan.stands_alone:
        return None  # Even a tiny call repays a kernel.
    has_wide_mask = call.edges.mask is not None and math.prod(call.row_shape) > _MASKED_WIDTH
    if call.operation == "winners" or has_wide_mask:
        return None  # XLA packs and unpacks a bit at a time.
    # XLA needs extra passes for half precision.
    takes_one_pass = call.source.dtype != jnp.bfloat16 and not (
        is_scatter and call.result.dtype == np.float16
    )
    work = _WORK_PER_ELEMENT * edges * math.prod(call.row_shape)
    only_moves_rows = (is_scatter or _has_own_rows(call)) and call.source.dtype == call.wide
    limits = _TINY_LOOKUPS if only_moves_rows else _TINY
    if takes_one_pass and calling.is_tiny(edges, work, limits, call.plan.stands_alone):
        return "so few edges cost less than the fusion that a kernel would prevent"
    return None


def run(problem: EdgeProblem) -> jax.Array:
    call = _narrow_end_first(problem.call)
    if call.operation == "sum" and call.target is not None:
        if call.edges.target.ids is not None and _stored_dtype(call) == call.result.dtype:
            return _call(call, "in place")
        sums = _call(replace(call, target=None).returning(call.wide), "zeros")
        return (call.target.astype(call.wide) + sums).astype(call.result.dtype)
    return _call(call, "zeros").astype(call.result.dtype)


def is_better_as_a_scatter(call: EdgeCall) -> bool:
    """Whether a sum should store its terms and scatter them, since it may be one part of a gradient.

    With few edges beside the rows, XLA adds the terms in place, where a kernel would write a table. Single
    numbers it looks up only once, for a dot and for its gradients.
    """
    is_fresh_scatter = call.operation == "sum" and call.edges.target.ids is not None and call.target is None
    if not is_fresh_scatter or call.plan.backend != "auto" or call.plan.stands_alone or call.mean:
        return False
    if call.result.dtype not in (np.float16, np.float32, np.float64):
        return False  # XLA widens a whole bfloat16 table.
    is_sparse = math.prod(call.edges.shape) * _ROWS_PER_RARE_EDGE <= call.all_rows_of("target")
    has_numbers = math.prod(call.row_shape) == 1 and call.source.dtype == call.wide
    shares_lookups = call.plan.operator == "gather_dot" and has_numbers
    return is_sparse or shares_lookups or is_small_beside_its_table(call)


def is_small_beside_its_table(call: EdgeCall) -> bool:
    """Whether a scatter takes less time than XLA needs to hand the sum of two tables to its threads."""
    edges = math.prod(call.edges.shape)
    is_small = edges * math.prod(call.row_shape) <= _SMALL_SCATTER and edges <= call.all_rows_of("target")
    return is_small and call.result.dtype == call.wide


def _is_a_product(call: EdgeCall) -> bool:
    """Whether each element of the result is a single term, of a kind that XLA computes quickly."""
    edges, width = call.edges, math.prod(call.row_shape)
    if _has_offsets(call):
        return False
    is_narrow = width <= _NARROW_WIDTH and edges.mask is None
    if call.operation == "dot":
        return is_narrow and call.heads_shape == call.row_shape
    if not _has_own_rows(call) or is_half(call.source.dtype):
        return False
    only_repeats_rows = not edges.source.has_index and not call.plan.stands_alone
    return is_narrow or (only_repeats_rows and (edges.mask is None or width <= _MASKED_WIDTH))


def _has_offsets(call: EdgeCall) -> bool:
    """XLA must first turn them into ids, which is slow."""
    return call.edges.source.offsets is not None or call.edges.target.offsets is not None


def _has_own_rows(call: EdgeCall) -> bool:
    """Whether it is a sum with a row of the result for each edge."""
    target = call.edges.target
    return call.operation == "sum" and not target.has_index and len(target.axes) == len(call.edges.shape)


def _narrow_end_first(call: EdgeCall) -> EdgeCall:
    """A dot is the same from either end, and the kernels widen only the source."""
    if call.operation != "dot" or call.source.dtype != call.wide or call.target.dtype == call.wide:
        return call
    return replace(call, edges=call.edges.reversed(), source=call.target, target=call.source)


def _split_row(call: EdgeCall) -> tuple[int, int, int, tuple[int, ...]]:
    """The row as repeats, heads and the width of a head, and the shape that gives weights those heads."""
    varying = [axis for axis, length in enumerate(call.heads_shape) if length != 1]
    row, (first, last) = call.row_shape, (varying[0], varying[-1] + 1) if varying else (0, 0)
    heads_shape = (*[1] * first, *row[first:last], *[1] * (len(row) - last))
    return math.prod(row[:first]), math.prod(row[first:last]), math.prod(row[last:]), heads_shape


def _stored_dtype(call: EdgeCall) -> np.dtype:
    """Of the array at the target end."""
    if call.operation == "dot":
        is_alike = call.target.dtype == call.source.dtype and is_half(call.target.dtype)
        return call.target.dtype if is_alike else call.wide
    rounds = call.operation == "sum" and is_half(call.result.dtype)
    return call.result.dtype if rounds and accumulator(call.result.dtype) == call.wide else call.wide


def _call(call: EdgeCall, start: str) -> jax.Array:
    edges, (repeats, heads, head_width, heads_shape) = call.edges, _split_row(call)
    weights, spread = call.weights, (*edges.shape, *heads_shape)
    weights_dtype = call.result.dtype if weights is None else weights.dtype
    # Other weights are few beside the rows, so widening them first costs little.
    is_per_column = heads > 1 and head_width == 1 and heads_shape == call.heads_shape
    is_readable = is_half(weights_dtype) and call.source.dtype in (weights_dtype, np.float32)
    is_readable &= weights is None or heads > _NARROW_WIDTH  # The loops for narrow rows take only float32.
    weights_dtype = weights_dtype if is_per_column and is_readable else call.wide
    if weights is not None:
        if heads_shape != call.heads_shape:
            weights = jnp.broadcast_to(weights.reshape(*edges.shape, *call.heads_shape), spread)
        weights = weights.astype(weights_dtype)
    fields = {
        "operation": calling.OPERATIONS.index(call.operation),
        "source_dtype": DTYPES.index("float32" if call.packing else call.source.dtype.name),
        **dict(zip(("code_bits", "record_width", "block_size"), call.packing or (0, 0, 0), strict=True)),
        "weights_dtype": DTYPES.index(weights_dtype.name),
        "target_dtype": DTYPES.index(_stored_dtype(call).name),
        "edges": math.prod(edges.shape),
        "repeats": repeats,
        "heads": heads,
        "head_width": head_width,
        **_end_fields(call, "source"),
        **_end_fields(call, "target"),
        "has_weights": weights is not None,
        "has_mask": edges.mask is not None,
        "mean": call.mean,
        "empty_is_zero": call.empty_is_zero,
        "poison": call.poison,
        "marks_padding": edges.source.marks_padding,
        "start": calling.STARTS.index(start),
    }
    target = None if call.target is None else call.target.astype(_stored_dtype(call))
    operands = (call.source, _index(edges.source), _index(edges.target), weights, edges.mask, target)
    results: dict[str, Any] = {
        "weights": (spread, weights_dtype),
        "target": (call.result.shape, _stored_dtype(call)),
    }
    like = jax.ShapeDtypeStruct(*results.get(call.result_role, call.result[:2]))
    present = [jnp.zeros(0, np.int32) if x is None else x for x in operands]
    result = calling.call(calling.EDGES, fields, present, like, start == "in place")
    if call.operation != "dot":
        return result
    inner = [axis for axis, n in enumerate(call.heads_shape, len(edges.shape)) if n != spread[axis]]
    return (result.sum(inner) if inner else result).reshape(call.result.shape)


def _index(end: End) -> jax.Array | None:
    return end.offsets if end.ids is None else end.ids


def _end_fields(call: EdgeCall, role: Role) -> calling.Fields:
    end = getattr(call.edges, role)
    kind = "ids" if end.ids is not None else "runs" if end.offsets is None else "offsets"
    return {
        f"{role}_indexing": _INDEXINGS.index(kind),
        f"{role}_rows": call.all_rows_of(role),
        f"{role}_wraps": end.wrap_negative,
    }
