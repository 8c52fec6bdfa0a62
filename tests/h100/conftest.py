import os

import pytest

from jgather._backends import cuda
from tests.h100 import compiler


@pytest.fixture(autouse=True, scope="session")
def _gpu_compiler():
    if missing := compiler.what_is_missing():
        stop = pytest.fail if os.environ.get("JGATHER_REQUIRE_GPU_COMPILER") else pytest.skip
        stop(missing)


@pytest.fixture
def cuda_library(monkeypatch):
    """The real library, whose handlers the compiler must find, as if there were a driver and a GPU."""
    assert not isinstance(cuda._load(), str), cuda._load()
    monkeypatch.setattr(cuda, "_machine_refusal", lambda: None)
