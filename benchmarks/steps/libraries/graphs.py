"""jraph's layers on a padded batch of graphs, and a differential equation on a graph, by diffrax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from benchmarks.steps.libraries.training import ids, with_momentum
from benchmarks.steps.program import Call, Tree
from benchmarks.steps.synthetic import normal, scaled

_NODES, _EDGES, _CLASSES = 200, 2000, 8  # Of each graph in a batch.


def _batch(rng: Generator, count: float, edge_width: int = 0) -> Any:
    """Graphs joined into one, and padded by a tenth."""
    import jraph

    graphs = [
        jraph.GraphsTuple(
            nodes=normal(rng, _NODES, 64),
            edges=normal(rng, _EDGES, edge_width) if edge_width else None,
            globals=normal(rng, 1, edge_width) if edge_width else None,
            senders=ids(rng, _NODES, _EDGES),
            receivers=ids(rng, _NODES, _EDGES),
            n_node=np.array([_NODES]),
            n_edge=np.array([_EDGES]),
        )
        for _ in range(max(1, round(count)))
    ]
    nodes, edges = (len(graphs) * each * 11 // 10 for each in (_NODES, _EDGES))
    return jraph.pad_with_graphs(jraph.batch_np(graphs), nodes, edges, len(graphs) + 1)


def _classify_nodes(rng: Generator, network: Callable[[Tree, Any], Any], params: Tree, graph: Any) -> Call:
    import jraph
    import optax

    def loss(params: Tree, graph: Any, labels: jax.Array) -> jax.Array:
        graph = network(params, graph)
        losses = optax.softmax_cross_entropy_with_integer_labels(graph.nodes @ params["head"], labels)
        return losses.mean(where=jraph.get_node_padding_mask(graph))

    params = params | {"head": normal(rng, 64, _CLASSES, std=0.1)}
    return with_momentum(loss, params, graph, ids(rng, _CLASSES, len(graph.nodes)))


def convolution(rng: Generator, scale: float) -> Call:
    """Two layers of `GraphConvolution`, with self edges."""
    import jraph

    def network(params: Tree, graph: Any) -> Any:
        for w in params["layers"]:
            graph = jraph.GraphConvolution(lambda x, w=w: jax.nn.relu(x @ w), add_self_edges=True)(graph)
        return graph

    params = {"layers": [normal(rng, 64, 64, std=0.12) for _ in range(2)]}
    return _classify_nodes(rng, network, params, _batch(rng, 100 * scale))


def attention(rng: Generator, scale: float) -> Call:
    """`GAT` with four heads, whose score is a layer on both ends' rows, concatenated."""
    import jraph

    def network(params: Tree, graph: Any) -> Any:
        def score(sent: jax.Array, received: jax.Array, _: Any) -> jax.Array:
            return jax.nn.leaky_relu(jnp.concatenate([sent, received], axis=-1) @ params["score"], 0.2)

        return jraph.GAT(lambda x: (x @ params["query"]).reshape(-1, 4, 16), score)(graph)

    params = {"query": normal(rng, 64, 64, std=0.12), "score": normal(rng, 32, 1, std=0.12)}
    return _classify_nodes(rng, network, params, _batch(rng, 50 * scale))


def graph_network(rng: Generator, scale: float) -> Call:
    """A `GraphNetwork` that updates edges and nodes with a dense layer each, on `concatenated_args`."""
    import jraph

    def layer(w: jax.Array) -> Callable[..., jax.Array]:
        return jraph.concatenated_args(lambda x: jax.nn.silu(x @ w))

    def network(params: Tree, graph: Any) -> Any:
        return jraph.GraphNetwork(layer(params["edge"]), layer(params["node"]))(graph)

    params = {"edge": normal(rng, 160, 64, std=0.05), "node": normal(rng, 208, 64, std=0.05)}
    return _classify_nodes(rng, network, params, _batch(rng, 30 * scale, edge_width=16))


def diffusion(rng: Generator, scale: float) -> Call:
    """The gradient, by diffrax's default adjoint, of four `Tsit5` steps of an equinox vector field."""
    import diffrax
    import equinox as eqx

    nodes, edges = scaled(4000, scale), scaled(40_000, scale)

    class Field(eqx.Module):
        weights: jax.Array

        def __call__(self, _: Any, x: jax.Array, graph: tuple[jax.Array, jax.Array]) -> jax.Array:
            senders, receivers = graph
            return jnp.tanh(jax.ops.segment_sum(x[senders] * self.weights[:, None], receivers, nodes)) - x

    def loss(field: Field, x: jax.Array, graph: tuple[jax.Array, jax.Array]) -> jax.Array:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field), diffrax.Tsit5(), 0.0, 1.0, 0.25, x, graph, max_steps=8
        )
        return jnp.mean(solution.ys**2)

    def step(*args: Any) -> Any:
        return eqx.filter_value_and_grad(loss)(*args)

    graph = ids(rng, nodes, edges), ids(rng, nodes, edges)
    return step, (Field(normal(rng, edges, std=0.2)), normal(rng, nodes, 32), graph)
