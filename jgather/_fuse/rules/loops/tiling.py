"""Runs a loop a tile of edges at a time, so that only a tile's worth of its values is ever stored."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgather._base import loops
from jgather._base.canonical import Plan
from jgather._base.dtypes import accumulator, identity, widened
from jgather._base.loops import Loop, Sink
from jgather._fuse.rules.products.plain import COMBINE, REDUCE
from jgather._jaxpr.walking import evaluate
from jgather._primitives import pair

_PLAN = Plan("fuse", axis=0)


def run(loop: Loop, operands: Sequence[jax.Array], longest: int) -> list[jax.Array]:
    turns = -(-loop.count // longest)
    length = -(-loop.count // turns)
    streamed, whole = operands[: loop.streamed], operands[loop.streamed :]
    body = jax.vmap(lambda edge, rows: evaluate(loop.body, edge, *rows, *whole))

    def turn(number: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
        # The last tile steps back over edges that are done, rather than past the end.
        first = jnp.minimum(number * length, loop.count - length)
        edges = first + lax.iota(np.int32, length)
        outputs = body(edges, [lax.dynamic_slice_in_dim(x, first, length) for x in streamed])
        is_new = edges >= number * length if turns * length > loop.count else None
        pairs = zip(loop.sinks, results, _by_sink(loop, outputs), strict=True)
        return [_added(sink, result, own, first, is_new) for sink, result, own in pairs]

    types = _by_sink(loop, [atom.aval for atom in loop.body.outvars])
    starts = [_start(sink, loop.count, *own) for sink, own in zip(loop.sinks, types, strict=True)]
    return lax.scan(lambda results, n: (turn(n, results), None), starts, lax.iota(np.int32, turns))[0]


def _by_sink(loop: Loop, outputs: Sequence[Any]) -> list[list[Any]]:
    waiting = iter(outputs)
    return [[next(waiting) for _ in range(loops.output_count(sink))] for sink in loop.sinks]


def _start(sink: Sink, count: int, *types: Any) -> jax.Array:
    last = types[-1]
    if isinstance(sink, loops.Store):
        return jnp.zeros((count, *last.shape), last.dtype)
    dtype = accumulator(last.dtype)
    if isinstance(sink, loops.Contraction):
        return jnp.zeros((types[0].shape[1], last.shape[1]), dtype)
    shape = (sink.row_count, last.shape[-1]) if isinstance(sink, loops.Scatter) else last.shape
    return jnp.full(shape, identity(sink.reducer, dtype))


def _added(sink: Sink, result: jax.Array, outputs: list[jax.Array], first: Any, is_new: Any) -> Any:
    def only_new(x: jax.Array, otherwise: Any) -> jax.Array:
        return x if is_new is None else jnp.where(jnp.expand_dims(is_new, range(1, x.ndim)), x, otherwise)

    if isinstance(sink, loops.Store):
        return lax.dynamic_update_slice_in_dim(result, outputs[0], first, 0)
    if isinstance(sink, loops.Scatter):
        ids, rows = only_new(outputs[0], np.int32(-1)).ravel(), widened(outputs[1])
        return pair.scatter(result, ids[:, None, None], rows.reshape(len(ids), -1), _PLAN, sink.reducer)
    if isinstance(sink, loops.Contraction):
        left, right = (only_new(x, 0).reshape(-1, x.shape[-1]) for x in outputs)
        return result + jnp.einsum("em,en->mn", left, right, preferred_element_type=result.dtype)
    terms = only_new(widened(outputs[0]), identity(sink.reducer, result.dtype))
    return COMBINE[sink.reducer](result, REDUCE[sink.reducer](terms, axis=0).astype(result.dtype))
