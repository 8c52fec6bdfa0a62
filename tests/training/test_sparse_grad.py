"""`sparse.grad` on many kinds of loss: the dense gradient's numbers, or an error."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jgather
from jgather import gather, sparse
from jgather.dialects import torch
from tests import reference
from tests.lowering import kernels_in

RNG = np.random.default_rng(0)
TABLE = jnp.asarray(RNG.normal(size=(50, 3)), "float32")
IDS = jnp.array([[7, 3, 7, -1], [49, 0, 3, 20], [20, 20, 5, 7]])
WEIGHTS = jnp.asarray(RNG.normal(size=12), "float32")


def assert_well_formed(rows):
    ids, values = np.asarray(rows.ids), np.asarray(rows.values)
    used = ids[ids < rows.shape[0]]
    assert ids.dtype == np.int32
    assert ids.tolist() == sorted(set(used.tolist())) + [rows.shape[0]] * (ids.size - used.size)
    assert (used >= 0).all()
    assert not values[used.size :].any()


def energy(table, ids):
    return jnp.sin(gather(table, ids)).sum()


def scanned(f):
    return lambda t, ids: lax.scan(lambda c, i: (c * 0.5 + f(t, i), None), 0.0, ids)[0]


def either(t, ids):
    return lax.cond(ids.ravel()[0] > 10, lambda: energy(t, ids) * 2, lambda: energy(t, ids.ravel()[1:2]))


@jax.custom_jvp
def doubled_tangent(table, ids):
    return gather(table, ids)


doubled_tangent.defjvp(lambda p, t: (doubled_tangent(*p), 2 * gather(t[0], p[1])))


@jax.custom_vjp
def clipped_cotangent(table, ids):
    return gather(table, ids)


clipped_cotangent.defvjp(
    lambda table, ids: (gather(table, ids), (table, ids)),
    lambda saved, g: (jgather.scatter(jnp.zeros_like(saved[0]), saved[1], jnp.clip(g, -1, 1)), None),
)


def bag(**options):
    return lambda t, i: jnp.sin(jgather.gather_reduce(t, i.ravel(), **options)).sum()


SPARSE_LOSSES = {
    "one lookup": energy,
    "several lookups": lambda t, i: energy(t, i) * energy(t, i[0]) + gather(t, 9).sum(),
    "padding and bad ids": lambda t, i: gather(t, i * 2, mode="fill", padding_index=6).sum(),
    "no wrapping": lambda t, i: gather(t, i, mode="fill", wrap_negative=False).sum(),
    "clip": lambda t, i: gather(t, i * 3, mode="clip").sum(),
    "nested jit": lambda t, i: jax.jit(lambda t: jax.jit(energy)(t, i) * energy(t, i[1]))(t),
    "vmap": lambda t, i: jax.vmap(jax.vmap(energy, (None, 0)), (None, 0))(t, i).prod(),
    "custom_jvp": lambda t, i: (doubled_tangent(t, i) ** 2).sum(),
    "custom_vjp": lambda t, i: (clipped_cotangent(t, i) ** 2).sum(),
    "stop_gradient": lambda t, i: (gather(t, i) @ lax.stop_gradient(t).T).max(),
    "elements": lambda t, i: jnp.sin(jgather.gather_elements(t, i[:, 1:])).sum(),
    "tuples of one": lambda t, i: jnp.sin(jgather.gather_nd(t, i[..., None])).sum(),
    "tuples of two": lambda t, i: jgather.gather_nd(t, jnp.stack([i, i % 5 - 1], -1), mode="fill").sum(),
    "more elements than rows": lambda t, i: jnp.sin(
        jgather.gather_elements(t, jnp.tile(i[:, 1:], (6, 1)))
    ).sum(),
    "torch embedding": lambda t, i: jnp.sin(torch.embedding(abs(i), t, padding_idx=3)).sum(),
    "torch bags": lambda t, i: jnp.sin(torch.embedding_bag(abs(i), t, mode="max")).sum(),
    "indexing": lambda t, i: jnp.sin(t[i]).sum() + jnp.take(t, i * 2, axis=0, fill_value=0).sum(),
    "scalar indexing": lambda t, i: jnp.sin(t[i[0, 3]] * t[i[0, 0].astype("uint8")] + t[-2] * t[7]).sum(),
    "scalar past the end": lambda t, i: jnp.sin(lax.dynamic_index_in_dim(t, i[1, 0] + 9)).sum(),
    "mapped indexing": lambda t, i: jax.vmap(jax.vmap(lambda j: jnp.sin(t[j])))(i + 1).sum(),
    "scanned indexing": lambda t, i: scanned(lambda t, j: jnp.sin(t[j]).sum())(t, i[0]),
    "jnp clip": lambda t, i: jnp.take(t, (i * 2).astype("uint8"), axis=0, mode="clip").sum(),
    "bags by last axis": lambda t, i: jnp.sin(jgather.gather_reduce(t, i, reduce="max")).sum(),
    "bags by offsets": bag(offsets=[0, 5, 5], reduce="mean", padding_index=3),
    "bags by segment": bag(segment_ids=np.arange(12) % 5, num_segments=4, weights=WEIGHTS),
    "mapped bags": lambda t, i: jax.vmap(bag(offsets=[0, 1]), (None, 0))(t, i).prod(),
    "never used": lambda t, i: WEIGHTS.sum(),
    "no ids": lambda t, i: gather(t, i[:0]).sum(),
    "remat": jax.checkpoint(energy),
    "scan": scanned(energy),
    "scan of remat of scan": scanned(jax.checkpoint(scanned(energy))),
    "scan and more": lambda t, i: scanned(energy)(t, i) * energy(t, i[0]),
    "fori_loop": lambda t, i: lax.fori_loop(0, 3, lambda n, c: c + energy(t, i[n]), 0.0),
    "cond": either,
    "cond in scan": scanned(either),
    "branch without lookups": lambda t, i: lax.cond(i[0, 0] > 0, lambda: 1.0, lambda: energy(t, i)),
}

DENSE_LOSSES = {
    "tied weights": lambda t, i: (gather(t, i) @ t.T).sum(),
    "weight decay": lambda t, i: energy(t, i) + (t**2).sum(),
    "a plain sum": lambda t, i: energy(t, i) + t.sum(),
    "scaled table": lambda t, i: energy(t * WEIGHTS[:3], i),
    "columns": lambda t, i: gather(t, i % 3, axis=1).sum(),
    "indexed columns": lambda t, i: t[:, i % 3].sum(),
    "mapped slices": lambda t, i: jax.vmap(lambda j: lax.dynamic_slice_in_dim(t, j, 2))(i[0]).sum(),
    "a slice": lambda t, i: t[2:].sum(),
    "a row pushed out": lambda t, i: lax.pad(t, 0.0, [(-50, 1, 0), (0, 0, 0)]).sum(),
    "shifted columns": lambda t, i: lax.pad(t, 0.0, [(0, -49, 0), (1, -1, 0)]).sum(),
    "tied inside scan": scanned(lambda t, i: (gather(t, i) @ t.T).sum()),
    "tied inside remat": jax.checkpoint(lambda t, i: (gather(t, i) @ t.T).sum()),
    "dense in one branch": lambda t, i: lax.cond(i[0, 0] > 0, lambda: energy(t, i), lambda: t.sum()),
    "mapped custom_vjp": lambda t, i: jax.vmap(clipped_cotangent, (None, 0))(t, i).sum(),
    "mapped cond": lambda t, i: jax.vmap(either, (None, 0))(t, i).sum(),
    "changing carry": lambda t, i: energy(lax.scan(lambda c, _: (c * 2, None), t, length=2)[0], i),
    "doubling carry": lambda t, i: energy(lax.scan(lambda c, _: (c + c, None), t, length=2)[0], i),
    "overwritten rows": lambda t, i: energy(jgather.scatter(t, [3], 0.0, reduce="set"), i),
}


@pytest.mark.parametrize("name", SPARSE_LOSSES)
def test_the_rows_hold_the_dense_gradient(name):
    loss = SPARSE_LOSSES[name]
    both = jax.jit(lambda *a: (sparse.value_and_grad(loss, sparse=True)(*a), jax.value_and_grad(loss)(*a)))
    (value, rows), (expected_value, expected) = both(TABLE, IDS)
    assert_well_formed(rows)
    assert_allclose(value, expected_value, rtol=1e-6)
    dense = np.zeros((51, 3))
    dense[np.asarray(rows.ids)] = rows.values
    assert_allclose(dense[:50], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in SPARSE_LOSSES if name != "stop_gradient"])
def test_nothing_of_the_tables_size_is_made(name):
    def makes_a_table(gradient):
        table = jax.ShapeDtypeStruct((1_000_003, 3), "float32")
        return re.search(r" = .*-> \(?tensor<1000003x", jax.jit(gradient).lower(table, IDS).as_text())

    assert makes_a_table(jax.grad(SPARSE_LOSSES[name]))
    assert not makes_a_table(sparse.grad(SPARSE_LOSSES[name], sparse=True))


@pytest.mark.parametrize("name", DENSE_LOSSES)
def test_dense_use_is_refused(name):
    gradient = sparse.grad(lambda p: DENSE_LOSSES[name](p["words"], IDS), sparse=True)
    with pytest.raises(ValueError, match=r"params\['words'\] is marked sparse.* mark it False"):
        jax.eval_shape(gradient, {"words": TABLE})


def test_the_error_points_at_the_dense_use():
    with pytest.raises(ValueError, match=r"test_sparse_grad\.py"):
        jax.eval_shape(sparse.grad(DENSE_LOSSES["tied weights"], sparse=True), TABLE, IDS)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((9,), "float32"), ((9, 2, 3), "float32"), ((9, 2), "complex64")]
)
def test_against_the_reference(shape, dtype, backend):
    case = reference.Case("axis", shape, RNG.integers(-11, 11, (4, 5)), policy={"mode": "fill"})
    cotangent = reference.whole_numbers(RNG, case.result_shape)
    backend = "auto" if dtype == "complex64" else backend
    gradient = sparse.grad(lambda t: (case.gather(t, backend=backend) * cotangent).real.sum(), sparse=True)
    rows = jax.jit(gradient)(np.ones(shape, dtype))
    assert rows.ids.shape == (9,)
    assert_array_equal(rows.to_dense(), reference.scatter(case, np.zeros(shape), cotangent))
    if dtype == "float32":
        assert bool(kernels_in(gradient, np.ones(shape, dtype))) == (backend == "native")


def test_only_rows_that_were_read_get_a_slot():
    def loss(t):
        rows = gather(t, [4, 2, 77, -50], mode="fill", padding_index=2)
        bags = jgather.gather_reduce(t, [8, 9, 2], segment_ids=[0, 5, 0], num_segments=1, padding_index=2)
        return rows.sum() + bags.sum() + lax.stop_gradient(gather(t, 30)).sum()

    assert jax.jit(sparse.grad(loss, sparse=True))(TABLE).ids.tolist() == [0, 4, 8, 50, 50, 50, 50]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.optimized
def test_repeats_are_rounded_once_across_lookups(dtype):
    # Each lookup's 2049 would round to 2048 in either dtype.
    loss = lambda t: sum(gather(t, np.zeros(2049, int)).astype("float32").sum() for _ in range(17))
    rows = jax.jit(sparse.grad(loss, sparse=True))(jnp.zeros(4, dtype))
    assert rows.values.dtype == dtype
    assert rows.values[0] == np.array(17 * 2049).astype(dtype)


@pytest.mark.parametrize(("stored", "used"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_cast_before_the_lookup(stored, used):
    loss = lambda t: gather(t.astype(used), np.ones(257, int)).astype("float32").sum()
    rows = jax.jit(sparse.grad(loss, sparse=True))(jnp.zeros(3, stored))
    assert rows.values.dtype == stored
    assert_array_equal(rows.to_dense(), np.array([0, 257, 0]).astype(stored))


def test_an_eager_call_is_like_jax_grad():
    def loss(params, ids, kind, *, scale):
        rows = gather(params["tables"][0], ids[:2]) + gather(params["tables"][1], ids[1:])
        total = (rows @ params["head"]).sum() * scale
        return (total if kind == "plain" and total > -1e9 else 0.0), {"rows": rows, "count": 2}

    params = {"tables": [TABLE, TABLE + 1], "head": WEIGHTS[:3], "nothing": None}
    marks, ids = {"tables": [True, False], "head": False}, jnp.array([4, 4, 1])
    gradient = sparse.grad(loss, sparse=marks, has_aux=True)
    grads, aux = gradient(params, ids, "plain", scale=2)
    grads["tables"][0] = grads["tables"][0].to_dense()
    jax.tree.map(assert_allclose, (grads, aux), jax.grad(loss, has_aux=True)(params, ids, "plain", scale=2))
    with pytest.raises(IndexError, match="index 50"):
        gradient(params, ids + 46, "plain", scale=2)


def test_no_dead_dense_work_is_left_for_an_eager_call_to_run():
    assert "f32[50,3] =" in str(jax.make_jaxpr(jax.grad(energy))(TABLE, IDS))
    assert "f32[50,3] =" not in str(jax.make_jaxpr(sparse.grad(energy, sparse=True))(TABLE, IDS))


def test_a_marked_and_an_unmarked_leaf_can_share_a_gradient():
    loss = lambda p: energy(p[0] + p[1], IDS)
    rows, dense = jax.jit(sparse.grad(loss, sparse=(True, False)))((TABLE, TABLE))
    assert_allclose(rows.to_dense(), dense, rtol=1e-6)
    assert_allclose(dense, jax.grad(energy)(2 * TABLE, IDS), rtol=1e-6)


def test_transforms_of_the_sparse_gradient(strict_promotion):
    def programs(gradient):
        inner = lambda t: (gradient(t, IDS) ** 2).sum()
        return jax.vmap(gradient, (None, 0))(TABLE, IDS), jax.grad(inner)(TABLE)

    through_rows = lambda t, i: sparse.value_and_grad(energy, sparse=True)(t, i)[1].to_dense()
    got, expected = jax.jit(lambda: (programs(through_rows), programs(jax.grad(energy))))()
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-6), got, expected)


def test_a_step_can_be_exported():
    function = jax.jit(lambda t, i: sparse.value_and_grad(energy, sparse=True)(t, i)[1].to_dense())
    program = jax.export.export(function, platforms=["cpu", "cuda", "tpu"])(TABLE, IDS)
    assert_allclose(program.call(TABLE, IDS), jax.grad(energy)(TABLE, IDS), rtol=1e-6)


def test_float64(x64):
    table = np.random.default_rng(1).normal(size=(50, 3))
    rows = jax.jit(sparse.grad(scanned(energy), sparse=True))(table, IDS.astype("int64"))
    assert_well_formed(rows)
    assert_allclose(rows.to_dense(), jax.grad(scanned(energy))(table, IDS), rtol=1e-14)


@pytest.mark.parametrize(
    ("params", "marks", "loss", "error", "message"),
    [
        ({"a": TABLE, "b": TABLE}, {"a": True}, None, ValueError, r"says nothing about params\['b'\]"),
        ({"a": TABLE}, {"a": False, "c": True}, None, ValueError, r"marks \['c'\]"),
        ({"a": TABLE}, {"a": "yes"}, None, TypeError, "True or False"),
        ({"a": 1.0}, True, None, ValueError, "leading axis"),
        ({"a": IDS}, False, None, TypeError, "int32, which has no gradient"),
        (TABLE, True, lambda t: gather(t, 0), TypeError, "real scalar"),
        (TABLE, True, lambda t: (t.sum(), 1), TypeError, "has_aux=True"),
    ],
)
def test_bad_arguments(params, marks, loss, error, message):
    with pytest.raises(error, match=message):
        sparse.grad(loss or jnp.sum, sparse=marks)(params)
