"""flax's nnx, or None where it does not import because it reaches for something that JAX has removed."""

import pytest

try:
    from flax import nnx
except ImportError as error:
    if not (error.name or "").startswith("jax."):
        raise
    nnx = None

NO_NNX = "flax's nnx does not import on this version of JAX"
needs_nnx = pytest.mark.skipif(nnx is None, reason=NO_NNX)
