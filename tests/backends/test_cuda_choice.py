"""Which CUDA method runs, and whether any does. None of this needs a GPU."""

import ctypes
import dataclasses
import shutil
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgather
from jgather._backends import cuda
from jgather._backends.cuda.methods import choose_method, limit_broken, xla_advantage
from jgather._backends.site import Site
from tests.gpu import devices
from tests.gpu.sums import BF16, DTYPE_PAIRS, F16, F32, METHODS, sum_of

HALF = {"dtypes": (BF16, BF16)}

# A kind of input, its method, and whether `auto` would prefer that to XLA.
KINDS = {
    "embedding": (sum_of(50_000, 100_000, 768), "sorted", True),
    "half embedding": (sum_of(128_000, 60_000, 4096, **HALF), "sorted", True),
    "odd width": (sum_of(10**6, 10**6, 300), "sorted", True),
    "few wide rows": (sum_of(16, 10**6, 128, **HALF), "few_rows", True),
    "few rows on the last axis": (sum_of(50, 10**6, 1, outer=12), "few_rows", True),
    "histogram": (sum_of(1000, 10**7, 1), "shared_tile", True),
    "columns": (sum_of(8000, 4000, 1, outer=10_000), "shared_tile", True),
    "shuffled rows": (sum_of(8000, 8000, 1, batch=5000), "shared_tile", True),
    "shuffled columns": (sum_of(500, 500, 4000, per_column=True), "shared_tile", True),
    "batched half rows": (sum_of(4000, 60_000, 64, batch=32, **HALF), "sorted", True),
    "batched float32 rows": (sum_of(4000, 60_000, 64, batch=32), "sorted", False),
    "scalars": (sum_of(10**6, 10**7, 1), "sorted", False),
    "points in space": (sum_of(10**5, 10**6, 3), "sorted", False),
    "one label a row": (sum_of(16_000, 1, 1, batch=8000), "sorted", False),
    "few lookups": (sum_of(10**6, 4000, 1024), "sorted", False),
    "tiny": (sum_of(100, 200, 64), "sorted", False),
}


def problems_of_every_size(count):
    rng = np.random.default_rng(0)
    while count:
        batch, outer = (int(2 ** rng.uniform(0, 12)) if rng.random() < 0.4 else 1 for _ in range(2))
        rows, lookups, width = (int(2 ** rng.uniform(0, bits)) for bits in (22, 24, 13))
        per_column = outer == 1 and bool(rng.integers(2))
        dtypes = DTYPE_PAIRS[rng.integers(len(DTYPE_PAIRS))]
        problem = sum_of(rows, lookups, width, batch=batch, outer=outer, dtypes=dtypes, per_column=per_column)
        if limit_broken(problem) is None:
            count -= 1
            yield problem


def lowered_for_cuda(backend):
    def gradient(table, ids):
        return jax.grad(lambda t: jnp.sum(jgather.gather(t, ids, backend=backend) ** 2))(table)

    operands = jax.ShapeDtypeStruct((5000, 256), F32), jax.ShapeDtypeStruct((8000,), np.int32)
    return jax.jit(gradient).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("kind", KINDS)
def test_the_choice_for_each_kind_of_input(kind):
    problem, method, beats_xla = KINDS[kind]
    assert choose_method(problem) == method
    assert (xla_advantage(problem) is None) == beats_xla


def test_determinism_never_gets_atomics():
    problems = list(problems_of_every_size(3000))
    assert {choose_method(problem) for problem in problems} == set(METHODS)
    methods = {choose_method(dataclasses.replace(problem, deterministic=True)) for problem in problems}
    assert methods == {"sorted", "few_rows"}


def test_determinism_prefers_a_sort_to_xla_even_for_scalars():
    assert xla_advantage(dataclasses.replace(KINDS["scalars"][0], deterministic=True)) is None


def test_auto_avoids_every_method_that_has_not_passed_on_a_gpu(monkeypatch):
    monkeypatch.setattr(cuda, "PASSED_ON_A_GPU", frozenset({"few_rows"}))
    assert cuda.why_prefer_xla(KINDS["few wide rows"][0], Site("cuda")) is None
    assert "never run on a GPU" in cuda.why_prefer_xla(KINDS["embedding"][0], Site("cuda"))
    assert "never run on a GPU" in cuda.why_prefer_xla(KINDS["columns"][0], Site("cuda"))


@pytest.mark.any_jax
def test_what_is_lowered_for_a_gpu(monkeypatch):
    with devices.emulated():
        assert devices.HANDLER in lowered_for_cuda("native")
        assert devices.HANDLER not in lowered_for_cuda("xla")
        assert (devices.HANDLER in lowered_for_cuda("auto")) == ("sorted" in cuda.PASSED_ON_A_GPU)
        monkeypatch.setattr(cuda, "PASSED_ON_A_GPU", frozenset(METHODS))
        assert devices.HANDLER in lowered_for_cuda("auto")


