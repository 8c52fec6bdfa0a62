"""`fuse` inside and outside transforms, control flow and meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jgather
from tests.fuse.comparing import assert_same, fates, graph, propagate
from tests.lowering import kernels_in

pytestmark = pytest.mark.usefixtures("any_size")

EDGES = "jgather_cpu_edges"
X, W, SENDERS, RECEIVERS = graph()


def loss(x, w, layer=propagate):
    return jnp.sin(layer(x, w, SENDERS, RECEIVERS)).sum() + jnp.cos((x[SENDERS] * x[RECEIVERS]).sum(1)) @ w


def gradient(f):
    return jax.value_and_grad(f, (0, 1))


TRANSFORMS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), jnp.cos(w))),
    "linearize": lambda f: lambda x, w: jax.linearize(f, x, w)[1](jnp.cos(x), jnp.cos(w)),
    "hessian": jax.hessian,
    "grad of grad": lambda f: jax.grad(lambda x, w: (jax.grad(f)(x, w) ** 2).sum(), (0, 1)),
    "grad of jvp": lambda f: jax.grad(lambda x, w: jax.jvp(f, (x, w), (x, w))[1], (0, 1)),
    "vmap of grad": lambda f: lambda x, w: jax.vmap(gradient(f), (2, None))(jnp.stack([x, -x], 2), w),
    "grad of vmap": lambda f: gradient(lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, 2 * w])).sum()),
    "remat": lambda f: gradient(jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable)),
    "fuse": lambda f: gradient(jgather.fuse(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_on_either_side(name):
    transform = TRANSFORMS[name]
    wanted = jax.jit(transform(loss))(X, W)
    for function in (transform(jgather.fuse(loss)), jgather.fuse(transform(loss))):
        assert_same(jax.jit(function)(X, W), wanted, 1e-4)
        assert EDGES in kernels_in(function, X, W)


def test_a_bad_index_reads_the_nearest_row_and_gets_no_gradient():
    x, ids = jnp.arange(6.0).reshape(3, 2), jnp.array([[5, 0]])
    value, grad = jax.value_and_grad(jgather.fuse(lambda x: x[ids].sum(1)[0, 0]))(x)
    assert (value, grad.tolist()) == (4, [[1, 0], [0, 0], [0, 0]])


def test_a_stopped_gradient_stays_stopped():
    f = lambda x, w: jax.ops.segment_sum(lax.stop_gradient(x[SENDERS]) * w[:, None], RECEIVERS, 10).sum()
    assert_same(gradient(jgather.fuse(f))(X, W), gradient(f)(X, W))
    assert not jax.grad(jgather.fuse(f))(X, W).any()


def with_own_jvp():
    layer = jax.custom_jvp(propagate)
    layer.defjvp(lambda primals, tangents: (layer(*primals), 3 * tangents[0]))
    return layer


def with_own_vjp():
    layer = jax.custom_vjp(propagate)
    layer.defvjp(lambda *a: (layer(*a), a[1:]), lambda a, g: (3 * propagate(g, *a), None, None, None))
    return layer


LAYERS = {
    "scan": lambda x, *rest: lax.scan(lambda x, _: (jnp.tanh(propagate(x, *rest)), None), x, length=2)[0],
    "switch": lambda x, *rest: lax.switch(rest[1][0] % 2, [propagate, lambda *a: -propagate(*a)], x, *rest),
    "custom_jvp": with_own_jvp(),
    "custom_vjp": with_own_vjp(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_bodies_are_fused_and_keep_their_derivative_rules(name):
    f = lambda x, w: jnp.sin(LAYERS[name](x, w, SENDERS, RECEIVERS)).sum()
    assert set(fates(f, X, W)) == {"edge sum"}
    for function in (gradient(jgather.fuse(f)), jgather.fuse(gradient(f))):
        assert_same(function(X, W), jax.jit(gradient(f))(X, W))


def test_while():
    layer = lambda x: propagate(x, W, SENDERS, RECEIVERS)
    f = lambda x: lax.while_loop(lambda x: abs(layer(x)).max() < 100, lambda x: 2 * layer(x), x)
    assert_same(jgather.fuse(f)(X), f(X))
    assert fates(f, X) == ["edge sum"] * 4


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shard_map(axis_type, check_vma):
    mesh = jax.make_mesh((4,), ("edges",), (axis_type,))
    specs = (PartitionSpec(), *[PartitionSpec("edges")] * 3)

    def local(x, w, senders, receivers):
        messages = jnp.take(x, senders, axis=0, fill_value=2) * w[:, None]
        return lax.psum(jax.ops.segment_sum(messages, receivers, len(x)), "edges")

    def sharded(f):
        layer = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=check_vma)
        return lambda *args: jnp.sin(layer(*args)).sum()

    args = jax.device_put(graph(width=16), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        wanted = jax.jit(gradient(sharded(local)))(*args)
        for function in (
            gradient(jgather.fuse(sharded(local))),
            gradient(sharded(jgather.fuse(local))),
            jgather.fuse(gradient(sharded(local))),
        ):
            assert_same(jax.jit(function)(*args), wanted)
            assert EDGES in kernels_in(function, *args)
        assert {entry.backend for entry in jgather.explain(sharded(local), *args).entries} == {"native"}


@pytest.mark.parametrize("edges", ["40", "n"])
def test_export(edges):
    (length,) = jax.export.symbolic_shape(edges)
    types = [X, *(jax.ShapeDtypeStruct((length,), x.dtype) for x in graph()[1:])]
    f = lambda *args: jnp.sin(propagate(*args)).sum()
    exported = jax.export.export(jax.jit(jgather.fuse(f)))(*types)
    assert "custom_call @jgather" not in exported.mlir_module()
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    assert_same(gradient(restored.call)(*graph()), gradient(f)(*graph()))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_sparse_grad(dtype):
    def f(params):
        rows = params["table"].astype(dtype)[SENDERS].astype(np.float32)
        return jnp.sin(jax.ops.segment_sum(rows * params["w"][:, None], RECEIVERS, 10)).sum()

    params = {"table": np.tile(X, (5, 1)), "w": W}
    grads = jgather.sparse.grad(jgather.fuse(f), sparse={"table": True, "w": False})(params)
    assert isinstance(grads["table"], jgather.sparse.Rows)
    tolerance = 2e-5 if dtype == np.float32 else 3e-2
    assert_same(grads | {"table": grads["table"].to_dense()}, jax.grad(f)(params), tolerance)


def test_a_derivative_rule_may_name_a_mapped_axis():
    shared = jax.custom_jvp(lambda x: x + 0)
    shared.defjvp(lambda primals, tangents: (shared(*primals), lax.pmean(tangents[0], "b")))
    f = lambda x: (shared(x)[SENDERS] ** 2).sum()
    gradient = lambda f: jax.grad(lambda x: jax.vmap(f, axis_name="b")(x).sum())
    assert_same(gradient(jgather.fuse(f))(np.stack([X, 2 * X])), gradient(f)(jnp.stack([X, 2 * X])))


def test_no_tracer_leaks():
    f = jax.grad(lambda x: jnp.tanh(x[SENDERS] - x[RECEIVERS]).sum())
    with jax.checking_leaks():
        assert set(fates(f, X)) == {"edge program"}
