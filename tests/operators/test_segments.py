"""The segment functions, against NumPy loops in float64 and against `jax.ops`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import GatherScatterMode
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jgather
from tests.lowering import kernels_in, temporary_bytes

pytestmark = pytest.mark.usefixtures("strict_promotion")

IN_JAX = ("sum", "max", "min", "prod")
KINDS = (*IN_JAX, "mean", "logsumexp", "softmax")
LOOPS = {
    "sum": lambda rows: rows.sum(0),
    "max": lambda rows: rows.max(0, initial=-np.inf),
    "min": lambda rows: rows.min(0, initial=np.inf),
    "prod": lambda rows: rows.prod(0),
    "mean": lambda rows: rows.sum(0) / max(len(rows), 1),
    "logsumexp": lambda rows: np.logaddexp.reduce(rows, 0),
}
COUNT = 4
IDS = np.array([3, 0, -1, 3, 1, 4, 0, 3], np.int32)  # Segment 2 is empty, and two rows are dropped.
DATA, DIRECTION = np.random.default_rng(0).normal(size=(2, 8, 2)).astype(np.float32)


def operator(kind):
    return getattr(jgather, f"segment_{kind}")


def by_loops(kind, data, ids=IDS, count=COUNT):
    data = np.asarray(data, np.float64)
    if kind != "softmax":
        return np.stack([LOOPS[kind](data[ids == segment]) for segment in range(count)])
    shares = np.zeros_like(data)
    for segment in range(count):
        rows = data[ids == segment]
        shares[ids == segment] = np.exp(rows - LOOPS["logsumexp"](rows))
    return shares


def score(result, xp=jnp):
    return xp.sin(xp.where(xp.isfinite(result), result, 0)).sum()


def loss_of(kind, **options):
    return lambda x, ids: score(operator(kind)(x, ids, COUNT, **options))


def slope(function, x, step=1e-4):
    """The gradient by central differences."""
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([function(x + s) - function(x - s) for s in steps], x.shape) / (2 * step)


def gradient_by_loops(kind, data=DATA, ids=IDS):
    return slope(lambda x: score(by_loops(kind, x, ids), np), np.float64(data))


@pytest.mark.parametrize("kind", KINDS)
def test_values_and_two_orders_of_derivatives(kind, backend):
    gradient = lambda x: jax.grad(loss_of(kind, backend=backend))(x, IDS)

    def everything(x):
        backward_twice = jax.grad(lambda x: jnp.vdot(gradient(x), DIRECTION))(x)
        result = operator(kind)(x, IDS, COUNT, backend=backend)
        return result, *jax.jvp(gradient, (x,), (DIRECTION,)), backward_twice

    result, first, *seconds = jax.jit(everything)(DATA)
    assert bool(kernels_in(everything, DATA)) == (backend == "native")
    assert_allclose(result, by_loops(kind, DATA), rtol=1e-5)
    assert_allclose(first, gradient_by_loops(kind), atol=1e-5)
    ahead, behind = (gradient_by_loops(kind, DATA + step * np.float64(DIRECTION)) for step in (1e-4, -1e-4))
    for second in seconds:
        assert_allclose(second, (ahead - behind) / 2e-4, atol=1e-4)


@pytest.mark.parametrize("count", [200, 20_000])
@pytest.mark.parametrize("kind", ["logsumexp", "softmax"])
def test_scores_in_mostly_empty_segments(kind, count, backend):
    ids = np.stack([IDS, IDS[::-1]])
    spread = ids * (count // COUNT)

    def loss(x, ids):
        result = operator(kind)(x, ids, count, backend=backend)
        return score(result), result

    gradients, results = jax.jit(jax.vmap(jax.grad(loss, has_aux=True), (None, 0)))(DATA, spread)
    assert_allclose(gradients, [gradient_by_loops(kind, ids=i) for i in ids], atol=1e-5)
    expected = np.stack([by_loops(kind, DATA, i) for i in ids])
    if kind == "logsumexp":
        named, expected = expected, np.full((2, count, 2), -np.inf)
        expected[:, :: count // COUNT] = named
    assert_allclose(results, expected, rtol=1e-5)


def test_a_softmax_holds_nothing_for_its_empty_segments():
    softmax = lambda x, ids: jgather.segment_softmax(x, ids, 10_000)
    assert temporary_bytes(softmax, np.ones((100, 64), "float32"), np.arange(100)) < 200_000


@pytest.mark.parametrize("kind", KINDS)
def test_mapping_over_data_or_ids(kind):
    data, ids = np.stack([DATA, DIRECTION]), np.stack([IDS, IDS[::-1]])
    gradient = jax.grad(loss_of(kind))
    both = lambda: (jax.vmap(gradient, (0, None))(data, IDS), jax.vmap(gradient, (None, 0))(DATA, ids))
    over_data, over_ids = jax.jit(both)()
    assert_allclose(over_data, [gradient_by_loops(kind, x) for x in data], atol=1e-5)
    assert_allclose(over_ids, [gradient_by_loops(kind, ids=i) for i in ids], atol=1e-5)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("axis_type", "data_spec", "ids_spec", "bucket_size"),
    [("Explicit", P("x", "y"), P("x"), None), ("Explicit", P(), P("y"), 3), ("Auto", P("x"), P("x"), None)],
)
@pytest.mark.parametrize("kind", KINDS)
def test_meshes(kind, axis_type, data_spec, ids_spec, bucket_size):
    mesh = jax.make_mesh((4, 2), ("x", "y"), (AxisType[axis_type],) * 2, devices=jax.devices("cpu"))
    data, ids = jax.device_put((DATA, IDS), (NamedSharding(mesh, data_spec), NamedSharding(mesh, ids_spec)))
    wanted = NamedSharding(mesh, P("x"))

    def loss(x, ids):
        result = operator(kind)(x, ids, COUNT, bucket_size=bucket_size, out_sharding=wanted)
        return score(result), result

    gradient, result = jax.jit(jax.grad(loss, has_aux=True))(data, ids)
    assert result.sharding.is_equivalent_to(wanted, 2)
    assert_allclose(result, by_loops(kind, DATA), rtol=1e-5)
    assert_allclose(gradient, gradient_by_loops(kind), atol=1e-5)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("kind", ["max", "logsumexp", "softmax"])
def test_shared_data_meets_each_devices_ids_under_shard_map(kind):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    local = lambda x, ids: jax.lax.psum(loss_of(kind)(x, ids), "x")
    loss = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    gradient = jax.jit(jax.grad(loss))(DATA, np.concatenate([IDS, IDS[::-1]]))
    assert_allclose(gradient, gradient_by_loops(kind) + gradient_by_loops(kind, ids=IDS[::-1]), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_export_with_symbolic_lengths(kind):
    def gradient(x, ids, nodes):
        return jax.grad(lambda x: score(operator(kind)(x, ids, nodes.shape[0], bucket_size=3)))(x)

    args = DATA, IDS, np.zeros(COUNT, np.float32)
    specs = jax.export.symbolic_args_specs(args, ("e, w", "e", "n"))
    exported = jax.export.export(jax.jit(gradient), platforms=("cpu", "cuda", "tpu"))(*specs)
    assert_allclose(exported.call(*args), gradient_by_loops(kind), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_the_signature_is_jaxs(kind):
    ours, theirs = (
        list(inspect.signature(f).parameters.values()) for f in (operator(kind), jax.ops.segment_sum)
    )
    describe = lambda parameters: [(p.name, p.kind, p.default) for p in parameters[1 : len(theirs)]]
    assert describe(ours) == describe(theirs)


@pytest.mark.parametrize("mode", [None, "clip", "fill", "drop", "promise_in_bounds", *GatherScatterMode])
def test_modes_mean_what_they_do_in_jax(mode, monkeypatch):
    monkeypatch.setenv("JGATHER_CHECK_INDICES", "1")
    args = DATA, IDS, COUNT, False, False, None, mode
    assert_allclose(jgather.segment_sum(*args), jax.ops.segment_sum(*args), rtol=1e-6)


def test_jgathers_own_modes():
    assert_allclose(jgather.segment_sum(DATA, IDS, 4, mode="wrap"), by_loops("sum", DATA, IDS % 4), rtol=1e-6)
    with pytest.raises(IndexError, match="segment_sum: index -1"):
        jgather.segment_sum(DATA, IDS, 4, mode="raise")


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((kind, "int8") for kind in IN_JAX), ("max", "bool"), ("min", "bool"), ("prod", "complex64")],
)
def test_other_dtypes_and_the_default_length_are_as_in_jax(kind, dtype):
    data = (DATA * 3).round().astype(dtype)
    assert_array_equal(operator(kind)(data, IDS), getattr(jax.ops, f"segment_{kind}")(data, IDS), strict=True)


@pytest.mark.parametrize(("data", "ids"), [((), ()), ((), (2, 4)), ((1, 3), (8,)), ((4, 3), (2, 4))])
def test_data_broadcasts_as_in_jax(data, ids):
    data, ids = np.resize(DATA, data), np.resize(IDS, ids)
    assert_allclose(jgather.segment_sum(data, ids, COUNT), jax.ops.segment_sum(data, ids, COUNT), rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_no_rows_or_no_segments(kind):
    assert_array_equal(operator(kind)(DATA[:0], [], COUNT), by_loops(kind, DATA[:0], IDS[:0]))
    result, pull_back = jax.vjp(lambda x: operator(kind)(x, -np.ones(8, int)), DATA)
    assert_array_equal(result, np.zeros((8 if kind == "softmax" else 0, 2)))
    assert_array_equal(pull_back(jnp.ones_like(result))[0], np.zeros((8, 2)))


def test_wide_ids_keep_their_bits():
    assert jgather.segment_sum(jnp.ones(2), [2**32 + 1, 0], 2).tolist() == [1, 0]


def test_integers():
    assert jgather.segment_mean(np.int32([2**31 - 1, 2**31 - 3, -3, 0]), [0, 0, 2, 2]).tolist() == [
        2**31 - 2,
        0,
        -2,
    ]
    assert jgather.segment_softmax([3, 3], [0, 0]).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("kind", ["sum", "mean", "logsumexp", "softmax"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_rounded_once(kind, dtype, backend):
    data, ids = np.random.default_rng(0).integers(1, 4, 5000).astype(dtype), np.arange(5000) % 2
    result = operator(kind)(data, ids, 2, backend=backend)
    assert_array_equal(result, by_loops(kind, data, ids, 2).astype(dtype), strict=True)


def test_buckets_keep_a_long_sum_exact_on_xla():
    data, ids = np.float32([2**24] + [1] * 1023), np.zeros(1024, int)
    assert jgather.segment_sum(data, ids, bucket_size=128, backend="xla")[0] >= 2**24 + 896


def test_buckets_take_less_memory_than_the_data():
    for segments in (3, 100, 2500):
        sums = lambda x, i, segments=segments: jgather.segment_sum(x, i, segments, bucket_size=8)
        data = np.ones((10_000, 8), np.float32)
        assert temporary_bytes(sums, data, np.zeros(10_000, int)) < data.nbytes


def test_infinities(backend):
    inf = np.inf
    scores, ids = jnp.array([-inf, -inf, inf, 1, inf, -inf, 5, np.nan, inf]), [0, 0, 1, 1, 1, 2, 2, -1, 4]
    shares = [0, 0, 0.5, 0, 0.5, 0, 1, 0, 0]
    softmax = lambda x: jgather.segment_softmax(x, ids, 4, backend=backend)
    assert softmax(scores).tolist() == shares
    # The derivative of the entropy is not finite where a share is 0.
    gradient = jax.grad(lambda x: (softmax(x) * jnp.log(softmax(x))).sum())
    assert_allclose(jax.jit(gradient)(scores), np.zeros(9), atol=1e-7)
    result, pull_back = jax.vjp(lambda x: jgather.segment_logsumexp(x, ids, 4, backend=backend), scores)
    assert result.tolist() == [-inf, inf, 5, -inf]
    assert pull_back(jnp.array([np.nan, 1, 1, np.nan]))[0].tolist() == shares


def test_a_nan_stays_in_its_own_segment(backend):
    softmax = lambda x: jgather.segment_softmax(x, [0, 0, 1, -1], 2, backend=backend)
    result, pull_back = jax.vjp(softmax, jnp.array([np.nan, 1, 2, 3]))
    assert_array_equal(result, [np.nan, np.nan, 1, 0])
    assert_array_equal(pull_back(jnp.ones(4))[0], [np.nan, np.nan, 0, 0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_dropped_nan_reaches_no_gradient(kind):
    data = np.where(((IDS < 0) | (IDS >= COUNT))[:, None], np.float32("nan"), DATA)
    assert_allclose(jax.jit(jax.grad(loss_of(kind)))(data, IDS), gradient_by_loops(kind), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "args", "options", "error", "message"),
    [
        ("sum", (DATA, IDS[1:]), {}, ValueError, r"one id for each row.*\(8, 2\).*\(7,\)"),
        ("sum", (DATA, np.zeros((8, 2), int)), {}, ValueError, "flatten both"),
        ("softmax", (DATA[:1], IDS), {}, ValueError, "one id for each row of scores"),
        ("sum", (DATA, IDS, -1), {}, ValueError, "num_segments must be 0 or more"),
        ("sum", (DATA, IDS, 2.0), {}, TypeError, "num_segments must be an integer"),
        ("mean", (DATA, DATA[:, 0]), {}, TypeError, "segment_ids must be integers"),
        ("sum", (DATA > 0, IDS), {}, TypeError, "got bool"),
        ("softmax", (DATA + 1j, IDS), {}, TypeError, "complex64 has no softmax"),
        ("sum", (DATA, IDS), {"bucket_size": 0}, ValueError, "bucket_size must be 1 or more"),
        ("max", (DATA, IDS), {"mode": "clamp"}, ValueError, "mode must be one of"),
    ],
)
def test_wrong_call(kind, args, options, error, message):
    with pytest.raises(error, match=f"^segment_{kind}: .*{message}"):
        operator(kind)(*args, **options)


def test_traced_ids_need_a_length():
    with pytest.raises(TypeError, match="Pass num_segments"):
        jax.jit(jgather.segment_sum)(DATA, IDS)


@pytest.mark.parametrize("segments", [5, 300, 50_000], ids=["many rows", "few rows", "rare rows"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_ties_share_an_extremes_derivative_in_both_directions(segments, dtype, backend):
    rng = np.random.default_rng(0)
    data, tangent = rng.integers(3, size=(60, 3)).astype(dtype), rng.integers(9, size=(60, 3)).astype(dtype)
    ids = rng.integers(-1, 5, 60, np.int32) * (segments // 5)
    shares, expected = np.zeros(data.shape), np.zeros((segments, 3))
    for segment in np.unique(ids[ids >= 0]):
        are_tied = (ids == segment)[:, None] & (data == data[ids == segment].max(0))
        shares += are_tied / are_tied.sum(0)
        expected[segment] = (are_tied * tangent.astype(float)).sum(0) / are_tied.sum(0)

    def derivatives(data, ids):
        extremes = lambda x: jgather.segment_max(x, ids, segments, backend=backend)
        result, forward = jax.jvp(extremes, (data,), (jnp.asarray(tangent),))
        return forward, jax.vjp(extremes, data)[1](jnp.ones_like(result))[0]

    for got, wanted in zip(jax.jit(derivatives)(data, ids), (expected, shares), strict=True):
        np.testing.assert_allclose(np.asarray(got, float), wanted, rtol=2 * float(jnp.finfo(dtype).eps))
