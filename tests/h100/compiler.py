"""XLA's real GPU compiler, aimed at an H100 that need not exist.

It shows crashes at compile time, launches, loops and temporary memory. It shows no result and no timing.
"""

import functools
import importlib
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tests.compiling import FULL_OPTIMIZATION

# Where `make test-h100` puts JAX's CUDA plugin. On the path, it would complain of the missing GPU.
_PLUGIN = Path(sys.prefix, "gpu-compiler")

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 84942979072 memory_bandwidth: 3352320000000
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
"""

_on_one_device = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^.*? = .*? ([a-z][\w-]*)\((.*)", re.M)
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "partition-id"}
_CONTROL_FLOW = {"while", "conditional", "call"}


class Program(NamedTuple):
    """What one device would do."""

    launches: tuple[str, ...]  # The opcodes of the operations that run, in every branch and loop body.
    temporary_bytes: int
    kernels: frozenset[str]  # jgather's own.
    text: str

    @property
    def loops(self):
        return self.launches.count("while")

    def __repr__(self):
        return f"{len(self.launches)} launches, {self.loops} loops, {self.temporary_bytes / 2**20:.1f} MiB"


@functools.cache
def what_is_missing():
    """Starts the compiler and returns None, or says why it cannot."""
    if shutil.which("nvcc") is None:
        return "needs the CUDA toolkit, with nvcc on the path"
    if jax.default_backend() == "gpu":
        return None
    if not _PLUGIN.exists():
        return "needs JAX's CUDA plugin, which `make test-h100` installs"
    # The back ends have started by now, so the plugin brings a compiler and no device.
    with (
        mock.patch.object(sys, "path", [*sys.path, str(_PLUGIN)]),
        mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"),
    ):
        importlib.import_module("jax_plugins.xla_cuda13").initialize()
    return None


@functools.cache
def devices(count):
    return topologies.get_topology_desc(platform="cuda", target_config=_H100, topology=f"1x1x{count}").devices


def mesh(axis_type=AxisType.Explicit, **sizes):
    grid = np.reshape(devices(math.prod(sizes.values())), tuple(sizes.values()))
    return Mesh(grid, tuple(sizes), axis_types=(axis_type,) * len(sizes))


def array(*shape, dtype="float32", on=None, split=()):
    """An argument, on one device or split over the mesh `on`."""
    sharding = NamedSharding(on, PartitionSpec(*split)) if on else _on_one_device(devices(1)[0])
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def ids(*shape, **placement):
    return array(*shape, dtype="int32", **placement)


def arguments_of(family, mesh=None, dtype="float32"):
    return [
        array(
            *argument.shape,
            dtype=dtype if argument.below is None else "int32",
            on=mesh,
            split=("data",) * argument.per_lookup,
        )
        for argument in family.arguments
    ]


def compiled(function, *args, donate=(), **compiler_options):
    return finish(jax.jit(function, donate_argnums=donate).lower(*args), **compiler_options)


def finish(lowered, **compiler_options):
    # Autotuning would run kernels, and CUB asks a device how much memory its sort needs.
    options = FULL_OPTIMIZATION | {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}
    executable = lowered.compile(options | {"xla_gpu_cuda_data_dir": _toolkit()} | compiler_options)
    text = executable.as_text()
    kernels = frozenset(re.findall(r'custom_call_target="(jgather_\w+)"', text))
    return Program(launches_in(text), executable.memory_analysis().temp_size_in_bytes, kernels, text)


def launches_in(text):
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}

    def launches(body):
        for opcode, rest in _INSTRUCTION.findall(body):
            if opcode not in _FREE and not opcode.endswith("-done"):
                yield opcode
            if opcode in _CONTROL_FLOW:
                for name in re.findall(r"%([\w.-]+)", rest):
                    yield from launches(bodies.get(name, ""))

    (entry,) = (body for is_entry, _, body in computations if is_entry)
    return tuple(launches(entry))


@functools.cache
def _toolkit():
    """The toolkit's folder. The `nvcc` on the path may be a script elsewhere."""
    plan = subprocess.run(["nvcc", "--dryrun", "-c", "any.cu"], capture_output=True, text=True, check=True)
    return str(Path(re.search(r"TOP=(.*)", plan.stderr)[1]).resolve())
