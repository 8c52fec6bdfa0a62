"""`segment_argmax`, `segment_argmin`, `segment_var` and `segment_std`, against NumPy on each segment."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from jgather import segment_argmax, segment_argmin, segment_std, segment_var
from jgather._backends.cpu import calling
from tests.lowering import kernels_in, temporary_bytes
from tests.operators.test_segments import COUNT, DATA, IDS, slope
from tests.primitives.test_bags_meshes import make_mesh

pytestmark = pytest.mark.usefixtures("strict_promotion")


def places(find, data, ids=IDS):
    rows = [np.flatnonzero(ids == segment) for segment in range(COUNT)]
    return np.stack([at[find(data[at], 0)] if len(at) else np.full(data.shape[1:], len(data)) for at in rows])


def variances(data, ddof=0, ids=IDS):
    segments = [np.float64(data[ids == segment]) for segment in range(COUNT)]
    return np.stack([x.var(0, ddof=ddof) if len(x) > ddof else np.zeros(x.shape[1:]) for x in segments])


def all_four(data, ids, **options):
    functions = segment_argmax, segment_argmin, partial(segment_var, ddof=1), segment_std
    return [function(data, ids, COUNT, **options) for function in functions]


def assert_all_right(results, data=DATA, ids=IDS):
    expected = places(np.argmax, data, ids), places(np.argmin, data, ids)
    expected += variances(data, 1, ids), variances(data, 0, ids) ** 0.5
    for result, right in zip(results, expected, strict=True):
        assert_allclose(np.float64(result), right, 1e-5 if data.itemsize > 2 else 2**-8)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_results(dtype, backend):
    data = DATA.astype(dtype)
    results = jax.jit(partial(all_four, backend=backend))(data, IDS)
    assert [x.dtype for x in results] == [np.int32, np.int32, dtype, dtype]
    assert_all_right(results, data)


@pytest.mark.any_jax
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("shape", "dtype"), [((), "float32"), ((3,), "float64"), ((7, 5), "float32")], ids=str
)
def test_the_kernel_at_each_kind_of_width(shape, dtype, x64):
    rng = np.random.default_rng(0)
    data, ids = rng.normal(3, 9, (5000, *shape)).round().astype(dtype), rng.integers(-1, COUNT + 1, 5000)
    assert kernels_in(jax.vmap(all_four, (0, None)), data[None], ids) == {calling.STATISTICS}
    assert_all_right(jax.jit(all_four)(data, ids), data, ids)


def test_integers_booleans_modes_and_empty_arrays():
    data = np.int8(DATA * 3)
    assert_all_right(all_four(data.tolist(), IDS, mode="clip"), np.int32(data), IDS.clip(0, COUNT - 1))
    assert_array_equal(segment_argmax(DATA > 0, IDS, COUNT), places(np.argmax, DATA > 0))
    assert_all_right(all_four(DATA[:0], IDS[:0]), DATA[:0], IDS[:0])


def test_the_first_of_a_tie_wins_and_a_nan_before_any(backend):
    nan, inf = np.nan, np.inf
    data = np.float32(
        [
            [1, -0.0, 2],
            [-inf, 0, inf],
            [nan] * 3,
            [nan, 0, 2],
            [5, inf, nan],
            [9] * 3,
            [-inf, -0.0, nan],
            [nan, 0, 1],
        ]
    )
    assert_array_equal(segment_argmax(data, IDS, COUNT, backend=backend), places(np.argmax, data))
    assert_array_equal(segment_argmin(data, IDS, COUNT, backend=backend), places(np.argmin, data))


@pytest.mark.optimized
def test_a_large_mean_costs_no_accuracy(backend):
    assert segment_var(np.float32([10000, 10000.5, 10001]), [0, 0, 0], backend=backend) == np.float32(1 / 6)
    rng = np.random.default_rng(0)
    data, ids = np.float32(rng.normal(10_000, 0.01, 2000)), rng.integers(COUNT, size=2000)
    data[ids == 1] = 0.1
    assert_allclose(segment_var(data, ids, COUNT, backend=backend), variances(data, 0, ids), 1e-4, 1e-25)


@pytest.mark.optimized
@pytest.mark.parametrize("copies", [1, 6], ids=["all terms stored", "in chunks"])
def test_long_segments_keep_their_spread_wherever_an_outlier_lies(copies, backend):
    rng, count = np.random.default_rng(0), 200_001
    noise, ids = rng.normal(size=count), np.where(np.arange(count) % 1000 == 7, -1, 1)
    columns = 10_000 + noise / 100, np.full(count, 3e38), np.r_[1e3, noise[1:]], np.r_[noise[1:], 1e3]
    data = np.tile(np.float32(columns).T, copies)
    variance = jax.jit(partial(segment_var, num_segments=COUNT, backend=backend))
    assert_allclose(variance(data, ids), variances(data, 0, ids), 5e-3, 0)
    if backend == "xla" and jax.default_backend() == "cpu":
        assert (temporary_bytes(variance, data, ids) < data.nbytes / 4) == (copies > 1)


def test_integers_that_a_float_would_round_and_ids_with_two_axes():
    data = np.int32([[2**30 + 1, -(2**31)], [2**30 + 2, 2**31 - 1], [2**30 + 6, 0]])
    ids = np.int32([[2, 0, 2], [0, 0, 3]])
    assert_allclose(segment_var(data, ids, COUNT), variances(np.tile(data, (2, 1)), 0, ids.ravel()), 1e-6)


def test_derivatives_and_a_dropped_nan(backend):
    data = np.where((IDS == -1)[:, None], np.nan, DATA)
    loss = lambda x: jnp.sin(segment_std(x, IDS, COUNT, backend=backend)).sum()
    plain = lambda x: np.sin(variances(x) ** 0.5).sum()
    gradient, curvature = jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (DATA[::-1],)))(data)
    exact = np.float64(DATA)
    assert_allclose(gradient, slope(plain, exact), atol=1e-5)
    along = lambda x: (plain(x + 1e-4 * exact[::-1]) - plain(x - 1e-4 * exact[::-1])) / 2e-4
    assert_allclose(curvature, slope(along, exact), atol=1e-4)


def test_equal_rows_have_no_gradient_but_a_curvature():
    equal, ids = jnp.full(3, 0.1), jnp.zeros(3, int)
    assert not jax.jit(jax.grad(lambda x: segment_std(x, ids, 2).sum()))(equal).any()
    hessian = jax.jit(jax.hessian(lambda x: segment_var(x, ids, 1)[0]))(equal)
    assert_allclose(hessian, 2 * (np.eye(3) - 1 / 3) / 3, 1e-6)


def test_under_two_vmaps(backend):
    twice = jax.vmap(jax.vmap(partial(all_four, backend=backend), (None, 1)), (2, None))
    results = jax.jit(twice)(np.stack([DATA, -DATA, DATA[::-1]], 2), np.stack([IDS, IDS[::-1]], 1))
    assert_all_right([x[0, 1] for x in results], DATA, IDS[::-1])
    assert_all_right([x[1, 0] for x in results], -DATA, IDS)


def test_a_mapped_gradient_in_a_scan_in_shard_map():
    gradient = jax.grad(
        lambda x: jax.vmap(lambda x: segment_var(x, IDS, COUNT, backend="native"), 1)(x).sum()
    )
    scanned = lambda xs: jax.lax.map(gradient, xs)
    split = jax.shard_map(scanned, mesh=make_mesh(AxisType.Auto), in_specs=P("x"), out_specs=P("x"))
    expected = slope(lambda x: variances(x).sum(), np.float64(DATA))
    assert_allclose(jax.jit(split)(np.stack([DATA, -DATA])), [expected, -expected], atol=1e-5)


def test_export_with_symbolic_shapes():
    types = jax.export.symbolic_args_specs((DATA, IDS), ("n, w", "n"))
    exported = jax.export.export(jax.jit(all_four), platforms=["cpu", "cuda", "tpu"])(*types)
    assert_all_right(exported.call(DATA, IDS))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
def test_on_a_mesh(kind):
    data, ids = (
        jax.device_put(x, NamedSharding(make_mesh(kind), spec))
        for x, spec in ((DATA, P("y", "x")), (IDS, P("y")))
    )
    step = lambda x, ids: (all_four(x, ids), jax.grad(lambda x: sum(all_four(x, ids)[2:]).sum())(x))
    results, gradient = jax.jit(step)(data, ids)
    assert_all_right(results)
    plain = lambda x: (variances(x, 1) + variances(x) ** 0.5).sum()
    assert_allclose(gradient, slope(plain, np.float64(DATA)), atol=1e-5)


@pytest.mark.usefixtures("on_cpu")
def test_each_device_of_an_explicit_mesh_takes_its_rows_in_one_pass():
    rng, mesh = np.random.default_rng(0), make_mesh(AxisType.Explicit)
    data = np.float32(rng.normal([[[1e4]], [[3e37]]], [[[0.01]], [[0]]], (2, 400, 3)))
    ids = np.sort(rng.integers(-1, COUNT - 1, 400))  # Most devices lack most segments.
    variance = jax.vmap(lambda x: segment_var(x, ids, COUNT))
    by_row, by_both = (jax.device_put(data, NamedSharding(mesh, P(first, "y"))) for first in (None, "x"))
    assert kernels_in(variance, by_row) == {calling.STATISTICS}
    for split in (by_row, by_both):
        assert_allclose(jax.jit(variance)(split), [variances(x, 0, ids) for x in data], 1e-5)


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: segment_var(DATA, IDS, ddof=-1), ValueError, "var: ddof must be 0 or more"),
        (lambda: segment_std(DATA, IDS, ddof=0.5), TypeError, "std: ddof"),
        (lambda: segment_var(DATA.astype("complex64"), IDS), TypeError, "var: data of dtype complex64"),
        (lambda: segment_argmin(DATA[:1], IDS), ValueError, "argmin: segment_ids must hold one id"),
    ],
)
def test_errors_name_the_cause(call, error, words):
    with pytest.raises(error, match=f"^segment_{words}"):
        call()
