"""Half-precision parameters learn from updates that are too small to change them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose, assert_array_equal

from jgather import gather, gather_reduce, optim, sparse
from tests.flax_nnx import needs_nnx, nnx
from tests.lowering import kernels_in, temporary_bytes

pytestmark = [pytest.mark.optimized, pytest.mark.usefixtures("on_cpu")]
KEY = jax.random.key(0)


def add_to_every_row(table, update, key, backend):
    """The gradient of this loss is `update`, in float32 until it is rounded."""
    read = lambda t: gather(t.astype("float32"), np.arange(len(t)), backend=backend)
    return optim.apply_updates(
        table, sparse.grad(lambda t: (read(t) * update).sum(), sparse=True)(table), key=key
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_each_element_goes_to_a_neighbour_and_the_mean_is_kept(dtype):
    starts = np.array([1, 1, -2, 300, 0, 0, 2**-14, 5, np.inf, np.nan], dtype)
    changes = np.float32([1e-4, -1e-4, 3e-4, 0.1, 2e-8, -1e-7, -2e-8, 0, 1, 1])
    table, update = (jnp.broadcast_to(x[:, None], (10, 20_003)) for x in (starts, changes))
    dense = jax.jit(lambda *a: optim.apply_updates(*a, key=KEY))(table, update)
    for backend in ("xla", "native"):
        add = lambda t, u, backend=backend: add_to_every_row(t, u, KEY, backend)
        assert ("jgather_cpu_rows" in kernels_in(add, table, update)) == (backend == "native")
        assert_array_equal(np.float32(jax.jit(add)(table, update)), np.float32(dense))

    assert dense.dtype == dtype
    assert_array_equal(np.float32(dense[7:]), np.float32(table[7:]))
    for row, exact in zip(np.asarray(dense[:7]), np.float32(starts) + changes, strict=False):
        low, high = np.unique(row)
        assert np.nextafter(low, high) == high
        assert float(low) < exact < float(high)
        assert abs(row.astype("float64").mean() - exact) < 0.012 * (float(high) - float(low))


def by_train_state(optimizer, table, state, grads):
    new = TrainState(0, None, {"t": table}, optimizer, state).apply_gradients(grads={"t": grads})
    return new.params["t"], new.opt_state


def by_function(apply, passes_params=True):
    def step(optimizer, table, state, grads):
        updates, state = optimizer.update({"t": grads}, state, {"t": table} if passes_params else None)
        return apply(table, updates["t"]), state

    return step


APPLIERS = {
    "optim": by_function(optim.apply_updates, passes_params=False),
    "optax": by_function(optax.apply_updates),
    "its own jit": by_function(jax.jit(optax.apply_updates)),
    "flax": by_train_state,
}
# Each moves a row by 0.5 in 500 steps, if the gradient is 1 on average.
OPTIMIZERS = {
    "adam": optim.adam(1e-3),
    "guarded": optim.apply_if_finite(optax.chain(optim.clip_by_global_norm(1e3), optim.adam(1e-3)), 1),
    "lazy": optim.lazy(optax.adam(1e-3)),
    "sgd": optim.sgd(1e-3),
    "rowwise_adagrad": optim.rowwise_adagrad(1.0, initial_accumulator_value=1e6),
}


def trained(optimizer, apply, table, factors, is_sparse=True):
    def step(carry, factor):
        grads = sparse.grad(lambda t: (gather(t, 1) * factor).sum(), sparse=is_sparse)(carry[0])
        return apply(optimizer, *carry, grads), None

    return jax.lax.scan(step, (table, optimizer.init({"t": table})), factors)[0]


@pytest.mark.parametrize(
    ("name", "applier", "is_sparse"),
    [
        *(("adam", applier, True) for applier in APPLIERS),
        ("guarded", "flax", True),
        ("lazy", "flax", True),
        ("sgd", "its own jit", True),
        ("rowwise_adagrad", "flax", True),
        ("adam", "flax", False),
        ("sgd", "optax", False),
        ("lazy", "optim", False),
    ],
)
def test_small_steps_move_a_bfloat16_row(name, applier, is_sparse):
    table, _ = trained(
        OPTIMIZERS[name], APPLIERS[applier], jnp.ones((3, 512), "bfloat16"), np.ones(500), is_sparse
    )
    assert_allclose(np.float32(table).mean(1), [1, 0.5, 1], atol=0.01)
    # Were the noise the same in each step, some elements would race and the others rest.
    assert np.float32(table[1]).std() < 0.05


@pytest.mark.parametrize(("name", "spread"), [("adam", 0), ("sgd", 0.5)])
def test_a_single_number_moves_by_the_step_count_or_by_the_bits_of_its_updates(name, spread):
    factors = 1 + spread * np.random.default_rng(0).uniform(-1, 1, 500)
    table, _ = trained(OPTIMIZERS[name], APPLIERS["flax"], jnp.ones(3, "bfloat16"), factors)
    assert abs(float(table[1]) - 0.5) < 0.15


def test_an_update_that_never_changes_gets_new_noise_while_any_of_its_rows_moves(backend):
    slopes, sgd = np.float32([0] * 6 + [1] * 2)[:, None], optim.sgd(1e-3)

    def step(_, table):
        loss = lambda t: (gather(t, np.arange(8), backend=backend) * slopes).sum()
        return optax.apply_updates(
            table, sgd.update(sparse.grad(loss, sparse=True)(table), sgd.init(table))[0]
        )

    table = np.float32(jax.lax.fori_loop(0, 500, step, jnp.ones((9, 256), "bfloat16")))
    assert_allclose(table.mean(1), [1] * 6 + [0.5, 0.5, 1], atol=0.01)
    assert table[6:8].std() < 0.05


@needs_nnx
def test_nnx_moves_a_float16_row_and_keeps_the_recipe():
    model = nnx.Embed(
        10**5, 64, param_dtype="float16", embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0)
    )

    def step(pair, ids):
        model, optimizer = pair
        loss = lambda m: gather_reduce(m.embedding[...], ids).sum()
        optimizer.update(model, sparse.grad(loss, sparse=True)(model))
        return model, optimizer

    pair, ids = (model, nnx.Optimizer(model, optim.adam(1e-4), wrt=nnx.Param)), np.ones((8, 512), int)
    # Without the recipe, a row of values for each of the lookups would be stored.
    assert temporary_bytes(step, pair, ids, donate_argnums=0) < ids.size * 64
    model, _ = jax.lax.fori_loop(0, 500, lambda _, pair: step(pair, ids[:1, :2]), pair)
    assert_allclose(np.float32(model.embedding[:2]).mean(1), [1, 0.95], atol=0.002)


def test_a_gradient_is_still_added_to_the_nearest(backend):
    table = jnp.ones((2, 999), "bfloat16")
    rows = sparse.grad(lambda t: gather(t, 1, backend=backend).sum() * 2.0**-9, sparse=True)(table)
    assert_array_equal(jax.jit(lambda t, r: t + r)(table, rows), table)


@pytest.mark.parametrize("is_sparse", [True, False])
@pytest.mark.parametrize("init", ["lazy", "optax"])
def test_the_second_moment_of_lazy_keeps_growing(init, is_sparse):
    """optax's own state is in half precision, as is that of older checkpoints."""
    lazy = OPTIMIZERS["lazy"]
    optimizer = lazy if init == "lazy" else lazy._replace(init=optax.adam(1e-3).init)
    _, state = trained(optimizer, APPLIERS["optax"], jnp.ones((3, 512), "bfloat16"), np.ones(2000), is_sparse)
    assert state[0].nu["t"].dtype == ("float32" if init == "lazy" else "bfloat16")
    assert_allclose(np.float32(state[0].nu["t"]).mean(1), [0, 1 - 0.999**2000, 0], atol=0.005)


