"""A call chooses its back end from its own shapes and options, so that no program around it can lose much."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jgather
from jgather._backends.cpu import calling
from tests.lowering import compiled, kernels_in, temporary_bytes

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture
def called(monkeypatch):
    """The kernels that have been lowered, eagerly too."""
    handlers, call = [], calling.call
    monkeypatch.setattr(calling, "call", lambda name, *rest: handlers.append(name) or call(name, *rest))
    return handlers


@pytest.mark.parametrize(
    ("lookups", "width", "uses_kernel"), [(1, 768, False), (32, 64, True), (2000, 4, False), (2000, 32, True)]
)
def test_a_kernel_copies_rows_only_in_an_eager_call(lookups, width, uses_kernel, called):
    table, ids = np.arange(51 * width, dtype="float32").reshape(51, width), np.arange(lookups) % 120 - 60
    is_good = (ids >= -51) & (ids < 51)
    rows = jgather.gather(table, ids, mode="fill", fill_value=7)
    assert_array_equal(rows, np.where(is_good[:, None], table[ids % 51], 7))
    assert bool(called) == uses_kernel
    assert not kernels_in(lambda x, i: jgather.gather(x, i, mode="fill", fill_value=7), table, ids)


@pytest.mark.parametrize(("lookups", "threads"), [(20_000, 1), (200_000, None)])
def test_a_brief_gradient_stays_on_the_core_that_made_its_values(lookups, threads, monkeypatch):
    asked, call = [], calling.call
    monkeypatch.setattr(
        calling, "call", lambda *args: asked.append(args[1].get("max_threads")) or call(*args)
    )
    table, ids = np.ones((97, 8), np.float32), np.arange(lookups) % 97
    gradient = jax.jit(jax.grad(lambda x, ids: (jgather.gather(x, ids) ** 2).sum() / 2))(table, ids)
    assert_array_equal(gradient, np.bincount(ids)[:, None] * table)
    assert asked == [threads]


def test_a_small_bag_takes_the_kernel_only_in_an_eager_call(called):
    table, ids = jnp.ones((51, 64)), np.zeros((4, 8), int)
    assert not kernels_in(jgather.gather_reduce, table, ids)
    assert_array_equal(jgather.gather_reduce(table, ids), np.full((4, 64), 8))
    assert called


def test_a_call_in_a_loop_does_not_depend_on_one_that_was_lowered_before():
    table, ids = jax.ShapeDtypeStruct((100_000, 32), "bfloat16"), np.zeros((5, 8), np.int32)
    read = lambda x, i: jnp.tanh(jgather.gather(x, i))
    loop = lambda x, i: jax.lax.map(lambda part: read(x, part), i)
    assert temporary_bytes(lambda x, i: (read(x, i[0]), loop(x, i)), table, ids) < 100_000


def squares(table, ids):
    return (jgather.gather(table, ids) ** 2).sum()


LOSSES = {
    "alone": squares,
    "shared": lambda table, ids: sum(squares(table, part) for part in ids),
    "scan": lambda table, ids: jax.lax.map(lambda part: squares(table, part), ids).sum(),
}


@pytest.mark.parametrize("lookups", [500, 6000])
@pytest.mark.parametrize("name", LOSSES)
def test_a_kernel_writes_a_gradient_only_if_the_lookups_repay_it(name, lookups):
    table, ids = jnp.ones((3000, 64)), np.arange(3 * lookups).reshape(3, -1) % 500
    gradient = jax.grad(LOSSES[name])
    assert bool(kernels_in(gradient, table, ids)) == (lookups == 6000)
    assert_array_equal(jax.jit(gradient)(table, ids)[499:501, 0], [6 * lookups / 500, 0])


@pytest.mark.parametrize(
    ("dtype", "reduce"), [("float32", "sum"), ("float32", "mean"), ("bfloat16", "sum"), ("float32", "max")]
)
def test_many_updates_overwrite_a_donated_table(dtype, reduce):
    table, updates = (jax.ShapeDtypeStruct((rows, 64), dtype) for rows in (50_000, 25_000))
    write = lambda x, i, u: jgather.scatter(x, i, u, reduce=reduce)
    operands = table, np.zeros(25_000, int), updates
    assert kernels_in(write, *operands)
    assert temporary_bytes(write, *operands, donate_argnums=0) < 1_000_000


def test_the_gradients_of_a_product_spare_both_donated_tables():
    def step(tables, i, j):
        gradients = jax.grad(lambda a, b: jnp.tanh(jgather.gather_dot(a, i, b, j)).sum(), (0, 1))(*tables)
        return [table - gradient / 8 for table, gradient in zip(tables, gradients, strict=True)]

    tables, ids = [jnp.full((5000, 32), x / 32) for x in (1, 2)], np.arange(5000, dtype=np.int32)
    program = compiled(step, tables, ids, ids[::-1], donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < 2.5 * tables[0].nbytes
    assert "f32[5000,32]{1,0} copy(" not in program.as_text()
    slope = (1 - np.tanh(1 / 16) ** 2) / 8
    assert_allclose(program(tables, ids, ids[::-1])[0], np.full((5000, 32), (1 - 2 * slope) / 32), rtol=1e-5)


@pytest.mark.parametrize("mesh", [None, "explicit", "manual"])
def test_the_order_of_gradients_changes_no_derivative(mesh):
    ids, tables = np.arange(2100), (jnp.full((2100, 32), 1.0), jnp.full((2100, 32), 2.0))
    gradients = jax.grad(lambda tables: jgather.gather_dot(tables[0], ids, tables[1], ids).sum())
    program = lambda x: (*jax.jvp(gradients, (x,), (x,))[1], *jax.vjp(gradients, x)[1](x)[0])
    if mesh:
        one = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))
        tables = jax.device_put(tables, jax.NamedSharding(one, jax.P("x")))
    if mesh == "manual":
        program = jax.shard_map(program, mesh=one, out_specs=jax.P("x"))
    assert [np.unique(x).tolist() for x in jax.jit(program)(tables)] == [[2], [1], [2], [1]]


@pytest.mark.parametrize("edges", [12, 600])
def test_few_edges_in_a_loop_add_to_their_gradient_in_place(edges):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(20_000, 16)).astype("float32")
    ids, weights = rng.integers(-40, 40, (2, edges), np.int32), rng.normal(size=edges).astype("float32")
    offsets = np.arange(0, edges, 5)

    def loss(x, backend):
        def of_part(i):
            bags = partial(jgather.gather_reduce, x, backend=backend)
            parts = bags(i.reshape(-1, 4)), bags(i, offsets=offsets, weights=weights, reduce="max")
            return sum((part**2).sum() for part in parts)

        return jax.lax.map(of_part, jnp.asarray(ids)).sum()

    program = compiled(jax.grad(partial(loss, backend="auto")), table)
    assert program.memory_analysis().temp_size_in_bytes < table.nbytes / 2
    assert_allclose(program(table), jax.jit(jax.grad(partial(loss, backend="xla")))(table), atol=1e-3)


def test_a_differentiated_loop_of_segment_sums_adds_no_table_of_zeros():
    def loss(data, ids):
        add = lambda totals, part: (totals + jgather.segment_sum(data, part, len(totals)), None)
        return (jax.lax.scan(add, jnp.zeros((4000, 32)), ids)[0] ** 2).sum()

    operands = np.ones((50, 32), "float32"), np.zeros((3, 50), np.int32)
    program = compiled(jax.grad(loss), *operands)
    assert "f32[4000,32]{1,0} add(" not in program.as_text()
    assert_array_equal(program(*operands), np.full((50, 32), 900))


def test_a_bad_id_shows_in_its_segment_among_many_empty_ones():
    table, ids, segments = jnp.ones((5, 16)), np.arange(600) % 5, np.arange(600) // 2 * 50
    ids[3] = 5
    add = lambda x, i: jgather.gather_reduce(x, i, segment_ids=segments, num_segments=15_000)
    assert_array_equal(jax.jit(add)(table, ids)[[0, 1, 50, 100], :], np.outer([2, 0, np.nan, 2], np.ones(16)))
