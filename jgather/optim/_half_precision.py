"""Rounds a step's results to half precision, so that small changes count on average."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jgather._base.dtypes import is_half
from jgather._base.rounding import round_stochastically, seed_from
from jgather.optim._states import Path
from jgather.sparse._rows import fingerprint, is_rows, of_slots, slots_of


def step_counts(state: Any) -> list[jax.Array]:
    """The integer scalars in an optimizer's state."""
    leaves = [leaf for leaf in jax.tree.leaves(state) if hasattr(leaf, "dtype")]
    return [leaf for leaf in leaves if not leaf.ndim and jnp.issubdtype(leaf.dtype, jnp.integer)]


def seed_at(path: Path, *sources: Any) -> jax.Array:
    """Each leaf gets its own noise."""
    return seed_from(np.uint32(zlib.crc32(keystr(path).encode())), sources)


def finished(path: Path, update: Any, dtype: np.dtype, clock: Any, param: Any = None) -> Any:
    """An exact update, in `dtype`. `clock` holds arrays that change in each step, if any are at hand.

    `Rows` are rounded only as they meet their table. An array cannot carry a seed, so given `param` it
    becomes the step to a neighbour of the exact result, which plain addition then reaches.
    """
    if not is_half(dtype):
        return of_slots(slots_of(update), dtype) if is_rows(update) else jnp.asarray(update, dtype)
    if is_rows(update):
        return of_slots(slots_of(update), dtype, seed_at(path, clock or fingerprint(update)))
    seed = seed_at(path, clock or (update, param))
    if param is None:
        return round_stochastically(update, dtype, seed)
    start = jnp.asarray(param, np.float32)
    step = round_stochastically(start + update, dtype, seed).astype(np.float32) - start
    return jnp.where(jnp.isfinite(step), step, update).astype(dtype)
