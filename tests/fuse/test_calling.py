"""`fuse` as a wrapper: arguments, results, the cache, effects, and what it does not know."""

import collections
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, io_callback

import jgather
from jgather._base import upgrades
from jgather._fuse.analysis import primitives, reading
from tests.fuse.comparing import assert_same, fates, graph, propagate
from tests.lowering import kernels_in

pytestmark = pytest.mark.usefixtures("any_size")


def test_arrays_and_floats_are_traced_and_the_rest_is_static():
    seen = []

    def f(x, scale, count, *, name, finish, flag):
        """Documented."""
        seen.append([isinstance(value, jax.core.Tracer) for value in (x["a"], scale, count, flag)])
        return {"value": finish(x["a"][:count] * scale), "name": name, "count": count, "none": None}

    fused = jgather.fuse(f)
    call = lambda scale, count: fused({"a": np.ones(4)}, scale, count, name="n", finish=jnp.sum, flag=True)
    assert call(2.0, 3) == {"value": 6, "name": "n", "count": 3, "none": None}
    assert call(3.0, 3)["value"] == 9
    assert seen == [[True, True, False, False]]
    assert call(3.0, 1)["count"] == 1
    assert call(3.0, True)["count"] is True
    assert (fused.__name__, fused.__doc__) == ("f", "Documented.")


def test_a_float_whose_value_is_needed_stays_a_float():
    def f(x, layer):
        return (x * layer["rate"] if layer["rate"] > 0 else -x), layer

    for rate, wanted in [(0.5, 1), (0.0, -2), (2.0, 4)]:
        value, layer = jgather.fuse(f)(jnp.array(2.0), {"rate": rate})
        assert (value, type(layer["rate"])) == (wanted, float)


def test_inside_another_trace_only_arrays_are_traced():
    def f(x, scale, size):
        assert (type(scale), type(size)) == (float, np.int64)
        return x[:size] * scale

    assert jax.jit(lambda x: jgather.fuse(f)(x, 3.0, np.int64(2)))(jnp.ones(5)).tolist() == [3, 3]


def test_dictionaries_keep_their_order():
    def f(parts, **more):
        return {"z": jnp.stack([*parts.values(), *more.values()]), "a": parts}

    for parts in ({"b": 1.0, "a": 2.0}, {"a": 2.0, "b": 1.0}):
        result = jgather.fuse(f)(parts, y=3.0, x=4.0)
        assert result["z"].tolist() == [*parts.values(), 3, 4]
        assert (list(result), list(result["a"])) == (["z", "a"], list(parts))


def test_the_function_follows_the_settings_of_jax():
    fused = jgather.fuse(lambda x: x + jnp.zeros(()))
    for wide in (False, True, False):
        with jax.enable_x64(wide):
            assert fused(np.int32(1) + jnp.zeros((), np.int32)).dtype == (np.float64 if wide else np.float32)


def test_settings_that_give_the_same_program_are_told_apart():
    f = lambda x: (x + 1, str(jnp.result_type(float)), jax.config.jax_default_prng_impl)
    fused, x = jgather.fuse(f), jnp.float32(1)
    for wide, keys in [(False, "rbg"), (True, "rbg"), (False, "rbg"), (False, "threefry2x32")]:
        with jax.enable_x64(wide), jax.default_prng_impl(keys):
            assert fused(x) == f(x)


def test_integers_of_64_bits_are_not_cut_short():
    fused, table = jgather.fuse(lambda table, ids: table[ids % 3]), jnp.arange(3)
    for ids in (np.array([1, 2]), np.array([2**40, 2**33]), np.int64(2**40), np.array([2**40, -(2**33)])):
        assert fused(table, ids).tolist() == (ids % 3).tolist()


def test_results_that_are_not_of_jax_stay_what_they_are_and_are_not_shared():
    for make, change in [(lambda: np.array([2**40]), lambda x: x.fill(0)), (lambda: {2**40}, set.clear)]:
        fused = jgather.fuse(lambda x, make=make: (x, make()))
        first, second = (fused(jnp.ones(2))[1] for _ in range(2))
        change(first)
        assert list(second) == [2**40]


