"""What `fuse` gains, what it must not touch, and what `explain` says of each."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jgather
from tests.fuse.comparing import assert_same, fates, graph, propagate
from tests.lowering import kernels_in, temporary_bytes

pytestmark = pytest.mark.usefixtures("on_cpu")

NODES, EDGES, WIDTH = 200, 20_000, 64
LOSSES = {
    "messages": propagate,
    "filled": lambda x, w, s, r: jnp.zeros_like(x).at[r].add(jnp.take(x, s, axis=0) / w[:, None]),
    "heads": lambda x, w, s, r: jax.ops.segment_sum(
        x[s].reshape(-1, 2, 32) * jnp.stack([w, -w], 1)[..., None], r, NODES
    ),
    "channels": lambda x, w, s, r: jax.ops.segment_sum(x[s] * w[:, None] * np.arange(WIDTH), r, NODES),
    "masked bags": lambda x, w, s, r: jnp.where((r > 5).reshape(-1, 100, 1), x[s.reshape(-1, 100)], 0).mean(
        1
    ),
    "dots": lambda x, w, s, r: jnp.einsum("ed,ed->e", x[s], x[r]) * w,
}


@pytest.mark.parametrize("name", LOSSES)
def test_no_array_of_edges_by_width_is_stored(name):
    loss = lambda *args: jnp.sin(LOSSES[name](*args)).sum()
    gradient, args = lambda f: jax.grad(f, (0, 1)), graph(NODES, EDGES, WIDTH)
    for function in (gradient(jgather.fuse(loss)), jgather.fuse(gradient(loss))):
        assert temporary_bytes(function, *args) < EDGES * WIDTH * 4 / 3


REPETITIONS = {
    "broadcast": lambda x, i: jnp.take_along_axis(x, jnp.broadcast_to(i[:, None], (EDGES, WIDTH)), 0),
    "tile": lambda x, i: jnp.take_along_axis(x, jnp.tile(i[:, None], (1, WIDTH)), 0),
    "channels first": lambda x, i: jnp.take_along_axis(x.T, jnp.repeat(i[None], WIDTH, 0), 1).T,
    "counted": lambda x, i: x[i[:, None], jnp.arange(WIDTH)],
    "ix_": lambda x, i: x[jnp.ix_(i, jnp.arange(WIDTH))],
}


@pytest.mark.parametrize("name", REPETITIONS)
def test_an_id_that_is_repeated_for_each_column_takes_a_row(name):
    def loss(x, w, senders, receivers):
        return jnp.sin(
            jax.ops.segment_sum(REPETITIONS[name](x, senders) * w[:, None], receivers, NODES)
        ).sum()

    x, w, senders, receivers = graph(NODES, EDGES, WIDTH)
    args = x, w / 10, senders % NODES, receivers
    for function in (jax.grad(jgather.fuse(loss)), jgather.fuse(jax.grad(loss))):
        assert temporary_bytes(function, *args) < EDGES * WIDTH * 4 / 3
    assert_same(function(*args), jax.jit(jax.grad(loss))(*args), 1e-4)


@pytest.mark.parametrize("expand", [jnp.broadcast_to, lambda x, shape: x.repeat(shape[1], 1)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (jnp.bfloat16, 2e-2)])
def test_a_table_that_is_expanded_for_each_point_is_never_copied(expand, dtype, tolerance):
    def loss(x, ids):
        copies = expand(x[:, None], (2, 300, 300, 16))
        read = lambda ids: jnp.take_along_axis(copies, jnp.broadcast_to(ids[..., None], (*ids.shape, 16)), 2)
        return jnp.sin(read(ids).sum(2) - read(ids[..., :1])[:, :, 0]).sum()

    rng = np.random.default_rng(0)
    x, ids = (rng.normal(size=(2, 300, 16)) / 8).astype(dtype), rng.integers(-300, 300, (2, 300, 8))
    expected = jax.jit(jax.grad(loss))(x.astype(np.float32), ids)
    for function in (jax.grad(jgather.fuse(loss)), jgather.fuse(jax.grad(loss))):
        assert temporary_bytes(function, x, ids) < 2 * 300 * 300 * 16 / 2
        assert_same(jax.jit(function)(x, ids).astype(np.float32), expected, tolerance)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("columns", [4, 8])  # Part of a row, and all of it.
def test_the_gradient_of_an_expanded_table_neither_stalls_nor_drifts(dtype, columns):
    def loss(table, ids):
        rows = jax.vmap(lambda table, i: table[i, :columns])(jnp.broadcast_to(table, (8192, 4, 8)), ids)
        return (rows * dtype(0.1)).astype(np.float32).sum()

    gradient = jgather.fuse(jax.grad(loss))(np.ones((4, 8), dtype), np.zeros(8192, np.int32))
    expected = np.zeros((4, 8))
    expected[0, :columns] = 8192 * float(dtype(0.1))
    np.testing.assert_allclose(np.float64(gradient), expected, 1e-5 if dtype == np.float32 else 0.04)


def test_columns_are_not_joined_for_xla_to_stride_through():
    def put(x, ids, values):
        return jnp.put_along_axis(x, jnp.broadcast_to(ids, values.shape), values, 1, inplace=False)

    x, ids, values = np.zeros((64, 4096), np.float32), np.arange(512), np.ones((64, 512), np.float32)
    assert fates(put, x, ids, values) == [None]
    along_rows = lambda x, ids, values: x.at[ids[:, None], jnp.arange(64)].set(values)
    assert fates(along_rows, x.T, ids, values.T)[0] == "whole rows"


def test_a_mapped_sum_with_shared_ids_takes_a_kernel():
    _, w, _, receivers = graph(NODES, EDGES)
    total = jax.vmap(lambda w: jax.ops.segment_sum(w, receivers, NODES))
    values = np.outer(np.arange(32, dtype=np.float32), w)
    assert kernels_in(jgather.fuse(total), values)
    assert_same(jgather.fuse(total)(values), total(values))


def test_a_walk_down_many_trees_stores_no_level():
    def predict(x, features, limits):
        node = jnp.zeros(len(x), int)
        for _ in range(4):
            node = 2 * node + 1 + (jnp.take_along_axis(x, features[node, None], 1)[:, 0] > limits[node])
        return node

    forest = lambda *args: jax.vmap(predict, (None, 0, 0))(*args).sum(0)
    rng = np.random.default_rng(0)
    args = rng.random((4000, 8), np.float32), rng.integers(8, size=(40, 15)), rng.random((40, 15), np.float32)
    assert temporary_bytes(jgather.fuse(forest), *args) < 4000 * 40 * 4
    assert_same(jgather.fuse(forest)(*args), jax.jit(forest)(*args), 0)


def test_a_matrix_is_assembled_without_a_pair_of_ids_for_each_term():
    def assemble(local, nodes):
        return jnp.zeros((1500, 1500)).at[nodes[:, :, None], nodes[:, None]].add(local)

    rng = np.random.default_rng(0)
    args = rng.random((20_000, 8, 8), np.float32), rng.integers(-2, 1502, (20_000, 8))
    assert temporary_bytes(jgather.fuse(assemble), *args) < 1.5 * args[0].nbytes
    assert_same(jgather.fuse(assemble)(*args), assemble(*args))


def test_the_derivative_of_weighted_lookups_saves_no_rows():
    def blend(x, w, senders, _):
        return sum(jnp.take(x, senders + n, axis=0, fill_value=0) * (w + n)[:, None] for n in range(4))

    gradient, args = lambda f: jax.grad(lambda *a: jnp.sin(f(*a)).sum(), (0, 1)), graph(NODES, 2000, WIDTH)
    assert_same(jax.jit(gradient(jgather.fuse(blend)))(*args), jax.jit(gradient(blend))(*args))
    _, pullback = jax.vjp(lambda x, w: jgather.fuse(blend)(x, w, *args[2:]), *args[:2])
    assert max(saved.size for saved in jax.tree.leaves(pullback)) < 2000 * WIDTH


def test_a_step_updates_its_donated_table_in_place():
    def step(table, ids, rate):
        loss = lambda table: sum(jnp.sin(table[bags].sum(1)).sum() for bags in ids)
        return table - rate * jax.grad(loss)(table)

    args = np.ones((20_000, 64), np.float32), list(np.arange(3 * 512).reshape(3, 64, 8)), 0.1
    assert_same(jgather.fuse(step)(*args), step(*args))
    assert fates(step, *args).count("edge sum onto an array") == 3
    assert temporary_bytes(jgather.fuse(step), *args, donate_argnums=0) < args[0].nbytes / 4


def test_tables_that_read_each_other_are_both_updated_in_place():
    def step(tables, ids, rate):
        loss = lambda tables: jnp.sin((tables[0][ids[0]] * tables[1][ids[1]]).sum(1)).sum()
        value, grads = jax.value_and_grad(loss)(tables)
        return jax.tree.map(lambda table, grad: table - rate * grad, tables, grads), value

    args = list(np.ones((2, 20_000, 64), np.float32)), np.arange(1024).reshape(2, 512), 0.1
    assert_same(jgather.fuse(step)(*args), step(*args))
    assert temporary_bytes(jgather.fuse(step), *args, donate_argnums=0) < args[0][0].nbytes / 3


@pytest.mark.parametrize("rate", [np.nan, np.inf])
def test_a_rate_that_is_not_finite_spoils_untouched_rows_too(rate, any_size):
    f = lambda x, rate: x - rate * jnp.zeros_like(x).at[jnp.array([0, 1])].add(1.0)
    assert fates(f, jnp.ones((4, 8)), rate) == ["edge sum onto an array"]
    assert not np.isfinite(jgather.fuse(f)(jnp.ones((4, 8)), rate)).any()


@pytest.mark.parametrize(("width", "fate"), [(4, "edge program"), (8, "edge sum")])
def test_a_nan_weight_shows_through_a_mask_or_a_fill(width, fate, any_size):
    x, ids, w = jnp.ones((3, width)), jnp.array([[0, 1], [1, 9], [1, 2]]), jnp.array([[1, np.nan]] * 3)
    mask = jnp.array([[True, False]] * 3)
    for f in (
        lambda x, w, mask: (x[ids] * w[..., None] * mask[..., None]).sum(1),
        lambda x, w, mask: (jnp.where(mask[..., None], x[ids], 0) * w[..., None]).sum(1),
        lambda x, w, mask: (x.at[ids].get(mode="fill", fill_value=0) * w[..., None]).sum(1),
    ):
        assert fates(f, x, w, mask) == [fate]
        assert np.isnan(jgather.fuse(f)(x, w, mask)).all()


@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint32", "uint8"])
def test_huge_indices_go_where_jax_sends_them(dtype, x64, any_size):
    ids = np.array([1, -1, 2**32 + 1, 1 - 2**32, 2**31, 255, 2**63 - 1]).astype(dtype)[:, None]
    read, write = lax.GatherDimensionNumbers((1,), (0,), (0,)), lax.ScatterDimensionNumbers((1,), (0,), (0,))

    def f(x, ids):
        rows = [lax.gather(x, ids, read, (1, 2), mode=mode, fill_value=7) for mode in modes]
        updates = jnp.arange(14.0).reshape(7, 2)
        return [y.sum(1) for y in rows], [
            lax.scatter_add(x, ids, updates, write, mode=mode) for mode in modes
        ]

    x, modes = np.arange(10.0).reshape(5, 2), ("clip", "fill", "promise_in_bounds")
    assert_same(jgather.fuse(f)(x, ids), jax.jit(f)(x, ids), 1e-14)
    assert None not in fates(f, x, ids)


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_cast_table_gets_the_exact_gradient(dtype):
    f = lambda table: table.astype(dtype)[np.zeros(2501, int)].astype(np.float32).ravel().cumsum()[-1]
    for function in (jax.grad(jgather.fuse(f)), jgather.fuse(jax.grad(f))):
        assert function(jnp.ones((5, 2)))[0].tolist() == [2501, 2501]
    assert [fates(f, jnp.ones((rows, 2))) for rows in (5, 5000)] == [[None], ["gather, then the cast"]]


def test_an_extreme_that_is_compared_with_its_terms_keeps_its_bits(any_size):
    def winners(x, w, senders, receivers):
        messages = x[senders] * w[:, None] / 3 * w[:, None]
        return messages == jax.ops.segment_max(messages, receivers, len(x))[receivers]

    assert_same(jgather.fuse(winners)(*graph()), jax.jit(winners)(*graph()))


@pytest.mark.parametrize("saved", ["reduce_max", "scatter-max"])
def test_a_saved_extreme_equals_the_terms_that_a_checkpoint_makes_again(saved, any_size):
    def loss(x, w, i, j):
        terms = x[i] * w[:, None] * w[::-1, None] / 3
        if saved == "reduce_max":
            return jnp.sin(terms.reshape(8, 5, -1).max(1)).sum()
        return jnp.sin(jnp.full_like(x, -9).at[j].max(terms)).sum()

    gradient = jax.grad(jax.checkpoint(loss, policy=lambda primitive, *_, **__: primitive.name == saved))
    assert_same(jgather.fuse(gradient)(*graph()), jax.jit(gradient)(*graph()))


def test_differences_are_taken_before_they_are_summed(any_size):
    x, ids = np.array([[1e8] * 2, [1e8 + 8] * 2], np.float32), np.ones((1, 50), int)
    assert jgather.fuse(lambda x: (x[ids] - x[ids - 1]).sum(1))(x).tolist() == [[400, 400]]


def test_a_nan_row_shows_through_a_mask_that_multiplies_a_dot(any_size):
    def scores(x, w, i, j):
        return (x[i] * x[j] * (w > 0).astype(x.dtype)[:, None]).sum(-1)

    x, *rest = graph()
    assert set(fates(scores, x, *rest)) == {"edge dot"}
    assert np.isnan(jgather.fuse(scores)(x * np.nan, *rest)).all()


def test_the_square_of_a_gradient_that_cancels_is_not_multiplied_out(any_size):
    def lengths(x, i, j):
        energy = lambda e: ((jax.ops.segment_sum(e, i, len(x)) - jax.ops.segment_sum(e, j, len(x))) * x).sum()
        forces = jax.grad(energy)(jnp.ones((len(i), x.shape[1])))
        return jnp.sqrt(jnp.einsum("ed,ed->e", forces, forces))

    x, _, i, j = graph()
    x, i, j = 1000 + x / 100, i % len(x), j % len(x)
    assert_same(jgather.fuse(lengths)(x, i, j), np.linalg.norm(x[i] - x[j], axis=1))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_the_extreme_of_a_cast_table_is_one_of_its_rounded_rows(dtype, any_size):
    x, _, ids, _ = graph()
    ids = ids.reshape(8, 5) % len(x)
    peaks = jgather.fuse(lambda x, ids: x.astype(dtype)[ids].astype(np.float32).max(1))(x, ids)
    np.testing.assert_array_equal(peaks, x.astype(dtype).astype(np.float32)[ids].max(1))
    assert fates(lambda x, ids: x.astype(dtype)[ids].max(1), x, ids) == ["edge max"]


def test_each_consumer_that_can_be_is_fused():
    def f(x, w, senders, receivers):
        rows = x[senders]
        return jax.ops.segment_sum(rows, receivers, len(x)), rows @ x[0], jnp.tanh(rows)

    args = graph(NODES, EDGES, WIDTH)
    assert fates(f, *args) == ["a product on the table's rows", "edge sum", None, None, "edge sum"]
    largest = jgather.explain(f, *args).stored[0]
    assert (largest.bytes, largest.reason) == (EDGES * WIDTH * 4, "the rest of the program needs it")


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x, i: x[i, :3].sum(0), "does not take whole rows"),
        (lambda x, i: x.at[i].set(1), "it overwrites rows"),
        (lambda x, i: x.astype(int)[i].sum(0), "int32 data"),
        (lambda x, i: x[i[:0]].sum(0) + x.astype(complex)[i].sum(0).real, "complex64 data"),
    ],
)
def test_explain_says_why_something_is_left(f, reason):
    x, _, ids, _ = graph()
    assert re.search(f"left alone: .*{reason}", str(jgather.explain(f, x, ids)))
    assert_same(jgather.fuse(f)(x, ids), jax.jit(f)(x, ids))


def test_explain_names_the_operation_that_splits_a_formula():
    def f(x, i, j):
        return jax.ops.segment_sum(lax.lgamma(x[i] * x[j]) * x[i], j, len(x))

    x, _, i, j = graph(20_000, 1_000_000, 3)
    assert "no instruction for lgamma" in str(jgather.explain(f, x, i, j))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("method", ["add", "max", "min"])
def test_formulas_on_integers_span_their_type(dtype, method, any_size):
    def f(table, i, j):
        mixed = table[i] * 1103515245 ^ table[j]
        return getattr(table.at[j], method)(mixed), getattr(jnp, {"add": "sum"}.get(method, method))(mixed, 0)

    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    table, (i, j) = rng.integers(limits.min, limits.max, (90, 3), dtype), rng.integers(80, size=(2, 300))
    mixed, expected = table[i] * table.dtype.type(1103515245) ^ table[j], table.copy()
    ufunc = {"add": np.add, "max": np.maximum, "min": np.minimum}[method]
    ufunc.at(expected, j, mixed)
    with jax.enable_x64(table.itemsize == 8):
        args = jnp.asarray(table), i.astype(np.int32), j.astype(np.int32)
        assert set(fates(f, *args)) == {"edge program"}
        rows, totals = jgather.fuse(f)(*args)
    np.testing.assert_array_equal(rows, expected)
    np.testing.assert_array_equal(totals, ufunc.reduce(mixed, dtype=dtype))


def test_explain_names_the_line_and_the_back_end():
    def f(x, ids):
        first = jnp.take(x, ids, axis=0).sum(1)
        return first, jnp.take(x, ids + 1, axis=0).max(1), x[ids[:2]].sum(1)

    x, line = jax.ShapeDtypeStruct((99, 64), np.float32), inspect.getsourcelines(f)[1]
    entries = jgather.explain(f, x, ids=np.zeros((100, 8), int)).entries
    assert [re.search(r"test_gains.py:(\d+)", e.source)[1] for e in entries] == [
        str(line + n) for n in (1, 2, 2)
    ]
    assert [(e.became, e.backend, e.reason) for e in entries] == [
        ("edge sum", "native", ""),
        ("edge max", "native", ""),
        (None, "xla", "it is too small to gain"),
    ]
    assert str(jgather.explain(jnp.sin, 1.0)) == "The function has no gather or scatter."


def test_a_small_call_is_lowered_as_it_was_written():
    assert not kernels_in(jgather.fuse(propagate), *graph())


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_on_an_accelerator_only_exactness_changes(platform):
    def operations(f, dtype):
        args = graph(NODES, EDGES, WIDTH, dtype)
        text = jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)).as_text()
        return sorted(re.findall(r"stablehlo\.(?!constant|broadcast|return)\w+", text)), text

    step = lambda x, *rest: x - 0.1 * jax.grad(lambda x: jnp.sin(propagate(x, *rest)).sum())(x)
    assert operations(jgather.fuse(step), np.float32)[0] == operations(step, np.float32)[0]
    wide_table = f"tensor<{EDGES}x{WIDTH}xf32>) -> tensor<{NODES}x{WIDTH}xf32>"
    assert wide_table in operations(jgather.fuse(step), jnp.bfloat16)[1]
    assert wide_table not in operations(step, jnp.bfloat16)[1]


@pytest.mark.optimized
def test_a_sum_beside_the_kernels_writes_out_no_broadcast():
    def f(x, a, b, ids):
        rows = x[ids].sum(1)
        return (rows * a).sum(-1), (rows * b).sum(-1), rows[::-1] * a + rows[:, ::-1] * b, rows

    args = jnp.ones((50, 4, 16)), jnp.ones((4, 16)), jnp.ones((4, 16)), np.zeros((2000, 8), np.int32)
    assert temporary_bytes(jgather.fuse(f), *args) < 2000 * 64
    assert_same(jgather.fuse(f)(*args), f(*args))


@pytest.mark.optimized
def test_a_table_of_single_numbers_is_not_copied_for_an_edge_program():
    def f(first, second, places):
        volumes = (first @ second.T).reshape(-1, 40, 40)
        return jax.vmap(lambda v, p: jax.scipy.ndimage.map_coordinates(v, tuple(p), 1))(volumes, places)

    rng = np.random.default_rng(0)
    args = *rng.random((2, 1600, 8), np.float32), 39 * rng.random((1600, 2, 9, 9), np.float32)
    assert set(fates(f, *args)) == {"edge program"}
    assert temporary_bytes(jgather.fuse(f), *args) < 1.2 * 4 * 1600**2
    assert_same(jgather.fuse(f)(*args), f(*args))


@pytest.mark.optimized
def test_attention_with_a_looked_up_bias_is_left_to_xla():
    def f(queries, keys, values, biases, ids):
        return jax.nn.softmax(queries @ keys.mT + biases[ids].transpose(2, 0, 1)) @ values

    args = *[jnp.ones((8, 8, 256, 64))] * 3, jnp.ones((32, 8)), np.zeros((256, 256), np.int32)
    assert temporary_bytes(jgather.fuse(f), *args) <= temporary_bytes(f, *args)


@pytest.mark.optimized
def test_dense_work_that_no_rule_takes_is_not_done_twice():
    def splats(centres, shapes, colours, pixels, ids):
        offsets = pixels[:, :, None] - centres[ids][:, None]
        distances = jnp.einsum("tpgi,tgij,tpgj->tpg", offsets, shapes[ids] @ shapes[ids].mT, offsets)
        cover = jax.nn.sigmoid(colours[ids, 0])[:, None] * jnp.exp(-distances)
        return jnp.sin((cover * jnp.cumprod(1 - cover / 2, -1)) @ colours[ids]).sum()

    step = jax.grad(splats, (0, 1, 2, 3))
    args = *map(jnp.ones, [(5000, 2), (5000, 2, 2), (5000, 3), (256, 256, 2)]), np.zeros((256, 64), np.int32)
    assert temporary_bytes(jgather.fuse(step), *args) <= temporary_bytes(step, *args)
