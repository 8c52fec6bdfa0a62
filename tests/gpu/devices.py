"""The two places where the CUDA kernels can be tested: a GPU, and the emulator on a CPU."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import jax
import pytest

from jgather._backends import cuda

KERNELS = Path(__file__).parents[2] / "kernels" / "cuda"
HANDLER = "jgather_cuda_scatter_add"


def require_gpu():
    """Skips without a GPU, unless the run was meant for one."""
    if jax.default_backend() != "gpu":
        stop = pytest.fail if os.environ.get("JGATHER_REQUIRE_GPU") else pytest.skip
        stop("needs an NVIDIA GPU and a CUDA build of JAX")


@functools.cache
def emulator():
    """The kernels' own source, compiled for the CPU and registered there under the CUDA handler's name."""
    compiler = shutil.which("g++")
    if compiler is None or platform.system() != "Linux":
        pytest.skip("the CUDA emulator needs Linux and g++")
    if subprocess.run(
        [compiler, "-fsyntax-only", "-w", KERNELS / "emulator/cuda_fp16.h"], check=False
    ).returncode:
        pytest.skip("the CUDA emulator needs a g++ that has _Float16")
    library = ctypes.CDLL(str(_built_emulator(compiler)))
    jax.ffi.register_ffi_target(HANDLER, jax.ffi.pycapsule(library.jgather_emulator_scatter_add))
    return library


def _built_emulator(compiler):
    """Compiled once for each state of the sources, however many processes ask."""
    import fcntl  # Absent on Windows.

    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
    # An x86 CPU forgives the misaligned vector that would fault on a GPU.
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    flags += ["-I", KERNELS / "emulator", "-isystem", jax.ffi.include_dir()]
    sources = [KERNELS.parent / "library_version.h", *sorted(filter(Path.is_file, KERNELS.rglob("*")))]
    state = repr((compiler, flags, jax.__version__, [source.read_bytes() for source in sources]))
    path = KERNELS.parents[1] / "build" / "emulator" / f"{hashlib.sha256(state.encode()).hexdigest()[:16]}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            unfinished = path.with_suffix(".part")
            subprocess.run([compiler, *flags, KERNELS / "emulator/emulator.cc", "-o", unfinished], check=True)
            unfinished.rename(path)
    return path


@contextlib.contextmanager
def misaligned(values, others):
    """Inside, the emulator starts the values, and the other buffers, so many elements off their alignment."""
    emulator().jgather_emulator_misalign(values, others)
    try:
        yield
    finally:
        emulator().jgather_emulator_misalign(0, 0)


@contextlib.contextmanager
def emulated():
    """Inside, the CUDA back end plans with the emulator, sees its Ampere GPU, and runs on the CPU."""
    with (
        mock.patch.object(cuda, "_load", return_value=emulator()),
        mock.patch.object(cuda, "_machine_refusal", cuda._machine_refusal.__wrapped__),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        yield
