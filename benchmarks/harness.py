"""Checks the rivals in a comparison against a reference, then times them in alternating rounds."""

import importlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

OURS, JAX, TORCH, DETERMINISTIC_JAX = "jgather", "JAX", "PyTorch", "JAX, deterministic"
FBGEMM, COMPILED_TORCH = "FBGEMM", "PyTorch, compiled"
SCIPY = "SciPy"


class _LazyTorch:
    """PyTorch is optional and slow to import, and a process that times JAX is better off without it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("torch"), name)


torch: Any = _LazyTorch()

_SECONDS_PER_TURN = 0.05
_SECONDS_FOR_THREADS_TO_SLEEP = 0.02  # PyTorch's pool spins after a call, and would slow the next rival.
_APPARENT_LOSS = 1.05
_TOLERANCES = {"bfloat16": 2**-8, "float16": 2**-10}
_FLOAT32_TOLERANCE, _PEER_TOLERANCE = 1e-4, 1e-2


@dataclass
class Spelling:
    """One way to compute the result. `run` returns it, and only when the device has finished."""

    run: Callable[[], Any]
    temporary_bytes: int | None = None
    uses_kernel: bool | None = None
    outcome: Callable[[], Any] | None = None  # What to check, where that is not the result of `run`.


@dataclass
class Comparison:
    """Rivals, each with its spellings, that should all give `expected`."""

    name: str
    direction: str
    dtype: str
    expected: Any  # An array, or a tree of them.
    rivals: dict[str, list[Spelling]]
    bytes_moved: int | None = None  # Each input read once and each output written once.
    roundings: int = 1  # How often the program rounds an element of the result to `dtype`.
    # For rivals whom the usual tolerance does not suit. With `None` the error is only recorded.
    tolerances: dict[str, float | None] = field(default_factory=dict)
    turn_seconds: float = _SECONDS_PER_TURN
    most_rounds: int = sys.maxsize  # For calls that take seconds.
    retimes_losses: bool = False
    description: str = ""


def jax_spelling(function: Callable[..., Any], *args: Any, **jit_options: Any) -> Spelling:
    """Its `run` can be given other arguments of the same types."""
    compiled = jax.jit(function, **jit_options).lower(*args).compile()
    return Spelling(
        lambda *others: jax.block_until_ready(compiled(*(others or args))),
        compiled.memory_analysis().temp_size_in_bytes,
        'custom_call_target="jgather' in compiled.as_text(),
    )


def eager_spelling(function: Callable[..., jax.Array], *args: Any) -> Spelling:
    return Spelling(lambda: function(*args).block_until_ready())


def passing_on(once: Spelling, state: Any, *args: Any) -> Spelling:
    """For a JAX step that donates its state, and returns the next one and a value."""

    def run() -> tuple[Any, Any]:
        nonlocal state
        state, value = once.run(state, *args)
        return state, value

    return replace(once, run=run)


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
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return result

    return Spelling(run)


def to_torch(x: jax.Array) -> Any:
    """A copy in PyTorch's own memory, on the same device. Integers become int64, its index type."""
    tensor = torch.from_dlpack(x).clone()
    return tensor if tensor.is_floating_point() else tensor.long()


def to_numpy(x: Any) -> np.ndarray:
    return x.detach().float().cpu().numpy() if hasattr(x, "detach") else np.asarray(x, np.float32)


def has_torch() -> bool:
    is_installed = importlib.util.find_spec("torch") is not None
    return is_installed and (jax.default_backend() == "cpu" or torch.cuda.is_available())


def relative_error(result: Any, expected: Any) -> float:
    """That of the worst leaf, so that a small one cannot hide behind a large one."""
    return float(np.max(jax.tree.leaves(jax.tree.map(_leaf_error, result, expected))))


def _leaf_error(result: Any, expected: np.ndarray) -> float:
    result = to_numpy(result).reshape(expected.shape)
    differs = result != expected  # Equal infinities agree.
    if not differs.any():
        return 0.0
    return np.linalg.norm(result[differs] - expected[differs]) / np.linalg.norm(
        expected[np.isfinite(expected)]
    )


def measure(comparison: Comparison, rounds: int) -> dict[str, dict[str, Any]]:
    """For each rival, its fastest spelling's error, memory and best median time over the rounds."""
    fastest = {rival: _fastest(spellings) for rival, spellings in comparison.rivals.items() if spellings}
    errors = {rival: _checked_error(comparison, rival, spelling) for rival, spelling in fastest.items()}
    seconds = _time_in_turns(fastest, min(rounds, comparison.most_rounds), comparison.turn_seconds)
    if comparison.retimes_losses and seconds[OURS] > _APPARENT_LOSS * seconds[JAX]:
        again = _time_in_turns(fastest, rounds, 4 * comparison.turn_seconds)
        seconds = {rival: min(seconds[rival], again[rival]) for rival in seconds}
    return {
        rival: {
            "ms": 1e3 * seconds[rival],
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
    error = relative_error((spelling.outcome or spelling.run)(), comparison.expected)
    if rival in comparison.tolerances:
        tolerance = comparison.tolerances[rival]
    elif rival.startswith(OURS):
        tolerance = _TOLERANCES.get(comparison.dtype, _FLOAT32_TOLERANCE) * comparison.roundings**0.5
    else:
        # A peer that sums in half precision is far off by design. Anything past 1 is a wrong spelling.
        tolerance = 1 if comparison.dtype in _TOLERANCES else _PEER_TOLERANCE
    if tolerance is not None and not error <= tolerance:
        raise AssertionError(f"{comparison.name}, {comparison.direction}: {rival} is off by {error:.3g}")
    return error


def _fastest(spellings: list[Spelling]) -> Spelling:
    return spellings[0] if len(spellings) == 1 else min(spellings, key=_time_one_turn)


def _time_in_turns(spellings: dict[str, Spelling], rounds: int, turn_seconds: float) -> dict[str, float]:
    turns = [
        {rival: _time_one_turn(s, turn_seconds) for rival, s in spellings.items()} for _ in range(rounds)
    ]
    return {rival: min(turn[rival] for turn in turns) for rival in spellings}


def _time_one_turn(spelling: Spelling, seconds: float = _SECONDS_PER_TURN) -> float:
    time.sleep(_SECONDS_FOR_THREADS_TO_SLEEP)
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        spelling.run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
