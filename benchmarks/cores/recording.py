"""Records the tasks and serial parts of the kernels in a step, and schedules them on imagined threads.

kernels/cpu/common/recording.h is the other half.
"""

import ctypes
import heapq
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jgather._backends.cpu import calling


class Phase(NamedTuple):
    """A parallel loop, or a serial part as one task on one thread. A phase starts when the last has ended."""

    threads: int
    seconds: np.ndarray  # Of each task.

    def elapsed(self) -> float:
        """As in threads.cc, a thread takes its own share from the front, then others' from the back."""
        tasks, count = self.seconds.tolist(), self.threads
        shares = [deque(tasks[len(tasks) * t // count : len(tasks) * (t + 1) // count]) for t in range(count)]
        free = [(0.0, thread) for thread in range(count)]
        for _ in tasks:
            time, thread = free[0]
            share = next(share for share in shares[thread:] + shares[:thread] if share)
            heapq.heapreplace(
                free, (time + (share.popleft() if share is shares[thread] else share.pop()), thread)
            )
        return max(free)[0]


Call = list[Phase]


def record(run: Callable[[], Any], threads: int) -> list[Call]:
    """Each call of a kernel in `run`, which must have been compiled for at least so many threads."""
    library = calling.load()
    if isinstance(library, str):
        raise RuntimeError(library)
    library.jgather_cpu_record(ctypes.c_int64(threads))
    try:
        run()
    finally:
        library.jgather_cpu_record(ctypes.c_int64(0))
        calls = [list(_phases(words)) for words in _records(library)]
    # XLA may run independent calls in any order.
    return sorted(
        calls, key=lambda call: ([len(p.seconds) for p in call], sum(p.seconds.sum() for p in call))
    )


def shortest(repeats: list[list[Call]]) -> list[Call]:
    """Each task at its shortest in several records of one step."""
    return [
        [
            Phase(same[0].threads, np.min([phase.seconds for phase in same], 0))
            for same in zip(*calls, strict=True)
        ]
        for calls in zip(*repeats, strict=True)
    ]


def _records(library: ctypes.CDLL) -> Iterator[np.ndarray]:
    take = library.jgather_cpu_take_record
    take.restype = ctypes.c_int64
    while length := take(None, ctypes.c_int64(0)):
        words = np.empty(length, np.int64)
        take(words.ctypes, ctypes.c_int64(length))
        yield words


def _phases(words: np.ndarray) -> Iterator[Phase]:
    yield Phase(1, words[:1] / 1e9)
    while len(words) > 1:
        threads, tasks = words[1:3].tolist()
        if tasks:
            yield Phase(threads, words[3 : 3 + tasks] / 1e9)
        words = words[3 + tasks :]
        yield Phase(1, words[:1] / 1e9)
