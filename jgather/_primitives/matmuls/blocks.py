"""Sorts the lookups into blocks that share a matrix, so that each block is one dense matrix product.

A block holds lookups of one id only, and its spare rows are zeros. So no NaN reaches another id's results.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgather._base.canonical import Plan
from jgather._base.dtypes import rounded
from jgather._base.limits import MAX_COUNT
from jgather._primitives import pair
from jgather._primitives.matmuls.call import MatmulCall

_PRODUCTS = {"x": "bkn,bsn->bsk", "matrices": "bsk,bsn->bkn", "y": "bsk,bkn->bsn"}


class _Blocks(NamedTuple):
    owners: jax.Array  # Each block's id, or a bad one for a block that is not needed.
    lookups: jax.Array  # [blocks, size]: the lookup in each row, or a number past the last.


def run(call: MatmulCall, size: int, *, takes_half_precision: bool) -> jax.Array:
    """A flat call, in blocks of `size` rows."""
    lookups, plan = len(call.ids), call.plan.for_bookkeeping()
    blocks = _arrange(call.ids, call.shape_of("matrices")[0], size)
    operands = [
        _rows(getattr(call, role), blocks.owners if role == "matrices" else blocks.lookups, plan)
        for role in call.given_roles
    ]
    if not (takes_half_precision and operands[0].dtype == operands[1].dtype):
        operands = [x.astype(call.wide) for x in operands]
    products = jnp.einsum(
        _PRODUCTS[call.result_role], *operands, precision=call.precision, preferred_element_type=call.wide
    )
    if call.result_role == "matrices":
        zeros, ids = jnp.zeros(call.result.shape, call.wide), blocks.owners[:, None, None, None]
        return rounded(pair.scatter(zeros, ids, products, call.plan, onto_zeros=True), call.result.dtype)
    rows = blocks.lookups.size
    places = (
        jnp.full(lookups, rows, jnp.int32)
        .at[blocks.lookups.ravel()]
        .set(lax.iota(jnp.int32, rows), mode="drop")
    )
    return _rows(rounded(products, call.result.dtype).reshape(rows, -1), places, plan)


def _rows(table: jax.Array, ids: jax.Array, plan: Plan) -> jax.Array:
    """Zeros where an id is out of range."""
    return pair.gather(table, ids.reshape(*ids.shape, *[1] * table.ndim), replace(plan, in_bounds=False))


def _arrange(ids: jax.Array, count: int, size: int) -> _Blocks:
    lookups = len(ids)
    blocks = (lookups + count * (size - 1)) // size  # Each id may leave its last block all but empty.
    ids = jnp.where((ids >= 0) & (ids < count), ids, count).astype(jnp.int32)
    sizes = jnp.zeros(count, jnp.int32).at[ids].add(1, mode="drop")
    spans = (sizes + (size - 1)) // size
    ends, block_ends = jnp.cumsum(sizes), jnp.cumsum(spans)
    owners = jnp.cumsum(jnp.zeros(blocks, jnp.int32).at[block_ends].add(1, mode="drop"))
    # From a row of the blocks to its lookup's place in the sorted order.
    shifts = (ends - sizes - size * (block_ends - spans)).at[owners].get(mode="fill", fill_value=0)
    places = lax.iota(jnp.int32, blocks * size).reshape(blocks, size) + shifts[:, None]
    is_used = places < ends.at[owners].get(mode="fill", fill_value=0)[:, None]
    return _Blocks(owners, jnp.where(is_used, _order(ids, count).at[places].get(mode="clip"), lookups))


def _order(ids: jax.Array, count: int) -> jax.Array:
    """A stable `argsort`. XLA's CPU code sorts one array of numbers several times faster than pairs."""
    positions, bits = lax.iota(jnp.int32, len(ids)), (len(ids) - 1).bit_length()
    if (count + 1) << bits > MAX_COUNT:
        return lax.sort((ids, positions), num_keys=1)[1]
    return lax.sort(ids << bits | positions, is_stable=False) & (2**bits - 1)
