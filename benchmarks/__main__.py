"""The benchmark command: picks workloads, shows progress, and writes JSON, tables and a chart."""

import argparse
import importlib.metadata
import json
import math
import os
import platform
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax

from benchmarks import (
    bags,
    chart,
    foreign_tables,
    gathers,
    grids,
    harness,
    interpreter,
    matmuls,
    quantized,
    report,
    sampling,
    scatters,
    segment_statistics,
    serving,
    sparse_step,
    surroundings,
    workloads,
)
from benchmarks.cliffs import extremes
from benchmarks.cliffs import suite as cliffs
from benchmarks.cores import suite as cores
from benchmarks.harness import Comparison
from benchmarks.steps import catalogue
from benchmarks.steps import suite as steps

# From the device's name to the comparisons of one workload.
Job = Callable[[str], Iterator[Comparison | cores.Simulation]]


def suites(
    allocator: str | None = None,
    scale: float = 1.0,
    seeds: Sequence[int] = cliffs.SEEDS,
    only_fuse: bool = False,
) -> dict[str, dict[str, Job]]:
    allocators = [allocator] if allocator else list(steps.ALLOCATORS)
    whole_steps = {
        suite: {name: partial(steps.comparisons, name, allocators, scale, only_fuse) for name in names}
        for suite, names in catalogue.SUITES.items()
    }
    return whole_steps | {
        "models": {w.name: partial(gathers.comparisons, w) for w in workloads.MODELS},
        "awkward": {w.name: partial(gathers.comparisons, w) for w in workloads.AWKWARD},
        "programs": {p.__name__: partial(surroundings.comparisons, p) for p in surroundings.PROGRAMS},
        "scatters": {w.name: partial(scatters.comparisons, w) for w in workloads.SEGMENTS},
        "statistics": segment_statistics.JOBS,
        "bags": bags.JOBS,
        "matmuls": matmuls.JOBS,
        "quantized": quantized.JOBS,
        "foreign_tables": foreign_tables.JOBS,
        "serving": serving.JOBS,
        "grids": grids.JOBS,
        "splines": grids.METHOD_JOBS,
        "sampling": sampling.JOBS,
        "interpreter": interpreter.JOBS,
        "cubic_sampling": sampling.CUBIC_JOBS,
        "sparse": sparse_step.JOBS,
        "cores": cores.jobs(scale),
        "extremes": {name: partial(cliffs.extreme_comparisons, name) for name in extremes.RECIPES},
        "cliffs": {f"seed_{seed}": partial(cliffs.comparisons, seed) for seed in seeds}
        | {f"fused_{seed}": partial(cliffs.fused_comparisons, seed) for seed in seeds},
    }


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part.strip())
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise argparse.ArgumentTypeError(
                f"expected seeds and rising ranges such as 7,20-39, got {text!r}"
            )
        seeds += span
    return seeds


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(
        f"{suite}: {' '.join(jobs) or 'see --seeds'}" for suite, jobs in suites(seeds=()).items()
    )
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Times jgather beside plain JAX and PyTorch, after checking every result.",
        epilog=f"Suites and their workloads:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="suites or workloads to run (default: all)")
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: the GPU if JAX has one")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each rival (default: 5)")
    parser.add_argument("--direction", help="only this direction, reduction or dtype, such as backward")
    parser.add_argument(
        "--output", type=Path, default=Path("build/benchmarks"), help="folder for the results"
    )
    parser.add_argument(
        "--allocator",
        choices=list(steps.ALLOCATORS),
        help="only this setting of malloc for steps (default: both)",
    )
    parser.add_argument("--only-fuse", action="store_true", help="time steps only plain and under fuse")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of steps (default: 1)")
    parser.add_argument(
        "--seeds",
        type=parse_seeds,
        default=cliffs.SEEDS,
        help="programs for cliffs, such as 7,20-39 (default: 0-99)",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names).difference(known := suites(seeds=arguments.seeds), *known.values()):
        parser.error(f"no suite or workload is named {', '.join(sorted(unknown))}; --help lists them")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if not 0 < arguments.scale < math.inf:
        parser.error("--scale must be a number above 0")
    if arguments.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if arguments.device not in (None, jax.default_backend()):
        parser.error("JAX finds no GPU here")
    return arguments


def describe_machine() -> dict[str, Any]:
    hardware = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        cpuinfo = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
        hardware = f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"
    packages = ["jgather", "jax", "jaxlib", "numpy", *["torch"] * harness.has_torch()]
    versions = {"python": platform.python_version()} | {p: importlib.metadata.version(p) for p in packages}
    return {"hardware": hardware, "versions": versions, "copy_bytes_per_second": harness.copy_bandwidth()}


def measured_row(comparison: Comparison, rounds: int) -> report.Row:
    row = {key: getattr(comparison, key) for key in ("name", "direction", "description", "bytes_moved")}
    row["rivals"] = harness.measure(comparison, rounds)
    times = ", ".join(
        f"{rival} {report.milliseconds(figures['ms'])} ms" for rival, figures in row["rivals"].items()
    )
    print(
        f"  {comparison.name}, {comparison.direction}: {times}",
        file=sys.stderr,
        flush=True,
    )
    return row


def publish(results: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    if results["simulated"]:
        print(f"\n{cores.table(results['simulated'])}\n")
    if results["rows"]:
        print(f"\n{report.tables(results)}\n")
        chart.draw(results, folder / "chart.png")
    print(f"Wrote results.json{' and chart.png' * bool(results['rows'])} to {folder}")


def main() -> None:
    # JAX would otherwise reserve most of a GPU's memory, and leave PyTorch none.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arguments = parse_arguments()
    device = "cpu" if jax.default_backend() == "cpu" else "gpu"
    results = describe_machine() | {"rounds": arguments.rounds, "scale": arguments.scale}
    results |= {"rows": [], "simulated": []}
    print(
        f"{results['hardware']}, copying {results['copy_bytes_per_second'] / 1e9:.0f} GB/s",
        results["versions"],
    )
    if not harness.has_torch():
        print(f"PyTorch is not installed for the {device.upper()}, so it is left out.")
    chosen = [
        (suite, name, job)
        for suite, jobs in suites(
            arguments.allocator, arguments.scale, arguments.seeds, arguments.only_fuse
        ).items()
        for name, job in jobs.items()
        if not arguments.names or {suite, name} & set(arguments.names)
    ]
    failed = []
    for number, (suite, name, job) in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {suite}: {name}", file=sys.stderr, flush=True)
        try:
            for comparison in job(device):
                if arguments.direction not in (None, comparison.direction):
                    continue
                if isinstance(comparison, cores.Simulation):
                    results["simulated"].append(cores.simulated_row(comparison, arguments.rounds))
                else:
                    results["rows"].append({"suite": suite} | measured_row(comparison, arguments.rounds))
        except Exception:  # One wrong result or refusal should not cost a long run its other figures.
            traceback.print_exc()
            failed.append(name)
    has_figures = results["rows"] or results["simulated"]
    if has_figures:
        publish(results, arguments.output)
    if failed:
        sys.exit(f"These failed, with the errors above: {', '.join(failed)}")
    if not has_figures:
        direction = f" with the direction {arguments.direction!r}" if arguments.direction else ""
        sys.exit(f"None of these workloads ran{direction}.")


if __name__ == "__main__":
    main()
