"""The public operators on a real GPU, at sizes that fill it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgather
from tests.compiling import pretend_xla_flags
from tests.gpu.devices import HANDLER
from tests.gpu.sums import BF16, F16, F32

pytestmark = pytest.mark.optimized

# The operator, the data's shape, the indices' shape, the axis, and the method of its gradient.
GATHERS = {
    "embedding": (jgather.gather, (5000, 256), (60_000,), 0, "sorted"),
    "odd width": (jgather.gather, (5000, 301), (30_000,), 0, "sorted"),
    "middle axis": (jgather.gather, (6, 900, 128), (9000,), 1, "sorted"),
    "scalars": (jgather.gather, (100_000,), (3_000_000,), 0, "sorted"),
    "few rows": (jgather.gather, (16, 128), (100_000,), 0, "few_rows"),
    "few columns": (jgather.gather, (12, 32), (500_000,), 1, "few_rows"),
    "histogram": (jgather.gather, (1000,), (3_000_000,), 0, "shared_tile"),
    "columns": (jgather.gather, (1000, 3000), (2000,), 1, "shared_tile"),
    "elements of rows": (jgather.gather_elements, (1000, 2000), (1000, 3000), 1, "shared_tile"),
    "elements of columns": (jgather.gather_elements, (500, 2000), (900, 2000), 0, "shared_tile"),
}
SCATTERS = {jgather.gather: jgather.scatter, jgather.gather_elements: jgather.scatter_elements}
every_gather = pytest.mark.parametrize("kind", GATHERS)


def draw(kind, dtype, *, whole):
    """Skewed indices and a cotangent. Sums of whole numbers are exact in any order, and others are not."""
    gather, data_shape, index_shape, axis, _ = GATHERS[kind]
    rng = np.random.default_rng(0)
    indices = (data_shape[axis] * rng.random(index_shape) ** 4).astype(np.int32)
    shape = jax.eval_shape(functools.partial(gather, axis=axis), jnp.zeros(data_shape), indices).shape
    cotangent = rng.integers(-3, 4, shape, np.int8) if whole else rng.standard_normal(shape, F32)
    return indices, cotangent.astype(dtype)


def gradient_of(kind, **options):
    gather, data_shape, _, axis, _ = GATHERS[kind]

    def gradient(indices, cotangent):
        data = jnp.zeros(data_shape, cotangent.dtype)
        return jax.vjp(lambda x: gather(x, indices, axis, **options), data)[1](cotangent)[0]

    return jax.jit(gradient)


def assert_is_the_gradient(result, kind, indices, cotangent):
    gather, data_shape, _, axis, _ = GATHERS[kind]
    take = np.take if gather is jgather.gather else np.take_along_axis
    cells = take(np.arange(np.prod(data_shape)).reshape(data_shape), indices, axis)
    exact = np.bincount(cells.ravel(), cotangent.ravel().astype(np.float64), np.prod(data_shape))
    np.testing.assert_array_equal(np.asarray(result, F32).ravel(), exact.astype(cotangent.dtype).astype(F32))


def assert_repeats(function, *operands):
    operands = jax.device_put(operands)
    assert len({np.asarray(function(*operands)).tobytes() for _ in range(8)}) == 1


@every_gather
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_gradients_use_the_kernels_and_are_exact(kind, dtype):
    operands = draw(kind, dtype, whole=True)
    gradient = gradient_of(kind, backend="native")
    program = gradient.lower(*operands).as_text()
    assert HANDLER in program
    assert f'method = "{GATHERS[kind][-1]}"' in program
    assert_is_the_gradient(gradient(*operands), kind, *operands)


@every_gather
@pytest.mark.parametrize("backend", ["auto", "xla", "native"])
def test_deterministic_gradients_repeat(kind, backend):
    assert_repeats(gradient_of(kind, backend=backend, deterministic=True), *draw(kind, F32, whole=False))


@pytest.mark.parametrize("kind", ["embedding", "histogram", "elements of rows"])
@pytest.mark.parametrize("flag", ["deterministic_ops", "exclude_nondeterministic_ops"])
@pytest.mark.parametrize("backend", ["xla", "native"])
def test_xla_flags_make_gradients_repeat(kind, flag, backend, monkeypatch):
    # XLA does not see the flag, so any repeatability is jgather's own.
    pretend_xla_flags(monkeypatch, f"--xla_gpu_{flag}=true")
    jax.clear_caches()
    assert_repeats(gradient_of(kind, backend=backend), *draw(kind, F32, whole=False))
    jax.clear_caches()


@pytest.mark.parametrize("kind", ["middle axis", "histogram", "elements of columns"])
@pytest.mark.parametrize("reduce", ["sum", "set", "prod", "max", "min", "mean"])
@pytest.mark.parametrize("backend", ["xla", "native"])
def test_deterministic_scatters_repeat(kind, reduce, backend):
    gather, data_shape, _, axis, _ = GATHERS[kind]
    indices, noise = draw(kind, F32, whole=False)
    scatter = functools.partial(
        SCATTERS[gather], axis=axis, reduce=reduce, backend=backend, deterministic=True
    )
    # Factors near 1 keep a product finite, and so sensitive to its order.
    assert_repeats(jax.jit(scatter), np.ones(data_shape, F32), indices, 1 + noise / 1000)


@pytest.mark.parametrize("kind", ["embedding", "few rows", "histogram"])
def test_cuda_graphs_replay_with_new_operands(kind):
    indices, cotangent = draw(kind, F32, whole=True)
    options = {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL", "xla_gpu_graph_min_graph_size": 1}
    replay = gradient_of(kind, backend="native").lower(indices, cotangent).compile(options)
    for shift in range(4):
        operands = np.roll(indices, shift), cotangent * (shift + 1)
        assert_is_the_gradient(replay(*operands), kind, *operands)


def test_offsets_past_32_bits():
    rows, width = 2**20 + 8, 4096
    if jax.devices()[0].memory_stats()["bytes_limit"] < 28 * 2**30:
        pytest.skip("needs 28 GiB of GPU memory")

    @jax.jit
    def reversed_rows(labels):
        updates = jnp.broadcast_to(labels[:, None], (rows, width))
        table = jgather.scatter(jnp.zeros_like(updates), jnp.arange(rows)[::-1], updates, backend="native")
        return table.min(axis=1), table.max(axis=1)

    labels = (np.arange(rows) % 251).astype(BF16)
    for extreme in reversed_rows(labels):
        np.testing.assert_array_equal(np.asarray(extreme, F32), labels[::-1].astype(F32))