def test_keys_that_cannot_be_sorted_are_refused():
    fused, parts = jgather.fuse(lambda parts: parts[1] - parts["a"]), {1: 3.0, "a": 1.0}
    with pytest.raises(TypeError, match=r"^fuse: .* `OrderedDict`"):
        fused(parts)
    assert fused(collections.OrderedDict(parts)) == 2


def test_donation_is_kept():
    step = jgather.fuse(jax.jit(lambda x, kept, y: (x + y, kept), donate_argnums=(0, 1)))
    x, kept, y = jnp.ones(3), jnp.zeros(3), jnp.ones(3)
    assert [z.tolist() for z in step(x, kept, y)] == [[2] * 3, [0] * 3]
    assert (x.is_deleted(), y.is_deleted()) == (True, False)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, lambda f: jgather.sparse.grad(f, sparse=False)])
def test_a_repeated_eager_call_compiles_nothing(transform, caplog):
    function, args = transform(jgather.fuse(lambda *a: propagate(*a).sum())), graph()
    with jax.log_compiles():
        function(*args)
        assert "Compiling" in caplog.text
        caplog.clear()
        function(*args)
    assert "Compiling" not in caplog.text


def test_a_function_that_is_fused_again_is_not_traced_again_or_kept_alive():
    traces = []

    def call_twice():
        def f(*args):
            traces.append(None)
            return propagate(*args)

        for _ in range(2):
            jgather.fuse(f)(*graph())
        return weakref.ref(f)

    reference = call_twice()
    assert len(traces) == 1
    gc.collect()
    assert reference() is None


def test_compiling_does_not_keep_the_callers_locals_alive():
    checkpoint = np.ones(3)
    reference = weakref.ref(checkpoint)
    jgather.fuse(propagate)(*graph())
    del checkpoint
    assert reference() is None


def test_effects_happen_once_and_in_order():
    log = []

    @jax.jit
    def note(x):
        io_callback(lambda x: log.append(x.shape), None, x, ordered=True)

    def f(x, w, senders, receivers):
        rows = x[senders]
        note(rows)
        sums = jax.ops.segment_sum(rows * w[:, None], receivers, len(x))
        note(sums)
        return sums

    assert_same(jgather.fuse(f)(*graph()), propagate(*graph()))
    jax.effects_barrier()
    assert log == [(40, 8), (10, 8)]
    assert fates(f, *graph()) == ["edge sum", None, "edge sum"]


def test_a_reference_is_read_before_it_is_overwritten():
    def f(reference, w, senders, receivers):
        rows = reference[...][senders]
        reference[...] = jnp.zeros_like(reference[...])
        return jax.ops.segment_sum(rows * w[:, None], receivers, 10)

    x, *rest = graph()
    reference = jax.new_ref(jnp.asarray(x))
    assert_same(jgather.fuse(f)(reference, *rest), propagate(x, *rest))
    assert not reference[...].any()


def test_checks_inside_still_fire():
    checked = checkify.checkify(lambda x, ids: x[ids].sum(0), errors=checkify.index_checks)
    assert "out-of-bounds" in jgather.fuse(checked)(jnp.ones((3, 4)), jnp.array([0, 7]))[0].get()


def test_random_keys_give_the_same_draws():
    def f(keys, x, w, senders, receivers):
        kept = jax.random.bernoulli(keys[jnp.array([1, 0])][0], 0.5, w.shape)
        return propagate(x, jnp.where(kept, w, 0), senders, receivers)

    keys = jax.random.split(jax.random.key(0))
    assert_same(jgather.fuse(f)(keys, *graph()), f(keys, *graph()))
    assert fates(f, keys, *graph()) == [None, "edge sum", "edge sum"]


