"""Layers of other libraries, unedited."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import jgather
from tests.flax_nnx import needs_nnx, nnx
from tests.fuse.comparing import assert_same, fates

pytestmark = pytest.mark.usefixtures("any_size")

RNG = np.random.default_rng(0)
BAGS = RNG.integers(-3, 12, (6, 5))


def check(loss, params, *expected, gradient=jax.value_and_grad):
    wanted = jax.jit(lambda: gradient(loss)(params))()
    for function in (gradient(jgather.fuse(loss)), jgather.fuse(gradient(loss))):
        assert_same(function(params), wanted)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(wanted))
    assert set(expected) <= set(fates(loss, params))


def test_linen_embed_with_a_tied_head():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, ids):
            embed = linen.Embed(12, 8)
            return embed.attend(embed(ids).mean(1))

    model = Model()
    check(
        lambda params: jnp.sin(model.apply(params, BAGS)).sum(),
        model.init(jax.random.key(0), BAGS),
        "edge sum",
    )


@pytest.mark.optimized
def test_a_bfloat16_embed_gets_the_exact_gradient():
    layer, ids = linen.Embed(4, 8, dtype=jnp.bfloat16), np.zeros(1001, int)
    loss = lambda params: jax.nn.relu(layer.apply(params, ids)).astype(np.float32).sum()
    params = {"params": {"embedding": jnp.ones((4, 8))}}
    first_row = lambda gradient: gradient(params)["params"]["embedding"][0].tolist()
    assert first_row(jax.grad(jgather.fuse(loss))) == first_row(jgather.fuse(jax.grad(loss))) == [1001] * 8
    assert first_row(jax.grad(loss)) != [1001] * 8


@needs_nnx
def test_nnx_embed():
    structure, state = nnx.split(nnx.Embed(12, 8, rngs=nnx.Rngs(0)))
    check(lambda state: jnp.sin(nnx.merge(structure, state)(BAGS).sum(1)).sum(), state, "edge sum")


def test_equinox_embedding():
    import equinox as eqx

    def loss(model):
        words, head = model
        return jax.vmap(head)(jax.vmap(jax.vmap(words))(BAGS % 12).mean(1)).sum()

    key = jax.random.key(0)
    model = eqx.nn.Embedding(12, 8, key=key), eqx.nn.MLP(8, 2, 4, 1, key=key)
    check(loss, model, "edge sum", gradient=eqx.filter_value_and_grad)


@pytest.mark.parametrize("name", ["convolution", "attention", "network"])
def test_jraph(name):
    import jraph

    senders, receivers = RNG.integers(9, size=(2, 30))
    nodes, edges = (RNG.normal(size=(count, 8)).astype(np.float32) for count in (9, 30))
    sizes = {"n_node": np.array([4, 5]), "n_edge": np.array([10, 20])}
    graph = jraph.GraphsTuple(nodes, edges, receivers, senders, globals=None, **sizes)

    def loss(w):
        project = lambda x: x @ w
        layer = {
            "convolution": jraph.GraphConvolution(project, add_self_edges=True),
            "attention": jraph.GAT(project, lambda s, r, _: (s * r).sum(-1, keepdims=True), jnp.tanh),
            "network": jraph.GraphNetwork(lambda e, s, *_: s * project(e), lambda n, s, r, _: s + r),
        }[name]
        return jnp.sin(layer(graph._replace(nodes=project(nodes))).nodes).sum()

    check(
        loss,
        RNG.normal(size=(8, 8)).astype(np.float32) / 3,
        "edge program" if name == "network" else "edge sum",
        *["edge dot"] * (name == "attention"),
    )
