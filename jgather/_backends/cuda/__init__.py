"""The CUDA kernels of `kernels/cuda`: whether they can and should run a problem here, and the call."""

import ctypes
import functools
import importlib.util

import jax
import numpy as np

from jgather._backends import library
from jgather._backends.cuda.methods import Method, choose_method, limit_broken, xla_advantage
from jgather._backends.problem import Problem
from jgather._backends.site import Site

# `backend="auto"` uses only these. Add a method once `python -m tests.gpu.validate` advises it.
PASSED_ON_A_GPU: frozenset[Method] = frozenset()

_HANDLER = "jgather_cuda_scatter_add"
_LIBRARY = library.Library("libjgather_cuda", "CUDA", interface=1, handlers=(_HANDLER,))
if any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
    _LIBRARY.preload()

# The library holds machine code for compute capabilities 8.x and 9.0, and PTX for the rest.
_OLDEST_GPU = 80
_NEWEST_GPU_WITH_MACHINE_CODE = 90


def refusal(problem: Problem) -> str | None:
    """Why no kernel can run `problem` on this machine, if none can."""
    return limit_broken(problem) or _machine_refusal()


def why_prefer_xla(problem: Problem, site: Site) -> str | None:
    """Why `backend="auto"` should leave a runnable `problem` to XLA, if it should."""
    method = choose_method(problem)
    if method not in PASSED_ON_A_GPU:
        return f'the CUDA method "{method}" has never run on a GPU; backend="native" opts in'
    return xla_advantage(problem)


def run(problem: Problem, table: jax.Array, ids: jax.Array, values: jax.Array) -> jax.Array:
    """The table with `values` summed into it."""
    method = choose_method(problem)
    given = () if problem.onto_zeros else (table,)
    results = (
        jax.ShapeDtypeStruct(table.shape, problem.table_dtype),
        jax.ShapeDtypeStruct((scratch_bytes(problem, method),), np.uint8),
    )
    call = jax.ffi.ffi_call(_HANDLER, results, input_output_aliases={2: 0} if given else {})
    values = values.reshape(problem.values_shape)
    return call(ids, values, *given, method=method, wrap_negative=problem.wrap_negative)[0]


def scratch_bytes(problem: Problem, method: Method) -> int:
    """The memory that XLA must lend `method`. The library plans it without a GPU."""
    loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(loaded)
    measure = loaded.jgather_cuda_scratch_bytes
    measure.restype = ctypes.c_int64
    lengths = (ctypes.c_int64 * 5)(problem.batch, problem.outer, problem.rows, problem.lookups, problem.width)
    # A single column has one id for each lookup either way, and the handler sees no difference.
    per_column = ctypes.c_bool(problem.per_column and problem.width > 1)
    size = measure(method.encode(), lengths, per_column, ctypes.c_bool(problem.values_dtype.itemsize == 2))
    if size < 0:
        raise ValueError(f'the CUDA method "{method}" cannot run {problem}')
    return size


def _load() -> ctypes.CDLL | str:
    # Until `auto` would use a method, a user without the library has lost nothing.
    return _LIBRARY.load_or_warn() if PASSED_ON_A_GPU else _LIBRARY.load()


@functools.cache
def _machine_refusal() -> str | None:
    loaded = _load()
    if isinstance(loaded, str):
        return loaded
    describe = loaded.jgather_cuda_describe_machine
    describe.restype = ctypes.c_char_p
    facts = (ctypes.c_int * 4)()
    complaint = describe(facts)
    return _machine_misfit(complaint and complaint.decode(), *facts)


def _machine_misfit(
    complaint: str | None, toolkit: int, driver: int, oldest_gpu: int, newest_gpu: int
) -> str | None:
    """Versions are 1000 * major + 10 * minor, and compute capabilities 10 * major + minor."""
    built, offered = (f"CUDA {version // 1000}.{version % 1000 // 10}" for version in (toolkit, driver))
    old_driver = (
        f"the kernels were built with {built}, but the driver supports {offered}: "
        "update the driver, or reinstall jgather with an older nvcc"
    )
    if driver == 0:
        return "no NVIDIA driver is installed"
    if driver // 1000 < toolkit // 1000:
        return old_driver
    if complaint:
        return f"CUDA cannot be used: {complaint}"
    if oldest_gpu < _OLDEST_GPU:
        return (
            f"the CUDA kernels need compute capability 8.0 or later, but a GPU here has {oldest_gpu / 10}: "
            "hide it with CUDA_VISIBLE_DEVICES"
        )
    # Machine code runs on any driver of the same major version, but a driver cannot compile newer PTX.
    if newest_gpu > _NEWEST_GPU_WITH_MACHINE_CODE and driver < toolkit:
        return old_driver
    return None