def test_constants_of_an_inner_jit_survive_inside_a_loop():
    x, w, senders, receivers = graph()
    layer = jax.jit(lambda x: propagate(x, w, senders, receivers))
    f = lambda x: jax.lax.fori_loop(0, 2, lambda _, x: layer(x), x)
    assert_same(jax.grad(lambda x: jgather.fuse(f)(x).sum())(x), jax.grad(lambda x: f(x).sum())(x))
    assert fates(f, x) == ["edge sum"] * 2


def test_types_stay_weak_and_strict_promotion_is_met(strict_promotion):
    x, w, senders, receivers = graph()
    f = lambda x: (jnp.full((3, 8), 2.0)[senders].sum(0), propagate(x, w, senders, receivers))
    assert list(map(jax.typeof, jgather.fuse(f)(x))) == list(map(jax.typeof, jax.jit(f)(x)))
    loss = lambda f: lambda x: f(x)[1].sum()
    assert_same(jax.grad(loss(jgather.fuse(f)))(x), jax.grad(loss(f))(x))


def test_float64_that_is_enabled_only_inside_the_function():
    def excess(x, w, senders, receivers):
        with jax.enable_x64(True):
            x, w = jnp.asarray(x, np.float64), jnp.asarray(w, np.float64)
            sums = [propagate(table, w, senders, receivers) for table in (x + 1e6, jnp.full_like(x, 1e6))]
            return (sums[0] - sums[1]).astype(np.float32)

    assert_same(jgather.fuse(excess)(*graph()), propagate(*graph()))


def test_it_runs_with_jit_disabled():
    with jax.disable_jit():
        assert_same(jgather.fuse(propagate)(*graph()), propagate(*graph()))


def test_a_newer_jax_is_left_alone(monkeypatch):
    monkeypatch.setattr(upgrades, "NEWEST_JAX", (0, 9, 0))
    upgrades.warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="leaving fused functions"):
        fused = jgather.fuse(propagate)
    assert not kernels_in(fused, *graph())
    assert f"left alone: fuse does not know the primitives of jax {jax.__version__}" in str(
        jgather.explain(propagate, *graph())
    )


def test_an_unknown_parameter_is_left_alone(monkeypatch):
    rule = primitives.PRIMITIVES["gather"]
    monkeypatch.setitem(
        primitives.PRIMITIVES, "gather", rule._replace(parameters={"dimension_numbers", "mode"})
    )
    (gather, _) = jgather.explain(propagate, *graph()).entries
    assert gather.became is None
    assert "no rule for `gather` with" in gather.reason


def test_a_result_in_place_of_the_function_is_refused():
    with pytest.raises(TypeError, match="pass the function itself"):
        jgather.fuse(jnp.ones(3))


def chain_of_products(length):
    def f(x, w, senders, receivers):
        rows, total = x[senders], 0
        for _ in range(length):
            rows = rows * w[:, None]
            total += rows.sum(0)
        return total

    return f


def chain_of_updates(length):
    def f(x, w, senders, receivers):
        for _ in range(length):
            x = x - 0.5 * jnp.zeros_like(x).at[senders[:5]].add(w[:5, None])
        return x

    return f


def nested_calls(length):
    f = propagate
    for _ in range(length // 8):
        f = jax.jit(lambda x, *rest, f=f: jax.lax.cond(x[0, 0] > 0, f, f, x, *rest))
    return f


@pytest.mark.any_jax
@pytest.mark.parametrize("program", [chain_of_products, chain_of_updates, nested_calls])
def test_the_work_of_matching_is_linear(program, monkeypatch):
    looks = []
    monkeypatch.setattr(reading, "_MOST_STEPS", 8)
    monkeypatch.setattr(primitives, "doubt_on_types", lambda eqn: looks.append(1))

    def work(length):
        looks.clear()
        jax.jit(jgather.fuse(program(length))).lower(*graph())
        return len(looks)

    assert 0 < work(48) < 2.5 * work(24)
