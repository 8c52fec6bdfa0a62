"""Runs a loop a tile of edges at a time, so that only a tile's worth of its values is ever stored."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jgather._backends.cpu import calling
from jgather._base import loops
from jgather._base.dtypes import accumulator, identity, widened
from jgather._base.loops import COMBINE, Loop, Sink, by_sink
from jgather._fuse.analysis.primitives import is_float
from jgather._fuse.rules.common import PLAN, REDUCE
from jgather._fuse.values import opaque
from jgather._jaxpr.walking import bind, evaluate
from jgather._primitives import pair


def run(loop: Loop, operands: Sequence[jax.Array], turns: int, has_kernels: bool) -> list[jax.Array]:
    length = -(-loop.count // turns)
    streamed, whole = operands[: loop.streamed], operands[loop.streamed :]
    step = _with_sums_apart if has_kernels else bind
    body = jax.vmap(lambda edge, rows: evaluate(loop.body, edge, *rows, *whole, step=step))

    def turn(number: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
        # The last tile steps back over edges that are done, rather than past the end.
        first = jnp.minimum(number * length, loop.count - length).astype(np.uint32)
        edges = first.astype(np.int32) + lax.iota(np.int32, length)
        outputs = body(edges, [lax.dynamic_slice_in_dim(x, first, length) for x in streamed])
        # The tiles may round those edges in two ways, and the stores keep the last tile's. So do the sums.
        is_counted = (edges < loop.count - length) | (number == turns - 1)
        counted = is_counted if turns * length > loop.count else None
        pairs = zip(loop.sinks, results, by_sink(loop, outputs), strict=True)
        return [_added(sink, result, own, first, counted) for sink, result, own in pairs]

    starts = _starts(loop, operands, has_kernels)
    return lax.fori_loop(np.int32(0), np.int32(turns), turn, starts)


def _with_sums_apart(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """On a CPU, XLA is several times slower at a sum into which it has fused a broadcast."""
    is_a_sum = eqn.primitive.name == "reduce_sum" and is_float(eqn.outvars[0])
    return bind(eqn, [opaque(operands[0])] if is_a_sum else operands)


def at_once(sink: Sink, outputs: list[jax.Array]) -> jax.Array:
    """A sink's result, from its outputs on all the edges."""
    if isinstance(sink, loops.Store):
        return outputs[0]
    types = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in outputs]
    return _added(sink, _start(sink, *types), outputs, None, None)


def _starts(loop: Loop, operands: Sequence[jax.Array], has_kernels: bool) -> list[jax.Array]:
    sinks = list(zip(loop.sinks, by_sink(loop, [atom.aval for atom in loop.body.outvars]), strict=True))
    rows = [types[0] for sink, types in sinks if isinstance(sink, loops.Store)]
    stores = [jax.ShapeDtypeStruct((loop.count, *row.shape), row.dtype) for row in rows]
    blanks = iter(calling.blanks(stores, operands) if has_kernels and stores else map(jnp.zeros_like, stores))
    return [next(blanks) if isinstance(sink, loops.Store) else _start(sink, *types) for sink, types in sinks]


def _start(sink: Any, *types: Any) -> jax.Array:
    last = types[-1]
    dtype = accumulator(last.dtype)
    if isinstance(sink, loops.Contraction):
        return jnp.zeros((*last.shape[:-2], types[0].shape[-1], last.shape[-1]), dtype)
    shape = (sink.row_count, last.shape[-1]) if isinstance(sink, loops.Scatter) else last.shape
    return jnp.full(shape, identity(sink.reducer, dtype))


def _added(sink: Sink, result: jax.Array, outputs: list[jax.Array], first: Any, counted: Any) -> Any:
    def only_counted(x: jax.Array, otherwise: Any) -> jax.Array:
        return x if counted is None else jnp.where(jnp.expand_dims(counted, range(1, x.ndim)), x, otherwise)

    if isinstance(sink, loops.Store):
        return lax.dynamic_update_slice_in_dim(result, outputs[0], first, 0)
    if isinstance(sink, loops.Scatter):
        ids, rows = only_counted(outputs[0], np.int32(-1)).ravel(), widened(outputs[1])
        return pair.scatter(result, ids[:, None, None], rows.reshape(len(ids), -1), PLAN, sink.reducer)
    if isinstance(sink, loops.Contraction):
        by_batch = (jnp.moveaxis(only_counted(x, 0), 0, -3) for x in outputs)
        left, right = (lax.collapse(x, -3, -1) for x in by_batch)
        return result + jnp.matmul(left.mT, right, precision=sink.precision)
    terms = only_counted(widened(outputs[0]), identity(sink.reducer, result.dtype))
    return COMBINE[sink.reducer](result, REDUCE[sink.reducer](terms, axis=0).astype(result.dtype))
