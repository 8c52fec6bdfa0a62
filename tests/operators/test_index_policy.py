import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jgather

pytestmark = pytest.mark.usefixtures("strict_promotion")

X = np.array([10.0, 20.0, 30.0], np.float32)
WIDTHS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def traced(function, indices):
    return jax.jit(function)(indices)


def on_host(function, indices):
    return function(indices)


def on_device(function, indices):
    return function(jnp.asarray(indices))


everywhere = pytest.mark.parametrize("call", [traced, on_host, on_device])


def test_the_error_names_the_first_bad_index_its_position_the_size_and_the_count():
    with pytest.raises(IndexError, match=r"gather: index 5 at position \(1, 0\) .* size 3 .* 2 of 4 indices"):
        jgather.gather(X, [[0, -3], [5, -4]])
    with pytest.raises(
        IndexError, match=r"index 3 in the tuple \(0, 3\) .* axis 1 of size 3 .* 1 of 2 tuples"
    ):
        jgather.scatter_nd(np.zeros((4, 3)), [[3, 2], [0, 3]], 1.0)


@pytest.mark.parametrize("spelling", [[5], np.array([5]), jnp.array([5])], ids=["list", "numpy", "jax"])
def test_known_indices_are_checked_under_transforms(spelling):
    for transform in (jax.jit, jax.grad):
        with pytest.raises(IndexError, match="index 5"):
            transform(lambda x: jgather.gather(x, spelling).sum())(X)


def test_a_traced_bad_index_gives_nan_and_no_gradient(backend):
    read = jax.jit(lambda x, i: jax.vjp(lambda x: jgather.gather(x, i, backend=backend), x))
    values, pull_back = read(X, jnp.array([5, -1, -4]))
    assert_array_equal(values, [np.nan, 30, np.nan])
    assert pull_back(jnp.ones(3))[0].tolist() == [0, 0, 1]


def run_to_the_end(function, *args):
    return np.asarray(function(*args))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: lambda x, i: jax.vmap(f, (None, 0))(x, i[None]),
        lambda f: jax.grad(lambda x, i: f(x, i).sum()),
        lambda f: jax.grad(jax.checkpoint(lambda x, i: (f(x, i) ** 2).sum())),
        lambda f: lambda x, i: jax.lax.map(lambda k: f(x, k), i),
    ],
    ids=["jit", "vmap", "grad", "remat", "scan"],
)
def test_raise_fails_a_running_program(transform):
    program = jax.jit(transform(lambda x, i: jgather.gather(x, i, mode="raise")))
    assert np.isfinite(program(X, jnp.array([0, -3]))).all()
    with pytest.raises(Exception, match=r"index 5 at position .* size 3"):
        run_to_the_end(program, X, jnp.array([0, 5]))


@pytest.mark.parametrize("shape", [(0,), (1,), (3, 0)])
def test_raise_survives_where_the_result_does_not_depend_on_the_indices(shape):
    with pytest.raises(Exception, match="index 7"):
        run_to_the_end(jax.jit(lambda i: jgather.gather(jnp.ones(shape), i, mode="raise")), jnp.array([7]))


def test_the_environment_turns_the_default_into_raise(monkeypatch):
    monkeypatch.setenv("JGATHER_CHECK_INDICES", "1")
    with pytest.raises(Exception, match="index 5"):
        run_to_the_end(jax.jit(lambda i: jgather.scatter(X, i, 1.0)), jnp.array([5]))
    assert traced(lambda i: jgather.gather(X, i, mode="fill"), jnp.array([5])).tolist() == [0]


def test_raise_refuses_to_be_exported():
    with pytest.raises(ValueError, match=r"cannot be exported.*count_out_of_range"):
        jax.export.export(jax.jit(lambda i: jgather.gather(X, i, mode="raise")))(jnp.array([0]))


def test_a_clamped_read_has_the_same_gradient_in_both_modes(backend):
    read = lambda x: jgather.gather(x, 5, mode="clip", backend=backend)
    assert jax.grad(read)(X).tolist() == jax.jacfwd(read)(X).tolist() == [0, 0, 1]


@everywhere
@pytest.mark.parametrize(
    ("mode", "wrap_negative", "expected"),
    [
        ("clip", True, [10, 30, 30]),
        ("clip", False, [10, 10, 30]),
        ("wrap", False, [20, 30, 20]),
        ("fill", True, [0, 30, 0]),
        ("drop", False, [0, 0, 0]),
    ],
)
def test_modes(call, mode, wrap_negative, expected):
    read = lambda i: jgather.gather(X, i, mode=mode, wrap_negative=wrap_negative)
    assert call(read, np.array([-5, -1, 4])).tolist() == expected


@everywhere
@pytest.mark.parametrize("mode", [None, "raise", "fill", "clip", "wrap", "promise_in_bounds"])
@pytest.mark.parametrize("padding", [-100, -1])
def test_padding_reads_zero_and_has_no_gradient(call, mode, padding):
    loss = lambda x, i: jgather.gather(x, i, mode=mode, padding_index=padding).sum()
    both = lambda i: jax.value_and_grad(loss)(jnp.arange(1000.0), i)
    value, gradient = call(both, np.array([padding, 7]))
    assert value == 7
    assert np.flatnonzero(gradient).tolist() == [7]


