"""`gather_reduce` under JAX's transforms."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgather
from tests.bag_reference import (
    GROUPINGS,
    REDUCTIONS,
    assert_close,
    cotangent_for,
    make_bags,
    with_gradients,
)
from tests.lowering import temporary_bytes

# Each grouping with each reduction would only repeat the same rules.
KINDS = list(zip(GROUPINGS, reversed(REDUCTIONS), strict=True))


def unfused(case):
    """The same function of data and weights, through a dense matrix of memberships."""
    belongs = np.zeros((*case.shape[:1], case.indices.size), bool)
    rows = np.zeros(case.indices.size, int)
    for bag, members in case.members().items():
        for position, row in members:
            lookup = np.ravel_multi_index(position, case.indices.shape)
            belongs[bag][lookup], rows[lookup] = True, row
    belongs, counts = belongs[..., None], belongs.sum(1, keepdims=True)

    def function(data, weights):
        terms = data[rows] * weights.reshape(-1, 1)
        if case.reduce == "max":
            return jnp.where(counts > 0, jnp.where(belongs, terms, -1e9).max(1), 0)
        return jnp.where(belongs, terms, 0).sum(1) / (np.maximum(counts, 1) if case.reduce == "mean" else 1)

    return function


@pytest.mark.parametrize(("grouping", "reduce"), KINDS)
def test_second_derivatives_in_every_order_of_modes(grouping, reduce, backend):
    case = make_bags(np.random.default_rng(0), grouping, reduce)

    def derivatives(function):
        loss = lambda factors: (function(*factors) ** 3).sum()
        orders = [(jax.jacfwd, jax.jacrev), (jax.jacrev, jax.jacfwd), (jax.jacrev, jax.jacrev)]
        return jax.jit(lambda x: [outer(inner(loss))(x) for outer, inner in orders])(
            (case.data, case.weights)
        )

    fused = lambda data, weights: case.run(data, weights, case.indices, case.groups, backend=backend)
    assert_close(derivatives(fused), derivatives(unfused(case)))


@pytest.mark.parametrize(("grouping", "reduce"), [*KINDS, ("offsets", "max")])
@pytest.mark.parametrize("mapped", [(0,), (1,), (2, 3), (0, 1, 2, 3)], ids=str)
def test_vmap_over_any_operands(grouping, reduce, mapped, backend):
    rng = np.random.default_rng(0)
    base, other = (make_bags(rng, grouping, reduce) for _ in range(2))
    names = ("data", "weights", "indices", "groups")
    other = dataclasses.replace(base, **{names[k]: other.operands[k] for k in mapped})
    stack = lambda *xs: jax.tree.map(lambda *leaves: np.stack(leaves, -1), *xs)
    operands = [stack(x, other.operands[k]) if k in mapped else x for k, x in enumerate(base.operands)]
    in_axes = [-1 if k in mapped else None for k in range(4)]
    cotangent = cotangent_for(base)
    function = jax.vmap(with_gradients(base, backend=backend), (None, *in_axes), -1)
    expected = stack(*((case.expected(), case.expected_gradients(cotangent)) for case in (base, other)))
    assert_close(jax.jit(function)(cotangent, *operands), expected)


@pytest.mark.parametrize(("grouping", "reduce"), KINDS)
def test_gradient_of_nested_vmaps_over_tables_and_indices(grouping, reduce, backend):
    rng = np.random.default_rng(0)
    cases = [make_bags(rng, grouping, reduce) for _ in range(3)]
    tables = np.stack([case.data for case in cases[:2]])
    lookups = jax.tree.map(lambda *xs: np.stack(xs), *(case.operands[1:] for case in cases))
    run = lambda data, rest: cases[0].run(data, *rest, backend=backend)
    both = jax.vmap(jax.vmap(run, (0, None)), (None, 0))
    gradient = jax.jit(jax.grad(lambda tables: both(tables, lookups).sum()))(tables)
    expected = np.zeros(tables.shape)
    for t, case in itertools.product(range(2), cases):
        expected[t] += dataclasses.replace(case, data=tables[t]).expected_gradients(np.ones(case.shape))[0]
    assert_close(gradient, expected)


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_vmap_never_copies_an_unmapped_table(reduce, backend):
    table, ids = jax.ShapeDtypeStruct((50_000, 16), jnp.float32), jax.ShapeDtypeStruct((32, 4, 3), jnp.int32)
    bags = jax.vmap(lambda t, i: jgather.gather_reduce(t, i, reduce=reduce, backend=backend), (None, 0))
    assert temporary_bytes(jax.grad(lambda t, i: (bags(t, i) ** 2).sum()), table, ids) < table.size * 4 * 1.5


@pytest.mark.parametrize(("grouping", "reduce"), KINDS)
def test_scan_and_remat(grouping, reduce, backend):
    case = make_bags(np.random.default_rng(0), grouping, reduce)

    def loss(data, weights):
        bags = jax.checkpoint(
            lambda scale: case.run(data, weights * scale, *case.operands[2:], backend=backend)
        )
        return jax.lax.scan(lambda total, x: (total + bags(x).sum(), None), 0.0, jnp.array([1.0, 2.0]))[0]

    gradients = jax.jit(jax.grad(loss, (0, 1)))(case.data, case.weights)
    assert_close(gradients, case.expected_gradients(np.full(case.shape, 3)))


def test_linear_transpose_in_either_factor(backend):
    case = make_bags(np.random.default_rng(0), "offsets", "mean")
    cotangent = cotangent_for(case)
    run = lambda data, weights, **options: case.run(
        data, weights, *case.operands[2:], backend=backend, **options
    )
    in_data = jax.linear_transpose(lambda data: run(data, case.weights), case.data)
    in_weights = jax.linear_transpose(lambda weights: run(case.data, weights), case.weights)
    assert_close((*in_data(cotangent), *in_weights(cotangent)), case.expected_gradients(cotangent))
    assert_close(jax.linear_transpose(in_data, cotangent)((case.data,)), (case.expected(),))
    with pytest.raises(TypeError, match="gather_reduce: only a sum or a mean is linear"):
        jax.linear_transpose(lambda data: run(data, case.weights, reduce="max"), case.data)(cotangent)


@pytest.mark.parametrize(("grouping", "reduce"), KINDS)
def test_export_with_symbolic_shapes(grouping, reduce):
    case = make_bags(np.random.default_rng(0), grouping, reduce, bags=70, size=17)
    lookups = "b, n" if grouping == "last axis" else "n"
    groups = {name: "b" if name == "offsets" else "n" for name in case.groups}
    shapes = ("_, w" if grouping == "segment_ids" else "b, w", "r, w", lookups, lookups, groups)
    arguments = (cotangent_for(case), *case.operands)
    specs = jax.export.symbolic_args_specs(arguments, shapes)
    exported = jax.export.export(jax.jit(with_gradients(case)), platforms=["cpu", "cuda", "tpu"])(*specs)
    assert "custom_call @jgather" not in exported.mlir_module()
    assert_close(exported.call(*arguments), (case.expected(), case.expected_gradients(arguments[0])))
