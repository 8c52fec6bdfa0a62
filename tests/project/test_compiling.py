"""The marker `optimized` reaches XLA, and so does its absence."""

import pytest
from jax.extend.backend import get_compile_options


@pytest.mark.parametrize("is_marked", [False, pytest.param(True, marks=pytest.mark.optimized)])
def test_only_a_marked_test_is_optimized(is_marked, pytestconfig):
    options = get_compile_options(num_replicas=1, num_partitions=1).executable_build_options.debug_options
    is_optimized = is_marked or pytestconfig.getoption("--optimized")
    assert options.xla_backend_optimization_level == (3 if is_optimized else 0)
