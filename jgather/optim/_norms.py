"""The norm of a gradient tree, and clipping by it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jgather.optim import _trees as trees


def global_norm(grads: Any) -> jax.Array:
    """The Euclidean norm of the whole dense gradient, in at least float32.

    >>> grads = (jgather.sparse.Rows([7], jnp.array([3.0]), (9,)), jnp.array([4.0]))
    >>> float(jgather.optim.global_norm(grads))
    5.0

    This is `optax.tree.norm` for a tree that may hold `Rows`.
    """
    return jnp.sqrt(trees.sum_of_squares(grads))


def clip_by_global_norm(max_norm: ArrayLike) -> optax.GradientTransformation:
    """Scales all leaves by `min(1, max_norm / norm)`, where `norm` is that of the whole dense gradient.

    >>> clip = jgather.optim.clip_by_global_norm(2.5)
    >>> grads = (jgather.sparse.Rows([7], jnp.array([3.0]), (9,)), jnp.array([4.0]))
    >>> rows, dense = clip.update(grads, clip.init(None))[0]
    >>> round(float(rows.values[0]), 3), round(float(dense[0]), 3)
    (1.5, 2.0)

    This is `optax.clip_by_global_norm`, except that it takes the norm of half precision in float32.
    """

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        norm = global_norm(grads)
        limit = jnp.asarray(max_norm, norm.dtype)
        return trees.scaled(grads, jnp.where(norm < limit, 1, limit / norm)), state

    return optax.GradientTransformation(optax.identity().init, update)
