"""Linear algebra and indexing on a few numbers of each edge stay inside its edge program."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jgather
from jgather._fuse.rules.small_matrices import spelling

pytestmark = pytest.mark.usefixtures("on_cpu")

rng = np.random.default_rng(0)


def spelled(function, *args):
    (eqn,) = jax.make_jaxpr(function)(*args).eqns
    return jax.jit(spelling(eqn))(*args)


def is_one_program(f, *args):
    report = jgather.explain(f, *args)
    return len(report.listings) == 1 and not report.stored


@pytest.mark.parametrize("size", [2, 3])
def test_lu_is_lapacks_with_ties_and_singular_matrices(size):
    matrices = rng.choice(np.float32([0, 0, 1, -1, 2, -2]), (5000, size, size))
    matrices[:1000] = rng.standard_normal((1000, size, size))
    (factors, *orders), (expected, *theirs) = spelled(lax.linalg.lu, matrices), lax.linalg.lu(matrices)
    np.testing.assert_array_equal(orders, theirs)
    np.testing.assert_allclose(factors, expected, atol=1e-4)


@pytest.mark.parametrize(("left_side", "lower", "transpose_a"), [*itertools.product([False, True], repeat=3)])
def test_triangular_solves(left_side, lower, transpose_a):
    a, b = np.float32(rng.uniform(1, 2, (5000, 3, 3))), np.float32(rng.standard_normal((5000, 3, 2)))
    options = {"left_side": left_side, "lower": lower, "transpose_a": transpose_a}
    used = (np.tril if lower else np.triu)(a.astype(np.float64))
    if is_unit := left_side == lower:
        used[:, range(3), range(3)] = 1
    inverse = np.linalg.inv(used.mT if transpose_a else used)
    b, expected = (b, inverse @ b) if left_side else (b.mT, b.mT @ inverse)
    (got,) = spelled(lambda a, b: lax.linalg.triangular_solve(a, b, unit_diagonal=is_unit, **options), a, b)
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_the_gradient_of_determinants_is_one_edge_program():
    points, cells = (
        np.float32(rng.standard_normal((500, 3))),
        rng.integers(500, size=(40_000, 3), dtype=np.int32),
    )
    cells = cells[(cells != np.roll(cells, 1, 1)).all(1)]
    slope = jax.grad(lambda points, cells: jax.vmap(jnp.linalg.det)(points[cells]).sum())
    assert is_one_program(slope, points, cells)
    corners, expected = points[cells].astype(np.float64), np.zeros((500, 3))
    np.add.at(expected, cells, np.cross(np.roll(corners, -1, 1), np.roll(corners, -2, 1)))
    np.testing.assert_allclose(jgather.fuse(slope)(points, cells), expected, atol=1e-3)


def test_an_edge_picks_among_its_own_numbers_as_jax_does():
    def one(row, picks):
        read = row.at[picks].get(mode="fill", fill_value=5) + row.at[picks].get(mode="clip")
        return (row * row).at[picks].add(read, mode="drop") + jnp.diagonal(row[:, None] * row)

    f = lambda table, ids, picks: jax.ops.segment_sum(jax.vmap(one)(table[ids], picks), ids, len(table))
    table, ids = np.float32(rng.integers(-3, 4, (99, 3))), rng.integers(99, size=200_000, dtype=np.int32)
    picks = rng.integers(-5, 5, (len(ids), 2), np.int32)
    assert is_one_program(f, table, ids, picks)
    np.testing.assert_array_equal(jgather.fuse(f)(table, ids, picks), jax.jit(f)(table, ids, picks))


def test_derivatives_and_nans_are_those_of_jaxs_own_decomposition():
    def diagonal(matrices, ids):
        return jnp.diagonal(jax.lax.linalg.lu(matrices[ids])[0], axis1=1, axis2=2).prod(1)

    matrices = jnp.array([[[0, 1], [0, 2]], [[1, 1], [np.nan, 2]], [[0, 1], [np.nan, 1]], [[1, 2], [3, 4]]])
    ids = np.arange(4096) % 4
    np.testing.assert_allclose(jgather.fuse(diagonal)(matrices, ids), diagonal(matrices, ids), 1e-5)
    ours, plain = (
        jax.grad(lambda x, f=f: f(x, ids).sum())(matrices) for f in (jgather.fuse(diagonal), diagonal)
    )
    np.testing.assert_allclose(ours[::3], plain[::3], 1e-4)
