"""Narrow floats are summed in float32 and rounded once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jgather
from tests.lowering import compiled, kernels_in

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


def with_hot_rows(rng, rows, shape):
    """Ids of which most name row 7 and a fifth the last row. Some are bad."""
    ids = rng.choice([7, -1, 0, rows], shape, p=[0.6, 0.2, 0.19, 0.01])
    return np.where(ids == 0, rng.integers(rows, size=shape), ids).astype(np.int32)


@pytest.mark.usefixtures("on_cpu")
def test_the_gradient_of_a_crowded_cell_in_a_large_grid_does_not_drift():
    gradient = jax.jit(jax.grad(lambda grid, coords: 0.1 * jgather.interpolate(grid, coords).sum()))
    grid = gradient(jnp.zeros((700, 700)), np.full((50_000, 2), [5.5, 7], "float32"))
    assert_allclose(np.asarray(grid)[4:8, 7], [0, 2500, 2500, 0], rtol=2e-5)


def in_eights(ids):
    return jnp.concatenate(jnp.divmod(ids, 8), -1)


@pytest.mark.usefixtures("on_cpu")
def test_a_hot_segment_among_many_neither_drifts_nor_costs_a_table():
    add = lambda totals, data, ids: totals + jgather.segment_sum(data, ids, totals.size)
    operands = jnp.zeros(5 * 10**6), np.full(10**6, 0.1, "float32"), np.full(10**6, 3, np.int32)
    program = compiled(add, *operands, donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < operands[0].nbytes / 2
    assert_allclose(np.asarray(program(*operands))[:5], [0, 0, 0, 1e5, 0], rtol=1e-4)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("shape", "ids_shape", "read", "dtype"),
    [
        ((400_000, 3), (100_000, 1), lambda x, i: jgather.gather(x, i[:, 0]), "float32"),
        ((400_000, 3), (15_000, 1), lambda x, i: jgather.gather(x, i[:, 0]), "float16"),
        ((400_000, 3), (100_000, 1), lambda x, i: jgather.gather_reduce(x, i.reshape(-1, 8)), "float32"),
        ((400_000, 3), (100_000, 3), jgather.gather_elements, "float32"),
        (
            (2, 3, 250_000, 1),
            (2, 1, 40_000, 1),
            lambda x, i: jgather.gather(x, i[:, 0, :, 0], axis=2, batch_dims=1),
            "float32",
        ),
        (
            (400_000, 3),
            (100_000, 1),
            lambda x, i: jgather.gather_nd(x.reshape(-1, 8, 3), in_eights(i)),
            "float32",
        ),
    ],
)
def test_hot_rows_of_a_table_that_is_read_twice_do_not_drift(shape, ids_shape, read, dtype):
    rows, term = shape[-2], np.array(0.1, dtype)
    ids = with_hot_rows(np.random.default_rng(0), rows, (2, *ids_shape))
    total = lambda x, ids: sum((read(x, i) * term).sum() for i in ids)
    assert "jgather_cpu_hot_rows" in kernels_in(jax.grad(total), np.zeros(shape, dtype), ids)
    hits = np.zeros((*shape[:-2], rows + 1, shape[-1]))
    for part in np.where(ids < 0, rows - 1, ids):
        part = np.broadcast_to(part, (*shape[:-2], ids_shape[-2], shape[-1]))
        *before, _, columns = np.indices(part.shape, sparse=True)
        np.add.at(hits, (*before, part, columns), 1)
    gradient = jax.jit(jax.grad(total))(np.zeros(shape, dtype), ids)
    assert_allclose(gradient, hits[..., :-1, :] * term, rtol=2e-5 if dtype == "float32" else 2e-3)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("shape", "ids_shape", "read"),
    [
        ((3000, 5), (600, 1), lambda x, i: jgather.gather(x, i[:, 0])),
        ((3000, 3), (600, 3), jgather.gather_elements),
        ((2, 3, 8000, 2), (2, 1, 600, 1), lambda x, i: jgather.gather(x, i[:, 0, :, 0], 2, batch_dims=1)),
        ((3000, 3), (600, 1), lambda x, i: jgather.gather_nd(x.reshape(-1, 8, 3), in_eights(i))),
    ],
)
def test_repeats_among_few_float16_lookups_are_rounded_once(shape, ids_shape, read):
    rng, rows = np.random.default_rng(0), shape[-2]
    ids = rng.choice(np.r_[-9:400, rows, -(2**31)], ids_shape).astype(np.int32)
    values = rng.integers(1024, 2048, (*shape[:-2], 600, shape[-1])).astype("float16")

    def pull_back(ids, values):
        return jax.vjp(lambda x: read(x, ids), jnp.zeros(shape, "float16"))[1](values)[0], ids, values

    assert kernels_in(pull_back, ids, values) == {"jgather_cpu_hot_rows"}
    sums = np.zeros((*shape[:-2], rows + 1, shape[-1]))
    *before, _, columns = np.indices(values.shape, sparse=True)
    np.add.at(sums, (*before, np.where((ids >= -rows) & (ids < rows), ids % rows, rows), columns), values)
    # The kernel overwrites both operands, which the caller must not see.
    expected = rounded(sums[..., :-1, :], "float16"), ids, values
    jax.tree.map(assert_array_equal, jax.jit(pull_back)(jnp.asarray(ids), jnp.asarray(values)), expected)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("width", [1, 3, 40])
@pytest.mark.parametrize("rows", [64, 12_000, 60_000])
def test_many_small_updates_are_not_lost_on_a_large_table(rows, width):
    ids = np.random.default_rng(0).integers(50, size=20_000, dtype=np.int32) * (rows // 50)
    table, updates = np.ones((rows, width), "float32"), np.full((ids.size, width), 2**-26, "float32")
    table[-1] = -0.0
    expected = table.copy()
    expected[np.unique(ids)] += np.unique_counts(ids).counts[:, None].astype("float32") * 2**-26
    add = lambda *operands: jgather.scatter(*operands, reduce="sum")
    for result in (add(*map(jnp.array, (table, ids, updates))), jax.jit(add)(table, ids, updates)):
        assert np.asarray(result).tobytes() == expected.tobytes()


@pytest.mark.parametrize("backend", ["auto", "xla", "native"])
@pytest.mark.parametrize(("bags", "size", "width"), [(70, 70, 1), (40, 20, 64), (2, 2100, 3), (300, 60, 64)])
def test_the_extreme_of_a_long_bag_shows_a_nan_or_a_bad_id_in_any_place(bags, size, width, backend):
    """From 4,096 terms on, XLA reduces by another method, and from 2**20 on the bags are taken in chunks."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(51, width)).astype("float32")
    table[50, 0] = np.nan
    both = jax.jit(
        lambda x, i: [jgather.gather_reduce(x, i, reduce=r, backend=backend) for r in ("max", "min")]
    )
    places = np.unique(np.r_[: min(size, 35), size - min(size, 35) : size])
    for culprit in (50, 51):
        for some in np.array_split(places, -(-places.size // (bags - 1))):
            ids = rng.integers(50, size=(bags, size), dtype=np.int32)
            ids[bags - 1 - np.arange(some.size), some] = culprit
            rows = np.r_[table, np.full((1, width), np.nan, "float32")][ids]
            assert_array_equal(both(table, ids), [rows.max(1), rows.min(1)])


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(("reduce", "is_weighted"), [("sum", True), ("max", False)])
def test_many_edges_in_no_order(reduce, is_weighted):
    """Enough that the kernel sorts them, with padding, bad ids and segments that do not exist."""
    rng = np.random.default_rng(0)
    table = rng.integers(1, 9, (300, 32)).astype("float32")
    ids, segments = rng.integers(-1, 300, 40_000, np.int32), rng.integers(-9, 9009, 40_000, np.int32)
    ids[::5000] = 300
    weights = rng.integers(1, 4, ids.size).astype("float32") if is_weighted else None
    options = {"num_segments": 9000, "padding_index": -1, "reduce": reduce, "backend": "native"}
    bags = jax.jit(lambda x, i, s, w: jgather.gather_reduce(x, i, segment_ids=s, weights=w, **options))
    terms = np.r_[table, np.full((1, 32), np.nan)][ids] * (weights[:, None] if is_weighted else 1)
    expected, is_kept = np.zeros((9000, 32)), (ids >= 0) & (segments >= 0) & (segments < 9000)
    with np.errstate(invalid="ignore"):
        (np.add if reduce == "sum" else np.maximum).at(expected, segments[is_kept], terms[is_kept])
    assert_array_equal(bags(table, ids, segments, weights), expected)
