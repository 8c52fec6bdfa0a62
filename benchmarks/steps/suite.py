"""Sets each program's rivals side by side, under each setting of the allocator."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from benchmarks import harness
from benchmarks.harness import COMPILED_TORCH, JAX, OURS, TORCH, Comparison
from benchmarks.steps import worker
from benchmarks.steps.catalogue import PROGRAMS
from benchmarks.steps.program import FUSED, SPARSE, LibraryProgram

# By default glibc hands a large buffer back to the system, so each step faults its temporary memory in
# again. The tuned setting keeps the memory, which helps most the rival that needs most.
ALLOCATORS = {
    "default": {},
    "tuned": {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"},
}

_SECONDS_PER_TURN = 0.25


def comparisons(
    name: str, allocators: Sequence[str], scale: float, only_fuse: bool, device: str
) -> Iterator[Comparison]:
    program = PROGRAMS[name]
    if isinstance(program, LibraryProgram) and not program.is_installed():
        print(f"Left out: {name} needs {program.library}, from the `libraries` extra.", file=sys.stderr)
        return
    peers = [TORCH, COMPILED_TORCH] * harness.has_torch()
    wanted = [FUSED, JAX] if only_fuse else [OURS, FUSED, SPARSE, JAX, *peers]
    rivals = [rival for rival in wanted if program.count_spellings(rival)]
    for allocator in allocators:
        with ExitStack() as processes:
            settings = (scale, device, environment(allocator, device))
            starting = {
                rival: [
                    processes.enter_context(worker.started(name, rival, number, *settings))
                    for number in range(program.count_spellings(rival))
                ]
                for rival in rivals
            }
            spellings = {rival: [when_ready() for when_ready in waits] for rival, waits in starting.items()}
            expected = spellings[JAX][0].outcome()
            direction = f"{allocator} allocator"
            yield Comparison(
                name,
                direction,
                "float32",
                expected,
                spellings,
                tolerances={FUSED: program.tolerance},
                turn_seconds=_SECONDS_PER_TURN,
            )


def environment(allocator: str, device: str) -> dict[str, str]:
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    return inherited | ALLOCATORS[allocator] | ({"JAX_PLATFORMS": "cpu"} if device == "cpu" else {})
