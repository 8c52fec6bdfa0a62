"""Sparse steps on eight CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jgather
from jgather import gather, optim, sparse
from tests.lowering import collective_sizes, temporary_bytes
from tests.primitives.test_meshes import AUTOMATIC, EXPLICIT, IDS, TABLES, put
from tests.training.test_sparse_grad import assert_well_formed, energy, scanned

RNG = np.random.default_rng(0)
TABLE, INDICES = RNG.normal(size=(64, 4)).astype("float32"), RNG.integers(-64, 64, (8, 4), np.int32)
OPTIMIZERS = {
    "adam": optax.chain(optim.clip_by_global_norm(1.0), optim.adam(0.1)),
    "rowwise": optim.rowwise_adagrad(0.1),
}


def loss(table, ids):
    return energy(table, ids) + (jgather.gather_reduce(table, ids, reduce="mean") ** 2).sum()


def step_of(optimizer, gradient):
    def step(table, state, ids):
        value, grads = gradient(table, ids)
        updates, state = optimizer.update(grads, state)
        return optim.apply_updates(table, updates), state, value

    return step


def sparse_step(optimizer):
    return step_of(optimizer, sparse.value_and_grad(loss, sparse=True))


@pytest.fixture(scope="module")
def dense_results():
    steps = {name: jax.jit(step_of(o, jax.value_and_grad(loss))) for name, o in OPTIMIZERS.items()}
    return {name: steps[name](TABLE, o.init(TABLE), INDICES) for name, o in OPTIMIZERS.items()}


@pytest.mark.parametrize("mesh", [EXPLICIT, AUTOMATIC], ids=["explicit", "automatic"])
@pytest.mark.parametrize(
    ("table", "ids", "name"),
    [
        ("rows", "same axis", "adam"),
        ("rows", "other axis", "rowwise"),
        ("replicated", "all axes", "adam"),
        ("both", "replicated", "rowwise"),
    ],
)
def test_a_step_equals_the_dense_one_on_one_device(mesh, table, ids, name, dense_results):
    with jax.set_mesh(mesh):
        params = put(mesh, TABLE, TABLES[table])
        state = OPTIMIZERS[name].init(params)
        results = jax.jit(sparse_step(OPTIMIZERS[name]))(params, state, put(mesh, INDICES, IDS[ids]))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-6), results, dense_results[name])
    assert results[0].sharding.is_equivalent_to(params.sharding, 2)


def test_a_mesh_that_is_not_in_context(dense_results):
    table, ids, optimizer = (
        put(EXPLICIT, TABLE, P("x", "y")),
        put(EXPLICIT, INDICES, P("y")),
        OPTIMIZERS["adam"],
    )
    got = jax.jit(sparse_step(optimizer))(table, optimizer.init(table), ids)[0]
    assert_allclose(got, dense_results["adam"][0], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("ids", "name"), list(zip(IDS, [*OPTIMIZERS] * 2, strict=True)))
def test_a_row_sharded_step_moves_and_makes_only_batch_sized_data(ids, name):
    with jax.set_mesh(EXPLICIT):
        table = jax.ShapeDtypeStruct((2**24, 4), "float32", sharding=NamedSharding(EXPLICIT, P("x")))
        operands = table, jax.eval_shape(OPTIMIZERS[name].init, table), put(EXPLICIT, INDICES, IDS[ids])
        step = sparse_step(OPTIMIZERS[name])
        assert 0 < max(collective_sizes(step, *operands)) <= 8 * INDICES.size * 4
        assert temporary_bytes(step, *operands, donate_argnums=(0, 1)) < 2**20


def test_control_flow_on_an_explicit_mesh():
    looped = scanned(jax.checkpoint(lambda t, i: lax.cond(i.sum() > 0, energy, lambda t, i: 0.0, t, i)))
    with jax.set_mesh(EXPLICIT):
        operands = put(EXPLICIT, TABLE, P("x", "y")), put(EXPLICIT, INDICES, P(None, "x"))
        got = jax.jit(lambda *a: sparse.grad(looped, sparse=True)(*a).to_dense())(*operands)
    assert_allclose(got, jax.jit(jax.grad(looped))(TABLE, INDICES), rtol=1e-5, atol=1e-6)


def per_device(function, check_vma=True):
    return jax.shard_map(function, mesh=AUTOMATIC, in_specs=(P(), P("x")), out_specs=P(), check_vma=check_vma)


def summed(t, ids):
    return lax.psum(energy(t, ids), "x")


@pytest.mark.parametrize(
    "gradient",
    [
        sparse.grad(per_device(summed), sparse=True),
        sparse.grad(per_device(summed, check_vma=False), sparse=True),
        per_device(sparse.grad(summed, sparse=True)),
        per_device(lambda t, i: sparse.value_and_grad(energy, sparse=True)(t, i)[1]),
    ],
    ids=["round shard_map", "unchecked", "inside shard_map", "a loss for each device"],
)
def test_data_parallel_shard_map(gradient):
    rows = jax.jit(gradient)(TABLE, INDICES)
    assert_well_formed(rows)
    expected = np.zeros_like(TABLE)
    np.add.at(expected, INDICES, np.cos(TABLE[INDICES]))
    assert_allclose(rows.to_dense(), expected, rtol=1e-5, atol=1e-6)


def test_a_table_that_shard_map_splits_is_refused():
    split = jax.shard_map(
        lambda t: lax.psum(gather(t, 0).sum(), "x"), mesh=AUTOMATIC, in_specs=P("x"), out_specs=P()
    )
    with pytest.raises(ValueError, match="comes from `shard_map`"):
        jax.eval_shape(sparse.grad(split, sparse=True), jnp.asarray(TABLE))
