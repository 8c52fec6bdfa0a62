"""Fused programs whose arrays JAX splits over devices."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jgather
from tests.fuse import generator
from tests.fuse.comparing import assert_same, fates
from tests.fuse.test_random_programs import assert_is_jaxs, with_gradient
from tests.lowering import collectives_in, kernels_compiled


def split_at_random(rng, mesh, arrays):
    """Mostly along the edges, which some arrays lead with, and now and then along any axis that allows it."""
    edges = [("x",), ("y", "x")][rng.integers(2)]

    def put(x):
        spec = [None] * x.ndim
        if x.ndim and len(x) in (generator.GROUPS, generator.EDGES) and rng.random() < 0.9:
            spec[0] = edges
        elif rng.random() < 0.15 and (even := [axis for axis, n in enumerate(x.shape) if n % 2 == 0]):
            spec[rng.choice(even)] = str(rng.choice(["x", "y"]))
        return jax.device_put(x, NamedSharding(mesh, P(*spec)))

    return jax.tree.map(put, arrays)


def make_mesh(kind, shape=(2, 2)):
    return jax.make_mesh(shape, ("x", "y"), (kind,) * 2, devices=jax.devices("cpu")[:4])


@pytest.mark.parametrize("seed", generator.seeds(3))
def test_random_programs(seed, any_size, request):
    if seed % 5 == 0:
        request.getfixturevalue("without_kernels")
    plain, draw = generator.program(seed)
    is_explicit = seed % 3 == 2
    mesh = make_mesh(AxisType.Explicit if is_explicit else AxisType.Auto)
    args = split_at_random(np.random.default_rng(seed), mesh, (draw.floats, draw.others))
    f = jax.sharding.auto_axes(plain, out_sharding=P()) if is_explicit else plain
    function = with_gradient(jgather.fuse(f)) if seed // 4 % 2 else jgather.fuse(with_gradient(f))
    with jax.set_mesh(mesh if seed % 3 else None):
        got = jax.jit(function)(*args)
    try:
        assert_is_jaxs(got, plain, draw)
    except AssertionError:
        # On a mesh JAX's own maximum may drop a NaN, and so may one that `fuse` leaves alone.
        if not (draw.is_extreme and draw.is_wild):
            raise
        with jax.set_mesh(mesh):
            wanted = jax.jit(with_gradient(f))(*args)
        assert_same(got[1], wanted[1], 5e-5, ", ".join(draw.words), draw.regroups)


def rows(x, ids):
    is_explicit = jax.typeof(ids).sharding.mesh.explicit_axes
    return x.at[ids].get(out_sharding=P("x") if is_explicit else None)


def by_node(messages, ids):
    is_explicit = jax.typeof(ids).sharding.mesh.explicit_axes
    return jnp.zeros((64, 16)).at[ids].add(messages, out_sharding=P() if is_explicit else None)


def network(x, w, i, j):
    return (by_node(jnp.tanh(jnp.concatenate([rows(x, i), rows(x, j)], -1) @ w), j) ** 2).mean()


def springs(x, w, i, j):
    return jnp.sqrt(((rows(x[:, :3] * w[0, 0], i) - rows(x[:, :3], j)) ** 2).sum(-1) + 1).mean()


def propagation(x, w, i, j):
    return (by_node(rows(x @ w[:16], i), j) ** 2).mean()


@pytest.mark.parametrize(
    ("model", "kind", "nodes", "fate", "kernel"),
    [
        (network, AxisType.Explicit, P(), "a product on the table's rows", None),
        (network, AxisType.Auto, P("x"), "a product on the table's rows", None),
        (springs, AxisType.Auto, P(), "edge program", "jgather_cpu_programs"),
        (springs, AxisType.Explicit, P("x"), "edge program", "jgather_cpu_programs"),
        (propagation, AxisType.Auto, P(), "edge sum", "jgather_cpu_edges"),
        (propagation, AxisType.Explicit, P(), "edge sum", "jgather_cpu_edges"),
    ],
)
def test_split_edges_stay_where_they_are(model, kind, nodes, fate, kernel, on_cpu):
    rng, mesh = np.random.default_rng(0), make_mesh(kind, (4, 1))
    x, w = rng.normal(size=(64, 16)).astype("float32"), rng.normal(size=(32, 16)).astype("float32") / 8
    args = x, w, *rng.integers(-64, 64, (2, 2**16), np.int32)
    step = jax.grad(jgather.fuse(model), (0, 1))
    with jax.set_mesh(mesh):
        split = jax.device_put(args, (nodes, P(), P("x"), P("x")))
        program = jax.jit(step).lower(*split).compile()
        assert fate in fates(model, *split)
        got = program(*split)
    assert_same(got, jax.jit(jax.grad(model, (0, 1)))(*args), 1e-4)
    assert kernel is None or kernel in kernels_compiled(program)
    assert max(math.prod(shape) for _, shape in collectives_in(program)) < 2 * x.size
    assert nodes != P() or {name for name, _ in collectives_in(program)} == {"all-reduce"}
    assert kind == AxisType.Auto or jax.typeof(got[0]) == jax.typeof(split[0])


@pytest.mark.parametrize("table_spec", [P("x"), P("x", None, "y")], ids=["by example", "also by column"])
def test_each_example_keeps_its_own_table(table_spec, any_size):
    def loss(x, i, j):
        return (jnp.sin((x[i] * x[j]).sum(-1)).sum(-1) ** 2).sum()

    rng, mesh = np.random.default_rng(0), make_mesh(AxisType.Auto)
    args = rng.normal(size=(4, 10, 2)).astype("float32"), *rng.integers(-12, 12, (2, 4, 6, 20), np.int32)
    split = jax.device_put(args, tuple(NamedSharding(mesh, spec) for spec in (table_spec, P("x"), P("x"))))
    step = jax.vmap(jax.value_and_grad(loss))
    program = jax.jit(jgather.fuse(step)).lower(*split).compile()
    assert_same(program(*split), jax.jit(step)(*args))
    if table_spec == P("x"):
        assert "jgather_cpu_programs" in kernels_compiled(program)
        assert not collectives_in(program)


def split_along_sequences(spec, table, *arrays):
    mesh = make_mesh(AxisType.Auto)
    return jax.device_put(table, NamedSharding(mesh, P())), *jax.device_put(arrays, NamedSharding(mesh, spec))


SEQUENCES = [P(None, ("x", "y")), P("x", "y")]


@pytest.mark.parametrize("spec", SEQUENCES)
def test_rows_that_are_split_along_a_sequence_stay_where_they_are(spec, on_cpu):
    rng = np.random.default_rng(0)
    table, rows = (rng.standard_normal(shape, np.float32) for shape in [(8000, 256), (8, 2048, 256)])
    args = table, rows, rng.integers(-8100, 8100, (8, 2048), np.int32)
    f, split = lambda table, rows, ids: table.at[ids].add(rows), split_along_sequences(spec, *args)
    program = jax.jit(jgather.fuse(f)).lower(*split).compile()
    assert_same(program(*split), jax.jit(f)(*args))
    assert fates(f, *split) == ["scatter sum onto an array"]
    assert {name for name, _ in collectives_in(program)} == {"all-reduce"}


@pytest.mark.parametrize("spec", SEQUENCES)
def test_devices_share_a_loop_whose_ids_are_split_along_a_sequence(spec, any_size):
    rng = np.random.default_rng(0)
    args = rng.standard_normal((10, 3), np.float32), *rng.integers(-12, 12, (2, 8, 20), np.int32)
    step = jax.value_and_grad(lambda x, i, j: jnp.sin((x[i] * jnp.cos(x[j])).sum(-1)).sum())
    split = split_along_sequences(spec, *args)
    program = jax.jit(jgather.fuse(step)).lower(*split).compile()
    assert_same(program(*split), jax.jit(step)(*args))
    calls = [line for line in program.as_text().splitlines() if 'target="jgather_cpu_programs"' in line]
    assert {("[40]" in line, "[160]" in line) for line in calls} == {(True, False)}  # A quarter of the edges.
