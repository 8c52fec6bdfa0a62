"""A kernel library is registered only if it fits; otherwise there is a one-line reason."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jgather._backends import library

MAJOR, MINOR = library._jaxlib_ffi_version()


@pytest.fixture
def registered(monkeypatch, tmp_path):
    """The names that were registered, with `tmp_path` as the folder of libraries."""
    names = []
    monkeypatch.setattr(library, "_folder", lambda: tmp_path)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda name, *_, **__: names.append(name))
    return names


def load(handlers=("handler",)):
    return library.load.__wrapped__("libfake", "cpu", 7, handlers)


def build(folder, version):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    source = "const int jgather_library_version[3] = {{{}, {}, {}}}; void handler(void) {{}}".format(*version)
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libfake.so"]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize("minor", [MINOR, MINOR - 2])
def test_a_library_that_fits_is_registered(registered, tmp_path, minor):
    build(tmp_path, (7, MAJOR, minor))
    assert not isinstance(load(), str)
    assert registered == ["handler"]


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        ((6, MAJOR, MINOR), "has interface 6, but this jgather needs 7"),
        ((7, MAJOR, MINOR + 1), "upgrade jaxlib"),
        ((7, MAJOR + 1, 0), "upgrade jaxlib"),
        ((7, MAJOR, MINOR - 5), "upgrade jgather"),
        ((7, MAJOR - 1, MINOR), "upgrade jgather"),
    ],
)
def test_a_library_that_does_not_fit_is_not_registered(registered, tmp_path, version, reason):
    build(tmp_path, version)
    assert reason in load()
    assert registered == []


def test_nothing_is_registered_if_a_handler_is_missing(registered, tmp_path):
    build(tmp_path, (7, MAJOR, MINOR))
    assert "absent" in load(("handler", "absent"))
    assert registered == []


def test_a_missing_library(registered):
    assert "libfake was not built" in load()


def test_a_damaged_library(registered, tmp_path):
    (tmp_path / "libfake.so").write_text("not a library")
    reason = load()
    assert "libfake did not load" in reason
    assert "\n" not in reason


def test_loading_prints_nothing_and_starts_no_back_end():
    # JAX refuses to change the number of devices once a back end has started.
    script = "import jax; from jgather._backends.cpu import calling; calling.load()\n"
    script += "jax.config.update('jax_num_cpu_devices', 3)"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
