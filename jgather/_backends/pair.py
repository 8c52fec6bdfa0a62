"""Runs a canonical call, for one device or for XLA to partition, on the back end chosen for it."""

import dataclasses

import jax
import jax.numpy as jnp

from jgather._backends import flat
from jgather._backends.choice import choose
from jgather._backends.problem import Combine
from jgather._backends.site import Site, xla_flags_ask_for_determinism
from jgather._backends.xla import gathers, indexing, scatters
from jgather._base.canonical import Layout, Plan, count_from_start, in_range


def gather(table: jax.Array, ids: jax.Array, fill: jax.Array, *, plan: Plan, site: Site) -> jax.Array:
    layout = Layout(table.shape, ids.shape, plan.axis)
    if layout.is_empty:
        return jnp.broadcast_to(fill, layout.values_shape)
    problem = flat.describe(table, ids, fill, plan, None) if layout.is_static else None
    kernels = choose("pair", problem, site, plan.backend).kernels
    if kernels and problem:
        rows = flat.flatten_ids(ids, layout, plan, problem)
        scalar_fill = jnp.zeros((), fill.dtype) if fill.ndim else fill
        values = kernels.run(problem, table.reshape(problem.table_shape), rows, scalar_fill)
        values = values.reshape(layout.values_shape)
        return jnp.where(in_range(ids, layout.sizes, plan), values, fill) if fill.ndim else values
    return gathers.gather(table, ids, fill, plan, site)


def scatter(
    table: jax.Array,
    ids: jax.Array,
    values: jax.Array,
    *,
    plan: Plan,
    combine: Combine,
    onto_zeros: bool,
    site: Site,
) -> jax.Array:
    layout = Layout(table.shape, ids.shape, plan.axis)
    if layout.is_empty:
        return table
    if xla_flags_ask_for_determinism():
        plan = dataclasses.replace(plan, deterministic=True)
    problem = flat.describe(table, ids, values, plan, combine, onto_zeros) if layout.is_static else None
    choice = choose("pair", problem, site, plan.backend)
    if choice.kernels and problem:
        rows = flat.flatten_ids(ids, layout, plan, problem)
        return choice.kernels.run(problem, table, rows, values)
    if combine == "sum":
        choice.insist(plan, f"a sum into {table.dtype} data of shape {table.shape}")
    if onto_zeros and not site.partitioned:
        # A differentiated scan moves the zeros out of its loop, where XLA would no longer recognise them.
        table = jnp.zeros_like(table)
    return scatter_with_xla(table, ids, values, plan, combine, onto_zeros, site)


def scatter_with_xla(
    table: jax.Array,
    ids: jax.Array,
    values: jax.Array,
    plan: Plan,
    combine: Combine,
    onto_zeros: bool,
    site: Site,
) -> jax.Array:
    """XLA's scatter, but where a kernel may run, it sums the hot rows, which would drift or stall."""
    layout = Layout(table.shape, ids.shape, plan.axis)
    problem = flat.describe(table, ids, values, plan, combine, onto_zeros) if layout.is_static else None
    if (
        combine != "sum"
        or not (kernels := choose("hot sums", problem, site, plan.backend).kernels)
        or not problem
    ):
        return scatters.scatter(table, ids, values, plan, combine, onto_zeros, site)
    ids, plan = count_from_start(ids, layout.sizes, plan), dataclasses.replace(plan, wrap_negative=False)
    hot = kernels.run(problem, flat.flatten_ids(ids, layout, plan, problem), _as_xla_stores(values, layout))
    rows, values = hot.ids.reshape(*flat.spread_ids_shape(layout), 1), hot.values.reshape(values.shape)
    ids = rows if layout.depth == 1 else jnp.where(rows < 0, -1, ids)
    # XLA folds a sum with the result into these scatters, so that they work in place.
    if hot.places_and_sums is None:
        return indexing.scatter(table, ids, values, plan.axis, "sum", unique=True)
    table = scatters.scatter(table, ids, values, plan, combine, onto_zeros, site)
    return flat.add_at_places(table, layout, *hot.places_and_sums)


def _as_xla_stores(values: jax.Array, layout: Layout) -> jax.Array:
    """XLA gives a scatter's values this shape. In any other, it would compute and store them twice."""
    if layout.axis or layout.batch_axes:
        return values
    return values.reshape(-1, *[1] * layout.depth, *layout.table_shape[layout.depth :])
