"""`map_coordinates` against JAX's and SciPy's."""

import jax
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates as of_jax
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from jgather.dialects.scipy import map_coordinates

MODES = {
    "constant": "grid-constant",
    "nearest": "nearest",
    "wrap": "grid-wrap",
    "mirror": "mirror",
    "reflect": "reflect",
}
ROW = np.float32([1, 2, 4])


def problem(shape):
    """Quarters meet every border, fold and half. The other 60 points lie anywhere."""
    rng = np.random.default_rng(0)
    exact = [rng.integers(-8 * n - 8, 8 * n + 8, 200) / rng.choice([4, 8], 200) for n in shape]
    anywhere = [rng.uniform(-2 * n, 3 * n, 60) for n in shape]
    return np.float32(rng.normal(size=shape)), np.float32(np.hstack([exact, anywhere]))


@pytest.mark.parametrize(("shape", "order"), [((4, 3), 0), ((4,), 1), ((3, 1, 2), 1)])
@pytest.mark.parametrize("mode", MODES)
def test_results_and_gradients(mode, shape, order):
    data, coordinates = problem(shape)

    def with_gradients(function, *args):
        result, pull_back = jax.vjp(lambda *args: function(*args, order, mode, 2.5), *args)
        return result, *pull_back(np.float32(np.cos(np.arange(260))))

    both = jax.jit(lambda *args: [with_gradients(f, *args) for f in (map_coordinates, of_jax)])
    got, expected = both(data, coordinates)
    for ours, theirs in zip(got, expected, strict=True):
        assert_allclose(ours, theirs, atol=2e-5, strict=True)
    ndimage = pytest.importorskip("scipy.ndimage")
    # SciPy rounds halves up.
    shared = slice(200 if order == 0 else 0, None)
    of_scipy = ndimage.map_coordinates(data, coordinates, order=order, mode=MODES[mode], cval=2.5)
    assert_allclose(got[0][shared], of_scipy[shared], atol=2e-5)


@pytest.mark.parametrize(
    ("data", "coordinates", "options"),
    [
        (np.int8([-3, 0, 1, 100]), [np.float32([0.5, 1.5, 2.25, 3.5, -0.5])], {"cval": -7.9}),
        (np.uint8([3, 0, 255]), [np.float32([0.5, 1.5, -4.5])], {"mode": "mirror"}),
        (np.int32([2**24 + 1, 5]), [np.int32([0, -4, 2**30 + 1])], {"mode": "reflect"}),
        (np.array([True, False]), [np.float32([0.75, 1, -0.75])], {}),
        (ROW.astype("bfloat16"), [np.float32([0.3, 2.5])], {"cval": 3}),
        (ROW * 1j, [np.float32([0.25, 2.5])], {"cval": 1}),
        (ROW, [np.float32([-0.5, 0, 1.5, 2.5, 9])], {"cval": np.nan}),
        (ROW, [np.float32([np.nan, np.inf, 1e30, -1e30])], {"cval": 7}),
        (np.outer(ROW, ROW), (np.float32([[0.5], [1.25]]), np.int32([0, 2, 5])), {"mode": "wrap"}),
        (np.outer(ROW, ROW), (0.5, 1.5), {}),
        (*problem((2, 2, 3, 1, 2)), {"cval": 1}),
    ],
)
def test_other_dtypes_shapes_and_wild_values(data, coordinates, options):
    both = jax.jit(lambda *args: [f(*args, 1, **options) for f in (map_coordinates, of_jax)])
    got, expected = both(data, coordinates)
    assert got.dtype == expected.dtype
    assert_allclose(np.complex128(got), np.complex128(expected), atol=1e-6, strict=True)


def test_second_derivatives_across_a_fold():
    data, coordinates = problem((4, 3))
    loss = lambda f, *args: (f(*args, 1, "mirror") ** 2).sum()
    both = lambda *args: [jax.hessian(loss, (1, 2))(f, *args) for f in (map_coordinates, of_jax)]
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), *jax.jit(both)(data, coordinates[:, -20:]))


def test_cval_has_a_gradient_and_a_nan_in_it_spoils_no_other():
    points = np.float32([[-0.25, 0.5, 7]])
    assert jax.grad(lambda cval: map_coordinates(ROW, points, 1, "grid-constant", cval).sum())(0.0) == 1.25
    slopes = jax.grad(lambda x: map_coordinates(ROW, x, 1, cval=np.nan)[1])(points)
    assert_array_equal(slopes[0, 1:], [1, 0])


def test_a_cval_with_weight_zero_takes_no_part():
    read = lambda x: map_coordinates(np.outer(ROW, ROW), x, 1, cval=np.nan)
    value, slopes = jax.value_and_grad(read)(np.float32([2, 0.5]))
    assert_array_equal([value, *slopes], [6, np.nan, 4])


