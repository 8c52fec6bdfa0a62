"""Orders the update of a table after every read of it.

XLA copies a donated table unless each read provably precedes the write. It repeats a gather inside every
fusion that uses it, so the loss or another gradient may read the table where no update depends on it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgather._base.dtypes import is_key
from jgather._base.sharding import varying_axes


def after(ids: Sequence[jax.Array], results: Any) -> list[jax.Array]:
    """The same ids, but available only once `results` have been computed."""
    awaited = lax.stop_gradient(list(filter(may_await(ids), jax.tree.leaves(results))))
    if not awaited:
        return list(ids)
    zero = zero_after(min(ids, key=lambda x: len(varying_axes(x))), awaited)
    return [x + zero.astype(x.dtype) for x in ids]


def may_await(ids: Sequence[jax.Array]) -> Callable[[Any], bool]:
    """Inside `shard_map`, waiting for a result that differs between devices would make the ids differ too."""
    shared = frozenset.intersection(*map(varying_axes, ids))
    return lambda x: isinstance(x, jax.core.Tracer) and not is_key(x.dtype) and varying_axes(x) <= shared


def zero_after(ids: jax.Array, awaited: Any) -> jax.Array:
    some = ids.ravel()[:1]
    never = (some * some == 2).any()  # No square is 2, even after an overflow, but XLA does not know that.
    return lax.platform_dependent(
        never, jax.tree.leaves(awaited), cpu=_through_dead_branch, default=_through_barrier
    )


def _through_barrier(never: jax.Array, awaited: list[jax.Array]) -> jax.Array:
    return lax.optimization_barrier((never, awaited))[0].astype(jnp.int32)


def _through_dead_branch(never: jax.Array, awaited: list[jax.Array]) -> jax.Array:
    """XLA's CPU compiler drops barriers too early, but it must finish a conditional's operands."""
    zero = never.astype(jnp.int32)
    return lax.cond(never, lambda: sum((_read(x).astype(jnp.int32) for x in awaited), zero), lambda: zero)


def _read(x: jax.Array) -> jax.Array:
    """A branch that never runs still takes memory, and XLA would store a test of each number, or its cast."""
    return x.sum() != 0 if x.dtype.itemsize >= 4 else x.any()
