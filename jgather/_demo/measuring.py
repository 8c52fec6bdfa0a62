"""Measures a spelling of the model: its step's time, its gradient's error and its back end."""

import re
import statistics
import time
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax.stages import Compiled

from jgather._backends.cpu import calling
from jgather._demo import model
from jgather._demo.model import Score

_ROUNDS, _SECONDS_PER_TURN = 3, 0.1


def compiled_step(score: Score, table: jax.Array, pairs: jax.Array) -> Compiled:
    """It donates its table."""
    return jax.jit(partial(model.step, score), donate_argnums=0).lower(table, pairs).compile()


def seconds(steps: Sequence[Compiled], table: jax.Array, pairs: jax.Array) -> list[float]:
    """Each step's best median over the rounds. They take turns, so that a busy moment hurts all alike."""

    def one_turn(step: Compiled) -> float:
        state = table.copy()
        times: list[float] = []
        while len(times) < 2 or sum(times) < _SECONDS_PER_TURN:
            start = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, pairs))
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    return np.min([[one_turn(step) for step in steps] for _ in range(_ROUNDS)], axis=0).tolist()


def temporary_bytes(step: Compiled) -> int | None:
    analysis = step.memory_analysis()
    return None if analysis is None else analysis.temp_size_in_bytes


def gradient_errors(scores: Sequence[Score], table: jax.Array, pairs: jax.Array) -> list[float]:
    """Each gradient's distance from the exact one, over the rows that were read, relative to its size."""
    rows, places = np.unique(pairs, return_inverse=True)
    exact = model.exact_gradient(np.asarray(table)[rows], places.reshape(pairs.shape))
    gradients = (jax.jit(jax.grad(partial(model.loss, score)))(table, pairs) for score in scores)
    differences = (np.asarray(gradient)[rows].astype(np.float64) - exact for gradient in gradients)
    return [float(np.linalg.norm(difference) / np.linalg.norm(exact)) for difference in differences]


def back_end(score: Score, table: jax.Array, pairs: jax.Array) -> str:
    """What the backward pass of `score` calls once it is lowered, and on a CPU why if that is no kernel."""

    def backward(table: jax.Array, pairs: jax.Array, cotangent: jax.Array) -> jax.Array:
        return jax.vjp(lambda x: score(x, pairs), table)[1](cotangent)[0]

    lowered = jax.jit(backward).lower(table, pairs, jax.eval_shape(score, table, pairs)).as_text()
    platform = next(iter(table.devices())).platform
    if handlers := sorted(set(re.findall(r"custom_call @(jgather_\w+)", lowered))):
        return f"native {platform.upper()} kernels (the lowered program calls {', '.join(handlers)})"
    if platform == "cpu" and isinstance(failure := calling.load(), str):
        return f"XLA ({failure})"
    return "XLA (the lowered program calls no kernel of jgather's for this device, dtype and size)"
