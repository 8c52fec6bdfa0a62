import pytest

from jgather._backends.cpu import edges
from jgather._fuse import calling, lowering


@pytest.fixture(autouse=True)
def nothing_compiled():
    """A program that one test compiled would hide the settings that the next one patches."""
    calling._COMPILED.clear()


@pytest.fixture
def any_size(monkeypatch, on_cpu):
    """Sends even the smallest match to the kernels."""
    monkeypatch.setattr(lowering, "SMALL", 0)
    monkeypatch.setattr(edges, "why_prefer_xla", lambda problem, site: None)
