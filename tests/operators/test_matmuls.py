"""`gather_matmul` against NumPy loops, by every method and under every transform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jgather import gather_matmul
from jgather._primitives.matmuls import blocks, methods
from tests.bag_reference import assert_close
from tests.lowering import collective_sizes, kernels_in, temporary_bytes
from tests.primitives.test_bags_meshes import make_mesh

PADDING = 1000
# The lookups, and the shape of the matrices.
SHAPES = {
    "tiny": (50, (5, 3, 4)),
    "few": (9, (5, 7, 6)),
    "edges": (300, (50, 24, 20)),
    "columns": (1200, (200, 40, 3)),
    "blocks": (333, (4, 33, 32)),
}


def draw(lookups, shape, dtype=np.float32, seed=0):
    """A cotangent and the operands. Some ids are negative, some bad and some padding, and id 1 is unused."""
    rng, (count, k, n) = np.random.default_rng(seed), shape
    ids = rng.integers(-2, count + 1, lookups, np.int32)
    ids[(ids == 1) | (ids == 1 - count)] = 0
    ids.flat[:3] = PADDING, -count - 1, 2**31 - 1
    arrays = (rng.normal(size=s).astype(dtype) for s in ((*ids.shape, n), (*ids.shape, k), shape))
    return *arrays, ids


def expected(cotangent, x, matrices, ids):
    cotangent, x, matrices = (np.asarray(a, np.float64) for a in (cotangent, x, matrices))
    y, x_bar, matrices_bar = map(np.zeros_like, (cotangent, x, matrices))
    for at in np.ndindex(ids.shape):
        if -len(matrices) <= ids[at] < len(matrices):
            y[at], x_bar[at] = x[at] @ matrices[ids[at]], matrices[ids[at]] @ cotangent[at]
            matrices_bar[ids[at]] += np.outer(x[at], cotangent[at])
    return y, (x_bar, matrices_bar)


def with_gradients(cotangent, x, matrices, ids, **options):
    y, pull_back = jax.vjp(lambda *a: gather_matmul(*a, ids, mode="fill", **options), x, matrices)
    return y, pull_back(cotangent)


@pytest.mark.parametrize("name", SHAPES)
def test_values_and_gradients_with_nan_kept_to_its_own_id(name, backend):
    cotangent, x, matrices, ids = draw(*SHAPES[name])
    ids[3:6] = 2, 3, 3
    x[:4, 0] = cotangent[:3, 0] = matrices[1] = matrices[3, 0, 0] = np.nan
    step = lambda *a: with_gradients(*a, backend=backend)
    wanted = expected(cotangent, x, matrices, ids)
    for got, exact in zip(
        *map(jax.tree.leaves, (jax.jit(step)(cotangent, x, matrices, ids), wanted)), strict=True
    ):
        np.testing.assert_allclose(got, exact, rtol=1e-4, atol=1e-4)
    kernels = kernels_in(step, cotangent, x, matrices, ids)
    assert bool(kernels) == (backend == "native")
    assert ("jgather_cpu_edges" in kernels) == (backend == "native" and name in ("edges", "columns"))
    assert ("sort" in jax.jit(step).lower(cotangent, x, matrices, ids).as_text()) or name != "blocks"


@pytest.mark.parametrize("name", ["tiny", "edges", "blocks"])
def test_half_precision_is_rounded_once(name):
    lookups, shape = SHAPES[name]
    operands = draw(20 * lookups if name == "tiny" else lookups, shape, jnp.bfloat16)
    results = jax.tree.leaves(jax.jit(with_gradients)(*operands))
    for got, exact in zip(results, jax.tree.leaves(expected(*operands)), strict=True):
        assert got.dtype == jnp.bfloat16
        np.testing.assert_allclose(np.float64(got), exact, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.int8, np.complex64])
def test_other_dtypes(dtype):
    for name in ("few", "edges", "blocks"):
        _, x, matrices, ids = draw(*SHAPES[name])
        x, matrices = ((a * (30 if dtype == np.int8 else 1 + 2j)).astype(dtype) for a in (x, matrices))
        wide = np.int32 if dtype == np.int8 else dtype
        exact = np.einsum("ek,ekn->en", x.astype(wide), matrices.astype(wide)[ids % len(matrices)])
        np.testing.assert_allclose(gather_matmul(x, matrices, ids, mode="wrap", dtype=wide), exact, atol=1e-3)


@pytest.mark.parametrize("ids", [[0] * 64, [3] * 63 + [0], [9] * 64, list(range(4)) * 16])
@pytest.mark.parametrize("count", [4, 2**26])
def test_blocks_hold_each_lookup_once_however_the_ids_fall(ids, count):
    ids = np.array(ids, np.int32)
    assert blocks._order(jnp.asarray(ids), count).tolist() == np.argsort(ids, kind="stable").tolist()
    owners, lookups = map(np.asarray, jax.jit(blocks._arrange, static_argnums=(1, 2))(ids, 4, 5))
    found = {n: owner for owner, row in zip(owners, lookups, strict=True) for n in row if n < len(ids)}
    assert found == {n: i for n, i in enumerate(ids) if i < 4}
    assert (lookups < len(ids)).sum() == len(found)


def test_the_index_policy():
    x, matrices = np.ones((4, 1), np.float32), np.arange(1.0, 4).reshape(3, 1, 1)
    ids = np.array([-1, 3, 7, 0])
    traced = lambda **options: jax.jit(lambda i: gather_matmul(x, matrices, i, **options))(ids)[:, 0]
    np.testing.assert_array_equal(traced(padding_index=7), [3, np.nan, 0, 1])
    assert traced(mode="fill", wrap_negative=False).tolist() == [0, 0, 0, 1]
    assert traced(mode="clip").tolist() == [3, 3, 3, 1]
    gradient = jax.jit(jax.grad(lambda m, i: gather_matmul(x, m, i).sum()))(matrices, ids)
    assert gradient.ravel().tolist() == [1, 0, 1]
    with pytest.raises(IndexError, match=r"^gather_matmul"):
        gather_matmul(x, matrices, ids)


def test_shapes_broadcast_and_may_be_empty():
    _, x, matrices, _ = draw(6, (5, 7, 3))
    routes = np.arange(12, dtype=np.uint8).reshape(6, 2) % 5
    assert_close(gather_matmul(x[:, None], matrices, routes), np.einsum("tk,trkn->trn", x, matrices[routes]))
    assert_close(gather_matmul(x[0], matrices, -1), x[0] @ matrices[-1])
    assert gather_matmul(x[:0], matrices, []).shape == (0, 3)
    assert not gather_matmul(x, matrices[:0], [0] * 6, mode="fill").any()
    assert gather_matmul(x[:, :0], matrices[:, :0], 0).tolist() == [[0] * 3] * 6


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((np.ones((2, 3)), np.ones((4, 5, 3)), [0, 1]), {}, ValueError, "matrices.mT"),
        ((np.ones((2, 3)), np.ones((3, 5)), [0, 1]), {}, ValueError, r"\[count, k, n\]"),
        ((np.ones((2, 3)), np.ones((4, 3, 5)), [0, 1, 2]), {}, ValueError, "must broadcast"),
        ((np.ones((2, 3)), np.ones((4, 3, 5)), [0.0, 1.5]), {}, TypeError, "integers"),
        ((np.ones((2, 3)), np.ones((4, 3, 5)), 0), {"precision": "best"}, ValueError, "Precision"),
    ],
)
def test_errors(arguments, options, error, words):
    with pytest.raises(error, match=f"^gather_matmul: .*{words}"):
        gather_matmul(*arguments, **options)


def test_the_default_precision_reaches_the_products():
    def f(*operands):
        with jax.default_matmul_precision("highest"):
            return with_gradients(*operands)

    text = jax.jit(f).lower(*draw(*SHAPES["blocks"])).as_text()
    assert text.count("precision = [HIGHEST, HIGHEST]") == text.count("stablehlo.dot_general") == 3


def test_third_derivatives():
    _, x, matrices, ids = draw(6, (3, 2, 2))
    ids %= 3
    plain = lambda x, matrices, ids: jnp.einsum("ek,ekn->en", x, matrices[ids])
    loss = lambda f: lambda m: (f(jnp.sin(f(x, m, ids)), m, ids[::-1]) ** 2).sum()
    third = lambda f: jax.jit(jax.jacrev(jax.jacfwd(jax.grad(loss(f)))))(matrices)
    assert_close(third(gather_matmul), third(plain), 1e-4)


@pytest.mark.parametrize("mapped", [(1,), (2,), (3,), (0, 1, 2, 3)], ids=str)
def test_vmap_over_any_operands(mapped):
    base, other = draw((2, 4), (5, 7, 6)), draw((2, 4), (5, 7, 6), seed=1)
    other = [other[k] if k in mapped else base[k] for k in range(4)]
    operands = [np.stack([base[k], other[k]], 1) if k in mapped else base[k] for k in range(4)]
    function = jax.vmap(with_gradients, [1 if k in mapped else None for k in range(4)])
    wanted = jax.tree.map(lambda *xs: np.stack(xs), expected(*base), expected(*other))
    assert_close(jax.jit(function)(*operands), wanted)


@pytest.mark.parametrize("shapes", [None, ("e, n", "e, k", "c, k, n", "e")], ids=["static", "symbolic"])
def test_export(shapes):
    operands = draw(*SHAPES["blocks"])
    specs = jax.export.symbolic_args_specs(operands, shapes) if shapes else operands
    exported = jax.export.export(jax.jit(with_gradients), platforms=["cpu", "cuda", "tpu"])(*specs)
    assert "custom_call @jgather" not in exported.mlir_module()
    assert_close(exported.call(*operands), expected(*operands), 1e-4)


@pytest.mark.parametrize(
    ("kind", "spec"),
    [(AxisType.Auto, P("y"))] + [(AxisType.Explicit, spec) for spec in (P(), P("y"), P(None, "y", "x"))],
    ids=str,
)
def test_meshes(kind, spec, monkeypatch):
    monkeypatch.setattr(methods, "_SMALL_CALL", 0)
    monkeypatch.setattr("jgather._primitives.meshes._LARGE_RESULT", 0)
    cotangent, *operands = draw(16, (64, 16, 16))
    place = lambda x, spec: jax.device_put(x, NamedSharding(make_mesh(kind), spec))
    arrays = list(map(place, operands, (P("x"), spec, P("x"))))

    def step(x, matrices, ids):
        def loss(x, matrices):
            y = gather_matmul(x, matrices, ids, mode="fill")
            return (y * cotangent).sum(), y

        return jax.grad(loss, (0, 1), has_aux=True)(x, matrices)[::-1]

    result, gradients = jax.jit(step)(*arrays)
    assert_close((result, gradients), expected(cotangent, *operands), 1e-4)
    if kind == AxisType.Explicit:
        assert result.sharding.spec[0] == "x"
        assert list(map(jax.typeof, gradients)) == list(map(jax.typeof, arrays[:2]))
    if (kind, spec) == (AxisType.Explicit, P("y")):
        assert max(collective_sizes(gather_matmul, *arrays)) <= 16 * 16


def test_replicated_matrices_get_their_whole_gradient_under_shard_map():
    cotangent, x, matrices, ids = draw(16, (5, 7, 6))
    multiply = jax.shard_map(
        lambda *a: gather_matmul(*a, mode="fill"),
        mesh=make_mesh(AxisType.Auto),
        in_specs=(P("x"), P(), P("x")),
        out_specs=P("x"),
    )
    gradient = jax.jit(jax.grad(lambda m: (multiply(x, m, ids) * cotangent).sum()))(matrices)
    assert_close(gradient, expected(cotangent, x, matrices, ids)[1][1])


@pytest.mark.parametrize(("lookups", "shape"), [(8192, (8, 64, 64)), (8192, (1024, 64, 64))])
def test_no_matrix_is_stored_for_each_lookup(lookups, shape, backend):
    types = [jax.ShapeDtypeStruct(s, np.float32) for s in ((lookups, 64), (lookups, 64), shape)]
    used = temporary_bytes(
        lambda *a: with_gradients(*a, backend=backend), *types, np.zeros(lookups, np.int32)
    )
    assert used < 4 * (8 * lookups * 64 + 5 * np.prod(shape))
