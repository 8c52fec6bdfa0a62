"""Runs an edge call, for one device or for XLA to partition, on the back end chosen for it."""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from jgather._backends import flat_edges, pair
from jgather._backends.choice import choose, why_no_edge_kernels
from jgather._backends.cpu.edges import is_better_as_a_scatter, is_small_beside_its_table
from jgather._backends.site import Site, xla_flags_ask_for_determinism
from jgather._backends.xla import edges as xla
from jgather._backends.xla import terms
from jgather._base.canonical import is_static
from jgather._base.edge_counts import needs_counts, unfused
from jgather._base.edges import EdgeCall, Edges, End
from jgather._base.sharding import ArrayType

_LONG_GROUP = 4  # So many edges repay a stored row for their sum.


def run(call: EdgeCall, site: Site) -> jax.Array:
    if call.poison and call.rows_of("source") == 0:
        call = _with_an_unused_row(call)
    if call.is_empty:
        return xla.without_edges(call)
    if xla_flags_ask_for_determinism():
        call = replace(call, plan=replace(call.plan, deterministic=True))
    if _has_long_groups(call) and not why_no_edge_kernels(site):
        return _sum_groups_first(call, site)
    return _run_flat(flat_edges.flatten(call), site).reshape(call.result.shape)


def _has_long_groups(call: EdgeCall) -> bool:
    """Whether a sum's edges come in groups that share a target id, as in a gradient of a broadcast lookup."""
    shape, target = call.edges.shape, call.edges.target
    if call.operation != "sum" or call.poison or not 0 < target.constant_axes < len(shape):
        return False
    return is_static(shape) and math.prod(shape[-target.constant_axes :]) >= _LONG_GROUP


def _sum_groups_first(call: EdgeCall, site: Site) -> jax.Array:
    target = call.edges.target
    groups = call.edges.shape[: -target.constant_axes]
    own_rows = End(tuple(range(len(groups))))
    like = ArrayType((*groups, *call.row_shape), call.wide, ((),) * (len(groups) + len(call.row_shape)))
    sums = run(replace(call, edges=replace(call.edges, target=own_rows), result=like, target=None), site)
    target = replace(target, ids=target.ids[(..., *[0] * target.constant_axes)], constant_axes=0)
    edges = Edges(groups, own_rows, target)
    return run(EdgeCall("sum", call.result, call.plan, edges, sums, target=call.target), site)


def _run_flat(call: EdgeCall, site: Site) -> jax.Array:
    has_static_shapes = all(map(is_static, (call.edges.shape, call.source.shape, call.shape_of("target"))))
    problem = flat_edges.EdgeProblem(call) if has_static_shapes else None
    if problem and is_better_as_a_scatter(call) and not why_no_edge_kernels(site):
        return _scatter_terms(call, site)
    choice = choose("edges", problem, site, call.plan.backend)
    if call.operation in ("sum", "dot"):
        choice.insist(call.plan, f"this {call.operation}")
    # The kernels count for a mean only where the edges come in order.
    if needs_counts(call) and (choice.kernels is None or (call.mean and call.edges.target.ids is not None)):
        return unfused(call, partial(_run_flat, site=site))
    return choice.kernels.run(problem) if choice.kernels else xla.run(call, site)


def _scatter_terms(call: EdgeCall, site: Site) -> jax.Array:
    shape, (rows, *row) = call.edges.shape, call.result.shape
    own_rows = replace(call.edges, target=End(tuple(range(len(shape)))))
    like = call.result._replace(shape=(*shape, *row), dtype=call.wide)
    values = _run_flat(replace(call, edges=own_rows, result=like), site)
    ids, zeros = terms.as_tuples(call.edges.target, rows, 1 + len(row)), jnp.zeros(*call.result[:2])
    plan = replace(call.plan, axis=0, wrap_negative=False)
    scatter = pair.scatter_with_xla if is_small_beside_its_table(call) else pair.scatter
    return scatter(zeros, ids, values, plan=plan, combine="sum", onto_zeros=True, site=site)


def _with_an_unused_row(call: EdgeCall) -> EdgeCall:
    """Ids into an empty table are bad, and must poison their targets like any others."""
    end = call.edges.source
    source = jnp.zeros((*call.source.shape[: len(end.axes)], 1, *call.stored_row_shape), call.source.dtype)
    return replace(call, edges=replace(call.edges, source=end.renumbered(0, end.ids)), source=source)
