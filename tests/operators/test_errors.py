"""Wrong calls fail at trace time, name the operator and say what was wrong."""

import chex
import jax
import numpy as np
import pytest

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
    ("gather", (DATA, None), {}, TypeError, "must be integers"),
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
