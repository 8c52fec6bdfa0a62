"""Wrong calls fail at trace time, name the operator and say what was wrong."""

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jgather

DATA, INTS = np.zeros((2, 3), np.float32), np.zeros((2, 3), np.int32)

WRONG_CALLS = [
    ("gather", (DATA, [0], 2), {}, ValueError, r"axis 2 is out of range.*\(2, 3\).*\(1,\)"),
    ("gather", (DATA, [0], -3), {}, ValueError, "axis -3 is out of range"),
    ("gather", (1.0, [0]), {}, ValueError, "at least one axis"),
    ("gather", (DATA, [0], 0.0), {}, TypeError, "axis must be an integer"),
    ("gather", (DATA, [0, 0]), {"batch_dims": 1}, ValueError, "batch_dims <= axis"),
    ("gather", (DATA, [0, 0], 1), {"batch_dims": -1}, ValueError, "batch_dims <= axis"),
    ("gather", (DATA, 0, 1), {"batch_dims": 1}, ValueError, "at least that many axes"),
    ("gather", (DATA, [0], 1), {"batch_dims": 1}, ValueError, "must agree"),
    ("gather", (DATA, [0.0]), {}, TypeError, "must be integers, got float64"),
    ("gather", (DATA, np.zeros(0)), {}, TypeError, "must be integers"),
    ("gather", (DATA, [True]), {}, TypeError, "mask"),
    ("gather", (DATA, None), {}, TypeError, "must be integers, got None; it is required"),
    ("gather", (DATA, "0"), {}, TypeError, "must be integers"),
    ("gather", (DATA, [[0], [0, 1]]), {}, ValueError, "regular array"),
    ("gather", ("text", [0]), {}, TypeError, "data must be a numeric array"),
    ("gather", (DATA, [0]), {"mode": "clamp"}, ValueError, "mode must be one of.*'clip'"),
    ("gather", (DATA, [0]), {"backend": "cuda"}, ValueError, "backend must be one of"),
    ("gather", (DATA, [0]), {"padding_index": 0.5}, TypeError, "padding_index must be an integer"),
    ("gather", (DATA, [0]), {"wrap_negative": "no"}, TypeError, "True or False"),
    ("gather", (DATA, [0]), {"fill_value": 1}, ValueError, "nothing can use fill_value"),
    ("gather", (DATA, [0]), {"fill_value": 1, "mode": "clip"}, ValueError, "nothing can use fill_value"),
    ("gather", (DATA, [0]), {"fill_value": [1, 2], "mode": "fill"}, ValueError, r"\(2,\) must broadcast"),
    ("gather", (DATA, [0]), {"fill_value": "x", "mode": "fill"}, TypeError, "cannot be cast"),
    ("gather_elements", (DATA, [0]), {}, ValueError, "same rank"),
    ("gather_elements", (DATA[:1], INTS, 1), {}, ValueError, "nothing is broadcast"),
    ("gather_nd", (DATA, 0), {}, ValueError, "last axis"),
    ("gather_nd", (DATA, [0, 0, 0]), {}, ValueError, "depth 3"),
    ("gather_nd", (DATA, [0]), {"batch_dims": 1}, ValueError, "batch_dims must lie"),
    ("gather_nd", (DATA, [[0]]), {"batch_dims": 1}, ValueError, "must agree"),
    ("scatter", (DATA, [0], np.ones(2)), {}, ValueError, r"\(2,\) must broadcast to \(1, 3\)"),
    ("scatter", (DATA, [0], [[1], [1, 2]]), {}, TypeError, "updates must be .* a regular nested list"),
    ("scatter", (DATA, [0], 1), {"reduce": "add"}, ValueError, "reduce must be one of 'sum'"),
    ("scatter", (INTS, [0], 1.0), {}, TypeError, "float64 to the data's int32"),
    ("scatter", (DATA, [0], 1j), {}, TypeError, "would lose"),
    ("scatter", (INTS > 0, [0], True), {"reduce": "mean"}, TypeError, "bool data has no"),
    ("scatter", (DATA + 1j, [0], 1), {"reduce": "max"}, TypeError, "complex64 data has no"),
    ("scatter", (DATA + 1j, [0], 1), {"backend": "native"}, ValueError, "no kernel.*complex64"),
    ("scatter_elements", (DATA, [0], 1), {}, ValueError, "same rank"),
    ("scatter_nd", (DATA, [0, 0, 0], 1), {}, ValueError, "depth 3"),
    ("scatter", (np.int8([0]), [0], 300), {}, ValueError, "updates holds 300, which int8 cannot"),
    ("scatter", (np.uint8([0]), [0, 0], [1, -1]), {}, ValueError, "updates holds -1, which uint8"),
    ("scatter_nd", (INTS, [0], np.int64(2**31)), {}, ValueError, "holds 2147483648"),
    ("scatter", (np.zeros(1, "float8_e4m3fn"), [0], np.inf), {}, ValueError, "holds inf"),
    (
        "gather",
        (INTS, [0]),
        {"mode": "fill", "fill_value": np.nan},
        ValueError,
        "fill_value holds nan.*int32",
    ),
    ("gather", (INTS, [0]), {"mode": "fill", "fill_value": np.full(3, -np.inf)}, ValueError, "holds -inf"),
    ("gather", (INTS, [0]), {"mode": "fill", "fill_value": 2.0**31}, ValueError, "holds 2147483648"),
    ("gather", (INTS > 0, [0]), {"mode": "fill", "fill_value": np.nan}, ValueError, "holds nan.*bool"),
    ("gather", ([0], DATA), {}, TypeError, "are data and indices swapped"),
    ("gather_nd", (INTS, DATA), {}, TypeError, "are data and indices swapped"),
    ("scatter", (DATA, DATA, [0, 1]), {}, TypeError, "are updates and indices swapped"),
    ("segment_sum", ([0, 1], DATA), {}, TypeError, "are data and segment_ids swapped"),
    ("gather", (DATA, slice(1)), {}, TypeError, r"got slice.*jnp\.arange"),
    ("gather", (DATA, (..., [0, 1])), {}, TypeError, "got Ellipsis.*axis="),
    ("gather", (DATA, [0, None]), {}, TypeError, r"got None\.$"),
    ("scatter", (DATA, [0], 1), {"mode": "add"}, ValueError, "reduce='sum'"),
    ("gather", (DATA, [0]), {"mode": "mean"}, ValueError, "reduce='mean' in gather_reduce"),
    ("gather", (DATA, [0]), {"out_sharding": "x"}, TypeError, "out_sharding must be a PartitionSpec"),
    ("scatter", (DATA, [0], 1), {"out_sharding": P("x")}, ValueError, "there is no mesh"),
    ("count_out_of_range", ([0], -1), {}, ValueError, "0 or more"),
    ("count_out_of_range", ([0], (2, 3)), {}, ValueError, "tuples of 2"),
]


