"""`grid_sample` against recorded outputs of PyTorch and ONNX Runtime, and where those have no answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from jgather.dialects import onnx, torch
from tests.data.record_grid_sample import OPTIONS_OF, PATH

RECORDED, OPTIONS = dict(np.load(PATH)), OPTIONS_OF["image"]
ROW, NAN = np.float32([[[[1, 2, 3, 4]]]]), np.nan
IMAGE, GRID = RECORDED["image.input"], RECORDED["image.grid"]


def along_row(xs):
    return np.float32([[[[x, 0] for x in xs]]])


@pytest.mark.parametrize(
    ("kind", "options"), [(kind, options) for kind in OPTIONS_OF for options in OPTIONS_OF[kind]], ids=str
)
def test_recorded_results_and_gradients(kind, options):
    (mode, padding, aligns), case = options, OPTIONS_OF[kind].index(options)

    def run(image, grid, cotangent):
        result, pull_back = jax.vjp(lambda *x: torch.grid_sample(*x, mode, padding, aligns), image, grid)
        return result, *pull_back(cotangent), onnx.grid_sample(image, grid, int(aligns), mode, padding)

    got = jax.jit(run)(*(RECORDED[f"{kind}.{name}"] for name in ("input", "grid", "cotangent")))
    for name, ours in zip(("torch", "input_grad", "grid_grad", "onnx"), got, strict=True):
        assert_allclose(ours, RECORDED[f"{kind}.{name}"][case], 1e-5, 1e-4, err_msg=name, strict=True)


def test_a_cubic_clamps_the_cells_and_not_the_point():
    got = torch.grid_sample(
        np.float32([[[[1, 2, 4, 8]]]]), along_row([-0.875, 0, 0.875]), "bicubic", "border"
    )
    assert_allclose(got.ravel(), [0.8945, 2.71875, 8.4219], atol=1e-4)


def test_one_channel():
    got = jax.jit(torch.grid_sample)(IMAGE[:, :1], GRID)
    assert_allclose(got, RECORDED["image.torch"][0, :, :1], atol=1e-4)


def test_the_recording_tells_the_two_orders_of_rounding_apart():
    case = OPTIONS.index(("nearest", "reflection", False))
    assert (RECORDED["image.torch"][case] != RECORDED["image.onnx"][case]).any()


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize(
    ("padding", "expected"),
    [("zeros", [NAN, 0, 0, 0, 0]), ("border", [NAN, 4, 1, 4, 1]), ("reflection", [NAN, NAN, NAN])],
)
def test_wild_coordinates(mode, padding, expected):
    grid = along_row([NAN, np.inf, -np.inf, 1e30, -1e30])
    sample = lambda *x: torch.grid_sample(*x, mode, padding)
    got, slopes = jax.jit(lambda *x: (sample(*x), jax.grad(lambda *x: sample(*x).sum())(*x)))(ROW, grid)
    assert_array_equal(got.ravel()[: len(expected)], expected)
    assert np.isfinite(got.ravel()[3:]).all()
    assert slopes.sum() == (0 if padding == "zeros" else np.isfinite(got).sum())


def test_half_precision_coordinates_are_scaled_in_float32():
    ramp = np.arange(4001, dtype=np.float32).reshape(1, 1, 1, -1)
    grid = along_row([0.5 + 2**-8]).astype("bfloat16")
    assert torch.grid_sample(ramp, grid, align_corners=True).item() == 3007.8125
    assert torch.grid_sample(ROW.astype("float16"), grid).dtype == np.float16


def test_onnx_takes_integers_and_one_axis():
    signal, points = np.int32([[[-3, 0, 2**24 + 1]]]), [[[-0.5], [1.0]]]
    assert onnx.grid_sample(signal, points, 1, b"nearest").tolist() == [[[-3, 2**24 + 1]]]
    assert onnx.grid_sample(signal.astype("int8"), points, np.int64(1)).tolist() == [[[-1, 1]]]


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_vmap_meshes_exports_and_empty_batches(mode):
    sample = lambda image, grid: torch.grid_sample(image, grid, mode, "reflection")
    expected = RECORDED["image.torch"][OPTIONS.index((mode, "reflection", False))]
    assert_allclose(jax.vmap(sample)(IMAGE[:, None], GRID[:, None])[:, 0], expected, atol=1e-4)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
        assert_allclose(sample(*jax.device_put((IMAGE, GRID), PartitionSpec("x"))), expected, atol=1e-4)
    types = jax.export.symbolic_args_specs((IMAGE, GRID), ("n, _, h, w", "n, _, p, _"))
    assert_allclose(jax.export.export(jax.jit(sample))(*types).call(IMAGE, GRID), expected, atol=1e-4)
    assert sample(IMAGE[:0], GRID[:0]).shape == (0, *expected.shape[1:])


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (
            ValueError,
            'torch.grid_sample: mode="bicubic" needs',
            lambda: torch.grid_sample(IMAGE[None], GRID, "bicubic"),
        ),
        (
            ValueError,
            "torch.grid_sample: padding_mode",
            lambda: torch.grid_sample(IMAGE, GRID, "nearest", "wrap"),
        ),
        (ValueError, r"torch.grid_sample: input must be \[N", lambda: torch.grid_sample(IMAGE[0], GRID[0])),
        (ValueError, "torch.grid_sample: .* same batch", lambda: torch.grid_sample(IMAGE, GRID[:1])),
        (ValueError, r"onnx.grid_sample: .*points, 2\]", lambda: onnx.grid_sample(IMAGE, GRID[..., :1])),
        (
            ValueError,
            "onnx.grid_sample: the input has no cells",
            lambda: onnx.grid_sample(IMAGE[..., :0], GRID),
        ),
        (
            TypeError,
            "torch.grid_sample: input must hold floats",
            lambda: torch.grid_sample(np.int32(IMAGE), GRID),
        ),
        (
            TypeError,
            "onnx.grid_sample: the grid must hold floats",
            lambda: onnx.grid_sample(IMAGE, jnp.int32(GRID)),
        ),
    ],
)
def test_refusals(error, message, call):
    with pytest.raises(error, match=f"^{message}"):
        jax.eval_shape(call)
