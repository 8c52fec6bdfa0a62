"""Means, ties and `include_self=False` with far fewer updates than rows, which touch only the named rows."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jgather
from tests import reference
from tests.lowering import temporary_bytes
from tests.primitives.test_meshes import AUTOMATIC, EXPLICIT, check_scatter

IDS = np.array([[1, -1, 1, 2**20], [7, 1, -2, -2]], np.int32)
FILL = {"mode": "fill"}
CASES = {
    "rows": reference.Case("axis", (320, 2), IDS, policy=FILL),
    "rows enough to sort": reference.Case("axis", (9000,), IDS, policy=FILL),
    "batches": reference.Case("axis", (2, 2, 160), IDS, 2, 1, FILL | {"wrap_negative": False}),
    "elements": reference.Case("elements", (288, 2), IDS.T, policy=FILL),
    "tuples": reference.Case("nd", (20, 8, 2), np.array([[1, -1], [1, 7], [0, 9], [1, 1]]), policy=FILL),
}
REDUCTIONS = [("mean", True), ("mean", False), ("sum", False), ("max", False), ("max", True), ("prod", False)]


@pytest.mark.parametrize(
    ("name", "reduce", "include_self"),
    [
        *(("rows", *reduction) for reduction in REDUCTIONS),
        *((name, "mean", False) for name in list(CASES)[1:]),
        *((name, "min", True) for name in list(CASES)[1:]),
    ],
)
def test_values_and_gradients_match_the_loops(name, reduce, include_self, backend):
    rng, case = np.random.default_rng(0), CASES[name]
    data, cotangent = reference.whole_numbers(rng, (2, *case.data_shape))
    updates = reference.whole_numbers(rng, case.result_shape)
    options = {"reduce": reduce, "include_self": include_self}

    @jax.jit
    def both_ways(data, updates):
        result, pull_back = jax.vjp(
            lambda x, u: case.scatter(x, u, backend=backend, **options), data, updates
        )
        return result, *pull_back(cotangent)

    expected = reference.scatter(case, data, updates, **options)
    gradients = reference.scatter_gradients(case, data, updates, cotangent, **options)
    for got, wanted in zip(both_ways(data, updates), (expected, *gradients), strict=True):
        assert_allclose(got, wanted, rtol=1e-6)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize(
    ("mesh", "name", "specs"),
    [
        (EXPLICIT, "rows", (P("x"), P("y"), P("y", "x"))),
        (EXPLICIT, "batches", (P("y", None, "x"), P(None, "x"), P())),
        (EXPLICIT, "elements", (P(None, "y"), P("x"), P("x", "y"))),
        (AUTOMATIC, "rows", (P("x"), P("y"), P())),
    ],
)
def test_meshes(mesh, name, specs, reduce):
    with jax.set_mesh(mesh):
        check_scatter(CASES[name], mesh, specs, reduce, include_self=False)


@pytest.mark.parametrize("rows", [288, 5000])
def test_mapped_integer_means(rows):
    mean = lambda ids: jgather.scatter(np.zeros(rows, "int32"), ids, 2**31 - 2, reduce="mean", mode="drop")
    expected = np.zeros((2, rows), "int32")
    expected[0, 1] = (2**32 - 4) // 3
    expected[1, -2] = expected[0, 1]
    expected[0, -1] = expected[1, 7] = expected[1, 1] = 2**30 - 1
    assert_array_equal(jax.vmap(mean)(IDS), expected)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("reduce", "include_self"), REDUCTIONS[:4])
def test_a_loop_holds_nothing_as_long_as_the_table(reduce, include_self, dtype):
    def steps(table, ids):
        step = lambda x, i: (jgather.scatter(x, i, 1, reduce=reduce, include_self=include_self), None)
        return jax.lax.scan(step, table, ids)[0]

    table = jax.ShapeDtypeStruct((100_000, 32), dtype)
    assert temporary_bytes(steps, table, np.zeros((100, 8), int), donate_argnums=0) < 100_000


def test_the_derivatives_of_a_maximum_over_mostly_empty_segments():
    data, ids = np.float32([3, 3, 1, 5, np.nan]), [7, 7, 7, 900, -1]
    squares = lambda x: (jgather.segment_max(x, ids, 1000)[np.array([7, 900])] ** 2).sum()
    assert jax.jit(jax.grad(squares))(data).tolist() == [3, 3, 0, 10, 0]
    assert jax.jit(jax.hessian(squares))(data).sum(0).tolist() == [1, 1, 0, 2, 0]
