"""Operators and gradients on eight CPU devices: explicit meshes, automatic meshes and `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jgather
from tests import reference
from tests.lowering import collective_sizes, kernels_in

pytestmark = pytest.mark.usefixtures("on_cpu")

RNG = np.random.default_rng(0)
ROWS = reference.Case("axis", (8, 4), RNG.integers(-9, 9, 16, np.int32), policy={"mode": "fill"})
TABLES = {"replicated": P(), "rows": P("x"), "columns": P(None, "x"), "both": P("x", "y")}
IDS = {"replicated": P(), "same axis": P("x"), "other axis": P("y"), "all axes": P(("x", "y"))}


def make_mesh(*types):
    return jax.make_mesh((4, 2), ("x", "y"), axis_types=types, devices=jax.devices("cpu"))


EXPLICIT, AUTOMATIC = make_mesh(*[AxisType.Explicit] * 2), make_mesh(*[AxisType.Auto] * 2)
MIXED = make_mesh(AxisType.Explicit, AxisType.Auto)
meshes = pytest.mark.parametrize("mesh", [EXPLICIT, AUTOMATIC], ids=["explicit", "automatic"])


def put(mesh, x, spec):
    return jax.device_put(x, NamedSharding(mesh, spec))


def gradient_of(read):
    return jax.grad(lambda x, i: (read(x, i).astype("float32") ** 2).sum())


def check_gather(case, mesh, table_spec, ids_spec, **options):
    data = reference.whole_numbers(RNG, case.data_shape)
    read = lambda x, i: case.gather(x, i, **options)
    operands = put(mesh, data, table_spec), put(mesh, case.indices, ids_spec)
    values, gradient = jax.jit(lambda *a: (read(*a), gradient_of(read)(*a)))(*operands)
    expected = reference.gather(case, data)
    assert_array_equal(values, expected)
    assert_array_equal(gradient, reference.scatter(case, np.zeros_like(data), 2 * expected))
    return values, gradient


def check_scatter(case, mesh, specs, reduce, include_self):
    data, cotangent = reference.whole_numbers(RNG, (2, *case.data_shape))
    updates = reference.whole_numbers(RNG, case.result_shape)

    def loss(x, i, u):
        result = case.scatter(x, u, i, reduce=reduce, include_self=include_self)
        return (result * cotangent).sum(), result

    operands = [put(mesh, x, spec) for x, spec in zip((data, case.indices, updates), specs, strict=True)]
    gradients, result = jax.jit(jax.grad(loss, (0, 2), has_aux=True))(*operands)
    assert_allclose(result, reference.scatter(case, data, updates, reduce, include_self), rtol=1e-6)
    expected = reference.scatter_gradients(case, data, updates, cotangent, reduce, include_self)
    for got, wanted in zip(gradients, expected, strict=True):
        assert_allclose(got, wanted, rtol=1e-6)


@meshes
@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("table", TABLES)
def test_rows_and_their_gradient(mesh, table, ids):
    with jax.set_mesh(mesh):
        values, gradient = check_gather(ROWS, mesh, TABLES[table], IDS[ids], backend="native")
    if mesh is EXPLICIT:
        assert values.sharding.spec[0] == (*IDS[ids], None)[0]
        assert gradient.sharding.is_equivalent_to(NamedSharding(mesh, TABLES[table]), 2)


OTHER_LAYOUTS = [
    ("axis", (4, 8, 2), (4, 6), {"axis": 1, "batch_dims": 1}, P("x"), P("x")),
    ("axis", (4, 8, 2), (4, 6), {"axis": 1, "batch_dims": 1}, P(), P("x", "y")),
    ("axis", (4, 8, 2), (4, 6), {"axis": 1, "batch_dims": 1}, P("y", "x"), P("x")),
    ("axis", (4, 8), (), {"axis": 1}, P("y", "x"), P()),
    ("elements", (4, 8), (4, 2), {"axis": 1}, P("y", "x"), P("y")),
    ("elements", (8, 4), (6, 4), {}, P(None, "x"), P("y")),
    ("elements", (8, 4), (3, 2), {"axis": 1}, P("x"), P(None, "y")),
    ("nd", (4, 4, 2), (8, 2), {}, P("x", "y"), P("x", "y")),
    ("nd", (4, 4, 2), (4, 3, 0), {"batch_dims": 1}, P("x", "y"), P("x")),
]


@meshes
@pytest.mark.parametrize(("kind", "shape", "ids_shape", "axes", "table_spec", "ids_spec"), OTHER_LAYOUTS)
def test_other_layouts(mesh, kind, shape, ids_shape, axes, table_spec, ids_spec):
    indices = RNG.integers(-5, 9, ids_shape, np.int32)
    case = reference.Case(kind, shape, indices, **axes, policy={"mode": "fill", "padding_index": -1})
    with jax.set_mesh(mesh):
        check_gather(case, mesh, table_spec, ids_spec)
        for reduce in ("set", "mean"):
            check_scatter(case, mesh, (table_spec, ids_spec, P()), reduce, False)


@meshes
@pytest.mark.parametrize("reduce", ["sum", "set", "prod", "max", "mean"])
@pytest.mark.parametrize(
    "specs", [(P(), P("x"), P("x")), (P("x"), P("y"), P("y", "x")), (P(None, "x"), P("x"), P())], ids=str
)
def test_scatters(mesh, reduce, specs, monkeypatch):
    monkeypatch.setattr("jgather._primitives.meshes._LARGE_RESULT", 0)
    with jax.set_mesh(mesh):
        check_scatter(ROWS, mesh, specs, reduce, include_self=specs[0] != P("x"))


def test_a_mesh_of_both_kinds_and_a_mesh_that_is_not_in_context():
    with jax.set_mesh(MIXED):
        check_gather(ROWS, MIXED, P("x", "y"), P("y"))
    check_gather(ROWS, EXPLICIT, P("x"), P("y"))
    check_scatter(ROWS, EXPLICIT, (P("x"), P("y"), P()), "max", False)


def test_host_data_beside_split_ids():
    data, indices = reference.whole_numbers(RNG, (8, 3)), RNG.integers(0, 3, (8, 2))
    into_corner = jax.jit(lambda x, i: jgather.scatter_elements(x, i, 1.0))
    case = reference.Case("elements", data.shape, indices)
    expected = reference.scatter(case, data, np.ones((8, 2)))
    assert_array_equal(into_corner(data, put(EXPLICIT, indices, P("x"))), expected)


def test_an_eager_vjp_with_no_mesh_in_context():
    ones = put(EXPLICIT, np.ones(8, "float32"), P())
    _, pull_back = jax.vjp(lambda x: jgather.scatter(x, [0], 1.0, reduce="set"), ones)
    assert pull_back(ones)[0].tolist() == [0] + [1] * 7


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_vmap_over_split_ids_with_no_mesh_in_context(reduce):
    data, indices = reference.whole_numbers(RNG, (3,)), RNG.integers(0, 3, (8, 2))
    write = lambda x, i: jgather.scatter(x, i, 1.0, reduce=reduce, include_self=False)
    result = jax.jit(jax.vmap(write, (None, 0)))(data, put(EXPLICIT, indices, P("x")))
    assert_array_equal(result, np.where((indices[..., None] == np.arange(3)).any(1), 1, data))
    assert result.sharding.spec[0] == "x"


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "complex64"])
def test_a_row_sharded_read_keeps_every_bit(dtype):
    data = np.array([-0.0, 1, 0, 3] * 2).astype(dtype)
    with jax.set_mesh(EXPLICIT):
        values = jgather.gather(put(EXPLICIT, data, P("x")), put(EXPLICIT, np.array([0, 1, 6, 7]), P("y")))
    assert np.asarray(values).tobytes() == data[[0, 1, 6, 7]].tobytes()


def test_fill_values_and_vmap_on_an_explicit_mesh():
    data, fill = reference.whole_numbers(RNG, (8, 4)), np.arange(4, dtype="float32")
    read = lambda x, i, f: jgather.gather(x, i, padding_index=1, fill_value=f)
    loss = lambda x, i, f: jax.vmap(read, (None, 0, None))(x, i, f).sum()
    per_example = lambda x, i, f: jax.vmap(jax.grad(lambda *a: read(*a).sum()), (None, 0, None))(x, i, f)
    both = jax.jit(lambda *a: (jax.grad(loss, (0, 2))(*a), per_example(*a)))
    indices = RNG.integers(0, 8, (4, 6))
    with jax.set_mesh(EXPLICIT):
        got = both(put(EXPLICIT, data, P("x")), put(EXPLICIT, indices, P("y")), put(EXPLICIT, fill, P("x")))
    jax.tree.map(assert_array_equal, got, both(data, indices, fill))


@meshes
def test_out_sharding(mesh):
    with jax.set_mesh(mesh):
        values, _ = check_gather(ROWS, mesh, P("x"), P("y"), out_sharding=P(None, "x"))
    assert values.sharding.spec == P(None, "x")


@pytest.mark.parametrize("ids", IDS)
def test_a_row_sharded_table_moves_only_batch_sized_data(ids):
    with jax.set_mesh(EXPLICIT):
        table = put(EXPLICIT, np.zeros((4096, 8), "float32"), P("x"))
        indices = put(EXPLICIT, np.zeros(32, int), IDS[ids])
        sizes = collective_sizes(gradient_of(jgather.gather), table, indices)
    assert 0 < max(sizes) <= 32 * (8 + 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("ids", ["replicated", "same axis", "other axis"])
@pytest.mark.parametrize("table", ["replicated", "rows", "columns"])
def test_an_automatic_mesh_moves_no_more_than_jnp_take(table, ids, dtype):
    data = put(AUTOMATIC, np.zeros((4096, 8), dtype), TABLES[table])
    indices = put(AUTOMATIC, np.zeros(32, int), IDS[ids])
    reads = jgather.gather, lambda x, i: jnp.take(x, i, axis=0)
    ours, theirs = (sum(collective_sizes(gradient_of(read), data, indices)) for read in reads)
    # XLA may move the ids once for each direction.
    assert ours <= theirs + indices.size


@pytest.mark.parametrize(
    ("mesh", "dtype"), [(EXPLICIT, "float32"), (EXPLICIT, "bfloat16"), (AUTOMATIC, "float32")]
)
@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
def test_a_data_parallel_extreme_moves_only_the_small_table(reduce, sign, mesh, dtype):
    # Each column is a segment, and its first and last entries lie on different devices.
    first, last = [np.nan, 1, -0.0, 0.0, -3, -np.inf, 2], [5, -np.nan, 0.0, -0.0, -2, -np.inf, np.inf]
    values = np.full((16, 7), -np.inf)
    values[0], values[-1] = first, last
    extreme = lambda x, i: getattr(jgather, f"segment_{reduce}")(x, i, 7)
    with jax.set_mesh(mesh):
        operands = (sign * values.ravel()).astype(dtype), np.tile(np.arange(7), 16)
        operands = [put(mesh, x, P("x")) for x in operands]
        result = sign * np.asarray(extreme(*operands), np.float64)
        assert collective_sizes(extreme, *operands) == [7]
    assert_array_equal(result, [np.nan, np.nan, 0, 0, -2, -np.inf, np.inf])
    assert not np.signbit(result[2:4]).any()


@pytest.mark.optimized
def test_data_parallel_sums_are_rounded_once():
    # Each device's 257 would round to 256 in bfloat16, and the last's 259 to 260.
    weights = np.zeros((8, 260), "float32")
    weights[:, :257], weights[-1, :259] = 1, 1
    with jax.set_mesh(EXPLICIT):
        indices = put(EXPLICIT, np.zeros((8, 260), int), P(("x", "y")))
        gradient = jax.grad(lambda x: (jgather.gather(x, indices) * weights).sum())(jnp.zeros(2, "bfloat16"))
    assert gradient[0] == np.array(7 * 257 + 259).astype("bfloat16") != 2048


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    ("table_spec", "ids_spec"), [(P(), P("x")), (P(None, "y"), P()), (P(None, "y"), P("x"))]
)
def test_shard_map(table_spec, ids_spec, check_vma, backend):
    data = reference.whole_numbers(RNG, (8, 4))
    read = jax.shard_map(
        lambda x, i: ROWS.gather(x, i, backend=backend),
        mesh=AUTOMATIC,
        in_specs=(table_spec, ids_spec),
        out_specs=P((*ids_spec, None)[0], (*table_spec, None, None)[1]),
        check_vma=check_vma,
    )
    expected = reference.scatter(ROWS, np.zeros_like(data), 2 * reference.gather(ROWS, data))
    assert_array_equal(jax.jit(gradient_of(read))(data, ROWS.indices), expected)
    assert bool(kernels_in(gradient_of(read), data, ROWS.indices)) == (backend == "native")


@pytest.mark.parametrize("reduce", ["sum", "set", "prod", "max", "mean"])
def test_gradients_inside_shard_map(reduce, backend):
    def loss(x, i):
        written = jgather.scatter(x, i, x[:4], reduce=reduce, mode="drop", backend=backend)
        return (jgather.gather(written, i, mode="fill", fill_value=x[0], backend=backend) ** 2).sum()

    data = reference.whole_numbers(RNG, (8, 4))
    step = jax.shard_map(jax.grad(loss), mesh=AUTOMATIC, in_specs=(P(), P("x")), out_specs=P())
    expected = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(data, ROWS.indices.reshape(4, 4)).sum(0)
    assert_allclose(jax.jit(step)(data, ROWS.indices), expected, rtol=1e-5, atol=1e-5)


def test_eager_shard_map():
    data = reference.whole_numbers(RNG, (8, 4))
    read = jax.shard_map(ROWS.gather, mesh=AUTOMATIC, in_specs=(P(), P("x")), out_specs=P("x"))
    assert_array_equal(read(data, ROWS.indices), reference.gather(ROWS, data))


def test_a_partly_manual_mesh_keeps_kernels_only_if_the_rest_is_explicit():
    def program(mesh):
        read = lambda x, i: ROWS.gather(x, i, backend="native")
        read = jax.shard_map(read, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"), axis_names={"x"})
        return jax.jit(gradient_of(read))(put(mesh, data, P(None, "y")), put(mesh, ROWS.indices, P("x")))

    data = reference.whole_numbers(RNG, (8, 4))
    with jax.set_mesh(EXPLICIT):
        gradient = program(EXPLICIT)
    assert_array_equal(
        gradient, reference.scatter(ROWS, np.zeros_like(data), 2 * reference.gather(ROWS, data))
    )
    with jax.set_mesh(AUTOMATIC), pytest.raises(ValueError, match="automatic mesh"):
        program(AUTOMATIC)


@meshes
def test_known_indices_are_checked_and_raise_is_refused(mesh):
    with jax.set_mesh(mesh):
        table, indices = put(mesh, np.zeros(8), P()), put(mesh, np.arange(1, 9), P("x"))
        with pytest.raises(IndexError, match="index 8"):
            jgather.gather(table, indices)
        assert jgather.gather(table, put(mesh, np.zeros((4, 0), int), P("x"))).shape == (4, 0)
        with pytest.raises(ValueError, match="several devices"):
            jax.jit(lambda x, i: jgather.gather(x, i, mode="raise"))(table, indices)
        assert jax.jit(jgather.count_out_of_range, static_argnums=1)(indices, 8) == 1


@pytest.mark.parametrize("reduce", ["set", "sum", "max"])
def test_a_lone_bad_update_leaves_a_slice_as_it_was(reduce):
    """On a mesh, each device but one sees a bad id, and its shard may be a slice of a constant."""

    def update(x, start, index):
        shard = jax.lax.dynamic_slice_in_dim(x, start, 2)
        return jgather.scatter(shard, index, np.ones(2, np.float32), reduce=reduce, mode="fill")

    x = np.arange(16, dtype=np.float32).reshape(8, 2)
    np.testing.assert_array_equal(jax.jit(update)(x, 2, 4), x[2:4])
