"""Scales and measures a tree that mixes `Rows` with arrays. Both are done in at least float32."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jgather._base.dtypes import accumulator
from jgather._primitives import rows as on_slots
from jgather.sparse import _rows
from jgather.sparse._rows import is_rows, product_dtype, slots_of


def scaled(grads: Any, factor: ArrayLike) -> Any:
    """Floats keep their dtype, and are rounded once."""

    def scale(leaf: Any) -> Any:
        if is_rows(leaf):
            return _rows.scaled(leaf, factor)
        x = jnp.asarray(leaf)
        dtype = product_dtype(x.dtype, factor)
        product = x.astype(dtype) * jnp.asarray(factor, dtype)
        return product.astype(x.dtype) if dtype == accumulator(x.dtype) else product

    return jax.tree.map(scale, grads, is_leaf=is_rows)


def sum_of_squares(grads: Any) -> jax.Array:
    return jnp.asarray(sum(map(_sum_of_squares, jax.tree.leaves(grads, is_leaf=is_rows)), 0.0))


def _sum_of_squares(leaf: Any) -> jax.Array:
    if is_rows(leaf) and jnp.issubdtype(leaf.values.dtype, jnp.inexact):
        return on_slots.squares_by_slot(slots_of(leaf)).sum()
    x = leaf.values if is_rows(leaf) else jnp.asarray(leaf)
    x = x.astype(product_dtype(x.dtype, 1.0))
    return (x * x.conj()).real.sum()
