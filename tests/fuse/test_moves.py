"""Products that move from the edges to the rows, looked-up matrices, and JAX's sparse matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import jgather
from tests.fuse.comparing import assert_same, fates, graph
from tests.lowering import kernels_in

pytestmark = pytest.mark.usefixtures("any_size")

RNG = np.random.default_rng(0)
MOVED, SUMMED = "a product on the table's rows", "a sum before the product"


def message_passing(params, x, senders, receivers):
    first, second, bias = params
    hidden = jnp.tanh(jnp.concatenate([x[senders], x[receivers]], 1) @ first)
    return jax.ops.segment_sum(hidden @ second + bias, receivers, len(x))


def parameters(width=8):
    return [
        RNG.normal(size=shape).astype(np.float32) / 3 for shape in ((2 * width, width), (width, width), width)
    ]


def test_a_nan_in_a_row_that_no_edge_reads_reaches_nothing():
    x, _, senders, receivers = graph()
    x[4], senders[senders == 4], receivers[receivers == 4] = np.nan, 5, 5
    gradient = jax.value_and_grad(lambda *args: jnp.sin(message_passing(*args)).sum(), (0, 1))
    args = parameters(), jnp.asarray(x), senders, receivers
    assert {MOVED, SUMMED} <= set(fates(gradient, *args))
    got = jgather.fuse(gradient)(*args)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(got))
    assert_same(got, jax.jit(gradient)(*args))


def test_a_segment_with_no_edge_stays_zero_beside_a_nan_weight():
    f = lambda m, w, b, ids: jax.ops.segment_sum(m @ w + b, ids, 3)
    args = np.ones((4, 2), np.float32), np.full((2, 2), np.nan, np.float32), np.full(2, np.inf, np.float32)
    assert fates(f, *args, np.array([0, 0, 2, 7]))[0] == SUMMED
    assert jgather.fuse(f)(*args, np.array([0, 0, 2, 7]))[1].tolist() == [0, 0]


@pytest.mark.parametrize("minus", [jnp.subtract, lambda a, b: -b + a])
def test_a_difference_keeps_its_digits_beside_a_shared_offset(minus):
    x, _, i, j = graph(width=16)
    # Two distant clusters, with no edge between them, and a row of padding.
    x, w = (
        np.repeat([[1e4], [-5e3]], 5, axis=0).astype(np.float32) + x / 100,
        RNG.normal(size=(16, 4)).astype(np.float32),
    )
    f, i, j = lambda x, w, i, j: minus(x[i], x[j]) @ w, i % 9, i % 9 // 5 * 5 + j % 4
    x[9] = 0
    assert MOVED in fates(f, x, w, i, j)
    np.testing.assert_allclose(jgather.fuse(f)(x, w, i, j), (x[i].astype(float) - x[j]) @ w, atol=1e-7)


@pytest.mark.parametrize(("mode", "gathers"), [("promise_in_bounds", 2), ("fill", 3)])
def test_moved_products_share_a_lookup_only_if_their_ids_name_the_same_rows(mode, gathers):
    def f(x, y, w, i, j):
        own = y.at[i].get(mode=mode, fill_value=0)
        return jnp.concatenate([x[i], x[j] - x[i], own], 1) @ w

    x, _, i, j = graph()
    i[:2] = 99, -99
    args = x, x[::-1], RNG.normal(size=(3 * x.shape[1], 4)).astype(np.float32), i, j
    assert jgather.explain(f, *args).listings[0].count("gather") == gathers
    assert_same(jgather.fuse(f)(*args), jax.jit(f)(*args))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_products_move_on_accelerators_too(platform):
    x, _, *ids = graph(edges=41)
    traced = jax.jit(jgather.fuse(message_passing)).trace(parameters(), x, *ids)
    products = [
        line
        for line in traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
        if "dot_general" in line
    ]
    assert products
    assert not any("41x" in line for line in products)


def test_a_looked_up_matrix_is_never_stored():
    loss = lambda x, w, ids: jnp.sin(jnp.einsum("ek,ekn->en", x, w[ids])).sum()
    args = (
        *(RNG.normal(size=shape).astype(np.float32) for shape in ((50, 8), (3, 8, 9))),
        RNG.integers(-4, 5, 50),
    )
    gradient = jax.grad(loss, (0, 1))
    assert fates(gradient, *args) == ["gather_matmul"] * 3
    assert_same(jgather.fuse(gradient)(*args), jax.jit(gradient)(*args))


@pytest.mark.parametrize("layout", [sparse.BCOO, sparse.BCSR])
def test_mapped_sparse_products(layout):
    rng = np.random.default_rng(0)
    dense = np.float32(rng.normal(size=(3, 7, 5)) * (rng.random((3, 7, 5)) < 0.4))
    x = rng.normal(size=(5, 3, 2, 8)).astype(np.float32)
    one, stack = layout.fromdense(dense[0], nse=30), layout.fromdense(dense, n_batch=1)
    shared = jax.vmap(lambda matrix, x: matrix @ x, (None, 1))
    for f, matrix, formula, whole in [
        (jax.vmap(shared, (None, 1)), one, "ij,jabc->abic", dense[0]),
        (jax.vmap(shared, (0, 1)), stack, "aij,jabc->abic", dense),
    ]:
        assert kernels_in(jgather.fuse(f), matrix, x)
        assert_same(jgather.fuse(f)(matrix, x), np.einsum(formula, whole, x))


@pytest.mark.parametrize("layout", [sparse.BCOO, sparse.BCSR])
def test_sparse_matrices(layout):
    dense = (RNG.normal(size=(9, 7)) * (RNG.random((9, 7)) < 0.4)).astype(np.float32)
    matrix = layout.fromdense(dense, nse=40)  # With padding.
    x = RNG.normal(size=(7, 8)).astype(np.float32)
    step = sparse.value_and_grad(lambda a, x: jnp.sin(a @ x).sum() + jnp.cos(a @ x[:, 0]).sum(), (0, 1))
    assert_same(jgather.fuse(step)(matrix, x), jax.jit(step)(matrix, x))
    assert {"edge sum", "edge dot"} <= set(fates(step, matrix, x))


def test_inside_a_linear_solve():
    matrix = sparse.BCOO.fromdense((np.eye(9) * 3 - np.eye(9, k=1) - np.eye(9, k=-1)).astype(np.float32))
    loss = lambda matrix, b: (jax.scipy.sparse.linalg.cg(lambda x: matrix @ x, b)[0] ** 2).sum()
    args = matrix, jnp.arange(9.0)
    for gradient in (jax.grad(jgather.fuse(loss), 1), jgather.fuse(jax.grad(loss, 1))):
        assert_same(gradient(*args), jax.jit(jax.grad(loss, 1))(*args), 1e-4)
        assert kernels_in(gradient, *args)


def test_terms_that_cancel_on_each_edge_are_not_summed_apart():
    m, w = 100 + RNG.normal(size=(2000, 4)).astype(np.float32), np.eye(4, dtype=np.float32)
    f = lambda m, w, y, ids: jax.ops.segment_sum(m @ w - y, ids, 2)
    assert (jgather.fuse(f)(m, w, m - 0.25, np.arange(2000) % 2) == 250).all()


def test_a_masked_term_still_meets_the_weight_outside_its_mask():
    f = lambda m, w, scale, ids: jax.ops.segment_sum(jnp.where(scale > 0, m @ w, 0) / scale, ids, 2)
    args = (
        np.ones((3, 4), np.float32),
        np.ones((4, 4), np.float32),
        np.array([[1.0], [2], [0]]),
        np.array([0, 0, 1]),
    )
    assert_same(jgather.fuse(f)(*args), f(*args))


def test_an_axis_along_which_both_operands_repeat_still_counts():
    def f(m, matrices, ids):
        repeated = jnp.broadcast_to(m[:, None], (len(m), 3, 8))
        first = jnp.einsum("ekd,edo->eko", repeated, matrices[ids]).sum(1)
        second = jnp.einsum("ekd,kdo->eo", repeated, jnp.broadcast_to(matrices[0], (3, 8, 8)))
        return jnp.sin(first).sum() + jnp.sin(jax.ops.segment_sum(second, ids, 2)).sum()

    args = *(RNG.normal(size=shape).astype(np.float32) / 4 for shape in ((9, 8), (2, 8, 8))), np.arange(9) % 2
    step = jax.value_and_grad(f, (0, 1))
    assert_same(jgather.fuse(step)(*args), jax.jit(step)(*args))


def test_tiles_keep_the_precision_of_a_weights_gradient(without_kernels):
    def loss(w, x, ids):
        return jnp.sin(jnp.matmul(jnp.tanh(x[ids]), w, precision="highest")).sum()

    x, _, ids, _ = graph()
    text = jax.jit(jgather.fuse(jax.grad(loss))).lower(x[:8], x, ids).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert "while" in text
    assert all("HIGHEST" in line for line in products)


def test_an_infinite_term_where_tiles_overlap_stays_infinite(without_kernels):
    f = lambda x, ids: jnp.where(ids[:, None] > 9, jnp.tanh(x[ids]), -jnp.inf).sum(0)
    x, _, ids, _ = graph(edges=41)
    assert fates(f, x, ids) == ["tiles"]
    assert (jgather.fuse(f)(x, ids) == -np.inf).all()


def test_a_sparse_product_before_a_solvers_loop_is_taken_too():
    matrix = sparse.BCOO.fromdense(3 * np.eye(9) - np.eye(9, k=1) - np.eye(9, k=-1))
    solve = lambda matrix, b: jax.scipy.sparse.linalg.cg(lambda x: matrix @ x, b, b)[0]
    b = jnp.arange(9.0)
    assert fates(solve, matrix, b) == ["edge program"] * 4
    np.testing.assert_allclose(jgather.fuse(solve)(matrix, b), np.linalg.solve(matrix.todense(), b), 1e-3)
