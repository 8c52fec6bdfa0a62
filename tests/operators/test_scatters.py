import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jgather
from tests import reference
from tests.lowering import temporary_bytes

pytestmark = pytest.mark.usefixtures("strict_promotion")

REDUCTIONS = ("sum", "set", "prod", "max", "min", "mean")


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("kind", reference.KINDS)
def test_values_and_gradients_match_the_loops(kind, reduce, seed, backend):
    rng = np.random.default_rng([seed, len(kind), REDUCTIONS.index(reduce)])
    case = reference.random_case(rng, kind)
    data, cotangent = reference.whole_numbers(rng, (2, *case.data_shape))
    updates = reference.whole_numbers(rng, case.result_shape)
    options = {"reduce": reduce, "include_self": seed % 2 == 0}

    @jax.jit
    def both_ways(data, indices, updates):
        scatter = lambda x, u: case.scatter(x, u, indices, backend=backend, **options)
        result, pull_back = jax.vjp(scatter, data, updates)
        return result, *pull_back(cotangent)

    expected = reference.scatter(case, data, updates, **options)
    gradients = reference.scatter_gradients(case, data, updates, cotangent, **options)
    for got, wanted in zip(both_ways(data, case.indices, updates), (expected, *gradients), strict=True):
        assert_allclose(got, wanted, rtol=1e-6)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", reference.KINDS)
def test_each_gather_is_adjoint_to_its_scatter(kind, seed, backend):
    rng = np.random.default_rng([seed, len(kind), 2])
    case = reference.random_case(rng, kind, empty_axes=False)
    x, y = (reference.whole_numbers(rng, shape) for shape in (case.data_shape, case.result_shape))
    scattered = case.scatter(np.zeros_like(x), y, backend=backend)
    assert np.vdot(case.gather(x, backend=backend), y) == np.vdot(x, scattered)


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", ["int8", "uint32", "bfloat16", "float16"])
def test_other_dtypes(dtype, reduce, include_self):
    case = reference.Case("axis", (4, 2), np.array([2, 0, 2, 2, 3]))
    rng = np.random.default_rng(0)
    data, updates = (np.abs(reference.whole_numbers(rng, s)).astype(dtype) for s in ((4, 2), (5, 2)))
    result = case.scatter(data, updates, reduce=reduce, include_self=include_self)
    assert_array_equal(
        result, reference.scatter(case, data, updates, reduce, include_self).astype(dtype), strict=True
    )


def test_an_integer_mean_floors_and_does_not_overflow():
    updates = np.array([-1, -2, 100, 120], np.int8)
    means = jgather.scatter(np.zeros(2, np.int8), [0, 0, 1, 1], updates, reduce="mean", include_self=False)
    assert means.tolist() == [-2, 110]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("count", "include_self"), [(5, True), (300_000, False)])
@pytest.mark.parametrize("dtype", ["int16", "int32", "uint32", "int64", "uint64"])
def test_an_integer_mean_is_exact_where_the_sum_does_not_fit(dtype, count, include_self):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    terms = np.random.default_rng(0).integers(low, high, (count + 1, 3), dtype)
    terms[:, 0], terms[:, 1] = low, high
    options = {"reduce": "mean", "include_self": include_self}
    means = jgather.scatter(terms[:1], np.zeros(count, int), terms[1:], **options)
    exact = terms[0 if include_self else 1 :].astype(object)
    assert means[0].tolist() == (exact.sum(0) // len(exact)).tolist()


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [("sum", [1, 1, 1, 0]), ("max", [1, 1, 1, 0]), ("prod", [0, 0, 1, 0]), ("min", [0, 0, 1, 0])],
)
def test_bool_reductions_are_or_and_and(reduce, expected):
    data, updates = np.array([0, 1, 1, 0], bool), np.array([1, 1, 0, 1, 1], bool)
    assert jgather.scatter(data, [0, 0, 1, 2, 2], updates, reduce=reduce).tolist() == expected


