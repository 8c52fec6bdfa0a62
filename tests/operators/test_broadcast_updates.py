"""Many updates that broadcast, which a sum or a "set" never writes out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jgather
from tests import reference
from tests.lowering import temporary_bytes

RNG = np.random.default_rng(0)
POLICY = {"mode": "fill", "padding_index": 2}
ROWS = reference.Case("axis", (9, 3, 5), RNG.integers(-11, 11, (400, 3)) // 2 * 2, policy=POLICY)
BATCHES = reference.Case("axis", (2, 9, 16), RNG.integers(-9, 11, (2, 600)) // 3 * 3, 1, 1, POLICY)
TUPLES = reference.Case("nd", (3, 4, 16), RNG.integers(-4, 4, (1100, 2)), policy=POLICY)
COLUMNS = reference.Case("axis", (16, 9), RNG.integers(0, 5, 1100), 1, policy=POLICY)


@pytest.mark.parametrize(
    ("case", "shape", "reduce", "backend"),
    [
        (ROWS, (), "sum", "auto"),
        (ROWS, (5,), "sum", "xla"),
        (ROWS, (400, 1, 3, 5), "sum", "auto"),
        (ROWS, (3, 3, 1), "sum", "auto"),
        (ROWS, (400, 3, 1, 5), "sum", "auto"),
        (ROWS, (400, 3, 1, 1), "sum", "xla"),
        (BATCHES, (2, 1, 16), "sum", "auto"),
        (BATCHES, (600, 1), "sum", "auto"),
        (TUPLES, (16,), "sum", "auto"),
        (COLUMNS, (16, 1), "sum", "auto"),
        (ROWS, (3, 1), "set", "auto"),
        (BATCHES, (2, 1, 16), "set", "xla"),
        (TUPLES, (), "set", "native"),
        (COLUMNS, (16, 1), "set", "auto"),
    ],
)
def test_values_and_gradients_match_the_loops(case, shape, reduce, backend):
    data, cotangent = reference.whole_numbers(RNG, (2, *case.data_shape))
    updates = np.asarray(reference.whole_numbers(RNG, shape))

    @jax.jit
    def both_ways(data, updates):
        result, pull_back = jax.vjp(
            lambda x, u: case.scatter(x, u, reduce=reduce, backend=backend), data, updates
        )
        return result, *pull_back(cotangent)

    spread = np.broadcast_to(updates, case.result_shape)
    data_bar, spread_bar = reference.scatter_gradients(case, data, spread, cotangent, reduce, True)
    places = np.broadcast_to(np.arange(updates.size).reshape(shape), case.result_shape)
    updates_bar = np.bincount(places.ravel(), spread_bar.ravel()).reshape(shape)
    expected = reference.scatter(case, data, spread, reduce), data_bar, updates_bar
    for got, wanted in zip(both_ways(data, updates), expected, strict=True):
        assert_array_equal(got, wanted)


@pytest.mark.optimized
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 2**-8)])
def test_a_long_sum_of_one_row_does_not_drift(dtype, tolerance):
    step = jnp.asarray(0.1, dtype)
    total = jgather.scatter(jnp.zeros((3, 8), dtype), np.zeros(1_000_000, int), step)
    assert_allclose(np.float64(total[0]), 1e6 * float(step), rtol=tolerance)


def test_keys_broadcast():
    keys = jgather.scatter(
        jax.random.split(jax.random.key(0), (4, 8)), [1] * 2000, jax.random.key(7), reduce="set"
    )
    assert (keys == jax.random.key(7)).sum(1).tolist() == [0, 8, 0, 0]


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("shape", "reduce"), [((), "sum"), ((6000, 1, 64), "sum"), ((6000, 4, 1), "sum"), ((64,), "set")]
)
def test_the_broadcast_is_never_stored(shape, reduce):
    write = lambda x, i, u: jgather.scatter(x, i, u, reduce=reduce)
    table, updates = (jax.ShapeDtypeStruct(s, "float32") for s in ((50_000, 64), shape))
    assert temporary_bytes(write, table, np.zeros((6000, 4), int), updates, donate_argnums=0) < 1_000_000
