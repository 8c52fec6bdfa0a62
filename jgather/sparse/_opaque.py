"""The ids of a `Rows`, in a dtype that refuses arithmetic, so that mapping over a gradient cannot scale them.

A random key is the one such dtype that JAX lets a library define. Beside each id lies the seed for stochastic
rounding, which so reaches the table through any tree and any `jit`, while gradients and updates keep one
structure.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl

# JAX raises the errors of code that does not know `Rows`. They show either the ids' dtype or the class.
ADVICE = "wrap optax in optim.lazy; use optim.global_norm, sparse.add or sparse.psum"


def _refuse(*_: Any) -> NoReturn:
    raise TypeError("the ids of a jgather.sparse.Rows are not a random key.")


_OPAQUE = define_prng_impl(
    key_shape=(2,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="jgather_row_ids",
    tag=f"jgather.sparse.Rows: {ADVICE}",
)


def wrap(ids: jax.Array, rows: int, seed: jax.Array | None) -> jax.Array:
    # Counted from the end, so that zero bits are a spare slot and `zeros_like` keeps its meaning.
    from_end = (rows - ids).astype(jnp.uint32)
    bits = jnp.stack([from_end, jnp.zeros_like(from_end) + (0 if seed is None else seed)], -1)
    return jax.random.wrap_key_data(bits, impl=_OPAQUE)


def ids_in(opaque: jax.Array, rows: int) -> jax.Array:
    return rows - jax.random.key_data(opaque)[..., 0].astype(jnp.int32)


def seed_in(opaque: jax.Array) -> jax.Array:
    return jax.random.key_data(opaque)[..., 1].max(initial=0)
