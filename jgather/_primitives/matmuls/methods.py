"""Picks how a call is computed, from its shapes."""

import functools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jgather._backends.choice import why_no_edge_kernels
from jgather._backends.site import Site
from jgather._base.canonical import is_static
from jgather._base.dtypes import rounded
from jgather._base.limits import MAX_COUNT, id_dtype
from jgather._base.sharding import ArrayType
from jgather._primitives import pair
from jgather._primitives.edges import Edges, End, edge_dot, edge_sum
from jgather._primitives.matmuls import blocks
from jgather._primitives.matmuls.call import MatmulCall, Role

# In numbers. Up to these sizes it is quickest to look whole matrices up, and they take little room.
_TINY_MATRIX, _SMALL_CALL = 16, 2**17
_NARROW = 16  # Rows shorter than this leave vector lanes idle.
_CACHED_MATRIX = 2**18
_ROWS_FOR_A_COPY = 48  # To copy a matrix for a block takes about as long as to multiply this many rows by it.


def run(call: MatmulCall, site: Site) -> jax.Array:
    if any(0 in call.shape_of(role) for role in ("x", "matrices")):
        return jnp.zeros(call.result.shape, call.result.dtype)
    return _run_flat(_flat(call), site).reshape(call.result.shape)


def _run_flat(call: MatmulCall, site: Site) -> jax.Array:
    lookups, (count, k, n) = call.ids.shape[0], call.shape_of("matrices")
    if not is_static((lookups, count, k, n)):
        return _on_edges(call)
    is_tall = n < min(k, _NARROW)
    if k * n <= _TINY_MATRIX or lookups * k * n <= _SMALL_CALL or (is_tall and lookups < count):
        return _by_lookup(call)
    has_kernels = call.plan.backend != "xla" and not why_no_edge_kernels(site)
    if _gains_from_blocks(lookups / count, k, n, has_kernels) and lookups <= MAX_COUNT // 4:
        # Longer blocks need fewer copies of the matrices, and shorter ones have fewer spare rows.
        size = 2 ** round(math.log2(_ROWS_FOR_A_COPY * lookups / count) / 2)
        return blocks.run(call, min(size, lookups // count), takes_half_precision=site.platform != "cpu")
    return _on_edges_of_columns(call) if is_tall else _on_edges(call)


def _gains_from_blocks(lookups_for_each: float, k: int, n: int, has_kernels: bool) -> bool:
    """Whether dense products repay a sort. They do sooner where no edge kernel is the alternative."""
    if not has_kernels:
        return lookups_for_each >= 8 and k * n >= 128
    return (
        min(k, n) >= _NARROW and k * n >= 1024 and lookups_for_each >= (16 if k * n >= _CACHED_MATRIX else 64)
    )


def _flat(call: MatmulCall) -> MatmulCall:
    """The same call with one axis of lookups and no batch, whose matrices are numbered through."""
    *batch, count, k, n = call.shape_of("matrices")
    ids, lookups, groups = call.ids, math.prod(call.ids.shape), math.prod(batch) * count
    if batch:
        numbers = lax.iota(id_dtype(call.plan.operator, (groups,)), math.prod(batch))
        firsts = numbers.reshape(*batch, *[1] * (ids.ndim - len(batch))) * count
        ids = jnp.where((ids >= 0) & (ids < count), ids.astype(firsts.dtype) + firsts, -1)
    shapes = {"x": (lookups, k), "matrices": (groups, k, n), "y": (lookups, n)}
    shape = shapes[call.result_role]
    return call.with_arrays(
        result=ArrayType(shape, call.result.dtype, ((),) * len(shape)),
        plan=replace(call.plan, axis=0, wrap_negative=False, in_bounds=False),
        ids=ids.reshape(lookups),
        **{role: getattr(call, role).reshape(shapes[role]) for role in call.given_roles},
    )


def _on_edges(call: MatmulCall) -> jax.Array:
    """An edge joins each row of a lookup's matrix to its `y`, with an element of `x` as the weight."""
    count, k, n = call.shape_of("matrices")
    ids = call.ids.astype(id_dtype(call.plan.operator, (count * k,)))[:, None]
    is_good = (call.ids >= 0) & (call.ids < count)
    rows = jnp.where(is_good[:, None], ids * k + lax.iota(ids.dtype, k)[None], -1)
    edges = Edges(rows.shape, End(ids=rows), End((0,)))
    if call.result_role == "matrices":
        stacked = ArrayType((count * k, n), call.result.dtype, ((), ()))
        return edge_sum(call.y, call.x, edges.reversed(), stacked, call.plan)
    stacked_matrices = call.matrices.reshape(count * k, n)
    if call.result_role == "x":
        return edge_dot(stacked_matrices, call.y, edges, call.result, call.plan)
    return edge_sum(stacked_matrices, call.x, edges, call.result, call.plan)


def _on_edges_of_columns(call: MatmulCall) -> jax.Array:
    """The same with the matrices transposed, so that a tall one gives a few long rows."""
    if call.result_role != "matrices":
        role: Role = "x" if call.result_role == "y" else "y"
        return _on_edges(replace(call, result_role=role, x=call.y, matrices=call.matrices.mT, y=call.x))
    count, k, n = call.result.shape
    flipped = replace(call, result=call.result._replace(shape=(count, n, k)), x=call.y, y=call.x)
    return _on_edges(flipped).reshape(count, n, k).mT


def _by_lookup(call: MatmulCall) -> jax.Array:
    """With a matrix for each lookup."""
    ids, wide = call.ids[:, None, None, None], call.wide
    if call.result_role == "matrices":
        terms = call.x.astype(wide)[:, :, None] * call.y.astype(wide)[:, None, :]
        sums = pair.scatter(jnp.zeros(call.result.shape, wide), ids, terms, call.plan, onto_zeros=True)
        return rounded(sums, call.result.dtype)
    looked_up = pair.gather(call.matrices, ids, call.plan).astype(wide)
    rows, axis = (call.y, 2) if call.result_role == "x" else (call.x, 1)
    if math.prod(looked_up.shape[1:]) <= _TINY_MATRIX:  # Written out, the sum fuses with the lookup.
        terms = zip(jnp.unstack(looked_up, axis=axis), jnp.unstack(rows.astype(wide), axis=1), strict=True)
        sums = functools.reduce(jnp.add, (part * factor[:, None] for part, factor in terms))
    else:
        dimensions = ((axis,), (1,)), ((0,), (0,))
        sums = lax.dot_general(looked_up, rows.astype(wide), dimensions, call.precision)
    is_good = (call.ids >= 0) & (call.ids < len(call.matrices))
    return rounded(jnp.where(is_good[:, None], sums, 0), call.result.dtype)
