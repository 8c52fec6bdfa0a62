"""Adds updates to the parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jgather._base.dtypes import is_half, is_key
from jgather._base.rounding import round_stochastically, seed_from
from jgather.sparse._rows import add_into, add_update, assert_fits, fingerprint, is_rows, seed_of, slots_of

_NAME = "optim.apply_updates"


def apply_updates(params: Any, updates: Any, *, key: jax.Array | None = None) -> Any:
    """`params + updates`, leaf by leaf and in the dtypes of `params`. A `Rows` adds to its rows only.

    >>> jgather.optim.apply_updates(jnp.ones(3), jgather.sparse.Rows([1], jnp.array([2.0]), (3,))).tolist()
    [1.0, 3.0, 1.0]

    On dense leaves this is `optax.apply_updates`, except that bfloat16 and float16 parameters are rounded
    stochastically: up or down at random, so that updates too small to change them still count on average.

    Args:
        params: A tree of arrays.
        updates: One of the same structure, whose leaves are arrays or `Rows`.
        key: A new random key for each step, from which that rounding takes its noise. By default the noise
            is a hash of the step count, the updates and the parameters, so a run can be repeated.
    """
    numbers = {path: number for number, (path, _) in enumerate(jax.tree.leaves_with_path(params))}
    seeds = None if key is None else _seeds(key, len(numbers))

    def apply(path: Any, param: Any, update: Any) -> Any:
        if is_rows(update):
            assert_fits(_NAME, path, update, param)
        if param is None or not is_half(jnp.result_type(param)):
            return add_into(param, update) if is_rows(update) else optax.apply_updates(param, update)
        number = numbers[path]
        if not is_rows(update):
            seed = seed_from(number, param, update) if seeds is None else seeds[number]
            exact = jnp.asarray(param, np.float32) + jnp.asarray(update, np.float32)
            return round_stochastically(exact, param.dtype, seed)
        if seeds is not None:
            return add_into(param, update, seeds[number])
        # An optimizer's seed is enough, and spares a recipe one more pass. Other rows may have a seed of 0.
        own = seed_of(update)
        is_enough = own is not None and slots_of(update).recipe is not None
        return add_update(param, update, seed_from(number, own, None if is_enough else fingerprint(update)))

    return jax.tree.map_with_path(apply, params, updates, is_leaf=lambda leaf: leaf is None)


def _seeds(key: Any, count: int) -> jax.Array:
    is_array = hasattr(key, "dtype")
    if not is_array or not (key.ndim == 0 if is_key(key.dtype) else key.ndim == 1 and key.dtype == np.uint32):
        given = f"{key.dtype} of shape {key.shape}" if is_array else repr(key)
        raise TypeError(f"{_NAME}: key must be one random key, such as jax.random.key(step); got {given}.")
    return jax.random.bits(key, (count,), np.uint32)
