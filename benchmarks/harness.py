"""Checks the rivals in a comparison against a reference, then times them in alternating rounds."""

import importlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

OURS, JAX, TORCH, DETERMINISTIC_JAX = "jgather", "JAX", "PyTorch", "JAX, deterministic"

torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None

_SECONDS_PER_TURN = 0.05
_SECONDS_FOR_THREADS_TO_SLEEP = 0.02  # PyTorch's pool spins after a call, and would slow the next rival.
_TOLERANCES = {"bfloat16": 2**-8, "float16": 2**-10}
_FLOAT32_TOLERANCE, _PEER_TOLERANCE = 1e-4, 1e-2


@dataclass
class Spelling:
    """One way to compute the result. `run` returns it, and only when the device has finished."""

    run: Callable[[], Any]
    temporary_bytes: int | None = None
    uses_kernel: bool | None = None


@dataclass
class Comparison:
    """Rivals, each with its spellings, that should all give `expected`."""

    name: str
    direction: str
    dtype: str
    expected: np.ndarray
    rivals: dict[str, list[Spelling]]
    bytes_moved: int | None = None  # Each input read once and each output written once.
    roundings: int = 1  # How often the program rounds an element of the result to `dtype`.


def jax_spelling(function: Callable[..., Any], *args: Any, **jit_options: Any) -> Spelling:
    lowered = jax.jit(function, **jit_options).lower(*args)
    compiled = lowered.compile()
    return Spelling(
        lambda: jax.block_until_ready(compiled(*args)),
        compiled.memory_analysis().temp_size_in_bytes,
        "custom_call @jgather" in lowered.as_text(),
    )


def native_spellings(make: Callable[[], Spelling]) -> list[Spelling]:
    """A spelling with `backend="native"`, or none, with a note, if no kernel can run it."""
    try:
        return [make()]
    except ValueError as refusal:
        print(f"Left out: {refusal}", file=sys.stderr)
        return []


def torch_spelling(function: Callable[[], Any]) -> Spelling:
    def run() -> Any:
        result = function()
        if result.is_cuda:
            torch.cuda.synchronize()
        return result

    return Spelling(run)


def to_torch(x: jax.Array) -> Any:
    """A copy in PyTorch's own memory, on the same device. Integers become int64, its index type."""
    tensor = torch.from_dlpack(x).clone()
    return tensor if tensor.is_floating_point() else tensor.long()


def has_torch() -> bool:
    return torch is not None and (jax.default_backend() == "cpu" or torch.cuda.is_available())


def relative_error(result: Any, expected: np.ndarray) -> float:
    if torch is not None and isinstance(result, torch.Tensor):
        result = result.detach().float().cpu().numpy()
    difference = np.asarray(result, np.float32).reshape(expected.shape) - expected
    return float(np.sqrt(np.vdot(difference, difference) / np.vdot(expected, expected)))


def measure(comparison: Comparison, rounds: int) -> dict[str, dict[str, Any]]:
    """For each rival, its fastest spelling's error, memory and best median time over the rounds."""
    fastest = {rival: _fastest(spellings) for rival, spellings in comparison.rivals.items() if spellings}
    errors = {rival: _checked_error(comparison, rival, spelling) for rival, spelling in fastest.items()}
    turns = [{rival: _time_one_turn(s) for rival, s in fastest.items()} for _ in range(rounds)]
    return {
        rival: {
            "ms": 1e3 * min(turn[rival] for turn in turns),
            "error": errors[rival],
            "temporary_bytes": spelling.temporary_bytes,
            "uses_kernel": spelling.uses_kernel,
        }
        for rival, spelling in fastest.items()
    }


def copy_bandwidth() -> float:
    """Bytes read plus written each second, by a pass over a buffer that is far larger than the caches."""
    buffers = [jax.numpy.ones(2**26 if jax.default_backend() == "cpu" else 2**29, "float32")]
    in_place = jax.jit(lambda x: -x, donate_argnums=0)
    one_pass = Spelling(lambda: buffers.append(in_place(buffers.pop()).block_until_ready()))
    return 2 * buffers[0].nbytes / min(_time_one_turn(one_pass) for _ in range(5))


def _checked_error(comparison: Comparison, rival: str, spelling: Spelling) -> float:
    error = relative_error(spelling.run(), comparison.expected)
    if rival.startswith(OURS):
        tolerance = _TOLERANCES.get(comparison.dtype, _FLOAT32_TOLERANCE) * comparison.roundings**0.5
    else:
        # A peer that sums in half precision is far off by design. Anything past 1 is a wrong spelling.
        tolerance = 1 if comparison.dtype in _TOLERANCES else _PEER_TOLERANCE
    if not error <= tolerance:
        raise AssertionError(f"{comparison.name}, {comparison.direction}: {rival} is off by {error:.3g}")
    return error


def _fastest(spellings: list[Spelling]) -> Spelling:
    return spellings[0] if len(spellings) == 1 else min(spellings, key=_time_one_turn)


def _time_one_turn(spelling: Spelling) -> float:
    time.sleep(_SECONDS_FOR_THREADS_TO_SLEEP)
    times: list[float] = []
    while len(times) < 2 or sum(times) < _SECONDS_PER_TURN:
        start = time.perf_counter()
        spelling.run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
