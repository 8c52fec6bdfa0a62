"""A kernel library is registered only if it fits; otherwise there is a one-line reason."""

import pickle
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize

import jgather
from jgather._backends import library

ROOT = Path(__file__).parents[2]
HEADER = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
MAJOR, MINOR = map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", HEADER.read_text()))

# A handler that only answers XLA's question about its version.
SOURCE = """
extern "C" const int jgather_library_version[3] = {INTERFACE, MAJOR, MINOR};
extern "C" XLA_FFI_Error* HANDLER(XLA_FFI_CallFrame* frame) {
  auto* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
  metadata->api_version.major_version = MAJOR;
  metadata->api_version.minor_version = MINOR;
  return nullptr;
}
"""


@pytest.fixture
def registered(monkeypatch, tmp_path):
    """The names that were registered, with `tmp_path` as the folder of libraries."""
    names = []
    monkeypatch.setattr(library, "_folder", lambda: tmp_path)
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda name, *_, **__: names.append(name))
    return names


def load(*handlers):
    return library.Library("libfake", "cpu", 7, handlers).load()


def build(folder, interface, major, minor):
    """Returns the name of the handler, which is new, since XLA never forgets one."""
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    names = {"HANDLER": f"h{uuid.uuid4().hex}", "INTERFACE": interface, "MAJOR": major, "MINOR": minor}
    command = ["c++", "-shared", "-fPIC", "-include", HEADER, "-x", "c++", "-", "-o", folder / "libfake.so"]
    command += [f"-D{name}={value}" for name, value in names.items()]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return names["HANDLER"]


def run(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("minor", [MINOR, 1])
def test_any_version_that_jaxlib_accepts_is_registered(registered, tmp_path, minor):
    handler = build(tmp_path, 7, MAJOR, minor)
    assert not isinstance(load(handler), str)
    assert registered == [handler]


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        ((6, MAJOR, MINOR), "has interface 6, but this jgather needs 7"),
        ((7, MAJOR, MINOR + 1), f"built for XLA FFI {MAJOR}.{MINOR + 1}, and jaxlib refused it"),
        ((7, MAJOR + 1, 0), "jaxlib refused it"),
        ((7, 0, 0), "jaxlib refused it"),
    ],
)
def test_a_library_that_does_not_fit_is_not_registered(registered, tmp_path, version, reason):
    assert reason in load(build(tmp_path, *version))
    assert registered == []


def test_nothing_is_registered_if_a_handler_is_missing(registered, tmp_path):
    assert "absent" in load(build(tmp_path, 7, MAJOR, MINOR), "absent")
    assert registered == []


def test_an_untested_jaxlib_is_asked_at_first_use(registered, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_NEWEST_TESTED_FFI", (MAJOR, MINOR - 1))
    fake = library.Library("libfake", "cpu", 7, (build(tmp_path, 7, MAJOR, MINOR),))
    fake.preload()
    assert registered == []
    fake.load()
    assert registered == list(fake.handlers)


def test_a_jaxlib_that_has_dropped_the_version_gives_its_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_folder", lambda: tmp_path)
    monkeypatch.setattr(library, "_OLDEST_FFI", (0, 0))
    jax.devices("cpu")
    assert "API version" in load(build(tmp_path, 7, 0, 0))


def test_a_missing_library(registered):
    assert "libfake was not built: its compiler was missing" in load()


def test_a_failed_build_gives_the_reason_that_it_left(registered, tmp_path):
    (tmp_path / "not_built.txt").write_text("the build failed")
    assert load() == "libfake was not built: the build failed"


def test_a_damaged_library(registered, tmp_path):
    (tmp_path / "libfake.so").write_text("not a library")
    reason = load()
    assert "libfake did not load" in reason
    assert "\n" not in reason


REFUSED_BEFORE_THE_BACK_END_STARTS = """
import pathlib, sys, jax
from jgather._backends import library
library._folder = lambda: pathlib.Path(sys.argv[1])
assert "jaxlib refused it" in library.Library("libfake", "cpu", 7, (sys.argv[2],)).load()
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a back end has started.
assert len(jax.devices("cpu")) == 3
"""


def test_a_refusal_prints_nothing_and_neither_starts_nor_breaks_a_back_end(tmp_path):
    result = run(REFUSED_BEFORE_THE_BACK_END_STARTS, tmp_path, build(tmp_path, 7, MAJOR + 1, 0))
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


DESERIALIZE = """
import pickle, sys, jax, numpy as np, jgather
from jax.experimental.serialize_executable import deserialize_and_load
with open(sys.argv[1], "rb") as file:
    program = deserialize_and_load(*pickle.load(file), "cpu", jax.devices("cpu")[:1])
print(program(np.ones(3, "float32"), np.array([2, 2], "int32")))
"""


@pytest.mark.optimized
def test_a_serialized_executable_loads_in_a_new_process(tmp_path, on_cpu):
    def count(table, ids):
        return jgather.scatter(table, ids, 1.0, backend="native")

    lowered = jax.jit(count).lower(np.ones(3, "float32"), np.array([2, 2], "int32"))
    assert "custom_call @jgather" in lowered.as_text()
    (tmp_path / "program").write_bytes(pickle.dumps(serialize(lowered.compile())))
    result = run(DESERIALIZE, tmp_path / "program")
    assert result.stdout == "[1. 1. 3.]\n", result.stderr