@pytest.mark.parametrize("rows", [3, 5000])
def test_set_keeps_the_last_update_and_only_it_has_a_gradient(rows, backend):
    indices = np.array([[1, 2], [1 - rows, 1]])
    write = lambda u: jgather.scatter(jnp.zeros(rows), indices, u, reduce="set", backend=backend)
    updates = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    assert write(updates)[:3].tolist() == [0, 4, 2]
    assert jax.grad(lambda u: write(u).sum())(updates).tolist() == [[0, 1], [0, 1]]


def test_padding_is_dropped_rather_than_wrapped():
    assert jgather.scatter(jnp.zeros(3), [0, -1], [1, 9], reduce="set", padding_index=-1).tolist() == [
        1,
        0,
        0,
    ]


def test_a_traced_bad_index_drops_its_update(backend):
    write = jax.jit(lambda i: jgather.scatter(jnp.ones(3), i, 5.0, backend=backend))
    assert write(jnp.array([3, -4, 1])).tolist() == [1, 6, 1]


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_a_nan_wins_wherever_it_comes(reduce, backend):
    updates = jnp.array([jnp.nan, 1.0, 1.0, jnp.nan, 1.0])
    result = jgather.scatter(
        jnp.array([0, 0, jnp.nan, 0]), [0, 0, 1, 1, 2], updates, reduce=reduce, backend=backend
    )
    assert np.isnan(result).tolist() == [True, True, True, False]


def test_an_excluded_original_is_never_a_tie():
    top = lambda x, u: jgather.scatter(x, [0, 1], u, reduce="max", include_self=False).sum()
    values = jnp.array([2.0, -jnp.inf])
    assert [g.tolist() for g in jax.grad(top, (0, 1))(values, values)] == [[0, 0], [1, 1]]


def test_prod_has_the_right_higher_derivatives_at_zeros(backend):
    product = lambda u: jgather.scatter(jnp.array([2.0]), [0] * 4, u, reduce="prod", backend=backend)[0]
    plain = lambda u: 2 * u[0] * u[1] * u[2] * u[3]
    for updates in (jnp.array([0.0, 0.0, 3.0, 5.0]), jnp.array([0.0, 0.0, 0.0, 5.0])):
        assert_array_equal(jax.jit(jax.hessian(product))(updates), jax.hessian(plain)(updates))


def test_prod_keeps_an_inf_out_of_other_gradients():
    total = lambda u: jgather.scatter(jnp.ones(2), [0, 0, 1, 1, 9, 9], u, reduce="prod", mode="drop")[1]
    gradient = jax.grad(total)(jnp.array([jnp.inf, 1.0, 2.0, 3.0, jnp.inf, 1.0]))
    assert gradient[2:].tolist() == [3, 2, 0, 0]


def test_updates_broadcast_and_are_cast():
    assert jgather.scatter(jnp.zeros((2, 2)), [1, 1], np.array([1, 2])).tolist() == [[0, 0], [2, 4]]
    assert jgather.scatter(jnp.zeros(1, "uint32"), [0], 2**32 - 1).tolist() == [2**32 - 1]
    assert jgather.scatter(jnp.zeros(2, int), [], []).tolist() == [0, 0]


@pytest.mark.parametrize("reduce", ["sum", "set", "max"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.usefixtures("on_cpu")
def test_a_donated_table_is_updated_in_place(dtype, reduce):
    table = jax.ShapeDtypeStruct((1_000_000, 8), dtype)
    write = lambda x, i: jgather.scatter(x, i, 1, reduce=reduce)
    assert temporary_bytes(write, table, np.zeros(4096, int), donate_argnums=0) < 1_000_000


def test_a_mean_is_linear_and_leaves_the_bits_of_other_rows(backend):
    mean = lambda x, u: jgather.scatter(x, [0, 0, 0], u, reduce="mean", backend=backend)
    data, updates = np.float32([4, 1e-40]), np.float32([1, 1, 2])
    assert_array_equal(mean(data, updates), np.float32([2, 1e-40]))
    data_bar, updates_bar = jax.linear_transpose(mean, data, updates)(np.float32([4, 3]))
    assert (data_bar.tolist(), updates_bar.tolist()) == ([1, 3], [1, 1, 1])
