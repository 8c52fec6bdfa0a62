"""The optimizers against optax, PyTorch's recorded steps and NumPy, and the memory that a step takes."""

import json
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jgather
from jgather import gather, optim, sparse
from tests import checkpoint
from tests.lowering import temporary_bytes

RNG = np.random.default_rng(0)
PARAMS = {"table": RNG.normal(size=(30, 4)).astype("float32"), "head": np.ones(4, "float32"), "bias": 0.5}
MARKS = {"table": True, "head": False, "bias": False}
BATCHES = RNG.integers(0, 12, (5, 16))
SCHEDULE = optax.linear_schedule(0.1, 0.01, 4)
NAMES = ("sgd", "adagrad", "rowwise_adagrad", "adam")


def loss(params, ids):
    return ((gather(params["table"], ids, padding_index=0) @ params["head"] + params["bias"]) ** 2).mean()


def train(optimizer, gradient, batches, params=PARAMS, apply=optim.apply_updates):
    def step(carry, batch):
        params, state = carry
        updates, state = optimizer.update(gradient(params, batch), state, params)
        return (apply(params, updates), state), None

    return jax.jit(lambda p: jax.lax.scan(step, (p, optimizer.init(p)), batches)[0])(params)


def assert_matches_optax(make, batches):
    ours = train(make(optim), sparse.grad(loss, sparse=MARKS), batches)
    theirs = train(make(optax), jax.grad(loss), batches, apply=optax.apply_updates)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=2e-5, atol=1e-6), ours, theirs)


@pytest.mark.parametrize(
    "make",
    [
        lambda o: o.sgd(SCHEDULE),
        lambda o: o.adagrad(0.1),
        lambda o: o.adagrad(SCHEDULE, initial_accumulator_value=0.0, eps=1e-3),
        lambda o: optax.chain(o.clip_by_global_norm(3.0), o.sgd(0.1)),
        lambda o: optax.chain(o.clip_by_global_norm(1e3), o.sgd(0.01)),
        lambda o: optax.inject_hyperparams(o.adagrad)(learning_rate=SCHEDULE),
        lambda o: optax.partition({True: o.adagrad(0.1), False: optax.adamw(0.1)}, MARKS),
    ],
)
def test_parameters_and_state_equal_optax(make):
    assert_matches_optax(make, BATCHES)


@pytest.mark.parametrize(
    "options", [{}, {"b1": 0.5, "b2": 0.9, "eps": 0.1, "eps_root": 0.2, "nesterov": True}]
)
def test_adam_equals_optax_while_every_step_reads_the_same_rows(options):
    assert_matches_optax(lambda o: o.adam(SCHEDULE, **options), np.tile(BATCHES[0], (5, 1)))


@pytest.mark.parametrize(
    ("decay", "first", "is_sparse"), [(0.0, 1.0, False), (0.9, 1e21, False), (0.9, 1e21, True)]
)
def test_adam_equals_optax_after_a_far_larger_gradient(decay, first, is_sparse):
    as_rows = lambda _, g: sparse.Rows([0], g, (1,)) if is_sparse else g
    grads, start = jnp.array([[first], [1e-4]]), jnp.ones(1)
    ours = train(optim.adam(0.1, decay, decay), as_rows, grads, start)
    theirs = train(optax.adam(0.1, decay, decay), lambda _, g: g, grads, start)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), ours, theirs)


@pytest.mark.optimized
def test_a_momentum_that_has_died_away_is_zero(backend):
    gradient = sparse.grad(lambda t, g: (gather(t, [1], backend=backend) * g).sum(), sparse=True)
    _, state = train(optim.adam(0.1, b2=0.9), gradient, np.float32([-1] + [0] * 1500), np.ones((2, 19)))
    assert not np.asarray([state[0].mu, state[0].nu]).any()


def test_adam_equals_pytorchs_sparse_adam():
    record = json.loads((Path(__file__).parents[1] / "data" / "sparse_adam.json").read_text())
    gradient = sparse.grad(lambda t, b: ((gather(t, b[0], padding_index=0) - b[1]) ** 2).sum(), sparse=True)
    batches = np.array(record["ids"]), np.array(record["targets"])
    table, _ = train(optim.adam(0.1, b1=0.8, b2=0.95), gradient, batches, np.array(record["start"]))
    assert_allclose(table, record["tables"][-1], rtol=1e-5, atol=1e-6)


def test_adam_leaves_other_rows_alone_when_it_is_given_padding():
    gradient = sparse.grad(lambda t, i: gather(t, i, padding_index=-1).sum(), sparse=True)
    once, twice = (
        train(optim.adam(0.1), gradient, np.array([[0, 2], [-1, -1]][:n]), np.ones(3)) for n in (1, 2)
    )
    assert_allclose(once[0], [0.9, 1, 0.9], rtol=1e-5)
    assert_array_equal(twice[0], once[0])
    assert_array_equal(twice[1][0].nu, once[1][0].nu)


@pytest.mark.parametrize("is_sparse", [True, False])
def test_rowwise_adagrad_against_numpy(is_sparse):
    start, cotangents = RNG.normal(size=(12, 2, 3)), RNG.normal(size=(5, 16, 2, 3))
    table, sums = start.copy(), np.full(12, 0.1)
    for ids, cotangent in zip(BATCHES, cotangents, strict=True):
        for row in set(ids):
            g = cotangent[ids == row].sum(0)
            sums[row] += (g**2).mean()
            table[row] -= 0.1 * g / np.sqrt(sums[row] + 1e-7)
    gradient = sparse.grad(lambda t, b: (gather(t, b[0]) * b[1]).sum(), sparse=is_sparse)
    got, state = train(optim.rowwise_adagrad(0.1), gradient, (BATCHES, cotangents), start)
    assert_allclose(got, table, rtol=1e-5, atol=1e-6)
    assert_allclose(state[0].sum_of_squares, sums, rtol=1e-5)