@pytest.mark.parametrize(
    ("mode", "order", "shape", "prefilter"),
    [
        ("constant", 3, (5, 40), True),
        ("grid-constant", 5, (4, 1), True),
        ("grid-constant", 2, (4,), False),
        ("nearest", 4, (3, 2), True),
        ("nearest", 3, (3,), False),
        ("wrap", 2, (5, 1, 2), True),
        ("grid-wrap", 5, (3, 33), True),
        ("mirror", 4, (2, 70), True),
        ("reflect", 3, (14, 15), True),  # SciPy's own prefilter is inexact on a short axis.
        ("grid-mirror", 5, (20,), True),
    ],
)
def test_splines_and_their_gradients_against_scipy(mode, order, shape, prefilter):
    ndimage = pytest.importorskip("scipy.ndimage")
    (data, coordinates), rng = problem(shape), np.random.default_rng(1)
    coordinates = np.hstack([coordinates, np.float32([rng.uniform(0, n - 1, 100) for n in shape])])
    operands = data, coordinates, np.float32(2.5)
    tangents = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape)), operands)
    cotangent = np.float32(np.arange(360) >= 200) * np.float32(rng.normal(size=360))

    def run(*operands):
        read = lambda data, x, cval: map_coordinates(data, x, order, mode, cval, prefilter)
        result, pull_back = jax.vjp(read, *operands)
        return result, pull_back(cotangent)

    def of_scipy(step, place):
        data, x, cval = (
            np.float64(x) + step * (k == place) * np.float64(tangents[k]) for k, x in enumerate(operands)
        )
        return ndimage.map_coordinates(data, x, None, order, mode, cval, prefilter)

    result, gradients = jax.jit(run)(*operands)
    assert_allclose(result, of_scipy(0, 0), atol=3e-5)
    for place, gradient in enumerate(gradients):
        difference = cotangent @ (of_scipy(1e-6, place) - of_scipy(-1e-6, place)) / 2e-6
        assert_allclose(np.vdot(gradient, tangents[place]), difference, rtol=1e-4, atol=1e-3)


def test_splines_pass_through_the_cells_in_every_dtype(x64):
    data = np.random.default_rng(0).normal(size=50)
    assert_allclose(map_coordinates(data, [np.arange(50)], 5, "mirror"), data, atol=1e-14, rtol=0)
    assert_allclose(map_coordinates(ROW * 1j, [np.arange(3)], 2, "reflect"), ROW * 1j, atol=1e-6, strict=True)
    # Beside an edge a cubic overshoots, and an integer must not wrap around.
    edge, points = np.uint8([0, 0, 255, 255]), [np.float32([0.5, 1, 1.25, 2.5])]
    expected = pytest.importorskip("scipy.ndimage").map_coordinates(edge, points, mode="mirror")
    assert_array_equal(map_coordinates(edge, points, mode="mirror"), expected, strict=True)


@pytest.mark.parametrize(
    ("data", "points", "options"),
    [
        (np.uint8([9, 0, 200]), [-0.75, 0.5, 2.5, 7], {"mode": "grid-constant", "cval": 40.6}),
        (np.uint8([9, 0, 200]), [-0.75, 2.5], {"mode": "grid-constant", "cval": -40.6, "prefilter": False}),
        (np.int16([9, 0, 200]), [-0.75, 0.5], {"cval": 0.6}),
        (np.sin(np.arange(7.0)), [1e9, -1e9, 3e7 + 2, -12, 12, 6], {"mode": "wrap"}),
        (np.sin(np.arange(7.0)), [0.1, 5.3], {"mode": "nearest"}),
    ],
)
def test_splines_round_neither_cval_nor_the_points(data, points, options, x64):
    expected = pytest.importorskip("scipy.ndimage").map_coordinates(data, np.float32([points]), **options)
    assert_allclose(map_coordinates(data, np.float32([points]), **options), expected, 0, 1e-12, strict=True)


def test_splines_under_vmap_on_a_mesh_and_with_symbolic_shapes():
    data, coordinates = problem((4, 6))
    read = jax.jit(lambda data, x: map_coordinates(data, x, 2, "grid-constant", 1))
    expected = read(data, coordinates)
    assert_allclose(jax.vmap(read, (0, None))(data[None], coordinates)[0], expected, atol=1e-5)
    types = jax.export.symbolic_args_specs((data, coordinates), ("h, w", "2, p"))
    assert_allclose(jax.export.export(read)(*types).call(data, coordinates), expected, atol=1e-5)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
        split = jax.device_put((data, coordinates), (PartitionSpec("x"), PartitionSpec(None, "x")))
        assert_allclose(read(*split), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (NotImplementedError, "order must lie between 0 and 5", (ROW, [[0.5]], 6)),
        (ValueError, "order 3 takes at most 6 axes", (np.ones((1,) * 7), np.zeros(7), 3)),
        (ValueError, "mode must be one of", (ROW, [[0.5]], 1, "border")),
        (ValueError, "coordinates must hold one array for each axis", (ROW, [0.5, 1.5], 1)),
        (ValueError, "the coordinates must broadcast", (ROW[None], [[0.0, 0.0], ROW], 1)),
        (TypeError, "coordinates must be real", (ROW, [[1j]], 1)),
        (ValueError, "cval must be one number", (ROW, [[0.5]], 1, "constant", ROW)),
        (ValueError, "input of shape .* has no cells", (ROW[:0], [[0.5]], 0, "wrap")),
    ],
)
def test_refusals(error, message, arguments):
    with pytest.raises(error, match=f"^scipy.map_coordinates: {message}"):
        map_coordinates(*arguments)
