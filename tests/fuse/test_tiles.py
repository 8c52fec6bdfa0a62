"""Tiles around matrix products whose arrays have only some of the ids' axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jgather
from tests.fuse.comparing import assert_same, fates
from tests.lowering import temporary_bytes

# The looked-up rows are `nkd`, for ids `nk`.
PRODUCTS = {
    "a matrix for each point": "nkd,ndc->nkc",
    "queries for each point": "nkd,ncd->nck",
    "a sum of outer products for each point": "nkd,nkc->ndc",
    "a matrix for each neighbour": "nkd,kdc->nkc",
    "a sum of outer products for each neighbour": "nkd,nkc->kdc",
    "neighbours that are mixed": "nkd,kc->ndc",
    "neighbours that are joined": "nkd,kdc->nc",
}


def product(spelling, **lengths):
    """The function, and a table, the other operand and ids, of which a few are bad."""
    rng, rows = np.random.default_rng(0), 50
    other = spelling.split("->")[0].split(",")[1]
    shapes = (rows, lengths["d"]), [lengths[axis] for axis in other]
    ids = rng.integers(-2, rows + 2, (lengths["n"], lengths["k"]), np.int32)

    def f(table, other, ids):
        return jnp.tanh(jnp.einsum(spelling, table.at[ids].get(mode="fill", fill_value=0), other))

    return f, (*(rng.standard_normal(shape, np.float32) / 8 for shape in shapes), ids)


def with_gradients(f):
    return jax.value_and_grad(lambda *args: (f(*args) ** 2).sum(), (0, 1))


def in_float64(spelling, table, other, ids):
    """What `with_gradients` should give."""
    inputs, result = spelling.split("->")
    own, others = inputs.split(",")
    is_good = (ids < len(table))[..., None]
    rows = np.where(is_good, np.float64(table)[ids % len(table)], 0)
    y = np.tanh(np.einsum(spelling, rows, np.float64(other)))
    slopes, of_table = 2 * y * (1 - y * y), np.zeros(table.shape)
    np.add.at(of_table, ids % len(table), is_good * np.einsum(f"{result},{others}->{own}", slopes, other))
    of_other = np.einsum(f"{result},{own}->{others}", slopes, rows)
    return jax.tree.map(np.float32, ((y * y).sum(), (of_table, of_other)))


@pytest.mark.parametrize("name", PRODUCTS)
def test_values_and_gradients_where_the_last_tile_overlaps(name, any_size):
    f, args = product(PRODUCTS[name], n=23, k=17, d=33, c=35)
    fused = jgather.fuse(with_gradients(f), memory=2**14)
    assert set(fates(fused, *args)) == {"tiles"}
    assert_same(fused(*args), in_float64(PRODUCTS[name], *args))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["a matrix for each point", "a matrix for each neighbour"])
def test_devices_share_the_points(name, kind, any_size):
    f, (table, other, ids) = product(PRODUCTS[name], n=24, k=17, d=33, c=35)
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu")[:4])
    step = with_gradients(f)
    fused = jgather.fuse(
        jax.sharding.auto_axes(step, out_sharding=P()) if kind == AxisType.Explicit else step
    )
    with jax.set_mesh(mesh):
        args = table, other, jax.device_put(ids, NamedSharding(mesh, P("x")))
        assert "tiles" in fates(fused, *args)
        assert_same(jax.jit(fused)(*args), in_float64(PRODUCTS[name], table, other, ids))


@pytest.mark.optimized
@pytest.mark.parametrize("name", PRODUCTS)
def test_no_lookup_gets_its_own_copy_of_a_matrix(name, on_cpu):
    f, args = product(PRODUCTS[name], n=2048, k=64, d=64, c=48)
    step = with_gradients(f)
    assert temporary_bytes(jgather.fuse(step), *args) < temporary_bytes(step, *args) / 2


@pytest.mark.optimized
def test_a_bound_on_memory_holds_for_a_few_long_lists_of_lookups(on_cpu):
    f, args = product(PRODUCTS["a matrix for each point"], n=16, k=8192, d=64, c=64)
    step = with_gradients(f)
    assert temporary_bytes(jgather.fuse(step, memory=2**23), *args) < 2**24 < temporary_bytes(step, *args) / 4


@pytest.mark.optimized
def test_results_are_not_stored_in_another_order_and_then_transposed(on_cpu):
    f, args = product("nkd,ndc->nkc", n=4, k=32_000, d=32, c=64)
    assert temporary_bytes(jgather.fuse(f), *args) <= temporary_bytes(f, *args)
