"""The stages of `tests.gpu.validate`. Each raises, or returns its findings. None needs pytest."""

import contextlib
import dataclasses
import importlib.metadata
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from benchmarks import gathers, harness, workloads
from benchmarks.steps import suite as steps
from jgather._backends import choice, cuda
from jgather._backends.cuda.methods import choose_method, xla_advantage
from tests import families
from tests.gpu import sums

_STEP_SCALE, _ROUNDS = 4, 2


@dataclasses.dataclass(frozen=True)
class Setting:
    is_rehearsal: bool
    folder: Path  # On the path of every stage.

    def size(self, on_a_gpu, in_a_rehearsal):
        return in_a_rehearsal if self.is_rehearsal else on_a_gpu


def machine(setting):
    if not setting.is_rehearsal and jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU. Install jax[cuda13], or pass --emulator to rehearse.")
    packages = ["jax", "jaxlib", "numpy", *["torch"] * harness.has_torch()]
    versions = {package: importlib.metadata.version(package) for package in packages}
    hardware = jax.devices()[0].device_kind
    return {"hardware": hardware, "versions": versions, "summary": f"{hardware}, {versions}"}


def build(setting):
    """Compiles the checkout's kernels, which later stages find before any that are installed."""
    library = setting.folder / "jgather/_lib/libjgather_cuda.so"
    library.parent.mkdir(parents=True)
    options = ["-DNVCC=nvcc", f"-DXLA_INCLUDE={jax.ffi.include_dir()}", f"-DLIBRARY={library}"]
    subprocess.run(["cmake", *options, "-P", "kernels/cuda/compile.cmake"], check=True)
    if not library.exists():
        sys.exit("nvcc failed, so the later stages use the kernels that are installed, if any are.")
    (record := setting.folder / "jgather-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: jgather\nVersion: 0\n")
    return {}


def method_is_right(method, setting):
    rng = np.random.default_rng(0)
    problems = [sums.random_problem(rng, method) for _ in range(setting.size(40, 3))]
    for problem in problems:
        sums.assert_exact(problem, method, sums.whole_inputs(rng, problem))
    for dtypes in sums.DTYPE_PAIRS:
        problem = sums.sum_of(11, 1500, 72, dtypes=dtypes)
        for skipped in setting.size((0, 1, 2, 4), (1,)):
            sums.assert_exact(problem, method, sums.whole_inputs(rng, problem), skipped)

    large = sums.sum_of(16 if method == "few_rows" else 2000, setting.size(500_000, 3000), 8)
    in_a_graph = {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL", "xla_gpu_graph_min_graph_size": 1}
    replay = sums.lower_sum(large, method).compile(in_a_graph)
    for _ in range(3):
        inputs = sums.whole_inputs(rng, large)
        np.testing.assert_array_equal(replay(*inputs), sums.reference(large, *inputs), "in a CUDA graph")

    run, noise = sums.compile_sum(large, method), rng.standard_normal(large.values_shape, sums.F32)
    repeats = len({run(*inputs[:2], noise).tobytes() for _ in range(8)}) == 1
    assert repeats or method == "shared_tile", f"{method} gave different bits on different runs"
    return {"same_bits": repeats, "summary": f"exact, and its bits {'repeat' if repeats else 'vary'}"}


def wild_ids(setting):
    """What compute-sanitizer watches."""
    rng = np.random.default_rng(1)
    for method in sums.METHODS:
        for _ in range(setting.size(8, 1)):
            problem = sums.random_problem(rng, method)
            sums.assert_exact(problem, method, sums.whole_inputs(rng, problem))
    return {}


def operators(setting):
    """What users get by default."""
    sizes = setting.size(families.Sizes(3000, 2**15, 32, 32), families.Sizes(20, 48, 12, 6))
    for name, family in families.families(sizes).items():
        print(name, flush=True)
        family.assert_right(np.random.default_rng(0))
    return {}


def gradient(workload, setting):
    if setting.is_rehearsal:
        shapes = tuple(tuple(min(length, 128) for length in shape) for shape in workload.cpu)
        workload = dataclasses.replace(workload, gpu=shapes)
    with mock.patch.object(cuda, "run", wraps=cuda.run) as run:
        backward = next(c for c in gathers.comparisons(workload, "gpu") if c.direction == "backward")
    problems = [call.args[0] for call in run.call_args_list if not call.args[0].deterministic]
    assert problems, "no CUDA kernel ran: the reason is above"
    rivals = harness.measure(backward, _ROUNDS)
    # Against the better of the two, since once a method is on, jgather's default is no longer XLA.
    xla = [figures["ms"] for rival, figures in rivals.items() if _is_exact_xla(rival, figures, workload)]
    method, gain = choose_method(problems[0]), min(xla) / rivals["jgather, native"]["ms"]
    return {
        "method": method,
        "left_to_xla_because": xla_advantage(problems[0]),
        "gain_over_xla": gain,
        "rivals": rivals,
        "summary": f"{method} at {gain:.2f} times XLA's speed; {_times(rivals)}",
    }


def _is_exact_xla(rival, figures, workload):
    plain = harness.JAX if workload.dtype == "float32" else "JAX, float32 cast"
    return rival in (harness.OURS, plain) and not figures["uses_kernel"]


def whole_step(name, setting):
    scale, device = setting.size((_STEP_SCALE, "gpu"), (0.01, "cpu"))
    (rivals,) = (harness.measure(c, _ROUNDS) for c in steps.comparisons(name, ["default"], scale, device))
    return {"scale": scale, "rivals": rivals, "summary": _times(rivals)}


def _times(rivals):
    shown = (harness.OURS, harness.JAX, harness.TORCH)
    return ", ".join(f"{rival} {rivals[rival]['ms']:.2f} ms" for rival in shown if rival in rivals)


def _methods_in_turn():
    """The workloads, led by one or two for each method, so that a run that is cut short still covers all."""
    first = ("token_embedding", "small_table", "columns", "graph_edges", "position_bias", "row_shuffle")
    return sorted(workloads.MODELS, key=lambda w: first.index(w.name) if w.name in first else len(first))


STAGES = {
    "machine": machine,
    "build": build,
    **{method: partial(method_is_right, method) for method in sums.METHODS},
    "operators": operators,
    "memcheck": wild_ids,
    **{f"gradient:{workload.name}": partial(gradient, workload) for workload in _methods_in_turn()},
    "racecheck": wild_ids,
    "synccheck": wild_ids,
    **{f"step:{name}": partial(whole_step, name) for name in ("gcn", "gat", "word2vec", "dlrm")},
}


@contextlib.contextmanager
def _rehearsal():
    """The CPU stands in for the GPU, with the emulator as its kernels for the pair."""
    from tests.gpu import devices  # Needs pytest.

    jax.config.update("jax_platforms", "cpu")
    # Beside XLA's scatter a CPU has a kernel for the hot rows, and a GPU has none.
    with devices.emulated(), mock.patch.dict(choice._KERNELS, {"pair": {"cpu": cuda}, "hot sums": {}}):
        yield


def main(stage, findings, device="gpu"):
    setting = Setting(device == "emulator", Path(findings).parent)
    with _rehearsal() if setting.is_rehearsal else contextlib.nullcontext():
        Path(findings).write_text(json.dumps(STAGES[stage](setting), default=float))


if __name__ == "__main__":
    main(*sys.argv[1:])
