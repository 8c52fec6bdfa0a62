import importlib

import pytest

from jgather._backends.cpu import edges
from jgather._fuse import cost, lowering
from jgather._fuse.calling import wrapper


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch, request):
    """A program that one test compiled would hide the settings that the next one patches."""
    monkeypatch.setattr(wrapper, "CACHE_ATTRIBUTE", f"cache of {request.node.nodeid}")


@pytest.fixture(autouse=True)
def tiles_for_two_cores(monkeypatch):
    """With more cores tiles are longer, and so gain on other programs."""
    monkeypatch.setattr(importlib.import_module("jgather._fuse.rules.loops.tiles"), "usable_cores", lambda: 2)


@pytest.fixture
def without_kernels(monkeypatch):
    """As on an installation with no compiler, where every loop runs in tiles."""
    monkeypatch.setattr(lowering, "why_no_edge_kernels", lambda site: "there are no kernels")


@pytest.fixture
def any_size(monkeypatch, on_cpu):
    """Makes every rewrite that matches, however little it gains."""
    for name, value in {
        "SMALL": 0,
        "FEWEST_EDGES": 2,
        "SHORTEST_TILE": 5,
        "TILE_BYTES": 1,
        "BYTES_PER_THREAD": 1,
        "CALL": 0,
        "LEAST_SAVED_BY_PRODUCTS": 0,
        "NARROWEST_MATRIX": 2,
        "ROWS_PER_MATRIX": 0,
        "NARROWEST_MOVE": 0,
        "COPIED_PER_TERM": 0,
    }.items():
        monkeypatch.setattr(cost, name, value)
    monkeypatch.setattr(cost, "gains", lambda *_: None)
    monkeypatch.setattr(edges, "why_prefer_xla", lambda problem, site: None)
