"""The CPU kernels of grids: each way to share the work, accuracy, memory, and when XLA is left to it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgather import deposit, interpolate
from jgather._backends.cpu import calling
from tests.bag_reference import assert_close
from tests.grid_reference import make_case
from tests.lowering import kernels_in, temporary_bytes

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.mark.any_jax
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("width", [1, 2, 4, 5, 16, 47])
def test_every_kind_of_width(width, dtype):
    case = make_case(
        np.random.default_rng(0), "fill", channels=(width,), points=(35,), batch=(3,), dtype=dtype
    )
    results = jax.jit(case.function(backend="native"))(*case.operands)
    assert_close(results, case.expected(), 1e-5 if dtype == np.float32 else 2**-8)


@pytest.mark.any_jax
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(
    ("boundary", "sizes"), [("wrap", (40,)), ("fill", (30, 50)), ("clip", (25, 26, 27)), ("wrap", (32,) * 4)]
)
def test_narrow_rows_in_the_interior_and_beyond(boundary, sizes, width):
    rng = np.random.default_rng(0)
    case = make_case(rng, boundary, sizes, (width,), points=(1100,), batch=(2,) if len(sizes) < 4 else ())
    case.coords[..., :700:2, :] = rng.uniform(0, np.subtract(sizes, 1), (350, len(sizes)))
    case.coords[..., 700:950, 0] += 100
    case.coords[..., 5:60:8, -1] = np.nan, np.inf, -np.inf, 3e9, -1e-30, sizes[-1] - 1, 0
    assert_close(jax.jit(case.function(backend="native"))(*case.operands), case.expected())


@pytest.mark.any_jax
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("method", "sizes", "width"),
    [
        ("linear", (30, 40), 2),
        ("bspline2", (12, 9), 1),
        ("cubic", (14, 15), 3),
        ("cubic", (20, 9), 1),
        ("bspline2", (9, 12), 4),
        ("bspline2", (10, 11, 12), 3),
        ("bspline3", (13, 14, 15), 2),
    ],
)
def test_interior_points_of_each_method_beside_gaps(method, sizes, width):
    case = make_case(np.random.default_rng(0), "wrap", sizes, (width,), (300,), method=method)
    case.coords[:250] = case.coords[:250] % np.subtract(sizes, 3) + 1
    # The gap is among the taps of these two, with a weight of 0.
    case.coords[[7, 99]] = 4.5 if method == "bspline2" else 4
    case.grid[(6 if method != "linear" else 5,) * len(sizes)] = case.values[99] = np.nan
    results = jax.jit(case.function(backend="native"))(*case.operands)
    assert np.isfinite(results[0][7]).all()
    assert_close(results, case.expected())


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("boundary", "sizes", "width"),
    [
        ("fill", (9,), 4),
        ("clip", (5, 7), 3),
        ("wrap", (4, 5, 6), 1),
        ("fill", (3, 4, 5, 6), 19),
        ("wrap", (2, 3, 1, 4, 3), 8),
        ("clip", (2, 3, 4, 1, 3, 2), 2),
    ],
)
def test_nearest_cells_at_and_beside_the_halves(boundary, sizes, width):
    rng = np.random.default_rng(0)
    case = make_case(rng, boundary, sizes, (width,), (300,), method="nearest")
    case.coords[:256] = rng.integers(-1, np.add(sizes, 2), (256, len(sizes))) - 0.5
    case.coords[64:256:2, 0] = np.nextafter(case.coords[64:256:2, 0], np.float32(-9))
    case.coords[65:121:8, -1] = np.nan, np.inf, -np.inf, 2.0**31, 2.0**31 - 128, -1e-30, -(2.0**23) - 1
    assert_close(jax.jit(case.function(backend="native"))(*case.operands), case.expected())


def test_a_read_and_its_gradient_share_their_nearest_cells():
    rng, sizes = np.random.default_rng(0), (3, 4, 1, 5)
    case = make_case(rng, "clip", sizes, (2,), (256,), (2,), method="nearest")
    case.coords[:, :200] = rng.integers(-1, np.add(sizes, 2), (2, 200, 4)) - 0.5
    case.coords[:, :200:2] = np.nextafter(case.coords[:, :200:2], np.float32(-9))
    case.coords[0, 65:113:8, 1] = np.nan, np.inf, -np.inf, 3e38, -3e38, -1e-30
    read, sums, _, _ = case.expected()
    operands = case.grid, *(np.tile(x, (1, 16, 1)) for x in (case.coords, case.values))
    both = jax.jit(lambda *operands: case.function()(*operands)[:2]).lower(*operands).compile()
    assert both.as_text().count(" floor(") == len(sizes)
    assert_close(both(*operands), (np.tile(read, (1, 16, 1)), 16 * sums))


@pytest.mark.any_jax
def test_a_cubic_on_wide_rows():
    case = make_case(np.random.default_rng(0), "fill", channels=(48,), method="cubic")
    assert_close(jax.jit(case.function(backend="native"))(*case.operands), case.expected())


def test_skipped_points_leave_the_first_cells_alone():
    coords = np.tile(np.float32([[50.5]] * 7 + [[np.nan]]), (40, 1))
    sums = deposit(jnp.full(100, -0.0), coords, np.inf, backend="native")
    assert np.flatnonzero(~np.signbit(sums)).tolist() == [50, 51]


METHODS = {
    "interior points": ("fill", {"sizes": (60, 70), "channels": (2,), "points": (40_000,)}),
    "private grids": ("wrap", {"sizes": (8, 9), "points": (30_000,), "batch": (2,)}),
    "slabs": ("clip", {"sizes": (300, 200), "channels": (8,), "points": (5000,)}),
    "slabs of hashed rows": ("hash", {"sizes": (99, 99, 99), "points": (5000,), "rows": 150_001}),
    "slabs of patches": ("wrap", {"sizes": (70, 60, 50), "points": (5000,), "method": "bspline2"}),
    "slabs of cells": ("clip", {"sizes": (400, 300), "points": (20_000,), "method": "nearest"}),
    "slabs in groups": (
        "fill",
        {"sizes": (9, 8, 7), "channels": (16,), "points": (1500,), "method": "cubic"},
    ),
    "groups of examples": ("fill", {"points": (3,), "batch": (3000,)}),
}


@pytest.mark.any_jax
@pytest.mark.parametrize("method", METHODS)
def test_the_bits_do_not_depend_on_the_threads(method, monkeypatch):
    boundary, shapes = METHODS[method]
    case, results = make_case(np.random.default_rng(0), boundary, **shapes), []
    for threads in (1, 8):
        monkeypatch.setattr(calling, "usable_cores", lambda threads=threads: threads)
        results.append(jax.jit(case.function(backend="native"))(*case.operands))
    jax.tree.map(np.testing.assert_array_equal, *results)
    assert_close(results[0], jax.jit(case.function(backend="xla"))(*case.operands))


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("boundary", "sizes", "width", "method"),
    [
        ("wrap", (531, 500), 1, "linear"),
        ("clip", (300, 400), 3, "linear"),
        ("fill", (70, 64, 64), 2, "linear"),
        ("wrap", (45, 80, 80), 1, "cubic"),
    ],
)
def test_points_that_are_sorted_by_slabs(boundary, sizes, width, method):
    case = make_case(np.random.default_rng(0), boundary, sizes, (width,), (40_000,), method=method)
    # These crowd the seam of the first axis, and one slab.
    case.coords[:12_000, 0] = case.coords[:12_000, 0] % 2 - 1
    case.coords[12_000:25_000, 0] = case.coords[12_000:25_000, 0] % 3 + 17
    case.coords[5:45:8, 0] = np.nan, np.inf, 3e9, -7 * sizes[0] - 0.5, sizes[0] - 1
    call = partial(deposit, boundary=boundary, method=method)
    ours, plain = (jax.jit(partial(call, backend=name)) for name in ("native", "xla"))
    operands = case.grid, case.coords, case.values
    assert temporary_bytes(partial(call, backend="native"), *operands) > case.coords.nbytes
    assert_close(ours(*operands), plain(*operands))
    # Points that come in order stay where they are, unless they wrap around.
    case.coords[:, 0] = np.sort(
        case.coords[:, 0].clip(*(2, sizes[0] - 4) if boundary == "wrap" else (-9, 999))
    )
    case.coords[-1, 0] = case.coords[-2, 0]
    assert_close(ours(*operands), plain(*operands))


@pytest.mark.parametrize("cells", [4, 99, 2**22], ids=["private grids", "interior points", "one grid"])
def test_a_hot_cell_does_not_drift(cells):
    count = 2**21
    sums = deposit(jnp.zeros(cells), jnp.full((count, 1), 1.25), 0.1)
    np.testing.assert_allclose(sums[:4], np.array([0, 0.075, 0.025, 0]) * count, rtol=5e-5)


def test_a_hot_cell_among_sorted_points_does_not_drift():
    count = 2**21
    sums = deposit(jnp.zeros((2048, 2048)), jnp.full((count, 2), 1.25), 0.1)
    np.testing.assert_allclose(sums[1:3, 1:3], np.outer([0.75, 0.25], [0.075, 0.025]) * count, rtol=5e-5)


@pytest.mark.parametrize("cells", [4, 20], ids=["groups of corners", "interior points"])
def test_a_hot_spline_does_not_drift(cells):
    count, shares = 2**20, np.array([1, 6, 1]) / 8
    sums = deposit(jnp.zeros((cells,) * 3), jnp.ones((count, 3)), 0.1, method="bspline2")
    np.testing.assert_allclose(sums[:3, :3, :3], 0.1 * count * np.einsum("i,j,k", *[shares] * 3), rtol=5e-5)


@pytest.mark.parametrize(("depth", "method"), [(2, "linear"), (4, "linear"), (3, "cubic")])
def test_temporary_memory_holds_nothing_for_each_corner(depth, method):
    grid, coords = jnp.zeros((*[6] * depth, 4)), jnp.zeros((100_000, depth))
    step = jax.grad(lambda *xs: (interpolate(*xs, method=method) ** 2).sum(), (0, 1))
    values_bytes = 4 * 4 * len(coords)
    assert temporary_bytes(step, grid, coords) < 2.1 * values_bytes  # The result and its cotangent.


def test_a_donated_grid_is_updated_in_place():
    grid, coords = jnp.zeros((512, 512, 4)), jnp.zeros((100, 2))
    assert temporary_bytes(deposit, grid, coords, 1.0, donate_argnums=0) < grid.nbytes / 50


def test_calls_that_share_a_grid_share_its_gradient():
    grid, coords = jnp.zeros((512, 512, 4)), jnp.zeros((6, 100, 2))
    gradient = jax.grad(lambda grid, coords: sum((interpolate(grid, x) ** 2).sum() for x in coords))
    assert temporary_bytes(gradient, grid, coords) < grid.nbytes / 10


@pytest.mark.parametrize(
    ("operator", "dtype", "points", "has_kernel"),
    [
        (interpolate, "float32", 100, True),
        (interpolate, "float32", 1, False),
        (interpolate, "uint8", 100, True),
        (interpolate, "int16", 100, False),
        (interpolate, "int16", 1000, True),
        (interpolate, "complex64", 10_000, False),
        (partial(deposit, values=1), "float32", 100, True),
        (partial(deposit, values=1), "float16", 100, False),
        (partial(deposit, values=1), "float16", 10_000, True),
    ],
)
def test_the_automatic_choice(operator, dtype, points, has_kernel):
    assert (
        bool(kernels_in(operator, np.zeros((100, 100), dtype), np.zeros((points, 2), "float32")))
        == has_kernel
    )


def test_native_says_why_it_cannot_run():
    with pytest.raises(ValueError, match=r'interpolate: backend="native".*complex64'):
        interpolate(jnp.zeros(3, "complex64"), [[0.5]], backend="native")
