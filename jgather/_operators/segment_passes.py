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

from jgather._backends.choice import choose
from jgather._backends.cpu.statistics import Statistic, StatisticsProblem
from jgather._backends.site import Site
from jgather._base import sharding
from jgather._base.canonical import Layout, in_range, positions
from jgather._base.dtypes import accumulator
from jgather._base.limits import MAX_COUNT
from jgather._base.straight_through import with_derivative_of
from jgather._operators import reductions, segmented
from jgather._operators.segmented import Segments
from jgather._primitives import pair
from jgather._primitives.composite import Arrays, shortcut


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
    values = values.astype(accumulator(dtype))
    means, losses, squares, counts = _find(_Call("moments", (), lax.stop_gradient(values), segments))
    squares = _as_function_of(values, jnp.maximum(squares, 0), means, losses, counts, segments)
    variance = sharding.select(counts > ddof, squares / jnp.maximum(counts - ddof, 1), 0)
    if not is_root:
        return variance.astype(dtype)
    is_spread = variance != 0
    return sharding.select(is_spread, jnp.sqrt(sharding.select(is_spread, variance, 1)), 0).astype(dtype)


@jax.custom_jvp
def _as_function_of(
    values: jax.Array,
    squares: jax.Array,
    means: jax.Array,
    losses: jax.Array,
    counts: Any,
    segments: Segments,
) -> jax.Array:
    """`squares`, with the derivatives of the sum of the squared deviations of `values`."""
    return squares


@_as_function_of.defjvp
def _as_function_of_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    values, _, means, losses, counts, segments = primals
    distances = values - segments.read(means, values)
    # Only a higher derivative needs the sum that `losses` stands in for.
    losses = with_derivative_of(segments.sum(distances, values.dtype) / jnp.maximum(counts, 1), losses)
    deviations = distances - segments.read(losses, values)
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


def _plain_moments(values: jax.Array, segments: Segments) -> Arrays:
    """The rounded means, what that rounding lost, the sums of squared deviations, and the counts."""
    sums = segments.sum(values, values.dtype)
    counts = reductions.counts(sums, segments.ids, segments.plan).astype(values.dtype)
    means = sums / jnp.maximum(counts, 1)
    distances = values - segments.read(means, values)
    losses = segments.sum(distances, values.dtype) / jnp.maximum(counts, 1)
    deviations = distances - segments.read(losses, values)
    return [means, losses, segments.sum(deviations * deviations, values.dtype), counts]


def _mapped(function: Any, call: _Call) -> Any:
    for axes in call.mapped:
        function = jax.vmap(function, axes)
    return function(call.values, call.segments)


def _plain(call: _Call) -> Arrays:
    if call.statistic == "moments":
        return _mapped(_plain_moments, call)
    return _mapped(partial(_plain_winners, call.statistic.removeprefix("arg")), call)


def _by_kernel(call: _Call, site: Site) -> Arrays | None:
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
    if (kernels := choose("statistics", problem, site, call.segments.plan.backend).kernels) is None:
        return None
    results = kernels.run(problem)
    if call.statistic != "moments" and examples > 1:
        results = [jnp.minimum(results[0].reshape(examples, -1) - lookups * numbers, lookups)]
    return [x.reshape(like.shape) for x, like in zip(results, _types(call), strict=True)]


_types = partial(jax.eval_shape, _plain)
_bind = shortcut("jgather_segment_statistic", _plain, _types, _by_kernel)
_bind_keeping_the_kernel = jax.custom_batching.custom_vmap(_bind)


@_bind_keeping_the_kernel.def_vmap
def _batch(_: Any, are_mapped: Any, call: _Call) -> tuple[Arrays, list[bool]]:
    values, ids = (0 if is_mapped else None for is_mapped in jax.tree.leaves(are_mapped))
    results = _find(replace(call, mapped=(*call.mapped, (values, ids))))
    return results, [True] * len(results)


def _find(call: _Call) -> Arrays:
    is_split = sharding.mesh_of(call.values, call.segments.ids).explicit_axes
    return _plain(call) if is_split else _bind_keeping_the_kernel(call)