def test_padding_and_a_bad_index_read_different_values():
    read = lambda i: jgather.gather(X, i, padding_index=-1, fill_value=7)
    assert_array_equal(traced(read, np.array([-1, 3, -(2**31), 0], np.int32)), [7, np.nan, np.nan, 10])


@everywhere
def test_padding_is_matched_by_value(call):
    read = lambda i: jgather.gather(jnp.arange(300.0), i, padding_index=-1)
    assert call(read, np.array([255], np.uint8)).tolist() == [255]


@pytest.mark.usefixtures("x64")
@everywhere
@pytest.mark.parametrize("width", WIDTHS)
def test_the_extremes_of_every_width_keep_their_meaning(call, width):
    info, data = np.iinfo(width), np.arange(1.0, 301.0)
    values = [info.min, info.max, -1 if info.min else 1, 2**32 + 1 if info.bits == 64 else 2]
    read = lambda i: [jgather.gather(data, i, mode=mode) for mode in ("fill", "clip", "wrap")]
    filled, clipped, wrapped = call(read, np.array(values, width))
    assert filled.tolist() == [data[i] if -300 <= i < 300 else 0 for i in values]
    assert clipped.tolist() == [data[min(max(i, -300), 299)] for i in values]
    assert wrapped.tolist() == [data[i % 300] for i in values]


@pytest.mark.parametrize(
    "indices",
    [
        np.array([2**32 + 1]),
        np.array([2**32 - 1], np.uint32),
        [2**70],
        [2**63, -1],
        2**32,
        np.int64(-(2**32)),
    ],
    ids=str,
)
def test_wide_host_indices_are_not_cut_to_32_bits(indices):
    first = int(np.asarray(indices, object).flat[0])
    with pytest.raises(IndexError, match=f"index {first} "):
        jgather.gather(X, indices)
    assert jgather.gather(X, indices, mode="fill").ravel()[0] == 0
    assert jgather.gather(X, indices, mode="wrap").ravel()[0] == X[first % 3]
    assert jgather.count_out_of_range(indices, 3) == 1


def test_an_empty_axis_fills_and_has_an_empty_gradient(backend):
    read = lambda x: jgather.gather(x, [0, -1], mode="fill", fill_value=4, backend=backend)
    assert read(jnp.zeros((0, 2))).tolist() == [[4, 4], [4, 4]]
    assert jax.grad(lambda x: read(x).sum())(jnp.zeros((0, 2))).shape == (0, 2)


@pytest.mark.parametrize("mode", ["clip", "wrap"])
def test_no_index_can_be_moved_into_an_empty_axis(mode):
    with pytest.raises(ValueError, match="axis 1, which is empty"):
        jgather.gather(jnp.zeros((2, 0)), [0], 1, mode=mode)
    assert jgather.gather(jnp.zeros((2, 0)), [], 1, mode=mode).shape == (2, 0)


def test_a_filled_read_does_not_poison_other_gradients():
    loss = lambda w: jnp.where(jnp.array([True, False]), jgather.gather(X, [0, 9], mode="fill") * w, 0).sum()
    assert jax.grad(loss)(1.0) == 10


@pytest.mark.parametrize("options", [{"mode": "fill"}, {"padding_index": 9}], ids=str)
@pytest.mark.parametrize("fill", [np.float32(5), np.array([5, 6], np.float32)], ids=["scalar", "slice"])
def test_a_traced_fill_value_has_a_gradient(options, fill, backend):
    data, indices = np.ones((3, 2), np.float32), np.array([9, 0, 9])
    ours = lambda x, f, i: jgather.gather(x, i, fill_value=f, backend=backend, **options)
    plain = lambda x, f, i: jnp.where((i == 9)[:, None], jnp.broadcast_to(f, (3, 2)), x[:1])
    for transform in (lambda f: f, lambda f: jax.jacfwd(f, 1), lambda f: jax.jacrev(f, (0, 1))):
        got, wanted = (jax.jit(transform(f))(data, fill, indices) for f in (ours, plain))
        jax.tree.map(assert_array_equal, got, wanted)


def test_a_broken_promise_stays_inside_the_array(backend):
    wild = jnp.array([2**31 - 1, -(2**31), 3, -4, 1])
    read = lambda x: jgather.gather(x, wild, mode="promise_in_bounds", backend=backend)
    assert set(read(X).tolist()) <= {0, 10, 20, 30}
    assert 1 <= jax.grad(lambda x: read(x).sum())(X).sum() <= 5


@everywhere
def test_counting(call):
    indices = np.array([[0, 3], [-1, -100], [-4, 4], [3, 9]])
    assert call(lambda i: jgather.count_out_of_range(i, 3), indices) == 6
    assert call(lambda i: jgather.count_out_of_range(i, 3, wrap_negative=False), indices) == 7
    assert call(lambda i: jgather.count_out_of_range(i, (3, 4), padding_index=-100), indices) == 2


def test_an_axis_past_32_bits_needs_x64():
    huge = jax.ShapeDtypeStruct((2**31 + 5,), "int8")
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jax.eval_shape(lambda x: jgather.gather(x, [0]), huge)
    with jax.enable_x64(True):
        assert jgather.count_out_of_range([2**31 + 4, 2**31 + 5], 2**31 + 5) == 1