def test_leaves_get_their_own_noise_and_wider_ones_none():
    params = [jnp.ones(999, "bfloat16"), jnp.ones(999, "bfloat16"), jnp.ones(999), None]
    first, second, wide, _ = optim.apply_updates(
        params, [jnp.full(999, 2**-8)] * 3 + [None], key=jax.random.PRNGKey(1)
    )
    assert 0.4 < (first == second).mean() < 0.6
    assert_array_equal(wide, 1 + 2**-8)


@pytest.mark.parametrize("key", [KEY, None], ids=["key", "no key"])
def test_the_table_stays_in_place(key, backend):
    def step(table, ids, key):
        rows = sparse.grad(lambda t: (gather(t, ids, backend=backend) ** 2).sum(), sparse=True)(table)
        return optim.apply_updates(table, rows * -0.1, key=key)

    table = jax.ShapeDtypeStruct((10**6, 32), "float16")
    assert temporary_bytes(step, table, np.arange(64), key, donate_argnums=0) < 10**6


@pytest.mark.parametrize("key", [0, jax.random.split(KEY), np.float32([0, 1])])
def test_anything_but_one_key_is_refused(key):
    with pytest.raises(TypeError, match="key must be one random key"):
        optim.apply_updates(jnp.ones(2), jnp.ones(2), key=key)
