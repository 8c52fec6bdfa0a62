"""The benchmark command: picks workloads, shows progress, and writes JSON, tables and a chart."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax

from benchmarks import bags, gathers, harness, programs, report, scatters, sparse_step, workloads
from benchmarks.harness import Comparison

Job = Callable[[str], Iterator[Comparison]]  # From the device's name to the comparisons of one workload.

SUITES: dict[str, dict[str, Job]] = {
    "models": {w.name: partial(gathers.comparisons, w) for w in workloads.MODELS},
    "awkward": {w.name: partial(gathers.comparisons, w) for w in workloads.AWKWARD},
    "programs": {p.__name__: partial(programs.comparisons, p) for p in programs.PROGRAMS},
    "scatters": {w.name: partial(scatters.comparisons, w) for w in workloads.SEGMENTS},
    "bags": bags.JOBS,
    "sparse": sparse_step.JOBS,
}


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"{suite}: {' '.join(jobs)}" for suite, jobs in SUITES.items())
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
    arguments = parser.parse_args()
    if unknown := set(arguments.names).difference(SUITES, *SUITES.values()):
        parser.error(f"no suite or workload is named {', '.join(sorted(unknown))}; --help lists them")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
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


def main() -> None:
    # JAX would otherwise reserve most of a GPU's memory, and leave PyTorch none.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arguments = parse_arguments()
    device = "cpu" if jax.default_backend() == "cpu" else "gpu"
    results = describe_machine() | {"rounds": arguments.rounds, "rows": []}
    print(
        f"{results['hardware']}, copying {results['copy_bytes_per_second'] / 1e9:.0f} GB/s",
        results["versions"],
    )
    if not harness.has_torch():
        print(f"PyTorch is not installed for the {device.upper()}, so it is left out.")
    chosen = [
        (suite, name, job)
        for suite, jobs in SUITES.items()
        for name, job in jobs.items()
        if not arguments.names or {suite, name} & set(arguments.names)
    ]
    for number, (suite, name, job) in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {suite}: {name}", file=sys.stderr, flush=True)
        for comparison in job(device):
            if arguments.direction in (None, comparison.direction):
                row = {"suite": suite, "name": comparison.name, "direction": comparison.direction}
                timings = harness.measure(comparison, arguments.rounds)
                results["rows"].append(row | {"bytes_moved": comparison.bytes_moved, "rivals": timings})
    if not results["rows"]:
        sys.exit(f"None of these workloads has the direction {arguments.direction!r}.")
    print(f"\n{report.tables(results)}\n")
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    report.chart(results, arguments.output / "chart.png")
    print(f"Wrote results.json and chart.png to {arguments.output}")


if __name__ == "__main__":
    main()
