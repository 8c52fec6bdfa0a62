"""What the steps that train have in common."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.steps.program import Call


def with_momentum(loss: Callable[..., jax.Array], params: Any, *batch: Any) -> Call:
    """A step of optax's SGD. Its first momentum is the gradient, which the check can then see in full."""
    import optax

    optimizer = optax.sgd(0.01, momentum=0.9)

    def step(params: Any, state: Any, *batch: Any) -> tuple[Any, Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    return step, (params, optimizer.init(params), *batch)


def ids(rng: np.random.Generator, below: int, *shape: int) -> np.ndarray:
    return rng.integers(below, size=shape, dtype=np.int32)
