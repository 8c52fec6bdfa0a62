"""The grid operations in pure `lax`: a gather for each corner, or one scatter for many of them.

The corners of a point are taken in groups, each of which spans the last few axes. A group's corners are
written out, so that XLA fuses them, and the groups are a loop, so that the program stays short.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgather._backends.site import Site
from jgather._backends.xla import indexing
from jgather._backends.xla.stencils import Stencil, Taps, total, weighted
from jgather._base.canonical import in_range, is_static
from jgather._base.grids import GridCall

_STORED_ELEMENTS = 2**20  # A CPU stores a scatter's operands. Past this many, it takes a corner at a time.
_MOST_IN_A_GROUP = 16


def run(call: GridCall, site: Site, scatter: Callable[..., jax.Array]) -> jax.Array:
    """`scatter` takes the arguments of `scatters.scatter`."""
    if call.operation == "deposit":
        return _deposit(call, site, scatter)
    stencil, (shape, dtype, _) = Stencil(call), call.result
    if call.operation == "interpolate":
        part, wide, is_finite = _interpolate, call.wide, stencil.spread(stencil.is_finite)
    else:
        part, wide, is_finite = _slopes, call.weights_dtype, stencil.is_finite[..., None]
    outer_axes = call.depth - _group_axes(call)

    def add_group(outer: Taps, sums: jax.Array) -> jax.Array:
        own = Stencil(call)
        inner = itertools.product(range(call.spline.taps), repeat=call.depth - outer_axes)
        rows = {taps: _read(call, own, (*outer, *taps)) for taps in inner}
        return sums + part(call, own, outer, rows)

    sums = _for_each(call, outer_axes, add_group, jnp.full(shape, -0.0, wide))
    return jnp.where(is_finite, sums, np.array(np.nan if call.poison else 0, wide)).astype(dtype)


def _group_axes(call: GridCall) -> int:
    return max(axes for axes in range(1, call.depth + 1) if call.spline.taps**axes <= _MOST_IN_A_GROUP)


def _digits(call: GridCall, number: Any, count: int) -> Taps:
    taps = call.spline.taps
    return tuple(number // taps**axis % taps for axis in range(count))


def _for_each(call: GridCall, axes: int, step: Callable[[Taps, jax.Array], jax.Array], start: Any) -> Any:
    """A loop over the taps of the first `axes` axes."""
    if not axes:
        return step((), start)
    count = np.int32(call.spline.taps**axes)
    return lax.fori_loop(np.int32(0), count, lambda number, x: step(_digits(call, number, axes), x), start)


def _read(call: GridCall, stencil: Stencil, taps: Taps) -> jax.Array:
    if call.is_empty:
        return jnp.zeros((*call.coords.shape[:-1], *call.channels_shape), call.wide)
    ids = stencil.ids(taps)
    rows = indexing.gather(call.grid, ids, call.plan.axis).astype(call.wide)
    may_miss = call.boundary == "fill" or call.origin is not None
    return jnp.where(in_range(ids, call.cells_shape), rows, 0) if may_miss else rows


def _interpolate(call: GridCall, stencil: Stencil, outer: Taps, rows: dict[Taps, jax.Array]) -> jax.Array:
    return total(weighted(stencil.spread(stencil.weight((*outer, *taps))), row) for taps, row in rows.items())


def _slopes(call: GridCall, stencil: Stencil, outer: Taps, rows: dict[Taps, jax.Array]) -> jax.Array:
    def rise(axis: int, orders: tuple[int, ...]) -> jax.Array:
        # The sum along `axis` comes first, so that the linear slope between equal cells is exactly 0.
        lines: dict[Taps, list[jax.Array]] = {}
        for taps, row in rows.items():
            share = stencil.share(axis, (*outer, *taps)[axis], orders[axis] + 1)
            line = tuple(0 if place == axis else tap for place, tap in enumerate(taps, len(outer)))
            lines.setdefault(line, []).append(weighted(stencil.spread(share), row))
        return total(
            weighted(stencil.spread(stencil.product((*outer, *line), orders, axis)), total(terms))
            for line, terms in lines.items()
        )

    def slope(axis: int) -> jax.Array:
        rises = total(
            weighted(stencil.spread(factor), rise(axis, orders))
            for orders, factor in stencil.terms.items()
            if orders[axis] < call.spline.degree
        )
        products = (rises * call.values.astype(call.wide)).real
        return stencil.unless_flat(axis, products.sum(range(call.coords.ndim - 1, products.ndim)))

    return jnp.stack([slope(axis) for axis in range(call.depth)], -1)


def _deposit(call: GridCall, site: Site, scatter: Callable[..., jax.Array]) -> jax.Array:
    shape, dtype, _ = call.result
    grid = jnp.zeros(shape, dtype) if call.grid is None else call.grid
    if call.is_empty:
        return grid
    inner_axes = 0 if site.platform == "cpu" and _has_many_terms(call) else _group_axes(call)
    outer_axes = call.depth - inner_axes
    group = _corner_by_corner if site.platform == "cpu" else _point_by_point

    def add(outer: Taps, grid: jax.Array) -> jax.Array:
        ids, terms = group(call, outer, inner_axes)
        return scatter(grid, ids, terms, call.plan, "sum", call.grid is None and not outer, site)

    return _for_each(call, outer_axes, add, grid.astype(call.wide) if outer_axes else grid).astype(dtype)


def _corner_by_corner(call: GridCall, outer: Taps, axes: int) -> tuple[jax.Array, jax.Array]:
    """A group's ids and terms, with its corners before the points, along which a CPU then vectorises."""
    stencil, inner = Stencil(call), itertools.product(range(call.spline.taps), repeat=axes)
    corners = [_corner(stencil, (*outer, *taps)) for taps in inner]
    ids, weights = (jnp.stack(parts, call.plan.axis) for parts in zip(*corners, strict=True))
    return ids, weighted(weights, jnp.expand_dims(call.values, call.plan.axis).astype(call.wide))


def _point_by_point(call: GridCall, outer: Taps, axes: int) -> tuple[jax.Array, jax.Array]:
    """The same with the corners after the points, so that neighbouring threads add to neighbouring cells."""
    axis, lookups = call.coords.ndim - 1, (*call.coords.shape[:-1], call.spline.taps**axes)
    coords, values, directions = jax.tree.map(
        lambda x: jnp.expand_dims(x, axis), (call.coords, call.values, call.directions)
    )
    call = replace(call, coords=coords, values=values, directions=directions)
    inner = _digits(call, lax.broadcasted_iota(jnp.int32, lookups, axis), axes)
    ids, weights = _corner(Stencil(call), (*outer, *inner))
    return ids, weighted(weights, values.astype(call.wide))


def _corner(stencil: Stencil, taps: Taps) -> tuple[jax.Array, jax.Array]:
    """Its ids and its weights."""
    ids = jnp.where(stencil.spread(stencil.is_finite)[..., None], stencil.ids(taps), -1)
    return ids, stencil.spread(stencil.weight(taps))


def _has_many_terms(call: GridCall) -> bool:
    terms, cells = call.values.size * call.spline.taps ** _group_axes(call), math.prod(call.result.shape)
    return is_static((terms, cells)) and terms > max(_STORED_ELEMENTS, cells)
