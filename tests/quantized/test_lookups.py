"""`gather` and `gather_reduce` on a quantised table give what they would on its values."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jgather
from jgather.nn import linen
from jgather.quantized import quantize
from tests import reference
from tests.bag_reference import ALL_REDUCTIONS, GROUPINGS, assert_close, cotangent_for, make_bags
from tests.flax_nnx import needs_nnx, nnx
from tests.lowering import collective_sizes, kernels_in, temporary_bytes
from tests.quantized.reference import random_table

# A row's shape, the weights' heads, and the options of `quantize`.
ROWS = [
    ((37,), (), {"bits": 8}),
    ((150,), (), {"bits": 4}),
    ((2, 19), (2,), {"bits": 4, "block_size": 7}),
    ((72,), (72,), {"bits": 8, "block_size": 32}),
    ((3, 2), (1, 2), {"bits": 4}),
]


def quantized_bags(seed, grouping, reduce, row, heads, options, **sizes):
    rng = np.random.default_rng(seed)
    case = make_bags(rng, grouping, reduce, width=row, heads=heads, **sizes)
    table, values = random_table(rng, case.data.shape, **options)
    return replace(case, data=values), table


def result_and_gradient(case, **options):
    def function(table, weights, *indices):
        result, pull_back = jax.vjp(lambda w: case.run(table, w, *indices, **options), weights)
        return result, *pull_back(cotangent_for(case) + jnp.zeros_like(result))

    return function


def expected(case):
    return case.expected(), case.expected_gradients(cotangent_for(case))[1]


@pytest.mark.parametrize("number", [0, 1, 3, 5, 7, 8, 9, 11, 12, 14])
def test_bags_and_their_weights_gradient(number, backend, small_inputs_loop):
    kinds = GROUPINGS[number % 3], ALL_REDUCTIONS[number // 3], *ROWS[number % 5]
    case, table = quantized_bags(number, *kinds)
    function, operands = result_and_gradient(case, backend=backend), (table, *case.operands[1:])
    lowered = jax.jit(function).lower(*operands)
    assert ("jgather_cpu_edges" in lowered.as_text()) == (backend == "native")
    assert_close(lowered.compile()(*operands), expected(case))


@pytest.mark.parametrize(("bits", "reduce"), [(8, "sum"), (4, "mean")])
def test_many_long_bags_without_weights(bits, reduce, backend):
    case, table = quantized_bags(0, "offsets", reduce, (200,), (), {"bits": bits}, weighted=False, size=700)
    assert_close(case.run(table, *case.operands[1:], backend=backend), case.expected())


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("row", "options"),
    [
        ((2, 550), {"bits": 8, "block_size": 109}),
        ((2, 1051), {"bits": 4, "block_size": 77}),
        ((2201,), {"bits": 4}),
    ],
)
def test_wide_rows_in_short_bags(row, options, weighted, backend):
    rng = np.random.default_rng(0)
    table, values = random_table(rng, (9, *row), **options)
    # Rows of 8 bits are summed four at a time, and those of 4 whole only in the shortest bags.
    lengths = rng.permutation(12) % (12 if options["bits"] == 8 else 3)
    ids, offsets = rng.integers(9, size=lengths.sum()), np.cumsum(lengths) - lengths
    weights = rng.normal(size=(len(ids), *row[:-1])).astype(np.float32) if weighted else None
    terms = values[ids].astype(np.float64) * (weights[..., None] if weighted else 1)
    sums = jgather.gather_reduce(table, ids, offsets=offsets, weights=weights, backend=backend)
    assert_close(sums, np.stack([bag.sum(0) for bag in np.split(terms, offsets[1:])]))
    np.testing.assert_array_equal(jgather.gather(table, ids, backend=backend), values[ids])


@pytest.mark.parametrize("width", [40, 1030])
def test_long_sums_of_8_bits_are_as_exact_as_those_of_floats(width):
    rng = np.random.default_rng(0)
    table, values = random_table(rng, (50, width))
    ids, weights = rng.integers(50, size=(4, 250)), rng.uniform(size=(4, 250)).astype(np.float32)
    sums = jax.jit(partial(jgather.gather_reduce, backend="native"))
    exact = (values[ids].astype(np.float64) * weights[..., None]).sum(1)
    ours, of_floats = (np.linalg.norm(sums(x, ids, weights=weights) - exact) for x in (table, values))
    assert ours < 1.5 * of_floats
    weights[1, 5] = np.inf
    np.testing.assert_array_equal(sums(table, ids, weights=weights)[1], values[ids[1, 5]] * np.inf)


def test_half_precision_is_rounded_once(backend):
    table, values = random_table(np.random.default_rng(0), (5, 9), jnp.bfloat16)
    call = partial(jgather.gather_reduce, table, np.arange(500)[None] % 5, backend=backend)
    assert (call().dtype, call(dtype="float32").dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(call(dtype="float32"), 100 * values.sum(0, keepdims=True))
    assert_close(call(), 100 * values.sum(0, keepdims=True), 2**-8)


@pytest.mark.parametrize("seed", range(12))
def test_gathers_have_the_bits_of_the_values(seed, backend):
    rng = np.random.default_rng(seed)
    while len((case := reference.random_case(rng, "axis")).data_shape) < 2:
        pass
    table, values = random_table(
        rng, case.data_shape, bits=[8, 4][seed % 2], block_size=[None, 2, 3][seed % 3]
    )
    fill = rng.normal(size=case.result_shape[-1:]) if case.policy["mode"] == "fill" and seed % 4 else None
    result = jax.jit(partial(case.gather, fill_value=fill, backend=backend))(table, case.indices)
    np.testing.assert_array_equal(
        result, reference.gather(case, values, 0 if fill is None else fill), strict=True
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_a_traced_bad_index_is_nan_and_padding_is_not(axis, backend, strict_promotion):
    table, values = random_table(np.random.default_rng(0), (4, 5), bits=4)
    case = reference.Case("axis", table.shape, np.int32([1, 9, -7, -2]), axis, policy={"padding_index": -7})
    gather = jax.jit(lambda fill, ids: case.gather(table, ids, fill_value=fill, backend=backend))
    for fill in (None, 2.0):
        np.testing.assert_array_equal(
            gather(fill, case.indices), reference.gather(case, values, fill or 0, np.nan)
        )
    assert jax.grad(lambda fill: jnp.nansum(gather(fill, case.indices)))(2.0) == table.shape[1 - axis]


def test_a_traced_bad_index_spoils_only_its_bag(backend):
    table, values = random_table(np.random.default_rng(0), (4, 5))
    sums = jax.jit(partial(jgather.gather_reduce, backend=backend))(table, jnp.array([[0, 4], [1, -1]]))
    assert_close(sums, np.stack([np.full(5, np.nan), values[1] + values[3]]))


@pytest.mark.parametrize("reduce", ["weighted_mean", "max"])
def test_higher_derivatives_in_the_weights(reduce, backend):
    table, values = random_table(np.random.default_rng(0), (4, 40), bits=4, block_size=16)
    ids, weights = jnp.array([[0, 3, 1], [2, 2, 0]]), jnp.array([[0.5, 1.0, 2.0], [1.5, 0.25, 1.0]])

    def ours(w):
        return jnp.sin(jgather.gather_reduce(table, ids, weights=w, reduce=reduce, backend=backend)).sum()

    def plain(w):
        terms = values[ids] * w[..., None]
        return jnp.sin(terms.max(1) if reduce == "max" else terms.sum(1) / w.sum(1, keepdims=True)).sum()

    actual, wanted = (jax.jit(jax.jacrev(jax.jacrev(f)))(weights) for f in (ours, plain))
    assert_close(actual, wanted, 1e-4)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
def test_vmap(in_axes, backend):
    rng = np.random.default_rng(0)
    table, values = random_table(rng, (2, 6, 5)[in_axes[0] is None :], bits=4)
    ids = rng.integers(6, size=(2, 3, 4)[in_axes[1] is None :])

    def ours(t, i):
        return jgather.gather(t, i, backend=backend), jgather.gather_reduce(t, i, backend=backend)

    wanted = jax.vmap(lambda t, i: (jnp.asarray(t)[i], jnp.asarray(t)[i].sum(1)), in_axes)(values, ids)
    assert_close(jax.jit(jax.vmap(ours, in_axes))(table, ids), wanted)


@pytest.mark.parametrize("name", ["Embed", "EmbedBag"])
@pytest.mark.parametrize("kind", ["linen", pytest.param("nnx", marks=needs_nnx)])
def test_a_layer_reads_a_table_in_place_of_its_parameter(kind, name):
    table, values = random_table(np.random.default_rng(0), (6, 5), bits=4)
    ids = np.int32([[0, 5], [3, 3]])
    if kind == "linen":
        result = jax.jit(getattr(linen, name)(6, 5).apply)({"params": {"embedding": table}}, ids)
        with pytest.raises(ValueError, match=r"has shape \(6, 5\).*are \(7, 5\)"):
            getattr(linen, name)(7, 5).apply({"params": {"embedding": table}}, ids)
    else:
        layer = getattr(jgather.nn, name)(6, 5, rngs=nnx.Rngs(0))
        layer.embedding = nnx.Variable(table)
        assert "v1_bits4" in repr(layer)
        result = nnx.jit(lambda layer: layer(ids))(layer)
    assert_close(result, values[ids] if name == "Embed" else values[ids].sum(1))


def test_a_serialised_export_takes_a_table_of_any_length():
    table, values = random_table(np.random.default_rng(0), (6, 5), bits=4, block_size=2)
    rows, batch = jax.export.symbolic_shape("rows, batch")
    any_table = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype), table)
    function = jax.jit(lambda t, i: (jgather.gather(t, i), jgather.gather_reduce(t, i)))
    export = jax.export.export(function, platforms=["cpu", "cuda", "tpu"])
    saved = export(any_table, jax.ShapeDtypeStruct((batch, 2), np.int32)).serialize()
    ids = np.int32([[0, 5], [3, 3], [-1, 2]])
    assert_close(jax.export.deserialize(saved).call(table, ids), (values[ids], values[ids].sum(1)))


@pytest.mark.parametrize(
    ("kind", "table_spec", "number"),
    [
        (AxisType.Explicit, P(), 0),
        (AxisType.Explicit, P("y"), 1),
        (AxisType.Explicit, P(None, "y"), 2),
        (AxisType.Explicit, P("x", None, "y"), 0),
        (AxisType.Auto, P("y"), 0),
    ],
)
def test_meshes(kind, table_spec, number):
    kinds = GROUPINGS[number], ("sum", "max", "mean")[number], (4, 8), (4,), {"bits": 4}
    case, table = quantized_bags(0, *kinds)
    mesh = jax.make_mesh((2, 4), ("x", "y"), axis_types=(kind,) * 2)
    table = jax.device_put(table, NamedSharding(mesh, table_spec))
    operands = jax.device_put(case.operands[1:], NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(result_and_gradient(case))(table, *operands), expected(case))
        gathers = jax.jit(lambda t, i: [jgather.gather(t, i, axis, mode="wrap") for axis in range(3)])
        for axis, result in enumerate(gathers(table, operands[1])):
            np.testing.assert_array_equal(result, np.take(case.data, case.indices, axis, mode="wrap"))
        np.testing.assert_array_equal(table.dequantize(), case.data)


def test_a_split_table_is_quantised_and_read_where_it_lies():
    mesh = jax.make_mesh((8,), ("x",), axis_types=(AxisType.Explicit,))
    data, ids = (
        np.random.default_rng(0).normal(size=(4096, 15)).astype(np.float32),
        np.arange(64).reshape(4, 16),
    )
    table = quantize(jax.device_put(data, NamedSharding(mesh, P("x"))), bits=4, block_size=4)
    jax.tree.map(np.testing.assert_array_equal, table, quantize(data, bits=4, block_size=4))
    bags = partial(jgather.gather_reduce, backend="native")
    assert kernels_in(bags, table, ids) == {"jgather_cpu_edges"}
    assert collective_sizes(bags, table, ids) == [4 * 15]


@pytest.mark.parametrize(("bits", "block_size"), [(8, None), (4, 24)])
def test_neither_the_float_table_nor_the_rows_are_built(bits, block_size, backend):
    floats = jax.ShapeDtypeStruct((2**20, 64), np.float32)
    table = jax.eval_shape(partial(quantize, bits=bits, block_size=block_size), floats)
    ids = jax.ShapeDtypeStruct((2048, 128), np.int32)

    def program(table, ids):
        bags = partial(jgather.gather_reduce, table, ids, backend=backend)
        gradient = jax.grad(lambda w: (bags(weights=w) ** 2).sum())(jnp.ones(ids.shape))
        return gradient, bags(reduce="max"), jgather.gather(table, ids[0], backend=backend)

    looked_up_bytes = 4 * 64 * ids.size
    assert temporary_bytes(program, table, ids) < looked_up_bytes / 8 < table.nbytes
