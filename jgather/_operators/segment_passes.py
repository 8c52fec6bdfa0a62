"""What the segment statistics compute, and their derivatives, in the canonical form.

On the pair, each row meets its own segment's result from an earlier pass. A CPU kernel needs only one.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jgather._backends.choice import choose
from jgather._backends.cpu.statistics import Statistic, StatisticsProblem
from jgather._backends.site import Site
from jgather._base import sharding
from jgather._base.canonical import Layout, in_range, is_static, positions
from jgather._base.dtypes import accumulator
from jgather._base.limits import MAX_COUNT
from jgather._base.straight_through import with_derivative_of
from jgather._operators import segment_moments, segmented
from jgather._operators.segmented import Segments
from jgather._primitives import pair
from jgather._primitives.composite import Arrays, shortcut

_STORED_ELEMENTS = 2**21  # Fewer terms cost less to store than a loop does, in which XLA uses one core.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Call:
    statistic: Statistic = field(metadata={"static": True})
    # For each `vmap` around the call, from the innermost: the mapped axes of the values and of the ids.
    mapped: tuple[tuple[int | None, int | None], ...] = field(metadata={"static": True})
    values: jax.Array
    segments: Segments


def first_winners(statistic: Statistic, values: jax.Array, segments: Segments) -> jax.Array:
    return _find(_Call(statistic, (), lax.stop_gradient(values), segments))[0]


def spread(ddof: int, is_root: bool, values: jax.Array, segments: Segments) -> jax.Array:
    """The variance, or its root."""
    dtype = values.dtype if jnp.issubdtype(values.dtype, jnp.floating) else jnp.result_type(float)
    values = segment_moments.as_floats(values, segments, accumulator(dtype))
    centres, offsets, squares, counts = _find(_Call("moments", (), lax.stop_gradient(values), segments))
    squares = _as_function_of(values, jnp.maximum(squares, 0), centres, offsets, counts, segments)
    freedom = counts - float(ddof)
    variance = sharding.select(freedom > 0, squares / jnp.maximum(freedom, 1), 0)
    if not is_root:
        return variance.astype(dtype)
    is_spread = variance != 0
    return sharding.select(is_spread, jnp.sqrt(sharding.select(is_spread, variance, 1)), 0).astype(dtype)


@jax.custom_jvp
def _as_function_of(
    values: jax.Array,
    squares: jax.Array,
    centres: jax.Array,
    offsets: jax.Array,
    counts: Any,
    segments: Segments,
) -> jax.Array:
    """`squares`, with the derivatives of the sum of the squared deviations of `values`."""
    return squares


@_as_function_of.defjvp
def _as_function_of_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    values, _, centres, offsets, counts, segments = primals
    distances = values - segments.read(centres, values)
    # Only a higher derivative needs the sum that `offsets` stands in for.
    offsets = with_derivative_of(segments.sum(distances, values.dtype) / jnp.maximum(counts, 1), offsets)
    deviations = distances - segments.read(offsets, values)
    deviations = sharding.select(in_range(segments.ids, segments.shape[:1]), deviations, 0)
    return _as_function_of(*primals), 2 * segments.sum(deviations * tangents[0], values.dtype)


def _plain_winners(extreme: str, values: jax.Array, segments: Segments) -> Arrays:
    layout, none = Layout(segments.shape, segments.ids.shape, 0), values.shape[0]
    start = segments.table(values, none, np.int32)
    if layout.is_empty:
        return [start]
    extremes = segments.read(segmented.compute(extreme, values, segments), values)
    places = sharding.reshard_like(jnp.broadcast_to(positions(layout), values.shape), values)
    places = sharding.select((values == extremes) | jnp.isnan(values), places, none)
    return [pair.scatter(start, segments.ids, places, segments.plan.for_bookkeeping(), "min")]


def _mapped(function: Any, call: _Call) -> Any:
    for axes in call.mapped:
        function = jax.vmap(function, axes)
    return function(call.values, call.segments)


def _plain(call: _Call) -> Arrays:
    if call.statistic == "moments":
        return _mapped(segment_moments.of_rows, call)
    return _mapped(partial(_plain_winners, call.statistic.removeprefix("arg")), call)


def _quickly(call: _Call, site: Site) -> Arrays | None:
    """The examples of a `vmap` become one, in which each has its own segments."""
    rows, width = call.segments.shape[0], math.prod(call.segments.shape[1:])
    if not rows * call.values.size * call.segments.ids.size:
        return None
    ids, values = _mapped(lambda values, segments: (segments.ids.ravel(), values.reshape(-1, width)), call)
    examples, lookups = math.prod(ids.shape[:-1]), ids.shape[-1]
    if examples * max(rows, lookups) > MAX_COUNT:
        return None
    numbers = jnp.arange(examples, dtype=np.int32)[:, None]
    if examples > 1:
        ids = ids.reshape(examples, lookups)
        ids = jnp.where((ids >= 0) & (ids < rows), ids + rows * numbers, -1)
    problem = StatisticsProblem(call.statistic, ids.ravel(), values.reshape(-1, width), examples * rows)
    if kernels := choose("statistics", problem, site, call.segments.plan.backend).kernels:
        results = kernels.run(problem)
    elif _gains_from_chunks(call, problem, site):
        plan = replace(call.segments.plan, in_bounds=False)
        segments = Segments(problem.ids[:, None, None], (problem.rows, width), plan, None)
        results = segment_moments.of_rows(problem.values, segments, in_chunks=True)
    else:
        return None
    if call.statistic != "moments" and examples > 1:
        results = [jnp.minimum(results[0].reshape(examples, -1) - lookups * numbers, lookups)]
    return [x.reshape(like.shape) for x, like in zip(results, _types(call), strict=True)]


def _gains_from_chunks(call: _Call, problem: StatisticsProblem, site: Site) -> bool:
    is_on_one_cpu = site.platform == "cpu" and not site.partitioned
    is_one_sum = call.statistic == "moments" and call.segments.bucket_size is None
    return is_on_one_cpu and is_one_sum and problem.values.size > _STORED_ELEMENTS


_types = partial(jax.eval_shape, _plain)
_bind = shortcut("jgather_segment_statistic", _plain, _types, _quickly)
_bind_keeping_the_kernel = jax.custom_batching.custom_vmap(_bind)


@_bind_keeping_the_kernel.def_vmap
def _batch(_: Any, are_mapped: Any, call: _Call) -> tuple[Arrays, list[bool]]:
    values, ids = (0 if is_mapped else None for is_mapped in jax.tree.leaves(are_mapped))
    results = _find(replace(call, mapped=(*call.mapped, (values, ids))))
    return results, [True] * len(results)


def _find(call: _Call) -> Arrays:
    mesh = sharding.mesh_of(call.values, call.segments.ids)
    if not mesh.explicit_axes:
        return _bind_keeping_the_kernel(call)
    sizes = call.values.size, math.prod(call.segments.shape)
    # As on the pair, the devices combine their results only if that moves less than their rows would.
    results_are_small = is_static(sizes) and sizes[0] >= sizes[1] > 0
    if call.statistic == "moments" and mesh.are_all_axes_explicit and results_are_small:
        return _moments_by_shard(call.values, call.segments, mesh)
    return _plain(call)


def _moments_by_shard(values: jax.Array, segments: Segments, mesh: AbstractMesh) -> Arrays:
    """Each device finds the moments of its own rows, where it can use the kernel."""
    spec, rank = sharding.spec_of(values), values.ndim + 1 - len(segments.shape)
    across = sharding.mesh_axes(spec[:rank])

    def of_shard(values: jax.Array, ids: jax.Array) -> Arrays:
        own = replace(segments, ids=ids, shape=(segments.shape[0], *values.shape[rank:]))
        moments = _find(_Call("moments", (), values, own))
        return segment_moments.merged(moments, across) if across else list(moments)

    specs = tuple(map(sharding.partition_spec, (spec, spec[:rank])))
    table = sharding.partition_spec(((), *spec[rank:]))
    by_shard = jax.shard_map(
        of_shard, mesh=mesh, in_specs=specs, out_specs=[table] * 3 + [PartitionSpec()], check_vma=False
    )
    ids = sharding.reshard(segments.ids, (*spec[:rank], *[()] * len(segments.shape)), mesh)
    return by_shard(sharding.reshard(values, spec, mesh), ids)
