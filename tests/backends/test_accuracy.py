"""Narrow floats are summed in float32 and rounded once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jgather

pytestmark = pytest.mark.optimized

half = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def rounded(value, dtype):
    return np.array(value, np.float64).astype(dtype)


@half
@pytest.mark.parametrize("backend", ["auto", "xla", "native"])
@pytest.mark.parametrize("shape", [(3,), (3, 40), (30_000, 2), (400_000,)])
def test_one_row_read_5000_times(shape, dtype, backend):
    total = lambda x: jgather.gather(x, np.ones(5000, int), backend=backend).astype("float32").sum()
    expected = np.zeros(shape, dtype)
    expected[1] = rounded(5000, dtype)
    assert_array_equal(jax.jit(jax.grad(total))(jnp.zeros(shape, dtype)), expected)


@half
@pytest.mark.parametrize("rows", [2, 5000])
def test_the_data_of_a_scatter_joins_the_wide_sum(rows, dtype, backend):
    # Rounding the updates' sum first would lose the 1 that is left.
    data = jnp.full((rows, 3), -4096, dtype)
    result = jgather.scatter(data, [1, 1], np.array([[4096], [1]]), backend=backend)
    assert result[:2, 0].tolist() == [-4096, 1]


@half
def test_a_mean_does_not_overflow_or_stall(dtype, backend):
    data = jnp.zeros(1, dtype)
    mean = jgather.scatter(data, np.zeros(5000, int), 96, reduce="mean", include_self=False, backend=backend)
    assert mean.tolist() == [96]


@half
def test_gradients_of_broadcast_operands(dtype):
    data, one, indices = jnp.zeros(3, dtype), jnp.ones((), dtype), np.full(5000, 2)
    uses = [
        lambda v, i: jgather.scatter(data, i, v),
        lambda v, i: jgather.gather(data, i + 1, mode="fill", fill_value=v),
        lambda v, i: jgather.gather(data + v, i, padding_index=2, fill_value=v),
    ]
    for use in uses:
        gradient = jax.jit(jax.grad(lambda v, i, use=use: use(v, i).astype("float32").sum()))(one, indices)
        assert gradient == rounded(5000, dtype)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("backend", ["auto", "native"])
def test_a_million_small_additions_do_not_drift(backend):
    total = jgather.scatter(jnp.zeros(4), np.zeros(10**6, np.int32), 0.1, backend=backend)[0]
    assert_allclose(total, 1e5, rtol=1e-4)
