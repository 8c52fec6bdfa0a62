"""`gather_reduce` on eight devices."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jgather import sparse
from tests.bag_reference import GROUPINGS, REDUCTIONS, assert_close, cotangent_for, make_bags
from tests.lowering import collective_sizes, kernels_in

# The splits of the table and of the first axis of the lookups.
LAYOUTS = {
    "data parallel": (P(), P("x")),
    "rows": (P("y"), P("x")),
    "rows and ids on one axis": (P(("x", "y")), P("x")),
    "columns": (P(None, "y"), P("x")),
    "columns and ids on one axis": (P("y", "x"), P("x")),
}


def make_mesh(kind):
    return jax.make_mesh((2, 4), ("x", "y"), axis_types=(kind,) * 2)


def placed(mesh, case, table_spec, ids_spec):
    put = lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec))
    return put(case.data, table_spec), *(put(x, ids_spec) for x in case.operands[1:])


def training_step(case, **options):
    def loss(data, weights, *indices):
        result = case.run(data, weights, *indices, **options)
        return (result * cotangent_for(case)).sum(), result

    return jax.grad(loss, (0, 1), has_aux=True)


def expected_step(case):
    return case.expected_gradients(cotangent_for(case)), case.expected()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("number", range(3), ids=GROUPINGS)
def test_results_and_gradients(kind, layout, number):
    reduce = REDUCTIONS[(number + list(LAYOUTS).index(layout)) % 3]
    case = make_bags(np.random.default_rng(0), GROUPINGS[number], reduce, width=(4,))
    operands = placed(make_mesh(kind), case, *LAYOUTS[layout])
    step = training_step(case, backend="native")
    gradients, result = jax.jit(step)(*operands)
    assert_close((gradients, result), expected_step(case))
    if kind == AxisType.Explicit:
        assert jax.tree.map(jax.typeof, gradients) == jax.tree.map(jax.typeof, operands[:2])


@pytest.mark.parametrize(
    ("grouping", "reduce", "table_spec", "heads"),
    [
        ("offsets", "min", P(None, "y"), (4,)),
        ("segment_ids", "weighted_mean", P(None, "x", "y"), (4, 12)),
        ("last axis", "max", P("x", None, "y"), (1, 12)),
    ],
)
def test_heads_and_channels_may_be_split(grouping, reduce, table_spec, heads):
    case = make_bags(np.random.default_rng(0), grouping, reduce, width=(4, 12), heads=heads)
    operands = placed(make_mesh(AxisType.Explicit), case, table_spec, P("x"))
    assert_close(jax.jit(training_step(case, backend="native"))(*operands), expected_step(case))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_bag_split_over_devices_is_finished_once(reduce):
    case = make_bags(np.random.default_rng(0), "last axis", reduce, width=(4,))
    case.indices[0], case.indices[1, 0], case.data[0, 0] = -1, 0, np.nan
    case.policy = {"padding_index": -1}
    expected = case.expected()
    expected[((case.indices >= 8) | (case.indices < -8)).any(1)] = np.nan
    operands = placed(make_mesh(AxisType.Explicit), case, P("y"), P(None, "x"))
    assert_close(jax.jit(case.run)(*operands), expected)


def test_the_result_is_split_like_the_ids_unless_told_otherwise():
    case = make_bags(np.random.default_rng(0), "last axis", "sum", width=(4,))
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
        operands = placed(mesh, case, P(None, "y"), P("x"))
        assert case.run(*operands).sharding.spec == P("x", "y")
        assert case.run(*operands, out_sharding=P("y", None)).sharding.spec == P("y", None)


@pytest.mark.parametrize("grouping", ["last axis", "offsets"])
def test_vmap_over_a_split_axis(grouping):
    rng = np.random.default_rng(0)
    cases = [make_bags(rng, grouping, "max", width=(4,)) for _ in range(2)]
    cases[1].data = cases[0].data
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        lookups = jax.tree.map(
            lambda *xs: jax.device_put(np.stack(xs), P("x")), *(c.operands[1:] for c in cases)
        )
        steps = jax.vmap(training_step(cases[0]), (None, 0, 0, 0))
        actual = jax.jit(steps)(jax.device_put(cases[0].data, P("y")), *lookups)
    assert_close(actual, jax.tree.map(lambda *xs: np.stack(xs), *map(expected_step, cases)))


@pytest.mark.parametrize(("grouping", "reduce"), list(zip(GROUPINGS, REDUCTIONS[::-1], strict=True)))
@pytest.mark.parametrize("ids_spec", [P("x"), P("y")], ids=str)
def test_a_row_sharded_table_keeps_the_kernels_and_moves_only_batch_sized_data(grouping, reduce, ids_spec):
    case = make_bags(np.random.default_rng(0), grouping, reduce, rows=4096, size=16, width=(32,))
    operands = placed(make_mesh(AxisType.Explicit), case, P("y"), ids_spec)
    assert "jgather_cpu_edges" in kernels_in(training_step(case, backend="native"), *operands)
    assert 0 < max(collective_sizes(training_step(case), *operands)) <= 3 * np.prod(case.shape)


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_shard_map_sums_a_replicated_tables_gradient(reduce, backend):
    case, mesh = make_bags(np.random.default_rng(0), "last axis", reduce), make_mesh(AxisType.Explicit)
    run = lambda data, weights, ids: case.run(data, weights, ids, {}, backend=backend)
    bags = jax.shard_map(run, mesh=mesh, in_specs=(P(), P("x"), P("x")), out_specs=P("x"))
    with jax.set_mesh(mesh):
        loss = lambda *operands: (bags(*operands) * cotangent_for(case)).sum()
        gradients = jax.jit(jax.grad(loss, (0, 1)))(*placed(mesh, case, P(), P("x"))[:3])
    assert_close(gradients, expected_step(case)[0])


@pytest.mark.parametrize("layout", [None, "rows", "columns"])
@pytest.mark.parametrize(("grouping", "reduce"), list(zip(GROUPINGS, REDUCTIONS[::-1], strict=True)))
def test_the_tables_sparse_gradient(grouping, reduce, layout):
    case = make_bags(np.random.default_rng(0), grouping, reduce, width=(4,))
    operands = placed(make_mesh(AxisType.Explicit), case, *LAYOUTS[layout]) if layout else case.operands

    loss = lambda *operands: (case.run(*operands) * cotangent_for(case)).sum()
    dense = jax.jit(lambda *operands: sparse.grad(loss, sparse=True)(*operands).to_dense())(*operands)
    assert_close(dense, expected_step(case)[0][0])


@pytest.mark.parametrize("grouping", ["last axis", "segment_ids"])
def test_an_automatic_mesh_moves_nothing_inside_the_loop_over_chunks(grouping, small_inputs_loop):
    case = make_bags(np.random.default_rng(0), grouping, "max", rows=64, bags=16, size=24, width=(512,))
    operands = placed(make_mesh(AxisType.Auto), case, *LAYOUTS["data parallel"])
    compiled = jax.jit(training_step(case, backend="xla")).lower(*operands).compile()
    in_loop = [line for line in compiled.as_text().splitlines() if "/while/body" in line]
    assert in_loop
    assert not [line for line in in_loop if " all-reduce(" in line or " all-gather(" in line]
    assert_close(compiled(*operands), expected_step(case))


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_host_indices_into_a_split_table_of_rank_three_on_a_mixed_mesh(grouping):
    case = make_bags(np.random.default_rng(0), grouping, "mean", width=(3, 4))
    mesh = jax.make_mesh((2, 2, 2), tuple("xyz"), axis_types=(AxisType.Explicit,) * 2 + (AxisType.Auto,))
    data = jax.device_put(case.data, NamedSharding(mesh, P("x", None, "y")))
    step = lambda data: training_step(case)(data, *case.operands[1:])
    assert_close(jax.jit(step)(data), expected_step(case))
