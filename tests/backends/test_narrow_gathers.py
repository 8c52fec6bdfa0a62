"""Many reads of narrow rows on a CPU, which find the fill value without a mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jgather
from tests.lowering import kernels_in

pytestmark = pytest.mark.usefixtures("on_cpu")

WILD = np.array([-(2**31), 2**31 - 1, -6, -5, -1, 0, 4, 5, 6], np.int32)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "complex64"])
@pytest.mark.parametrize("wrap_negative", [True, False])
def test_bad_ids_read_a_spare_row(dtype, wrap_negative):
    rng = np.random.default_rng(0)
    data, tuples = rng.integers(0, 9, (2, 5, 5, 3)).astype(dtype), rng.choice(WILD, (2, 5000, 2))
    is_good = (tuples >= (-5 if wrap_negative else 0)) & (tuples < 5)
    rows, columns = np.moveaxis(np.where(is_good, tuples, 0), -1, 0)
    fill = np.array(10).astype(dtype)
    options = {"mode": "fill", "fill_value": fill, "wrap_negative": wrap_negative}

    def read(x, i):
        return jgather.gather_nd(x, i, batch_dims=1, **options), jgather.gather(x, i[0, :, 0], 2, **options)

    assert jax.jit(read).lower(data, tuples).as_text().count("stablehlo.pad") == 2
    by_tuples, by_axis = jax.jit(read)(data, tuples)
    assert_array_equal(by_tuples, np.where(is_good.all(-1)[..., None], data[[[0], [1]], rows, columns], fill))
    assert_array_equal(by_axis, np.where(is_good[0, :, :1], data[:, :, rows[0]], fill))


@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.parametrize(("dtype", "fill"), [("bfloat16", -2.5), ("float16", np.nan)])
def test_bad_ids_of_the_shortest_half_rows_are_clamped_to_the_fill_value(dtype, fill, width):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(9000, width)).astype(dtype)
    data[:5, 0] = -0.0, np.inf, -np.inf, np.nan, 0
    ids = np.r_[WILD, rng.integers(-10_000, 10_000, 5000, np.int32), -9001, -9000, 8999, 9000]
    tuples = np.stack([ids, ids % (width + 1)], -1)

    def read(x, i):
        options = {"mode": "fill", "fill_value": fill}
        return jgather.gather(x, i[:, 0], **options), jgather.gather_nd(x, i, **options)

    assert not kernels_in(read, data, tuples)
    rows = np.where(((ids >= -9000) & (ids < 9000))[:, None], data[ids % 9000], np.array(fill, dtype))
    elements = np.c_[rows, np.full(ids.size, fill, dtype)][np.arange(ids.size), tuples[:, 1]]
    for result, expected in zip(jax.jit(read)(data, tuples), (rows, elements), strict=True):
        assert_array_equal(np.float32(result), np.float32(expected))
        assert_array_equal(np.signbit(result), np.signbit(expected))


@pytest.mark.parametrize("rows", [5, 9000])
def test_bfloat16_under_a_mask_with_a_row_to_fill_with(rows):
    data, ids = np.random.default_rng(0).normal(size=(rows, 8)).astype("bfloat16"), WILD[:, None]
    fill = np.arange(8).astype("bfloat16")
    read = lambda x, i: jgather.gather(x, i, mode="fill", fill_value=fill, backend="xla")
    expected = np.where((ids >= -rows) & (ids < rows), data[WILD % rows], fill)
    assert_array_equal(np.float32(jax.jit(read)(data, WILD)), np.float32(expected))


@pytest.mark.parametrize(
    ("dtype", "shape", "mode", "uses_kernel"),
    [
        ("bfloat16", (9000, 8), None, True),
        ("bfloat16", (9000, 8), "clip", False),
        ("bfloat16", (4000, 64), None, False),
        ("bfloat16", (90, 8), None, False),
        ("float32", (9000, 8), None, False),
    ],
)
def test_a_kernel_reads_half_precision_where_a_copy_would_cost_too_much(dtype, shape, mode, uses_kernel):
    data, ids = np.random.default_rng(0).normal(size=shape).astype(dtype), np.arange(-5, 4995) * 2
    read = lambda x, i: -jgather.gather(x, i, mode=mode)
    assert bool(kernels_in(read, data, ids)) == uses_kernel
    expected = -jnp.asarray(data).at[ids].get(mode=mode or "fill")
    assert_array_equal(np.float32(jax.jit(read)(data, ids)), np.float32(expected))
