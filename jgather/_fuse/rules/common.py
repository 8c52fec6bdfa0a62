"""What several rules emit with."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base.canonical import Plan

PLAN = Plan("fuse", axis=0)  # For each primitive that a rewrite binds.

IDENTITY = {"sum": 0.0, "max": -np.inf, "min": np.inf}
REDUCE: dict[str, Callable[..., jax.Array]] = {"sum": jnp.sum, "max": jnp.max, "min": jnp.min}
