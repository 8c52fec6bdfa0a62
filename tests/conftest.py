import gc
import os

import jax
import pytest

from tests.compiling import compile_cheaply
from tests.selection import dependent_on_jax

jax.config.update("jax_num_cpu_devices", 8)
os.environ.pop("JGATHER_CHECK_INDICES", None)
gc.set_threshold(50_000)  # Tracing makes so many objects that collecting them took 5% of the time.

pytest.register_assert_rewrite("tests.reference", "tests.lowering")


def pytest_addoption(parser):
    parser.addoption("--jax-dependent", action="store_true", help="only what depends on the version of JAX")
    parser.addoption("--optimized", action="store_true", help="compile every test as if marked `optimized`")
    parser.addoption("--no-deprecations", action="store_true", help="fail on any use of what is deprecated")


def pytest_configure(config):
    if config.getoption("--no-deprecations"):
        libraries = "flax|optax|orbax|equinox|haiku|keras|numpyro|chex|onnx|matplotlib"
        for category in ("DeprecationWarning", "PendingDeprecationWarning", "FutureWarning"):
            config.addinivalue_line("filterwarnings", f"error::{category}")
            # What other libraries use is theirs to mend.
            config.addinivalue_line("filterwarnings", f"default::{category}:({libraries})")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--jax-dependent"):
        kept = dict.fromkeys(dependent_on_jax(items))
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = kept


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    compile_cheaply(not (item.get_closest_marker("optimized") or item.config.getoption("--optimized")))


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
def small_inputs_loop(monkeypatch):
    """Makes the XLA form of edges take its loop over chunks, on inputs that are quick to check."""
    monkeypatch.setattr("jgather._backends.xla.edges._STORED_ELEMENTS", 0)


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
