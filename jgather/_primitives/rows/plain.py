"""What each operation on rows means, written with the pair and with edges."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgather._backends.problem import Combine
from jgather._base import sharding
from jgather._base.canonical import Plan
from jgather._base.dtypes import accumulator, rounded, widened
from jgather._base.rounding import round_stochastically
from jgather._base.rows import Grouping, RowCall, Slots, Terms
from jgather._base.sharding import ArrayType
from jgather._primitives import pair
from jgather._primitives.edges import Edges, End, edge_sum


def group(call: Grouping) -> list[jax.Array]:
    ids, rows, slots = call.ids, call.rows, call.slots
    # XLA sorts a lone array several times faster than ids with their positions, which only kernels need.
    ordered = each_row_once(ids, rows) if ids.size >= rows else lax.sort(ids, is_stable=False)
    is_new = (ordered != jnp.roll(ordered, 1)) | (lax.iota(jnp.int32, ordered.size) == 0)
    is_new &= ordered < rows
    places = jnp.where(is_new, jnp.cumsum(is_new, dtype=jnp.int32) - 1, slots)
    distinct = jnp.full(slots, rows, jnp.int32).at[places].min(ordered, mode="drop")
    in_order, order = lax.sort((ids, lax.iota(jnp.int32, ids.size)), num_keys=1)
    starts = jnp.searchsorted(in_order, jnp.append(distinct, rows)).astype(jnp.int32)
    return [distinct, jnp.concatenate([distinct, starts, order])]


def each_row_once(ids: jax.Array, rows: int) -> jax.Array:
    """For each row, its id if `ids` holds it, and otherwise `rows`."""
    return jnp.full(rows, rows, ids.dtype).at[ids].min(ids, mode="drop")


def run(call: RowCall) -> list[jax.Array]:
    leaves, tree = jax.tree.flatten(call)
    with sharding.on_one_mesh(*leaves) as on_mesh:
        return [_OPERATIONS[call.operation](jax.tree.unflatten(tree, on_mesh))]


def read(table: jax.Array, slots: Slots, fill: jax.Array | None = None) -> jax.Array:
    """Each slot's row of `table`, which may lack trailing axes. A spare slot reads `fill`, or zeros."""
    with sharding.on_one_mesh(slots.ids, table) as (ids, table):
        return pair.gather(table, _tuples(table, replace(slots, ids=ids)), _plan(slots), fill)


def write(table: jax.Array, slots: Slots, values: jax.Array) -> jax.Array:
    """`table` with each slot's row replaced."""
    return _scatter(table, slots, rounded(values, table.dtype), "set")


def add_values(table: jax.Array, slots: Slots) -> jax.Array:
    """For values in the table's dtype. Ids may repeat."""
    return _scatter(table, slots, slots.values, "sum")


def without_spares(slots: Slots, values: jax.Array) -> jax.Array:
    """`values`, with zeros in the spare slots."""
    return jnp.where(
        jnp.expand_dims(slots.ids < slots.table.rows, range(slots.ids.ndim, values.ndim)), values, 0
    )


def sum_terms(terms: Terms, lookups: int, target: End, like: Any, plan: Plan) -> jax.Array:
    """The terms, added to the rows that `target` gives their lookups."""
    picks = picks_of(terms, lookups)
    source = End((0,)) if terms.picks is None and len(terms.source) == lookups else End(ids=picks)
    return edge_sum(terms.source, terms.weights, Edges((lookups,), source, target, terms.mask), like, plan)


def picks_of(terms: Terms, lookups: int) -> jax.Array:
    if terms.picks is not None:
        return terms.picks
    return lax.iota(jnp.int32, lookups) // max(lookups // max(len(terms.source), 1), 1)


def _scatter(table: jax.Array, slots: Slots, values: jax.Array, combine: Combine) -> jax.Array:
    plan = replace(_plan(slots), repeats="none" if combine == "set" else "any")
    with sharding.on_one_mesh(slots.ids, table, values) as (ids, table, values):
        return pair.scatter(table, _tuples(table, replace(slots, ids=ids)), values, plan, combine)


def _plan(slots: Slots) -> Plan:
    return Plan(slots.plan.operator, 0, backend=slots.plan.backend).for_bookkeeping()


def _tuples(table: jax.Array, slots: Slots) -> jax.Array:
    """The ids as the pair takes them. A spare one runs past the first axis."""
    ids, parts = slots.ids, []
    for length in reversed(slots.table.shape[1 : slots.table.row_axes]):
        ids, part = jnp.divmod(ids, max(length, 1))
        parts.append(part)
    tuples = jnp.stack([ids, *reversed(parts)], axis=-1)
    return jnp.expand_dims(tuples, range(1, 1 + table.ndim - slots.table.row_axes))


def _sums(call: RowCall) -> jax.Array:
    slots, ids = call.slots, call.lookup_ids
    assert slots.recipe
    terms, rows, count = slots.recipe.terms, slots.table.rows, slots.ids.size
    like = ArrayType(
        (count, *slots.table.row_shape), accumulator(terms.source.dtype), ((),) * terms.source.ndim
    )
    if ids.size >= rows:
        places = jnp.zeros(rows, jnp.int32).at[slots.ids].set(lax.iota(jnp.int32, count), mode="drop")[ids]
    else:
        places = jnp.searchsorted(slots.ids, ids, method="scan_unrolled").astype(jnp.int32)
    places = jnp.where(ids < rows, places, count)
    if terms.are_the_source(ids.size):
        places = jnp.expand_dims(places, range(1, terms.source.ndim + 1))
        return pair.sum_onto_zeros(jnp.zeros(like.shape, like.dtype), places, terms.source, slots.plan)
    return sum_terms(terms, ids.size, End(ids=places), like, slots.plan)


def _directed(call: RowCall) -> jax.Array:
    slots = call.slots
    assert slots.recipe
    direction = slots.recipe.direction
    assert direction
    # The state is read back after its update. XLA would otherwise compute it again from the old state, and
    # copy that to keep it.
    momentum = None if direction.momentum is None else read(direction.momentum, slots)
    # A spare slot's root must not be of zero, whose derivative is infinite.
    squares = read(direction.squares, slots, jnp.ones((), direction.squares.dtype))
    at_rows = replace(direction, squares=squares, momentum=momentum)
    return without_spares(slots, at_rows.of(widened(slots.values)))


def _squares(call: RowCall) -> jax.Array:
    values = widened(call.slots.values)
    return (values * values.conj()).real.sum(range(1, values.ndim))


def _flaws(call: RowCall) -> jax.Array:
    values = call.slots.values
    return (~jnp.isfinite(values).all(range(1, values.ndim))).astype(jnp.float32)


def _add(call: RowCall) -> jax.Array:
    table, slots = call.target, call.slots
    if call.seed is None and table.dtype in (slots.values.dtype, accumulator(table.dtype)):
        return add_values(table, replace(slots, values=slots.values.astype(table.dtype)))
    wide = accumulator(table.dtype)
    new = read(table, slots).astype(wide) + slots.values.astype(wide)
    if call.seed is not None:
        new = round_stochastically(new, table.dtype, call.seed, slots.ids)
    return write(table, slots, new)


def _decay(call: RowCall) -> jax.Array:
    assert call.decay
    decayed = call.decay.of(read(call.target, call.slots), widened(call.slots.values))
    return write(call.target, call.slots, decayed)


_OPERATIONS = {
    "sums": _sums,
    "directed": _directed,
    "used": lambda call: call.slots.values,
    "squares": _squares,
    "flaws": _flaws,
    "add": _add,
    "decay": _decay,
}
