"""Products with `one_hot` become gathers and scatters, and keep their values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import one_hot

import jgather
from tests.fuse.comparing import assert_same, fates
from tests.fuse.generator import SURROUNDINGS, Draw, seeds
from tests.lowering import temporary_bytes

pytestmark = pytest.mark.usefixtures("on_cpu")

LOOKUP, SCATTER = "a lookup by class", "a scatter sum by class"
SIZES = {"b": 2, "n": 5, "d": 3, "e": 4, "c": 12, "k": 8}

SPELLINGS = {
    "one_hot": lambda ids, count: one_hot(ids, count),
    "first axis": lambda ids, count: jnp.moveaxis(one_hot(ids, count, axis=0), 0, -1),
    "integers": lambda ids, count: one_hot(ids, count, dtype=np.int8).astype(np.float32),
    "vmap": lambda ids, count: jax.vmap(lambda c: (ids == c) * 1.0, out_axes=-1)(jnp.arange(count)),
    "where": lambda ids, count: jnp.where(ids[..., None] != jnp.arange(count), 0.0, 1.0),
    "not": lambda ids, count: (~(ids[..., None] != jnp.arange(count))).astype(np.float32),
    "distance": lambda ids, count: jnp.where(
        abs(jnp.arange(count, dtype=ids.dtype) - ids[..., None]) > 0, 0.0, 1
    ),
}


def _some(d, letters):
    return "".join(d.rng.permutation([x for x in letters if d.rng.random() < 0.6]))


def _spread(x, own, letters):
    """With an axis for each of the letters."""
    present = "".join(letter for letter in letters if letter in own)
    return jnp.einsum(f"{own}->{present}", x).reshape([SIZES[x] if x in own else 1 for x in letters])


def _hot(d, classes, others):
    along = _some(d, others) or "n"
    ids, spell = d.ids(SIZES[classes], [SIZES[x] for x in along]), d.pick(SPELLINGS)
    return lambda a: spell(ids(a), SIZES[classes]), along + classes


def _dense(d, letters):
    own = _some(d, letters)
    return d.table(*(SIZES[x] for x in own)), own


def _step(d, value, own):
    """Combines an array whose axes are `own` with another."""
    steps = {
        "times": (_dense, lambda x, y: x * y),
        "over": (_dense, lambda x, y: -x / y),
        "masked": (_dense, lambda x, y: jnp.where(y > 0, x, 0)),
        "masked out": (_dense, lambda x, y: jnp.where(y > 0, 0, x)),
        "selects": (_dense, lambda x, y: jnp.where(x == 0, 0, x * y)),
        "shifted": (_dense, lambda x, y: x + 0.5),
        "squared": (_dense, lambda x, y: x * (x * y)),
        "plus": (lambda d, _: _hot(d, "c", "bn"), lambda x, y: x - 2 * y),
        "both": (lambda d, _: _hot(d, "c", "bn"), lambda x, y: x * y),
        "pairs": (lambda d, _: _hot(d, "k", "bnc"), lambda x, y: x * y),
    }
    draw, combine = d.pick(steps)
    other, theirs = draw(d, "bndc")
    letters = "".join(dict.fromkeys(own + theirs))
    shape = [SIZES[x] for x in letters]
    both = lambda a: combine(_spread(value(a), own, letters), _spread(other(a), theirs, letters))
    return lambda a: jnp.broadcast_to(both(a), shape), letters


def program(seed):
    d = Draw(np.random.default_rng(seed), is_wild=seed % 3 > 0)
    value, own = _hot(d, "c", "bn")
    for _ in range(d.rng.integers(3)):
        value, own = _step(d, value, own)
    table, theirs = _dense(d, "bndeck")
    kept = _some(d, dict.fromkeys(own + theirs))
    d.words.append(formula := f"{own},{theirs}->{kept}")
    last = "".join(x for x in kept if x in own)
    ends = {
        "einsum": lambda a: jnp.einsum(formula, value(a), table(a)),
        "turned": lambda a: jnp.einsum(f"{theirs},{own}->{kept}", table(a), value(a)),
        "sum": lambda a: jnp.einsum(f"{own}->{last}", value(a)),
    }
    return d.pick(SURROUNDINGS)(d.pick(ends)), d


@pytest.mark.parametrize("seed", seeds(30))
def test_random_products_keep_their_values(seed, any_size):
    f, d = program(seed)
    args, note = (d.floats, d.others), ", ".join(d.words)
    got, wanted = jax.jit(jgather.fuse(f))(args), jax.jit(f)(args)
    try:
        assert_same(got, wanted, note=note, regrouped=True)
    except AssertionError:  # Whether XLA hides a NaN behind booleans depends on the spelling.
        with jax.disable_jit():
            assert_same(got, f(jax.tree.map(jnp.asarray, args)), note=note, regrouped=True)
    floats = [np.nan_to_num(x, nan=1, posinf=1, neginf=1) for x in d.floats]
    gradient = lambda f: jax.jit(jax.grad(lambda floats, others: jnp.sin(f((floats, others)) / 8).sum()))
    wanted = gradient(f)(floats, d.others)
    function = gradient(jgather.fuse(f)) if seed % 2 else jgather.fuse(gradient(f))
    assert_same(function(floats, d.others), wanted, 1e-4, note)


def _ids(classes, *shape):
    return np.random.default_rng(0).integers(-1, classes + 1, shape, np.int32)


def _normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def _rows(table, ids):
    return np.where(((ids >= 0) & (ids < len(table)))[..., None], table[ids % len(table)], 0)


def test_an_embedding_stores_no_zeros_and_ones():
    table, ids = _normal(1000, 16), _ids(1000, 2000)
    loss = lambda table, ids: ((one_hot(ids, 1000) @ table) ** 2).sum() / 2
    wanted = np.zeros(table.shape)
    np.add.at(wanted, ids % 1000, _rows(table, ids))
    for function in (jax.grad(jgather.fuse(loss)), jgather.fuse(jax.grad(loss))):
        np.testing.assert_allclose(function(table, ids), wanted, rtol=1e-5)
        assert temporary_bytes(function, table, ids) < 1000 * 2000 / 4
    assert {LOOKUP, SCATTER} <= set(fates(jax.grad(loss), table, ids))


SPARED = {
    "bag of words": lambda x, i: one_hot(i.reshape(-1, 20), 1000).sum(1) @ x,
    "confusion": lambda x, i: one_hot(i, 1000).T @ one_hot(i % 50, 50),
    "counts": lambda x, i: one_hot(i, 1000, dtype=np.int32).sum(0),
    "log probability": lambda x, i: jnp.where((hot := one_hot(i, 1000)) == 0, 0, hot * x[:, 0]).sum(1),
    "two-hot": lambda x, i: (0.3 * one_hot(i, 1000) + 0.7 * one_hot(i + 1, 1000)) @ x,
    "slots": lambda x, i: jnp.einsum(
        "sec,ecm->sm", one_hot(i % 8, 8)[..., None] * one_hot(i // 8, 125)[:, None], x.reshape(8, 125, -1)
    ),
    "split classes": lambda x, i: one_hot(i, 1000) @ x.reshape(10, 100, -1).swapaxes(0, 1).reshape(x.shape),
}


@pytest.mark.parametrize("name", SPARED)
def test_these_need_no_array_of_ids_by_classes(name):
    args = _normal(1000, 16), _ids(1000, 2000)
    assert temporary_bytes(jgather.fuse(SPARED[name]), *args) < 1000 * 2000 / 2
    assert_same(jgather.fuse(SPARED[name])(*args), jax.jit(SPARED[name])(*args))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: one_hot(i, 4) @ x[:4],
        lambda x, i: (0.9 * one_hot(i, 1000) + 1e-4) @ x,
        lambda x, i: (i[:, None] == jnp.arange(1000) // 2) @ x,
        lambda x, i: (i[:, None] >= jnp.arange(1000)) @ x,
        lambda x, i: (i.astype(np.int8)[:, None] == jax.lax.iota(np.int8, 1000)) @ x,
        lambda x, i: (one_hot(i[:1000], 1000) - one_hot(i[1000:], 1000)).T @ x,
    ],
    ids=[
        "few classes",
        "smoothed",
        "pairs of classes",
        "a threshold",
        "classes that wrap",
        "terms that may cancel",
    ],
)
def test_these_are_left(f):
    assert not any(fates(f, _normal(1000, 16), _ids(1000, 2000)))


@pytest.mark.parametrize("tokens", [64, 1024])
def test_no_matrix_is_stored_for_each_row(tokens):
    f = lambda w, x, i: jnp.einsum("ned,edf->nf", one_hot(i, 32)[..., None] * x[:, None], w)
    args = _normal(32, 64, 128), _normal(tokens, 64), _ids(32, tokens)
    assert temporary_bytes(jgather.fuse(f), *args) <= temporary_bytes(f, *args)
    assert ("gather_matmul" in fates(f, *args)) == (tokens > 64)
    assert_same(jgather.fuse(f)(*args), jax.jit(f)(*args))


def test_a_cast_does_not_move_before_a_quotient(x64):
    f = lambda p, q, i: (one_hot(i, 1000) * p / q).astype(np.float32).sum(1)
    p, ids = np.full(1000, 1e-200), _ids(1000, 2000)
    np.testing.assert_array_equal(jgather.fuse(f)(p, p / 2, ids), 2 * ((ids >= 0) & (ids < 1000)))


def test_keys_may_be_compared():
    assert jgather.fuse(lambda a, b: a == b)(jax.random.key(0), jax.random.key(0))


def test_a_row_that_is_not_finite_spoils_what_it_does_in_jax():
    table, ids = _normal(1000, 16), _ids(1000, 2000)
    table[ids[0], 1], table[7, 2], table[:2, 3] = -np.inf, np.nan, np.finfo(np.float32).min
    for f in (
        lambda x, i: one_hot(i, 1000) @ x,
        lambda x, i: one_hot(i[:1000], 1000).T @ x,
        lambda x, i: (one_hot(i, 1000) * x[:, 1]).sum(1),
    ):
        assert any(fates(f, table, ids))
        np.testing.assert_allclose(jgather.fuse(f)(table, ids), jax.jit(f)(table, ids), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_a_distance_that_overflows_names_a_class_as_in_jax(dtype, any_size):
    ids = np.array([0, 3, 12, np.iinfo(dtype).min + 2, np.iinfo(dtype).max], dtype)
    f = lambda x, i: SPELLINGS["distance"](i, 12) @ x
    table = _normal(12, 3)
    assert LOOKUP in fates(f, table, ids)
    assert_same(jgather.fuse(f)(table, ids), f(table, ids))


@pytest.mark.optimized
def test_a_class_with_many_members_does_not_drift():
    x, ids = np.full((2**19, 1), 0.1, np.float32), np.zeros(2**19, np.int32)
    f = lambda x, i: one_hot(i, 64).T @ x
    assert fates(f, x, ids) == [SCATTER]
    np.testing.assert_allclose(jgather.fuse(f)(x, ids)[0], x.sum(dtype=np.float64), rtol=1e-4)
