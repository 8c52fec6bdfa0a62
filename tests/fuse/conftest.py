import pytest

from jgather._backends.cpu import edges
from jgather._fuse import lowering
from jgather._fuse.calling import wrapper


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch, request):
    """A program that one test compiled would hide the settings that the next one patches."""
    monkeypatch.setattr(wrapper, "CACHE_ATTRIBUTE", f"cache of {request.node.nodeid}")


@pytest.fixture
def any_size(monkeypatch, on_cpu):
    """Sends even the smallest match to the kernels."""
    monkeypatch.setattr(lowering, "SMALL", 0)
    monkeypatch.setattr(edges, "why_prefer_xla", lambda problem, site: None)
