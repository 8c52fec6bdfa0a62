"""Every example in the README, the manual and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgather
from docs import make_api
from tests.flax_nnx import NO_NNX, needs_nnx, nnx

pytestmark = pytest.mark.optimized

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = ["jgather", *(module.name for module in pkgutil.walk_packages(jgather.__path__, "jgather."))]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE

# The API page repeats the docstrings' examples.
BLOCKS = {
    page.name: blocks
    for page in PAGES
    if page != make_api.PAGE
    and (blocks := re.findall(r"```(python|pycon)\n(.*?)```", page.read_text(), re.S))
}
DOCSTRINGS = [
    test
    for name in MODULES
    if nnx or name != "jgather.nn._nnx"
    for test in doctest.DocTestFinder().find(importlib.import_module(name))
    if test.examples
]


def run_doctest(test):
    assert doctest.DocTestRunner(optionflags=FLAGS).run(test, clear_globs=False).failed == 0


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", BLOCKS)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    runnable = [(language, source) for language, source in BLOCKS[page] if nnx or "nnx." not in source]
    for language, source in runnable:
        if language == "python":
            exec(compile(source, page, "exec"), names)
        else:
            test = doctest.DocTestParser().get_doctest(source, names, page, page, 0)
            run_doctest(test)
            names = test.globs
    if runnable != BLOCKS[page]:
        pytest.skip(f"the other examples passed, but {NO_NNX}")


@pytest.mark.parametrize("test", DOCSTRINGS, ids=lambda test: test.name)
def test_docstring(test):
    test.globs |= {"jax": jax, "jnp": jnp, "np": np, "jgather": jgather}
    run_doctest(test)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), path


@needs_nnx
def test_the_api_page_is_current():
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.render(), "run python docs/make_api.py"
