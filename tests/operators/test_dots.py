"""What `gather_dot` means, on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgather import gather_dot, sparse
from tests.bag_reference import assert_close
from tests.dot_reference import POLICY, dots_with_gradients, expected_dots, make_dots
from tests.lowering import kernels_in, temporary_bytes


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "row", "policy"),
    [
        ((9,), (9,), (37,), POLICY),
        ((4, 1), (6,), (4, 16), {"mode": "clip", "padding_index": 0}),
        ((), (3, 2), (3, 1), {"mode": "wrap", "padding_index": None}),
        ((), (), (1,), {"mode": "clip", "padding_index": None}),
        ((70,), (70,), (2, 3, 200), POLICY | {"wrap_negative": False}),
        ((0,), (1,), (3,), POLICY),
        ((5,), (5,), (2, 0), POLICY),
    ],
)
def test_results_and_gradients_match_the_loops(a_shape, b_shape, row, policy, backend, strict_promotion):
    operands = make_dots(np.random.default_rng(0), a_shape, b_shape, row)
    actual = jax.jit(dots_with_gradients(backend=backend, **policy))(*operands)
    assert_close(actual, expected_dots(*operands, **policy))


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "dtype", "expected"),
    [
        (jnp.bfloat16, jnp.bfloat16, None, jnp.bfloat16),
        (np.float32, np.float16, None, np.float32),
        (jnp.bfloat16, np.float16, jnp.bfloat16, jnp.bfloat16),
        (np.float16, np.float16, np.float32, np.float32),
    ],
)
def test_half_precision_is_rounded_once(a_dtype, b_dtype, dtype, expected, backend):
    rng = np.random.default_rng(0)
    cotangent, a, i, b, j = make_dots(rng, (600,), (600,), (700,), (3, 3))
    a, b = rng.uniform(1, 2, a.shape).astype(a_dtype), rng.uniform(1, 2, b.shape).astype(b_dtype)
    operands = abs(cotangent).astype(expected), a, i, b, j
    actual = jax.jit(dots_with_gradients(dtype=dtype, backend=backend))(*operands)
    assert [x.dtype for x in jax.tree.leaves(actual)] == [expected, a_dtype, b_dtype]
    assert_close(actual, expected_dots(*operands), 2**-8)


def test_dots_of_single_numbers_on_the_default_back_end():
    operands = make_dots(np.random.default_rng(0), (300, 1), (300, 5), (1,))
    assert_close(jax.jit(dots_with_gradients(**POLICY))(*operands), expected_dots(*operands, **POLICY))


def test_other_dtypes_and_spellings():
    assert gather_dot([[1, 2], [3, 4]], 1, np.int8([[5, 6]]), [0, -1]).tolist() == [39, 39]
    assert gather_dot(np.int8([[100, 100]]), [0], np.int8([[100, 1]]), [0], dtype=int).tolist() == [10100]
    nibbles = np.array([[7, 6]], jnp.int4)
    assert gather_dot(nibbles, 0, nibbles, 0, dtype=np.int8).tolist() == 85
    assert gather_dot([[1j, 2]], np.uint8([0]), [[1j, 1]], np.int64([0])).tolist() == [1]
    assert gather_dot([[True, True]], 0, [[True, True]], 0, dtype=int).tolist() == 2
    assert gather_dot(np.ones((1, 1, 2)), 0, np.arange(6.0).reshape(1, 3, 2), 0).tolist() == [1, 5, 9]


def test_complex_gradients_follow_jax():
    a, b, ids = jnp.array([[1.0, 2], [3, -1]]), jnp.array([[2j, 1 - 1j], [3, 1j]]), np.array([1, 0, 1])
    fused = lambda a, b: abs(gather_dot(a, ids, b, 1 - ids).sum())
    plain = lambda a, b: abs((a[ids] * b[1 - ids]).sum())
    for actual, expected in zip(*(jax.grad(f, (0, 1))(a, b) for f in (fused, plain)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_a_traced_bad_index_gives_nan_and_padding_gives_zero(backend):
    table = np.float32([[np.inf, np.nan], [1, 2], [3, 4]])
    i, j = np.int32([1, 3, -100, 0, 9, -(2**31)]), np.int32([2, 1, 0, -100, -100, 0])
    function = dots_with_gradients(mode=None, padding_index=-100, backend=backend)
    result, (a_bar, b_bar) = jax.jit(function)(np.ones(6, "f"), table, i, table, j)
    np.testing.assert_array_equal(result, [11, np.nan, 0, 0, 0, np.nan])
    assert (a_bar.tolist(), b_bar.tolist()) == ([[0, 0], [3, 4], [0, 0]], [[0, 0], [0, 0], [1, 2]])


def test_neither_direction_holds_the_rows_looked_up(backend):
    operands = make_dots(np.random.default_rng(0), (512, 1), (512, 256), (256,), (500, 700))
    function = dots_with_gradients(backend=backend)
    assert temporary_bytes(function, *operands) < 512 * 256 * 256 * 4 / 16
    assert kernels_in(function, *operands) == (set() if backend == "xla" else {"jgather_cpu_edges"})


def test_random_keys_are_named_as_the_cause():
    with pytest.raises(TypeError, match="must hold numbers, not key"):
        gather_dot(np.ones((2, 2)), 0, jax.random.split(jax.random.key(0), (2, 2)), 0)


def test_sparse_gradients_of_both_tables():
    cotangent, a, i, b, j = operands = make_dots(np.random.default_rng(0), rows=(80, 120))
    loss = lambda tables: (gather_dot(tables[0], i, tables[1], j, **POLICY) * cotangent).sum()
    rows = jax.jit(sparse.grad(loss, sparse=True))((a, b))
    assert_close([part.to_dense() for part in rows], expected_dots(*operands)[1])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b_indices": [0, 4]}, IndexError, r"index 4 at position \(1,\)"),
        ({"a_indices": [0.0, 1]}, TypeError, "a_indices must be integers"),
        ({"b_indices": [0, 1, 2]}, ValueError, r"a_indices and b_indices must broadcast.*\(2,\) and \(3,\)"),
        ({"b": np.ones((4, 3))}, ValueError, "the rows of a and b must broadcast"),
        ({"a": np.ones(3), "b": np.ones(3)}, ValueError, r"pass a\[:, None\]"),
        ({"b": np.ones((4, 1, 2))}, ValueError, "the same number of axes"),
        ({"a_indices": np.ones((4, 2)), "b": [0, 1]}, TypeError, "are b and a_indices swapped"),
        ({"b": np.ones((4, 2), jnp.float8_e5m2)}, TypeError, "float32 and float8_e5m2.*dtype="),
        ({"dtype": int}, TypeError, "would lose part"),
        ({"a": np.ones((3, 2), bool), "b": np.ones((3, 2), bool)}, TypeError, "Pass dtype=int"),
        ({"a": np.ones((3, 2), complex), "backend": "native"}, ValueError, "no kernel for this dot"),
    ],
)
def test_refusals(arguments, error, message):
    given = {"a": np.ones((3, 2)), "a_indices": [0, 1], "b": np.ones((4, 2)), "b_indices": [3, 3]}
    with pytest.raises(error, match=f"^gather_dot: .*{message}"):
        gather_dot(**given | arguments)
