"""The sparse matrices of `jax.experimental.sparse`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from benchmarks.steps.program import Call
from benchmarks.steps.synthetic import normal, scaled


def product(layout: str, rng: Generator, scale: float) -> Call:
    """A matrix with 15 entries in a row times 64 columns, and the gradient in both."""
    import scipy.sparse
    from jax.experimental import sparse

    rows = max(15, scaled(20_000, scale))
    matrix = scipy.sparse.random(rows, rows, 15 / rows, "csr", np.float32, rng)

    def step(matrix: Any, x: jax.Array) -> Any:
        return sparse.value_and_grad(lambda matrix, x: (jnp.tanh(matrix @ x) ** 2).sum(), (0, 1))(matrix, x)

    return step, (getattr(sparse, layout).from_scipy_sparse(matrix), normal(rng, rows, 64))


def conjugate_gradients(rng: Generator, scale: float) -> Call:
    """Twenty iterations on the Laplacian of a cube, with a little added to its diagonal."""
    import scipy.sparse
    from jax.experimental import sparse

    side = scaled(56, scale ** (1 / 3))
    one_axis = scipy.sparse.diags([-1.0, 2.01, -1.0], [-1, 0, 1], (side, side), dtype=np.float32)
    laplacian = scipy.sparse.kronsum(scipy.sparse.kronsum(one_axis, one_axis), one_axis, "csr")

    def step(matrix: Any, target: jax.Array) -> jax.Array:
        return jax.scipy.sparse.linalg.cg(lambda x: matrix @ x, target, tol=0.0, maxiter=20)[0]

    return step, (sparse.BCOO.from_scipy_sparse(laplacian), normal(rng, side**3))
