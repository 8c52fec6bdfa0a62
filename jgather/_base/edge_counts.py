"""Counting the edges that reach each row, for means, empty rows and poison. `run` computes an edge call."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base import sharding
from jgather._base.dtypes import poison, rounded
from jgather._base.edges import EdgeCall, End
from jgather._base.sharding import ArrayType

Run = Callable[[EdgeCall], jax.Array]


def count_edges(
    call: EdgeCall, run: Run, dtype: np.dtype, is_counted: jax.Array | None = None, weights: Any = None
) -> jax.Array:
    """How many edges reach each target row, or the sum of their weights, shaped to meet the result.

    By default an edge is counted if it has a source row.
    """
    target = call.edges.target
    is_counted = call.edges.source.names_a_row(call.rows_of("source")) if is_counted is None else is_counted
    heads = (1,) * len(call.row_shape) if weights is None else call.heads_shape
    shape = (*call.result.shape[: target.rank], *heads)
    spec = tuple(() if n == 1 else names for n, names in zip(shape, call.result.spec, strict=True))
    if weights is None and not target.has_index:
        lacking = [axis for axis in range(is_counted.ndim) if axis not in target.axes]
        counts = jnp.expand_dims(is_counted.sum(lacking, jnp.int32), range(target.rank, len(shape)))
        return sharding.reshard(counts.astype(dtype), spec, sharding.mesh_of(counts, is_counted))
    # A sum over a table that holds one row of ones.
    edges = replace(call.edges, source=End(ids=(~is_counted).astype(jnp.int32)))
    plan = call.plan.for_bookkeeping()
    return run(
        EdgeCall("sum", ArrayType(shape, dtype, spec), plan, edges, jnp.ones((1, *heads), dtype), weights)
    )


def divided_by_counts(sums: jax.Array, call: EdgeCall, run: Run) -> jax.Array:
    """The last step of a mean, and the first of its transpose, in the dtype of the arithmetic."""
    counts = count_edges(call, run, np.dtype(jnp.finfo(call.wide).dtype))
    return sums.astype(call.wide) / jnp.maximum(counts, 1).astype(call.wide)


def has_no_bad_id(call: EdgeCall, run: Run) -> jax.Array:
    """Which target rows no bad source id reaches, shaped to meet the result."""
    source = call.edges.source
    is_bad = ~source.names_a_row(call.rows_of("source")) & ~source.is_padding()
    return count_edges(call, run, np.dtype(np.int32), is_bad) == 0


def with_integer_poison(result: jax.Array, call: EdgeCall, run: Run) -> jax.Array:
    """`result`, with its dtype's poison in each row that a bad id reaches. Integers have no NaN to add."""
    return sharding.select(has_no_bad_id(call, run), result, poison(result.dtype))


def needs_counts(call: EdgeCall) -> bool:
    """Whether the call ends in a step that only a kernel which sees all of a row's edges can fuse."""
    return call.mean or call.empty_is_zero or (call.poison and not jnp.issubdtype(call.wide, jnp.inexact))


def unfused(call: EdgeCall, run: Run) -> jax.Array:
    """A call that `needs_counts`, from calls that do not."""
    if call.empty_is_zero:
        takes_part = ~call.edges.source.is_padding() if call.poison else None
        counts = count_edges(call, run, np.dtype(np.float32), takes_part)
        return sharding.select(counts > 0, run(replace(call, empty_is_zero=False)), 0)
    if not call.mean:
        return with_integer_poison(run(replace(call, poison=False)), call, run)
    sums = run(replace(call, mean=False).returning(call.wide))
    return rounded(divided_by_counts(sums, call, run), call.result.dtype)