@pytest.mark.parametrize("name", ["adagrad", "adam"])
def test_complex_tables(name):
    gradient = lambda marks: sparse.grad(lambda t, i: (abs(gather(t, i)) ** 2).sum(), sparse=marks)
    table, batches = np.array([1 + 2j, 3 - 1j, 2j]), np.array([[0, 2, 0]] * 3)
    ours, theirs = (
        train(getattr(o, name)(0.1), gradient(o is optim), batches, table) for o in (optim, optax)
    )
    assert_allclose(ours[0], theirs[0], rtol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", NAMES[1:])
@pytest.mark.optimized
def test_half_precision_keeps_wide_accumulators(name, dtype, strict_promotion):
    # In float16 the squares and eps would vanish, and in bfloat16 the sums would stall.
    batches = np.zeros((600, 1), int), np.tile([[2.0**-13, 0.0]], (600, 1, 1))
    gradient = sparse.grad(lambda t, b: (gather(t, b[0]).astype("float32") * b[1]).sum(), sparse=True)
    options = {} if name == "adam" else {"initial_accumulator_value": 0.0}
    optimizer = optax.chain(optim.clip_by_global_norm(1.0), getattr(optim, name)(1e-3, **options))
    (table, state), (_, wide) = (
        train(optimizer, gradient, batches, jnp.zeros((4, 2), d)) for d in (dtype, "float32")
    )
    assert table.dtype == dtype
    assert float(table[0, 0]) < 0 == float(table[0, 1])
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-6, strict=True), state, wide)


def test_training_can_be_differentiated():
    def final_loss(o, rate):
        gradient = sparse.grad(loss, sparse=MARKS) if o is optim else jax.grad(loss)
        optimizer = o.adam(rate, eps_root=1e-3)
        return loss(train(optimizer, gradient, np.tile(BATCHES[0], (3, 1)))[0], BATCHES[0])

    assert_allclose(*(jax.grad(final_loss, 1)(o, 0.1) for o in (optim, optax)), rtol=1e-3)


@pytest.mark.parametrize("make", [optim.rowwise_adagrad, optim.adam])
@pytest.mark.parametrize("shape", [(0, 3), (5, 0)])
def test_an_empty_table(make, shape):
    optimizer, table = make(0.1), jnp.ones(shape)
    rows = sparse.Rows(np.zeros(0, int), jnp.ones((0, shape[1])), shape)
    step = jax.jit(lambda table: table + optimizer.update(rows, optimizer.init(table))[0])
    assert step(table).shape == shape


def test_mu_dtype():
    (_, state), gradient = (
        train(optim.adam(0.1), jax.grad(loss), BATCHES[:1]),
        sparse.grad(loss, sparse=MARKS),
    )
    _, narrow = train(optim.adam(0.1, mu_dtype="bfloat16"), gradient, BATCHES[:1])
    assert {mu.dtype.name for mu in narrow[0].mu.values()} == {"bfloat16"}
    assert_allclose(narrow[0].mu["table"].astype("float32"), state[0].mu["table"], rtol=2**-8)


def test_the_norm_of_float16_does_not_overflow():
    clip, rows = optim.clip_by_global_norm(5.0), sparse.Rows([1, 2], np.array([3e3, 4e3], "float16"), (9,))
    assert clip.update(rows, clip.init(None))[0].values.tolist() == [3, 4]


@pytest.mark.parametrize("name", NAMES)
def test_rows_of_another_table_are_refused(name):
    optimizer, table = getattr(optim, name)(0.1), {"t": jnp.zeros((8, 2))}
    grads = {"t": sparse.Rows([8], np.ones((1, 2)), (9, 2))}
    with pytest.raises(ValueError, match=r"at \['t'\], Rows of shape \(9, 2\)"):
        optim.apply_updates(table, optimizer.update(grads, optimizer.init(table))[0])


def test_a_stored_checkpoint_opens_and_training_goes_on():
    restored = flax.serialization.from_bytes(checkpoint.start(), checkpoint.PATH.read_bytes())
    once = checkpoint.train(checkpoint.start())
    for got, expected in [(restored, once), (checkpoint.train(restored), checkpoint.train(once))]:
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-6, strict=True), got, expected)


def model(params, ids):
    """Its loss, its head's gradient and its aux all read the table, and no update of it needs them."""
    rows = gather(params["table"], ids).astype("float32")
    bags = jgather.gather_reduce(params["table"], ids.reshape(-1, 4)).astype("float32")
    return (rows * params["head"]).sum() + bags.sum(), (rows * 2, rows > 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_a_donated_step_makes_nothing_of_the_tables_size(name, dtype):
    optimizer = optax.chain(optim.clip_by_global_norm(1.0), getattr(optim, name)(SCHEDULE))
    if dtype == "bfloat16" and name == "adam":
        optimizer = optim.adam(0.1, mu_dtype=dtype)

    def step(params, state, ids):
        marks = {"table": True, "head": False}
        results, grads = sparse.value_and_grad(model, sparse=marks, has_aux=True)(params, ids)
        updates, state = optimizer.update(grads, state)
        return optim.apply_updates(params, updates), state, results

    rows = 20_000_000
    params = {"table": jax.ShapeDtypeStruct((rows, 8), dtype), "head": jnp.ones(8)}
    state = jax.eval_shape(optimizer.init, params)
    assert temporary_bytes(step, params, state, np.zeros(2048, int), donate_argnums=(0, 1)) < rows / 10