@pytest.fixture(autouse=True)
def _without_chex_asserts():
    chex.disable_asserts()
    yield
    chex.enable_asserts()


@pytest.mark.parametrize(("operator", "args", "options", "error", "message"), WRONG_CALLS)
def test_wrong_call(operator, args, options, error, message):
    with pytest.raises(error, match=f"^{operator}: .*{message}"):
        getattr(jgather, operator)(*args, **options)


def test_a_traced_axis_is_explained():
    with pytest.raises(TypeError, match="axis must be known at trace time"):
        jax.jit(jgather.gather)(DATA, 0, 1)


@pytest.mark.parametrize("other", [2**32 + 1, [1]])
def test_a_bad_list_with_a_traced_index_is_explained(other):
    with pytest.raises(TypeError, match=r"^gather: indices must be"):
        jax.jit(lambda i: jgather.gather(DATA, [i, other]))(0)


def test_values_at_the_edge_of_a_dtype_are_kept():
    assert jgather.scatter(np.int8([0, 0]), [0, 1], [127, -128]).tolist() == [127, -128]
    assert jgather.gather(np.int8([0]), 1, mode="fill", fill_value=-128.5) == -128
    assert jgather.gather(np.float16([0]), 1, mode="fill", fill_value=-np.inf) == -np.inf
    # An array has a dtype of its own, and is cast as by `astype`.
    assert jgather.scatter(np.int32([0]), [0], np.uint32([2**32 - 1])).tolist() == [-1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda i: jgather.gather_nd(np.arange(6).reshape(2, 3), i), [3, 4]),
        (lambda i: jgather.scatter_nd(INTS, i, 1), [[0, 0, 0], [1, 1, 0]]),
        (lambda i: jgather.count_out_of_range(i, (2, 1)), 1),
    ],
)
def test_a_tuple_of_arrays_is_refused_and_both_meanings_are_named(call, expected):
    arrays = np.array([1, 0]), np.array([1, 1])
    for given in (arrays, tuple(map(jax.device_put, arrays)), ([1, 0], [1, 1])):
        with pytest.raises(TypeError, match=r"data\[rows, columns\].*jnp\.stack.*in a list"):
            call(given)
    assert call(list(arrays)).tolist() == call(((1, 0), (1, 1))).tolist() == expected


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(
    ("spec", "message"),
    [(P("y"), "y"), (P(None, None, "x"), "does not have"), (P(None, "x"), "3"), (P("x", "x"), "duplicate")],
)
def test_an_out_sharding_that_does_not_fit(axis_type, spec, message):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    pattern = rf"^gather: out_sharding=.* does not fit a result of shape \(2, 3\).*: .*{message}"
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=pattern):
        jgather.gather(DATA, [0, 1], out_sharding=spec)
