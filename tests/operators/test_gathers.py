import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jgather
from tests import reference
from tests.lowering import kernels_in

pytestmark = pytest.mark.usefixtures("strict_promotion")

DTYPES = [
    *("bool", "int4", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"),
    *("float8_e4m3fn", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
]


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("kind", reference.KINDS)
def test_values_and_gradients_match_the_loops(kind, seed, backend):
    rng = np.random.default_rng([seed, len(kind)])
    case = reference.random_case(rng, kind)
    data, cotangent = (reference.whole_numbers(rng, s) for s in (case.data_shape, case.result_shape))

    def both_ways(data, indices):
        result, pull_back = jax.vjp(lambda x: case.gather(x, indices, backend=backend), data)
        return result, pull_back(cotangent)[0]

    result, gradient = jax.jit(both_ways)(data, case.indices)
    assert_array_equal(result, reference.gather(case, data), strict=True)
    assert_array_equal(gradient, reference.scatter(case, np.zeros_like(data), cotangent))
    if data.size and cotangent.size:
        assert bool(kernels_in(both_ways, data, case.indices)) == (backend == "native")


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", reference.KINDS)
def test_host_indices_give_the_same_result(kind, seed):
    rng = np.random.default_rng([seed, len(kind), 1])
    case = reference.random_case(rng, kind)
    data = reference.whole_numbers(rng, case.data_shape)
    assert_array_equal(case.gather(data, case.indices.astype(np.int64)), reference.gather(case, data))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_kept_and_poisoned_like_jnp_take(dtype, backend):
    data = jnp.asarray(np.array([[0, 1], [2, 0], [3, 4]]).astype(dtype))
    indices = np.array([2, -3, 7])
    result = jax.jit(lambda i: jgather.gather(data, i, backend=backend))(indices)
    assert result.dtype == data.dtype
    assert_array_equal(
        np.asarray(result).astype(complex), np.asarray(jnp.take(data, indices, 0)).astype(complex)
    )


def test_random_keys_are_data_too():
    keys = jax.random.split(jax.random.key(0), (2, 3))
    assert (jgather.gather(keys, [2, 0], 1) == keys[:, [2, 0]]).all()
    assert (jgather.gather_elements(keys, [[2], [1]], 1)[:, 0] == keys[[0, 1], [2, 1]]).all()
    assert jgather.gather(keys[0], 9, mode="fill", fill_value=keys[1, 1]) == keys[1, 1]
    assert jgather.scatter_nd(keys, [0, 0], keys[1, 2], reduce="set")[0, 0] == keys[1, 2]


def test_elements_never_broadcast():
    assert jgather.gather_elements(jnp.arange(12.0).reshape(3, 4), [[3, 0]], 1).tolist() == [[3, 0]]


def test_batch_axes_pair_data_with_indices():
    data = jnp.arange(24.0).reshape(2, 4, 3)
    assert jgather.gather(data, [3, 1], 1, batch_dims=1).tolist() == [[9, 10, 11], [15, 16, 17]]
    assert jgather.gather_nd(data, [[[-1]], [[2]]], batch_dims=1).tolist() == [[[9, 10, 11]], [[18, 19, 20]]]


def test_each_component_of_a_tuple_answers_to_its_own_axis(backend):
    data, tuples = jnp.arange(6.0).reshape(2, 3), [[0, 3], [1, -4], [2**30, 0], [1, 2]]
    read = lambda x: jgather.gather_nd(x, tuples, mode="fill", fill_value=-1, backend=backend)
    assert read(data).tolist() == [-1, -1, -1, 5]
    assert jax.grad(lambda x: read(x).sum())(data).tolist() == [[0, 0, 0], [0, 0, 1]]


def test_complex_gradients_match_plain_indexing():
    data, indices = jnp.array([1 + 2j, 3 - 1j, 2j]), jnp.array([1, 1, 2])
    loss = lambda take: lambda x: jnp.abs(take(x, indices) ** 2 + 1j).sum()
    assert_allclose(jax.grad(loss(jgather.gather))(data), jax.grad(loss(jnp.take))(data), rtol=1e-6)


def test_lists_and_scalars_are_data_and_indices():
    assert jgather.gather([[1, 2], [3, 4]], -1, -1).tolist() == [2, 4]
    assert jgather.gather([1.0, 2.0], []).shape == (0,)
    assert jax.jit(lambda i: jgather.gather(jnp.arange(4.0), [i, 3]))(1).tolist() == [1, 3]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_numpy_matrix_indexes_like_an_array():
    assert jgather.gather(np.array([10, 20, 30]), np.matrix([[2], [0]])).tolist() == [[30], [10]]
