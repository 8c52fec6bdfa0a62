"""When the kernels take over from XLA on an automatic mesh, and what then moves between the devices."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jgather
from tests import reference
from tests.lowering import collectives_in, kernels_compiled
from tests.primitives.test_meshes import AUTOMATIC, put

pytestmark = pytest.mark.usefixtures("on_cpu")

RNG = np.random.default_rng(0)
TABLE = reference.whole_numbers(RNG, (96, 8))
IDS = RNG.integers(0, 96, (3072, 8), np.int32)


def summed(ids, values, rows=96):
    sums = np.zeros((rows, *values.shape[ids.ndim :]))
    np.add.at(sums, ids, values)
    return sums


def gradient(table, ids):
    return jax.grad(lambda table: (jgather.gather(table, ids) ** 2).sum() / 2)(table)


def run(function, *args, **jit_options):
    """The results, the kernels that gave them, and the collectives."""
    program = jax.jit(function, **jit_options).lower(*args).compile()
    return program(*args), kernels_compiled(program), collectives_in(program)


@pytest.mark.parametrize("in_context", [False, True])
def test_a_data_parallel_step_keeps_every_kernel_and_only_adds_up_gradients(in_context):
    def loss(table, ids):
        rows = jgather.gather(table, ids)
        bags = jgather.gather_reduce(table, ids, reduce="mean")
        between = jgather.interpolate(table, ids[..., None] / 2)
        largest = jgather.segment_max(rows.reshape(-1, 8), ids.ravel() // 2, 48)
        return sum((x**2).mean() for x in (rows, bags, between, largest))

    with jax.set_mesh(AUTOMATIC if in_context else None):
        got, kernels, moved = run(jax.grad(loss), put(AUTOMATIC, TABLE, P()), put(AUTOMATIC, IDS, P("x")))
    assert_allclose(got, jax.jit(jax.grad(loss))(TABLE, IDS), rtol=1e-4, atol=1e-6)
    assert kernels == {"jgather_cpu", "jgather_cpu_edges", "jgather_cpu_grids"}
    assert {kind for kind, _ in moved} == {"all-reduce"}
    assert max(math.prod(shape) for _, shape in moved) == TABLE.size


@pytest.mark.parametrize(("shape", "spec"), [((2, 3), P(("b", "a"))), ((3, 2), P("a"))], ids=str)
def test_any_devices_in_any_order_given_only_to_jit(shape, spec):
    mesh = Mesh(np.reshape([jax.devices("cpu")[n] for n in (7, 2, 5, 0, 3, 4)], shape), ("a", "b"))
    splits = NamedSharding(mesh, P(None, "b" if spec == P("a") else None)), NamedSharding(mesh, spec)
    ids = np.tile(IDS, (2, 1))
    got, kernels, _ = run(gradient, TABLE, ids, in_shardings=splits)
    assert_array_equal(got, summed(ids, TABLE[ids]))
    assert kernels


def test_scan_and_vmap():
    def step(table, ids):
        return jax.lax.scan(lambda _, own: (None, jax.vmap(gradient, (None, 0))(table, own)), None, ids)[1]

    ids = RNG.integers(0, 96, (2, 4, 8192), np.int32)
    got, kernels, moved = run(step, put(AUTOMATIC, TABLE, P()), put(AUTOMATIC, ids, P(None, "x")))
    assert_array_equal(got, [[summed(x, TABLE[x]) for x in own] for own in ids])
    assert kernels
    assert not moved


@pytest.mark.parametrize("ids_spec", [P("x"), P("y")], ids=str)
def test_a_table_that_is_split_by_rows_does_not_move(ids_spec):
    def step(table, ids):
        return table - gradient(table, ids) - jax.grad(lambda x: jgather.gather_reduce(x, ids).sum())(table)

    table, ids = reference.whole_numbers(RNG, (8192, 8)), RNG.integers(0, 8192, (16, 4), np.int32)
    got, _, moved = run(step, put(AUTOMATIC, table, P("x")), put(AUTOMATIC, ids, ids_spec))
    assert_array_equal(got, table - summed(ids, table[ids] + 1, 8192))
    assert 0 < max(math.prod(shape) for _, shape in moved) <= ids.size * 8


@pytest.mark.parametrize("ids_spec", [P(), P("x")], ids=str)
@pytest.mark.parametrize("other_spec", [P("x"), P("y"), P(("y", "x"))], ids=str)
@pytest.mark.parametrize("others", [1, 4])
def test_of_two_tables_that_are_split_by_rows_only_the_named_rows_move(ids_spec, other_spec, others):
    def step(a, b, i, j):
        dots = lambda a, b: jgather.gather_dot(a, i, b, j, padding_index=5)
        slopes = jax.grad(lambda a, b: dots(a, b).sum(), (0, 1))(a, b)
        return a - slopes[0], b - slopes[1], dots(a, b)

    a, b = reference.whole_numbers(RNG, (2, 8192, 16))
    i, j = RNG.integers(-8192, 8192, (256, 4), np.int32), RNG.integers(-8192, 8192, (256, others), np.int32)
    i[0, 0] = j[1, 0] = 5
    specs = P("x"), other_spec, ids_spec, ids_spec
    got, _, moved = run(step, *(put(AUTOMATIC, *pair) for pair in zip((a, b, i, j), specs, strict=True)))
    j = np.broadcast_to(j, i.shape)
    is_kept = ((i != 5) & (j != 5))[..., None]
    assert_array_equal(got[0], a - summed(i, b[j] * is_kept, 8192))
    assert_array_equal(got[1], b - summed(j, a[i] * is_kept, 8192))
    assert_array_equal(got[2], (a[i] * b[j] * is_kept).sum(-1))
    assert 0 < max(math.prod(shape) for _, shape in moved) <= i.size * 16


@pytest.mark.parametrize("stack_spec", [None, "y"])
@pytest.mark.parametrize("others", [1, 4])
def test_stacks_of_tables_that_are_split_by_rows_do_not_move(stack_spec, others):
    def step(a, b, i, j):
        over_stack = jax.vmap(jgather.gather_dot)
        dots = lambda a, b: jax.vmap(over_stack, (None, 0, None, 0))(a, i, b, j)
        slopes = jax.grad(lambda a, b: dots(a, b).sum(), (0, 1))(a, b)
        return dots(a, b), a - slopes[0], b - slopes[1]

    a, b = reference.whole_numbers(RNG, (2, 4, 2048, 16))
    i, j = (RNG.integers(-2048, 2048, (3, 4, 8, n), np.int32) for n in (4, others))
    specs = *[P(stack_spec, "x")] * 2, P(), P()
    got, _, moved = run(step, *(put(AUTOMATIC, *pair) for pair in zip((a, b, i, j), specs, strict=True)))
    stack, j = np.arange(4)[:, None, None], np.broadcast_to(j, i.shape)
    slopes = np.zeros((2, *a.shape), a.dtype)
    np.add.at(slopes[0], (stack, i), b[stack, j])
    np.add.at(slopes[1], (stack, j), a[stack, i])
    assert_array_equal(got[0], (a[stack, i] * b[stack, j]).sum(-1))
    assert_array_equal(got[1:], [a, b] - slopes)
    assert 0 < max(math.prod(shape) for _, shape in moved) <= i.size * 16


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_uneven_shards_stay_with_xla_unless_kernels_are_required(backend):
    def function(values, ids):
        split = jax.lax.with_sharding_constraint((values[3:], ids[3:]), NamedSharding(AUTOMATIC, P("x")))
        return jgather.segment_sum(*split, 96, backend=backend)

    ids, values = IDS.ravel(), reference.whole_numbers(RNG, (IDS.size, 8))
    got, kernels, _ = run(function, put(AUTOMATIC, values, P("x")), put(AUTOMATIC, ids, P("x")))
    assert_array_equal(got, summed(ids[3:], values[3:]))
    assert bool(kernels) == (backend == "native")


def test_a_sparse_step_runs_its_kernels_on_a_replicated_table():
    def step(table, ids):
        rows = jgather.sparse.grad(lambda x: (jgather.gather(x, ids) ** 2).sum() / 2, sparse=True)(table)
        optimizer = jgather.optim.sgd(1.0)
        return jgather.optim.apply_updates(table, optimizer.update(rows, optimizer.init(table))[0])

    table, ids = reference.whole_numbers(RNG, (4096, 8)), IDS[:16]
    got, kernels, moved = run(step, put(AUTOMATIC, table, P()), put(AUTOMATIC, ids, P("x")))
    assert_array_equal(got, table - summed(ids, table[ids], 4096))
    assert "jgather_cpu_rows" in kernels
    assert max(math.prod(shape) for _, shape in moved) <= ids.size * 8


def test_float64_that_is_compiled_after_it_was_switched_off():
    with jax.enable_x64(True):
        table = TABLE.astype(np.float64) + 2.0**-30
        args = put(AUTOMATIC, table, P()), put(AUTOMATIC, IDS, P("x"))
        lowered = jax.jit(gradient).lower(*args)
    program = lowered.compile()
    with jax.enable_x64(True):
        assert_array_equal(program(*args), summed(IDS, table[IDS]))
    assert kernels_compiled(program)


def test_saved_programs():
    args, wanted = (put(AUTOMATIC, TABLE, P()), put(AUTOMATIC, IDS, P("x"))), summed(IDS, TABLE[IDS])
    saved = serialize_executable.serialize(jax.jit(gradient).lower(*args).compile())
    loaded = serialize_executable.deserialize_and_load(*saved, backend="cpu")
    assert_array_equal(loaded(*args), wanted)
    assert kernels_compiled(loaded)
    exported = jax.export.export(jax.jit(gradient))(*args)
    assert "custom_call" not in exported.mlir_module().replace("custom_call @Sharding", "")
    assert_array_equal(exported.call(*args), wanted)


def test_only_a_call_that_kernels_may_take_names_a_callback():
    """The name differs in each process, which makes JAX's persistent cache miss."""

    def has_callback(ids, backend="auto"):
        function = jax.jit(lambda ids: jgather.segment_sum(jnp.ones(ids.size), ids, 96, backend=backend))
        return "CustomSPMDPartitioning" in function.lower(ids).as_text()

    split = put(AUTOMATIC, IDS.ravel(), P("x"))
    assert has_callback(split)
    assert not has_callback(split, "xla")
    assert not has_callback(IDS.ravel())
    assert not has_callback(put(AUTOMATIC, IDS[0], P("x")))
