"""One rival in a process of its own, so that no other's allocations or threads change its timing."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax

from benchmarks.harness import Spelling
from benchmarks.steps import runners
from benchmarks.steps.catalogue import PROGRAMS


@contextmanager
def started(
    name: str, rival: str, number: int, scale: float, device: str, environment: dict[str, str]
) -> Iterator[Callable[[], Spelling]]:
    """Starts the process, and gives a function that waits for it to be ready and returns its `Spelling`."""
    command = [sys.executable, "-m", __name__, name, rival, str(number), str(scale), device]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **pipes) as process:

        def answer() -> Any:
            try:
                return pickle.load(process.stdout)
            except EOFError:
                raise RuntimeError(f"{name}: the process of {rival} ended; its error is above") from None

        def ask(request: str) -> Any:
            process.stdin.write(f"{request}\n".encode())
            process.stdin.flush()
            return answer()

        try:
            yield lambda: Spelling(partial(ask, "run"), *answer(), outcome=partial(ask, "outcome"))
        finally:
            process.kill()


def _serve(name: str, rival: str, number: str, scale: str, device: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not mix with the answers.

    def send(answer: Any) -> None:
        pickle.dump(answer, answers)
        answers.flush()

    if getattr(PROGRAMS[name], "split", ()):
        jax.config.update("jax_num_cpu_devices", runners.DEVICES)
    spelling = runners.spelling(PROGRAMS[name], rival, int(number), float(scale), device)
    send((spelling.temporary_bytes, spelling.uses_kernel))
    for request in sys.stdin:
        if request == "outcome\n":
            send(spelling.outcome())
        else:
            spelling.run()
            send(None)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