def test_a_machine_that_cannot_run_the_kernels_gets_xla_or_the_reason(monkeypatch):
    monkeypatch.setattr(cuda, "PASSED_ON_A_GPU", frozenset(METHODS))
    monkeypatch.setattr(cuda, "_machine_refusal", lambda: "no NVIDIA driver is installed")
    assert devices.HANDLER not in lowered_for_cuda("auto")
    with pytest.raises(ValueError, match="no NVIDIA driver is installed"):
        lowered_for_cuda("native")


@pytest.mark.any_jax
def test_the_library_plans_whatever_python_chooses_in_little_scratch():
    with devices.emulated():
        for problem in problems_of_every_size(3000):
            scratch = cuda.scratch_bytes(problem, choose_method(problem))
            row_bytes = problem.width * problem.values_dtype.itemsize
            cotangent = problem.batch * problem.outer * problem.lookups * row_bytes
            if row_bytes >= 128 and not problem.per_column:
                assert scratch < cotangent / 2 + 2**15, problem


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (dataclasses.replace(sum_of(9, 9, 9), operation="max"), "only sum"),
        (dataclasses.replace(sum_of(9, 9, 9), operation="gather"), "only sum"),
        (sum_of(9, 9, 9, dtypes=[np.dtype("float64")] * 2), "not float64"),
        (sum_of(9, 9, 9, dtypes=[np.dtype("int32")] * 2), "not int32"),
        (sum_of(9, 9, 9, dtypes=(F16, BF16)), "not bfloat16 into float16"),
        (sum_of(2**31, 9, 1), "2**31 rows"),
        (sum_of(9, 2**16, 1, batch=2**7, outer=2**8), "2**31 rows"),
        (sum_of(1, 1, 2**31), "2**31 rows and columns"),
        (sum_of(2**20, 9, 2**16 + 1), "2**36 elements"),
        (sum_of(2**16, 9, 2**15, per_column=True), "2**31 elements"),
    ],
)
def test_problems_past_the_limits_are_refused(problem, reason):
    assert reason in cuda.refusal(problem)


@pytest.mark.parametrize(
    "problem",
    [sum_of(2**31 - 1, 2**31 - 1, 32), sum_of(1, 1, 2**31 - 1), sum_of(2**16 - 1, 9, 2**15, per_column=True)],
)
@pytest.mark.any_jax
def test_problems_at_the_limits_are_taken(problem):
    with devices.emulated():
        assert cuda.refusal(problem) is None
        assert cuda.scratch_bytes(problem, choose_method(problem)) > 0


@pytest.mark.parametrize(
    ("complaint", "toolkit", "driver", "gpus", "reason"),
    [
        (None, 13000, 13000, (80, 120), None),
        (None, 12080, 13000, (100, 100), None),
        (None, 12080, 12020, (86, 90), None),
        (None, 12080, 12020, (90, 100), "built with CUDA 12.8, but the driver supports CUDA 12.2"),
        ("driver is insufficient", 13000, 12080, (0, 0), "update the driver"),
        ("driver is insufficient", 13000, 0, (0, 0), "no NVIDIA driver"),
        ("no CUDA-capable device", 13000, 13000, (0, 0), "no CUDA-capable device"),
        (None, 13000, 13000, (75, 90), "a GPU here has 7.5"),
    ],
)
def test_gpus_and_drivers(complaint, toolkit, driver, gpus, reason):
    misfit = cuda._machine_misfit(complaint, toolkit, driver, *gpus)
    assert misfit is None if reason is None else reason in misfit


def test_a_missing_library_is_the_reason():
    with mock.patch.object(cuda, "_load", return_value="libjgather_cuda was not built"):
        assert cuda._machine_refusal.__wrapped__() == "libjgather_cuda was not built"


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
@pytest.mark.any_jax
def test_with_nvcc_the_installed_library_loads_and_plans_like_the_emulator():
    # A failed compilation only warns at install time, so it is caught here.
    assert not isinstance(cuda._load(), str), cuda._load()
    plans = [(problem, method) for problem, method, _ in KINDS.values()]
    installed = [cuda.scratch_bytes(*plan) for plan in plans]
    with devices.emulated():
        assert installed == [cuda.scratch_bytes(*plan) for plan in plans]


@pytest.mark.any_jax
def test_the_initialize_stage_loads_every_kernel_once():
    loads = (ctypes.c_int * 3)()
    for _ in range(2):
        devices.emulator().jgather_emulator_initialize(loads)
        assert list(loads) == [1, 1, 1]


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="with a CUDA build of JAX it does")
def test_importing_loads_no_cuda_library():
    script = "import jgather; assert 'libjgather_cuda' not in open('/proc/self/maps').read()"
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(shutil.which("cmake") is None, reason="needs cmake")
def test_a_broken_nvcc_warns_and_leaves_no_library(tmp_path):
    stale = tmp_path / "libjgather_cuda.so"
    stale.touch()
    command = ["cmake", "-DNVCC=false", f"-DLIBRARY={stale}", "-P", devices.KERNELS / "compile.cmake"]
    finished = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "CMake Warning" in finished.stderr
    assert not stale.exists()
