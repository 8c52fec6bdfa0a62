"""Programs on which `fuse` could be slower, larger or less right than plain JAX, and must not be."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jgather
from benchmarks.cliffs import fused
from jgather._fuse import lowering
from jgather._jaxpr import walking
from tests.fuse.comparing import assert_same, fates, graph, propagate
from tests.lowering import temporary_bytes

pytestmark = pytest.mark.usefixtures("on_cpu")

TABLE, IDS = jax.ShapeDtypeStruct((500_000, 32), np.float32), jax.ShapeDtypeStruct((2048,), np.int32)


def factorise(tables, i):
    users, items = tables
    errors = (users[i] * items[i[::-1]]).sum(1, keepdims=True) - 1
    return users.at[i].add(-errors * items[i[::-1]]), items.at[i[::-1]].add(-errors * users[i])


def decay(x, i):
    return x.at[i].add(-0.1 * x[i])


def looped(step):
    return lambda x, i: lax.fori_loop(0, 3, lambda n, x: step(x, i + n), x)


@pytest.mark.parametrize(
    "derive",
    [lambda x: x * 2, lambda x: x.astype(np.int8) * x[:, :1], lambda x: jnp.pad(x, ((1, 0), (0, 0)))],
)
def test_a_derived_table_is_not_computed_for_a_few_rows(derive):
    f = lambda x, i: derive(x)[i.reshape(-1, 8)].sum(1)
    assert temporary_bytes(jgather.fuse(f), TABLE, IDS) <= temporary_bytes(f, TABLE, IDS) < 2**20


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize(("step", "state"), [(decay, TABLE), (factorise, (TABLE, TABLE))])
def test_a_donated_table_that_is_read_and_written_is_not_copied(step, state, loops):
    step = looped(step) if loops else step
    ours, plain = (temporary_bytes(f, state, IDS, donate_argnums=0) for f in (jgather.fuse(step), step))
    assert ours <= plain


def test_an_outer_product_needs_no_more_memory():
    def loss(x, e, senders, receivers):
        return (jax.ops.segment_sum(jnp.einsum("ec,ek->eck", x[senders], e), receivers, len(x)) ** 2).sum()

    x, _, *ids = graph(500, 20_000, 32)
    args, gradient = (x, np.ones((20_000, 8), np.float32), *ids), jax.grad(loss, (0, 1))
    assert temporary_bytes(jgather.fuse(gradient), *args) < temporary_bytes(gradient, *args) / 2


def test_a_difference_does_not_move_to_the_table_at_the_cost_of_memory():
    def f(x, _, senders, receivers):
        return jnp.tanh((x[senders] - x[receivers]) @ x[:128]).reshape(-1, 2, 128).sum(1)

    args = graph(2000, 16_000, 128)
    assert temporary_bytes(jgather.fuse(f), *args) <= temporary_bytes(f, *args)


def test_a_kernel_does_not_read_rows_again_that_are_stored_anyway():
    def pooled(x, weights, senders, _, keeps_rows):
        rows = x[senders]
        sums = (rows * weights[:, None]).reshape(-1, 8, 32).sum(1)
        return sums, jnp.sort(rows) if keeps_rows else None

    args = graph(13_000, 10_080, 32)
    kernels = lambda keeps_rows: jgather.explain(functools.partial(pooled, keeps_rows=keeps_rows), *args)
    assert "edge sum, on native" in str(kernels(False))
    assert "the rest of the program needs the rows" in str(kernels(True))


def test_a_product_does_not_move_from_joined_rows_that_a_gradient_stores_anyway():
    recipe = fused.Recipe(
        0,
        6421,
        32,
        13_120,
        8,
        "float32",
        False,
        "parameter",
        ("pair layer", "mask"),
        "stored",
        "gradient",
        True,
        False,
    )
    args = *fused.arguments(recipe), np.float32(0.5)
    ours, plain = (
        temporary_bytes(fused.program(recipe, wrap), *args) for wrap in (jgather.fuse, lambda f: f)
    )
    assert ours <= 1.01 * plain


def test_the_norm_of_widened_rows_that_are_read_anyway_is_left_to_xla():
    def f(x, _, senders, receivers):
        rows = x.astype(jnp.bfloat16)[senders]
        return jnp.sort(rows / (rows**2).sum(1, keepdims=True))

    assert "-> edge dot" not in str(jgather.explain(f, *graph(186, 23_000, 64)))


def test_a_small_program_keeps_its_costly_values_for_the_gradient():
    loss = lambda x, _, senders, __: (x[senders] * lax.rsqrt(1 + x[senders] ** 2)).sum() ** 2
    text = jax.jit(jax.value_and_grad(jgather.fuse(loss))).lower(*graph(3000, 5000, 1)).as_text()
    assert text.count("stablehlo.rsqrt") == 1


def test_a_padded_grid_that_xla_would_write_anyway_does_not_stop_an_edge_program():
    def moved(grid, points):
        grid, cells = jnp.pad(grid, ((0, 1), (0, 1), (0, 0)), mode="wrap"), jnp.floor(points)
        (i, j), (u, v) = cells.astype(np.int32).T, (points - cells).T
        corners = [(a, b, (u if a else 1 - u) * (v if b else 1 - v)) for a in (0, 1) for b in (0, 1)]
        return points + sum(grid[i + a, j + b] * weight[:, None] for a, b, weight in corners)

    args = np.ones((256, 256, 2), np.float32), np.ones((200_000, 2), np.float32)
    assert "edge program, on native" in str(jgather.explain(moved, *args))
    assert temporary_bytes(jgather.fuse(moved), *args) <= 1.05 * temporary_bytes(moved, *args)


def test_the_norm_of_rows_that_are_read_anyway_is_left_to_xla():
    def f(x, _, senders, receivers):
        rows = x[senders]
        return jnp.sort(rows / (rows**2).sum(1, keepdims=True))

    assert "edge dot" not in fates(f, *graph(2000, 20_000, 16))


def test_the_gradient_of_a_maximum_stores_no_rows():
    loss = lambda x, _, senders, receivers: jnp.tanh(jax.ops.segment_max(x[senders], receivers, len(x))).sum()
    args = graph(2000, 200_000, 64)
    for gradient in (jgather.fuse(jax.grad(loss)), jax.grad(jgather.fuse(loss))):
        assert temporary_bytes(gradient, *args) < 200_000 * 64 * 4 / 6
    assert_same(gradient(*args), jax.jit(jax.grad(loss))(*args))


@pytest.mark.optimized
@pytest.mark.parametrize("row", [(), (2,), (12,)])
def test_many_small_terms_of_a_narrow_row_are_summed_before_they_update_it(row):
    step = lambda p, i: p - 1e-8 * jax.grad(lambda p: jnp.exp(p[i] - 1).sum())(p)
    p, ids = np.ones((4_000_000 // max((1, *row)), *row), np.float32), np.arange(20_000) % 200
    assert any("onto an array" in str(fate) for fate in fates(step, p, ids))
    np.testing.assert_allclose(jgather.fuse(step)(p, ids)[:200], 1 - 1e-6, rtol=1e-7)


@pytest.mark.optimized
def test_a_more_exact_float16_sum_does_not_overflow_a_finite_result():
    import jraph

    ids, sums = np.zeros(80_000, np.int32), lambda x, ids: jax.ops.segment_sum(x, ids, 1)
    ones = np.ones((80_000, 1), np.float16)
    mean = jgather.fuse(lambda x, ids: jraph.segment_mean(x, ids, 1))
    assert [mean(ones * value, ids).item() for value in (1, 0.125)] == [1, 0.125]
    # The exact sum where it fits, and otherwise JAX's own, which may have stalled or overflowed.
    assert [jgather.fuse(sums)(ones * value, ids).item() for value in (0.5, 1, 99)] == [40_000, 2048, np.inf]


def test_float16_sums_that_overflow_fall_back_together(any_size):
    def sums(x, w, ids):
        terms = [x[ids], jnp.tanh(9 * x[ids]) * 2, x[ids] @ w, jnp.ones((len(ids), 1), x.dtype)]
        return [jax.ops.segment_sum(own, ids, 1) for own in terms]

    args = jnp.ones((2, 8), np.float16), jnp.eye(8, dtype=np.float16), np.zeros(40_000, np.int32)
    assert [x[0, 0] for x in jgather.fuse(sums)(*args)] == [2048, 4096, 2048, 2048]
    assert [x[0, 0] for x in jgather.fuse(sums)(*args[:2], args[2][:4000])] == [4000, 8000, 4000, 4000]


@pytest.mark.parametrize(("dtype", "scale"), [(jnp.bfloat16, 300), (np.float16, 0.003)])
def test_all_who_use_a_half_precision_value_see_the_same_number(dtype, scale, any_size):
    def f(x, senders, receivers):
        terms, is_real = x[senders] * x[receivers], senders != receivers
        peaks = jax.ops.segment_max(jnp.where(is_real, terms, -jnp.inf), receivers, len(x))[receivers]
        return [(is_real & test(terms, peaks)).sum() for test in (jnp.less, jnp.equal, jnp.greater)]

    rng = np.random.default_rng(0)
    args = jnp.asarray(rng.normal(size=20) * scale, dtype), *rng.integers(0, 20, (2, 300))
    assert "edge program" in fates(f, *args)
    assert jgather.fuse(f)(*args) == f(*args)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lambda f: jax.vmap(f, (None, 0))])
def test_checkify_sees_a_bad_index(transform, any_size):
    f, x = lambda x, ids: x[ids].sum(-2), jnp.ones((5, 8))
    for ids, is_bad in (([[0, 4]], False), ([[0, 7]], True)):
        ours, plain = (
            checkify.checkify(transform(g), errors=checkify.index_checks)(x, jnp.array(ids))[0].get()
            for g in (jgather.fuse(f), f)
        )
        assert ours == plain
        assert (ours is not None) == is_bad


def test_results_that_need_no_tangent_stay_known():
    def f(x, t):
        values, tangents = jgather.fuse(lambda x, t: (x[jnp.array([1, 0])], t[jnp.array([1, 1])]))(x, t)
        return values * tangents

    x = jnp.array([2.0, 3.0])
    assert jax.linear_transpose(lambda t: f(x, t), x)(jnp.ones(2))[0].tolist() == [0, 5]
    both = jgather.fuse(lambda x, y: (x[jnp.array([0])], y[jnp.array([1])]))
    assert jax.vmap(both, (0, None), (0, None))(jnp.stack([x, x]), x)[1].tolist() == [3]


def test_rows_are_looked_up_again_after_a_barrier():
    def loss(x, w, senders, receivers):
        return jnp.sort(propagate(x, w, senders, receivers), axis=0)[::2].sum() ** 2

    args = graph(200, 20_000, 64)
    gradient = jgather.fuse(jax.grad(loss, (0, 1)))
    assert temporary_bytes(gradient, *args) < 20_000 * 64 * 4 / 3
    assert_same(gradient(*args), jax.jit(jax.grad(loss, (0, 1)))(*args))


def test_explain_leads_with_what_is_stored_in_the_users_own_lines():
    import jraph

    x, _, senders, receivers = graph(200, 20_000, 64)
    sizes = {"n_node": np.array([200]), "n_edge": np.array([20_000])}

    def f(x, senders, receivers):
        layer = jraph.GraphNetwork(lambda _, sent, *rest: jnp.sort(sent), None)
        return layer(jraph.GraphsTuple(x, None, receivers, senders, None, **sizes)).edges.sum()

    report, line = jgather.explain(f, x, senders, receivers), inspect.getsourcelines(f)[1] + 2
    assert report.stored[0].bytes == 20_000 * 64 * 4
    assert f"test_promises.py:{line} (f), through jraph/" in report.stored[0].source
    assert str(report).startswith("Still stored:\n  5,120,000 bytes, float32[20000,64]")


@pytest.mark.parametrize(("memory", "error"), [(0, ValueError), (np.inf, ValueError), ("1GB", TypeError)])
def test_a_bad_bound_on_memory_is_refused(memory, error):
    with pytest.raises(error, match="fuse: memory must be"):
        jgather.fuse(propagate, memory=memory)


@pytest.mark.parametrize("width", [32, 64])  # An edge program could hold the narrower one, but gains no time.
def test_a_bound_on_memory_holds_in_explain_too(width):
    f = lambda x, _, senders, receivers: jnp.tanh(jnp.tanh(x[senders] * x[receivers]) @ x[:width]).sum()
    args = graph(200, 20_000, width)
    assert set(fates(jgather.fuse(jax.grad(f), memory=2**20), *args)) == {"tiles"}
    assert temporary_bytes(jgather.fuse(jax.grad(f), memory=2**20), *args) < 2**21


@pytest.mark.filterwarnings("default")
def test_a_fault_in_a_rule_leaves_the_program_as_it_is(monkeypatch):
    monkeypatch.setattr(lowering, "RULES", (*lowering.RULES, lambda graph, setting: 1 / 0))
    args = graph(200, 20_000, 64)
    with pytest.warns(RuntimeWarning, match="a rewrite failed.*ZeroDivisionError"):
        assert_same(jgather.fuse(propagate)(*args), propagate(*args))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.parametrize("by_segment", [False, True])
def test_every_half_precision_maximum_finds_its_winners(dtype, by_segment, any_size):
    x, w, senders, _ = graph(edges=40, width=3, dtype=dtype)

    def loss(shift):
        terms = jnp.asarray(x)[senders] * w[:, None] * w[::-1, None] + shift
        peaks = (
            jax.ops.segment_max(terms, np.arange(40) % 5, 5) if by_segment else terms.reshape(5, 8, 3).max(1)
        )
        return peaks.astype(np.float32).sum()

    shift = np.zeros((40, 3), dtype)
    for gradient in (jgather.fuse(jax.grad(loss)), jax.grad(jgather.fuse(loss))):
        assert np.asarray(gradient(shift), np.float32).sum() == pytest.approx(15, abs=0.1)


LARGEST = {
    "sort": lambda x: jnp.sort(x)[:, -1:],
    "top_k": lambda x: lax.top_k(x, 1)[0],
    "loop": lambda x: lax.map(jnp.max, x)[:, None],
    "checkpoint": jax.checkpoint(lambda x: x.max(1, keepdims=True)),
    "pooling": lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 16), (1, 16), "VALID"),
}


@pytest.mark.optimized
@pytest.mark.parametrize("name", LARGEST)
def test_a_value_equals_the_copy_that_a_sort_or_a_loop_hands_on(name):
    def farthest(x, neighbours):
        offsets = x[neighbours] - x[:, None]
        distances = jnp.sqrt((offsets * offsets).sum(-1) + 1e-6)
        is_far = ~(distances < LARGEST[name](distances))
        return (is_far[..., None] * offsets * jnp.exp(-distances / 8)[..., None]).sum(1)

    rng = np.random.default_rng(0)
    args = rng.standard_normal((4000, 8), np.float32), rng.integers(0, 4000, (4000, 16), np.int32)
    assert jgather.fuse(farthest)(*args).any(1).all()


@pytest.mark.parametrize("loses", [jnp.less, lambda term, peak: term - peak < 0])
@pytest.mark.parametrize("barrier", [lambda x: x, lax.optimization_barrier])
def test_a_tie_holds_however_each_region_rounds(loses, barrier, monkeypatch):
    errors = iter(np.arange(0, -1e-4, -4e-6, dtype=np.float32))

    def evaluate(jaxpr, *operands):
        error = next(errors)
        step = lambda eqn, xs: [
            x + error if "dot" in eqn.primitive.name else x for x in walking.bind(eqn, xs)
        ]
        return walking.evaluate(jaxpr, *operands, step=step)

    def loss(x):
        terms = (x[senders] * x[receivers]) @ w
        masked = jnp.where(barrier(x[senders]) > -2, lax.stop_gradient(terms), -9)
        peaks = jax.ops.segment_max(masked, receivers, 60)
        return (jnp.where(loses(terms, peaks[receivers]), 0, terms**2) * barrier(peaks)[senders]).sum()

    monkeypatch.setattr(lowering, "RULES", ())
    monkeypatch.setattr(lowering, "evaluate", evaluate)
    x, w = np.split(np.random.default_rng(0).standard_normal((76, 16), np.float32), [60])
    senders, receivers = np.arange(480) * 7 % 60, np.arange(480) // 8
    assert_same(jax.jit(jax.grad(jgather.fuse(loss)))(x), jax.jit(jax.grad(loss))(x), 1e-4)


@pytest.mark.optimized
def test_a_maximum_finds_its_winners_where_tiles_overlap():
    def loss(factors, x, first, second, ids):
        scores = jnp.tanh((x[ids] * factors) @ first) @ second
        return jax.ops.segment_max(scores, np.arange(len(ids)) // 2, len(ids) // 2 + 1).sum()

    rng, shapes = np.random.default_rng(0), [(50_021, 64), (1000, 64), (64, 128), (128, 1)]
    args = *(rng.standard_normal(shape, np.float32) / 4 for shape in shapes), rng.integers(0, 1000, 50_021)
    assert "tiles" in fates(jax.grad(loss), *args)
    assert jgather.fuse(jax.grad(loss))(*args).any(1).sum() == 25_011


@pytest.mark.optimized
@pytest.mark.parametrize("width", [3, 40])
def test_a_state_that_moves_on_by_a_step_is_written_in_place(width, any_size):
    def step(state, field):
        x, v = state
        v = v + field[(x[:, 0] * 7).astype(int) % 9] * v[:, ::-1]
        return x + 0.1 * v, v

    rng = np.random.default_rng(0)
    x, v, field = (jnp.asarray(rng.random((rows, width), np.float32)) for rows in (50_001, 50_001, 9))
    for state in ((x, v), (x, x)):
        for f in (step, lambda state, field: step((state[0], state[0]), field)):
            assert_same(jgather.fuse(f)(state, field), f(state, field))
    if width < 16:  # Of a wider row, some columns are written before others are read.
        assert temporary_bytes(jgather.fuse(step), (x, v), field, donate_argnums=0) < x.nbytes / 2


@pytest.mark.parametrize("spell", [lambda mask: mask, lambda mask: lax.stop_gradient(mask * 1.0)])
def test_a_product_with_booleans_hides_a_nan_from_a_sum_of_products(spell, any_size):
    def f(rows, head, mask, ids):
        return jax.ops.segment_sum((rows @ head + 1) * spell(mask[:, None]), ids, 10)

    rows, w, ids, _ = graph(nodes=40)
    rows[w < 0] = np.nan
    args = rows, np.ones((8, 1), np.float32), w >= 0, ids
    wanted = jax.jit(f)(*args)
    assert np.isfinite(wanted).all()
    assert_same(jgather.fuse(f)(*args), wanted)


def test_a_product_with_booleans_hides_an_infinite_gradient_outside_fuse(any_size):
    def f(x, w, senders, receivers):
        return jnp.sqrt((1 + (x[senders] - x[receivers]) ** 2).sum(1) * (w > 0)).sum()

    wanted = jax.jit(jax.grad(f))(*graph())
    assert np.isfinite(wanted).all()
    assert_same(jax.jit(jax.grad(jgather.fuse(f)))(*graph()), wanted)
