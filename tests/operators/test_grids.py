"""`interpolate` and `deposit`: values, gradients, dtypes and errors."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgather import deposit, interpolate, sparse
from tests.bag_reference import assert_close
from tests.grid_reference import BOUNDARIES, TAPS, make_case

SHAPES = [
    {"sizes": (7,), "channels": (), "points": (5, 3)},
    {"sizes": (5, 1), "channels": (2, 3), "points": (), "batch": (2, 4)},
    {"sizes": (3, 4, 2), "channels": (2,), "points": (20,), "batch": (2,)},
]


def assert_right(case, tolerance=1e-5, **options):
    results = jax.jit(case.function(**options))(*case.operands)
    assert [x.dtype for x in results] == [case.grid.dtype] * 2 + [case.coords.dtype, case.grid.dtype]
    assert_close(results, case.expected(), tolerance)


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize("shapes", SHAPES, ids=lambda shapes: f"depth {len(shapes['sizes'])}")
def test_results_and_gradients(shapes, boundary, backend, strict_promotion):
    assert_right(make_case(np.random.default_rng(0), boundary, **shapes), backend=backend)


# With the linear cases above, each method meets each boundary and each way to group its corners.
METHOD_CASES = [
    ("nearest", "clip", (7,)),
    ("nearest", "wrap", (3, 4)),
    ("nearest", "fill", (2, 3, 2, 3, 2, 3)),
    ("nearest", "hash", (3,) * 6),
    ("linear", "clip", (2, 3, 2, 3)),
    ("linear", "fill", (3, 2, 3, 2, 4)),
    ("bspline3", "hash", (3, 3)),
    ("cubic", "clip", (5, 1, 4)),
    ("cubic", "hash", (7,)),
    ("bspline2", "clip", (4,)),
    ("bspline2", "wrap", (3, 1, 2, 4)),
    ("bspline2", "fill", (4, 6)),
    ("bspline3", "wrap", (2,)),
    ("bspline3", "fill", (5,)),
]


@pytest.mark.parametrize(("method", "boundary", "sizes"), METHOD_CASES, ids=str)
def test_each_method(method, boundary, sizes, backend, strict_promotion):
    case = make_case(np.random.default_rng(0), boundary, sizes, (2,), (6,), (2,), method=method)
    case.coords[0] = np.clip(case.coords[0], 0.25, np.subtract(sizes, 0.75))
    assert_right(case, backend=backend)


@pytest.mark.any_jax
def test_a_spline_on_six_axes():
    case = make_case(np.random.default_rng(0), "wrap", (3, 2, 4, 1, 2, 5), (), (2,), method="bspline3")
    assert_right(case, backend="native")


def test_known_answers(backend):
    masses = deposit(
        jnp.zeros(5), [[0.25], [2.5]], [32, 8], method="bspline2", boundary="wrap", backend=backend
    )
    assert masses.tolist() == [22, 9, 4, 4, 1]
    # Adding 0.5 to either of the last two would round.
    points = np.float32([[0.5], [-0.5], [0.49999997], [2**23 + 1]])
    nearest = interpolate([0.0, 1.0], points, method="nearest", boundary="wrap", backend=backend)
    assert nearest.tolist() == [1, 0, 0, 1]


def test_cubic_is_that_of_resize():
    signal = np.random.default_rng(0).normal(size=9).astype(np.float32)
    points = (np.arange(36)[:, None] + 0.5) / 4 - 0.5
    ours, theirs = interpolate(signal, points, method="cubic"), jax.image.resize(signal, (36,), "cubic")
    assert_close(ours[6:-6], theirs[6:-6])


def test_a_gap_beside_a_whole_number_is_not_read(backend):
    read = partial(interpolate, backend=backend)
    assert read([3, 5, np.nan], [1.0]) == 5
    # The tangent that runs along the gap is finite, and so is any tangent of 0.
    raster, points = jnp.array([[1, 3], [np.inf, np.nan]]), jnp.array([[0, 0.5], [0, 0.5]])
    tangents = jax.jvp(partial(read, raster), (points,), (jnp.array([[0.0, 1], [0, 0]]),))
    assert [x.tolist() for x in tangents] == [[2, 2], [2, 0]]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("method", ["linear", "cubic", "bspline2"])
def test_a_cell_with_weight_zero_takes_no_part(method, backend):
    case = make_case(np.random.default_rng(0), "wrap", (12, 11), (1,), (60,), method=method)
    case.coords[:50] = case.coords[:50].round() + TAPS[method] % 2 / 2
    case.coords[:20, 0] += 0.25
    case.grid[[2, 7, 9], [3, 8, 1], 0] = np.nan, np.inf, -np.inf
    case.values[::20, 0] = np.inf, np.nan, -np.inf
    results, expected = jax.jit(case.function(backend=backend))(*case.operands), case.expected()
    # Which of NaN and the infinities a slope is depends on the order of its sums.
    results, expected = (
        [*x[:2], np.where(np.isfinite(x[2]), x[2], np.nan), x[3]] for x in (results, expected)
    )
    assert_close(results, expected)


@pytest.mark.parametrize("method", ["linear", "bspline2"])
@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_wild_coordinates(boundary, method, backend):
    wild = [
        np.nan,
        np.inf,
        -np.inf,
        1e30,
        -1e30,
        2.0**31,
        -(2.0**31),
        2.0**31 - 128,
        3e9,
        -1e-30,
        -777.25,
        1.5,
    ]
    coords = np.stack(np.meshgrid(wild, wild), -1).astype(np.float32)
    case = make_case(np.random.default_rng(0), boundary, (5, 7), points=coords.shape[:-1], method=method)
    case.values[~np.isfinite(coords).all(-1)] = np.nan  # As a loss would hand back.
    assert_right(case._replace(coords=coords), backend=backend)


def test_far_points_wrap_on_an_axis_whose_length_float32_rounds(backend):
    size, rng = 2**24 + 3, np.random.default_rng(0)
    coords = np.float32(rng.uniform(-2, 2, 97) * 2.0 ** np.arange(31, 128))
    cells, grid = [int(x) % size for x in coords], np.zeros(size, np.uint8)
    grid[cells] = 1 + np.arange(len(cells))
    options = {"boundary": "wrap", "backend": backend}
    assert interpolate(grid, coords[:, None], **options).tolist() == grid[cells].tolist()
    deposited = deposit(np.zeros(size, np.float32), coords[:, None], grid[cells], **options)
    assert np.array_equal(deposited, grid)


def test_fill_keeps_the_edge_apart_from_what_is_outside(backend):
    options = {"boundary": "fill", "backend": backend}
    assert interpolate([np.inf, 1, np.nan], [[-1.5], [3.0]], **options).tolist() == [0, 0]
    assert deposit(jnp.ones(2), [[-1.5], [2.0]], np.inf, **options).tolist() == [1, 1]


@pytest.mark.parametrize("method", ["linear", "bspline2"])
def test_the_slope_beyond_a_clipped_edge_is_exactly_zero(method, backend):
    case = make_case(np.random.default_rng(0), "clip", channels=(19,), points=(30,), method=method)
    case.coords[:, 0] += 4.5 if method == "linear" else 5
    assert not jax.jit(case.function(backend=backend))(*case.operands)[2][:, 0].any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_rounded_once_and_spares_the_coordinates(dtype, backend):
    case = make_case(np.random.default_rng(0), "wrap", (3,), points=(2000,), dtype=dtype)
    case = case._replace(coords=case.coords + 3000, values=np.abs(case.values))
    assert_right(case, float(jnp.finfo(dtype).eps) * 0.51, backend=backend)


@pytest.mark.parametrize(
    ("grid", "coords"), [("float64", "float32"), ("float32", "float64"), ("float64",) * 2]
)
def test_float64(grid, coords, backend, x64):
    case = make_case(np.random.default_rng(0), "wrap", dtype=grid)
    case = case._replace(coords=case.coords.astype(coords) + (2.0**40 if coords == "float64" else 0))
    assert_right(case, backend=backend)
    if grid == "float64":
        read = interpolate(case.grid, case.coords, boundary="wrap", backend=backend)
        np.testing.assert_allclose(read, case.expected()[0], atol=1e-14, rtol=0)


def test_complex_grids():
    case = make_case(np.random.default_rng(0), "clip", dtype=np.complex64)
    case = case._replace(grid=case.grid + 1j * case.grid[::-1], values=case.values * (2 - 1j))
    for result, expected in zip(jax.jit(case.function())(*case.operands), case.expected(), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "bool"])
def test_a_grid_of_integers_reads_as_floats(dtype, backend):
    case = make_case(np.random.default_rng(0), "fill")
    case = case._replace(grid=(np.abs(case.grid) * 2).astype(int).astype(dtype))
    read, pullback = jax.vjp(
        lambda x: interpolate(case.grid, x, boundary="fill", backend=backend), case.coords
    )
    assert read.dtype == np.float32
    assert_close((read, *pullback(case.values)), case.expected()[::2])


def test_ordinary_spellings_agree():
    grid = np.arange(6.0).reshape(2, 3)
    spellings = [
        [[1, 2]],
        ((1.0, 2.0),),
        *(jnp.array([[1, 2]], kind) for kind in ("int32", "uint8", "bfloat16")),
    ]
    assert [interpolate(grid.tolist(), coords).tolist() for coords in spellings] == [[5]] * 5
    assert interpolate(grid, [[3, -1]], boundary="wrap").tolist() == [5]
    assert deposit(grid, [[0.5, 0], [0, 0]], 2).tolist() == [[3, 1, 2], [4, 4, 5]]


@pytest.mark.parametrize(
    "coords",
    [[[2**40 + 1, -(2**24) - 1]], np.uint32([[2**32 - 1, 1]]), np.int32([[2**24 + 1, -(2**31)]])],
    ids=["list", "uint32", "int32"],
)
def test_large_integers_wrap_to_their_own_cell(coords):
    grid, read = np.arange(6.0).reshape(2, 3), lambda x: interpolate(grid, x, boundary="wrap")
    assert read(coords).tolist() == [grid[1, 1]]
    assert isinstance(coords, list) or jax.jit(read)(coords).tolist() == [grid[1, 1]]


def test_empty_arrays(backend):
    for shapes in ({"points": (0,)}, {"channels": (0,)}, {"batch": (0,)}, {"sizes": (0, 3)}):
        assert_right(make_case(np.random.default_rng(0), "fill", **shapes), backend=backend)


GRID, COORDS = np.zeros((4, 5), np.float32), np.zeros((3, 2), np.float32)


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: interpolate(GRID, 0.5), ValueError, "1 to 6 coordinates"),
        (lambda: interpolate(GRID, np.zeros((2, 7))), ValueError, "moveaxis"),
        (lambda: interpolate(GRID, np.zeros((2, 3))), ValueError, "an axis for each of the 3"),
        (lambda: interpolate(1.0, COORDS, boundary="hash"), ValueError, "an axis of rows"),
        (lambda: interpolate(GRID, COORDS[:, :1], batch_dims=1), ValueError, "must agree"),
        (lambda: interpolate(GRID, COORDS, batch_dims=2), ValueError, "between 0 and 1"),
        (lambda: interpolate(GRID[:0], COORDS), ValueError, "no cells"),
        (lambda: interpolate(GRID, COORDS, boundary="nearest"), ValueError, "'clip', 'wrap'"),
        (lambda: deposit(GRID, COORDS, 1, method="bicubic"), ValueError, "method must be.*'cubic'"),
        (lambda: interpolate(GRID, COORDS, backend="cpu"), ValueError, "backend must be"),
        (lambda: interpolate(GRID, (COORDS[0], COORDS[1])), TypeError, "jnp.stack"),
        (lambda: interpolate(GRID, COORDS > 0), TypeError, "real numbers"),
        (lambda: interpolate(GRID, [[2**24 + 1, 0]], boundary="hash"), TypeError, "gather_nd"),
        (lambda: interpolate(jax.random.split(jax.random.key(0)), [[0.5]]), TypeError, "must hold numbers"),
        (lambda: deposit(GRID.astype(int), COORDS, 1), TypeError, "cannot hold shares"),
        (lambda: deposit(GRID, COORDS, np.ones(4)), ValueError, r"must broadcast to \(3,\)"),
    ],
)
def test_errors_name_the_cause(call, error, words):
    with pytest.raises(error, match=f"^(interpolate|deposit): .*{words}"):
        call()


def test_a_grid_that_is_marked_sparse_is_refused():
    with pytest.raises(ValueError, match=r"marked sparse, but its gradient is dense.*jgather_deposit"):
        sparse.grad(lambda grid: interpolate(grid, COORDS).sum(), sparse=True)(GRID)
