"""`gather_dot` under JAX's transforms and on eight devices, and sums that start from an array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jgather import gather_dot, gather_reduce
from jgather._base.canonical import Plan
from jgather._primitives.edges import Edges, End, edge_sum
from tests.bag_reference import assert_close
from tests.dot_reference import dots_with_gradients, expected_dots, make_dots
from tests.lowering import collective_sizes, kernels_in, temporary_bytes
from tests.primitives.test_bags_meshes import make_mesh


def test_third_derivatives_of_attention_over_edges(backend):
    rng = np.random.default_rng(0)
    senders, receivers = rng.integers(3, size=(2, 7))

    def fused(x):
        scores = gather_dot(x, senders, x, receivers, backend=backend)
        return gather_reduce(
            x, senders, segment_ids=receivers, num_segments=3, weights=scores, backend=backend
        )

    def plain(x):
        scores = (x[senders] * x[receivers]).sum(-1, keepdims=True)
        return jax.ops.segment_sum(x[senders] * scores, receivers, 3)

    third = lambda f: jax.jit(jax.jacrev(jax.jacfwd(jax.grad(lambda x: (f(x) ** 2).sum()))))
    x = rng.standard_normal((3, 2, 2), np.float32)
    assert_close(third(fused)(x), third(plain)(x), 1e-4)


@pytest.mark.parametrize("mapped", [(0,), (1,), (2, 3), (0, 1, 2, 3, 4)], ids=str)
def test_vmap_over_any_operands(mapped, backend):
    rng = np.random.default_rng(0)
    base, other = make_dots(rng), make_dots(rng)
    other = [other[k] if k in mapped else base[k] for k in range(5)]
    operands = [np.stack([base[k], other[k]], 1) if k in mapped else base[k] for k in range(5)]
    function = jax.vmap(dots_with_gradients(backend=backend), [1 if k in mapped else None for k in range(5)])
    expected = jax.tree.map(lambda *xs: np.stack(xs), expected_dots(*base), expected_dots(*other))
    assert_close(jax.jit(function)(*operands), expected)


def test_export_with_symbolic_shapes():
    operands = make_dots(np.random.default_rng(0), (70, 1), (70, 17))
    specs = jax.export.symbolic_args_specs(operands, ("b, k, h", "n, h, w", "b, 1", "m, h, w", "b, k"))
    exported = jax.export.export(jax.jit(dots_with_gradients()), platforms=["cpu", "cuda", "tpu"])(*specs)
    assert "custom_call @jgather" not in exported.mlir_module()
    assert_close(exported.call(*operands), expected_dots(*operands))


def placed(kind, operands, a_spec, b_spec, ids_spec=P("x")):  # noqa: B008
    specs = (ids_spec, a_spec, ids_spec, b_spec, ids_spec)
    return [
        jax.device_put(x, NamedSharding(make_mesh(kind), s)) for x, s in zip(operands, specs, strict=True)
    ]


def training_step(cotangent, a, i, b, j, **options):
    def loss(a, b):
        dots = gather_dot(a, i, b, j, **{"mode": "fill", "padding_index": -1} | options)
        return (dots * np.asarray(cotangent)).sum(), dots

    return jax.grad(loss, (0, 1), has_aux=True)(a, b)[::-1]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize(
    ("a_spec", "b_spec"),
    [(P(), P()), (P("y"), P("y")), (P("x"), P("y")), (P(None, "y"), P(None, "y")), (P("x", None, "y"), P())],
    ids=str,
)
def test_meshes(kind, a_spec, b_spec):
    operands = make_dots(np.random.default_rng(0), row=(4, 4))
    _, *arrays = placed(kind, operands, a_spec, b_spec)
    result, gradients = jax.jit(lambda *xs: training_step(operands[0], *xs, backend="native"))(*arrays)
    assert_close((result, gradients), expected_dots(*operands))
    if kind == AxisType.Explicit:
        assert result.sharding.spec[0] == "x"
        assert [jax.typeof(x) for x in gradients] == [jax.typeof(x) for x in arrays[::2]]


def test_stacks_of_tables_that_are_split_by_rows_do_not_move_under_vmap():
    mesh = make_mesh(AxisType.Explicit)
    tables = jax.device_put(np.ones((3, 4096, 32), np.float32), NamedSharding(mesh, P(None, "y")))
    ids = jax.device_put(np.arange(3 * 64, dtype=np.int32).reshape(3, 64), NamedSharding(mesh, P()))
    assert 0 < max(collective_sizes(jax.vmap(gather_dot), tables, ids, tables, ids)) <= ids.size * 32


@pytest.mark.parametrize("b_spec", [P("y"), P("x")], ids=str)
def test_tables_that_are_split_by_rows_never_move(b_spec):
    operands = make_dots(np.random.default_rng(0), row=(32,), rows=(4096, 8192))
    _, *arrays = placed(AxisType.Explicit, operands, P("y"), b_spec)
    step = lambda *xs: training_step(operands[0], *xs, mode=None, backend="native")
    assert "jgather_cpu_edges" in kernels_in(step, *arrays)
    assert 0 < max(collective_sizes(step, *arrays)) <= 4 * 6 * 32


def added_to(start, x, weights, senders, receivers, backend):
    edges = Edges(senders.shape, End(ids=senders), End(ids=receivers))
    return edge_sum(x, weights, edges, start, Plan("test", 0, backend=backend), start)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_sum_that_starts_from_an_array(dtype, backend):
    weights, start, receivers, x, senders = make_dots(
        np.random.default_rng(0), (9,), (9,), (2, 5), dtype=dtype
    )
    senders, receivers = senders % len(x), receivers % len(start)
    fused = lambda *xs: added_to(*xs, senders, receivers, backend)
    plain = lambda start, x, weights: start.at[receivers].add(x[senders] * weights[..., None])

    def derivatives(f, *xs):
        result, pull_back = jax.vjp(f, *xs)
        only_x = jax.jvp(lambda start, x: f(start, x, xs[2]), xs[:2], xs[:2])[1]
        return (
            result,
            pull_back(xs[0]),
            jax.jvp(f, xs, xs)[1],
            only_x,
            jax.vmap(f, (None, 0, None))(xs[0], xs[1][None], xs[2]),
        )

    wide = [jnp.asarray(x, np.float32) for x in (start, x, weights)]
    assert_close(
        jax.jit(derivatives, static_argnums=0)(fused, start, x, weights), derivatives(plain, *wide), 2**-8
    )


def test_a_donated_array_is_added_to_in_place():
    table, ids = jax.ShapeDtypeStruct((100_000, 64), np.float32), np.zeros(50_000, np.int32)
    update = lambda table, x, ids: added_to(table, x, None, ids, ids, "auto")
    assert temporary_bytes(update, table, np.ones((8, 64), "f"), ids, donate_argnums=0) < 2**20


@pytest.mark.parametrize("rows", [3, 5000, 600_000])
@pytest.mark.parametrize("width", [1, 3, 16])
def test_small_weighted_terms_are_not_lost_on_a_large_start(rows, width):
    start, ids = np.ones((rows, width), np.float32), np.arange(2**14, dtype=np.int32) % min(rows - 1, 2048)
    start[-1] = -0.0
    weights = np.full(ids.shape, 2**-26, np.float32)
    result = jax.jit(added_to, static_argnums=5)(
        start, np.ones((2048, width), "f"), weights, ids, ids, "auto"
    )
    expected = start.copy()
    expected[: ids.max() + 1] += 2**-12 / (int(ids.max()) + 1)
    assert np.asarray(result).tobytes() == expected.tobytes()
