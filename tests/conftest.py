import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
os.environ.pop("JGATHER_CHECK_INDICES", None)

pytest.register_assert_rewrite("tests.reference", "tests.lowering")


@pytest.fixture(params=["xla", "native"])
def backend(request):
    """Each back end by name. "native" raises where a sum has no kernel, so a pass proves that one ran."""
    return request.param


@pytest.fixture
def on_cpu():
    """For tests of what only the CPU back end does, so that they pass on a machine with a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """Thousands of live executables exhaust the process's memory mappings."""
    yield
    jax.clear_caches()
