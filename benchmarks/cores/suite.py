"""A kernel's ceiling is its time on one thread, over the time of its tasks when they are scheduled on many.

Work that many threads repeat therefore counts against it. The ceiling leaves out memory bandwidth, traffic
between caches, the time to wake a thread, and all that XLA does around the kernels.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from benchmarks.cores import recording, workloads
from benchmarks.harness import Spelling
from jgather._backends.cpu import calling

THREADS = (16, 64)

Row = dict[str, Any]


class Simulation(NamedTuple):
    name: str
    direction: str  # The kind of ids.
    build: Callable[[], Spelling]


def jobs(scale: float) -> dict[str, Callable[[str], Iterator[Simulation]]]:
    def job(name: str, build: Any, draws: dict[str, Any], device: str) -> Iterator[Simulation]:
        for kind, draw in draws.items() if device == "cpu" else ():
            yield Simulation(name, kind, lambda draw=draw: build(np.random.default_rng(0), draw, scale))

    cases = [(name, build, workloads.DRAWS) for name, build in workloads.KERNELS.items()]
    cases += [
        (name, partial(workloads.fused_step, name), workloads.DRAWS | {"own": None})
        for name in workloads.STEPS
    ]
    return {f"cores_{case[0]}": partial(job, *case) for case in cases}


def simulated_row(simulation: Simulation, rounds: int) -> Row:
    """For each number of threads, the kernels' time and each call's phases."""
    counts = (1, *THREADS)
    spellings = {threads: _compiled_for(threads, simulation) for threads in counts}
    turns = [[recording.record(spellings[threads].run, threads) for threads in counts] for _ in range(rounds)]
    row: Row = {
        "name": simulation.name,
        "ids": simulation.direction,
        "temporary_bytes": spellings[max(THREADS)].temporary_bytes,
    }
    for threads, repeats in zip(counts, zip(*turns, strict=True), strict=True):
        calls = [list(map(_describe, call)) for call in recording.shortest(list(repeats))]
        row[str(threads)] = {"ms": sum(phase["ms"] for call in calls for phase in call), "calls": calls}
    print(f"  {row['ids']}: {row['1']['ms']:.2f} ms, simulated {_ceilings(row)}", file=sys.stderr, flush=True)
    return row


def _compiled_for(threads: int, simulation: Simulation) -> Spelling:
    jax.clear_caches()  # The number of cores is read when a call is lowered.
    with mock.patch.object(calling, "usable_cores", return_value=threads):
        spelling = simulation.build()
    if not spelling.uses_kernel:
        raise RuntimeError(f"{simulation.name} runs no kernel, so there is nothing to record")
    spelling.run()
    return spelling


def _describe(phase: recording.Phase) -> dict[str, float]:
    return {
        "threads": phase.threads,
        "tasks": len(phase.seconds),
        "work_ms": 1e3 * phase.seconds.sum(),
        "longest_ms": 1e3 * phase.seconds.max(),
        "ms": 1e3 * phase.elapsed(),
    }


def _ceilings(row: Row) -> str:
    return "; ".join(f"{row['1']['ms'] / row[str(threads)]['ms']:.1f}" for threads in THREADS)


def table(rows: list[Row]) -> str:
    kinds = list(dict.fromkeys(row["ids"] for row in rows))
    lines = [["Workload", *kinds, "Temporary MB"], ["---", *["--:"] * (len(kinds) + 1)]]
    for name in dict.fromkeys(row["name"] for row in rows):
        own = {row["ids"]: row for row in rows if row["name"] == name}
        memory = max(row["temporary_bytes"] for row in own.values()) / 1e6
        lines.append(
            [name, *(_ceilings(own[kind]) if kind in own else "" for kind in kinds), f"{memory:.1f}"]
        )
    title = f"### cores: simulated speed-up at {'; '.join(map(str, THREADS))} threads, by kind of ids"
    return "\n".join([title, "", *(f"| {' | '.join(cells)} |" for cells in lines)])
