"""On a JAX that it does not know, or without its kernels, jgather works and says once what it gave up."""

import dataclasses
import re
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import jgather
from jgather._backends import library, site
from jgather._base import upgrades
from tests.lowering import kernels_in

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture(autouse=True)
def _nothing_remembered():
    upgrades.warn_once.cache_clear()
    yield
    jax.clear_caches()


def warnings_of_two_sums(backend="auto"):
    """Checks the results too. Returns the messages, and whether a kernel was lowered."""
    jax.clear_caches()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (3, 4):
            operands = np.zeros((rows, 8), "float32"), np.ones(5000, "int32"), np.ones((5000, 8), "float32")
            count = lambda *operands: jgather.scatter(*operands, backend=backend)
            assert count(*operands)[:3, 0].tolist() == [0, 5000, 0]
        uses_kernel = bool(kernels_in(count, *operands))
    return [str(warning.message) for warning in caught], uses_kernel


def test_a_newer_jax_that_works_gets_no_warning(monkeypatch):
    monkeypatch.setattr(upgrades, "NEWEST_JAX", (0, 9, 0))
    assert warnings_of_two_sums() == ([], True)


@pytest.mark.parametrize("jax_is_newer", [False, True])
def test_a_library_that_cannot_be_used_gets_one_warning(jax_is_newer, monkeypatch):
    monkeypatch.setattr(upgrades, "NEWEST_JAX", (0, 9, 0) if jax_is_newer else (99, 0, 0))
    monkeypatch.setattr(library, "_load", lambda _: "jaxlib refused it")
    assert warnings_of_two_sums("xla") == ([], False)
    (message,), uses_kernel = warnings_of_two_sums()
    assert not uses_kernel
    assert "XLA in place of its CPU kernels, which is slower: jaxlib refused it" in message
    assert (f"not {jax.__version__}: upgrade jgather" in message) == jax_is_newer


def test_a_jax_that_hides_where_a_program_runs_gets_xla_and_one_warning(monkeypatch):
    read = site.Site.of
    hide = lambda context, platform: read(dataclasses.replace(context, module_context=object()), platform)
    monkeypatch.setattr(site.Site, "of", hide)
    (message,), uses_kernel = warnings_of_two_sums()
    assert not uses_kernel
    assert "cannot tell where this JAX will run a program" in message
    with pytest.raises(ValueError, match="cannot tell where"):
        warnings_of_two_sums("native")


def test_an_import_that_a_newer_jax_breaks_says_so():
    script = "import jax.extend.core as core, jax; jax.__version_info__ = 9, 0, 0\n"
    script += "del core.Primitive; import jgather"
    errors = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stderr
    assert errors.splitlines()[-1].startswith("This jgather was tested with jax 0.10.2 to")


def test_the_oldest_jax_is_the_one_required_and_tested():
    oldest = ".".join(map(str, upgrades.OLDEST_JAX))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert f"jax>={oldest}" in project["project"]["dependencies"]
    assert any(line.startswith(f"jaxlib=={oldest};") for line in project["build-system"]["requires"])
    assert set(re.findall(r"jax(?:lib)?==([\d.]+)", (ROOT / ".ci/run").read_text())) == {oldest}
