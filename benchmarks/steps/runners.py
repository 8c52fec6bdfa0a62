"""Runs one rival's spelling of a program in this process, passing the state from step to step."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness
from benchmarks.harness import TORCH, Spelling, torch
from benchmarks.steps.program import Inputs, Program, Step, Tree

# So large that the change of the state is the gradient to full precision, and not the weights' rounding.
_CHECKING_RATE = np.float32(2**20)


def spelling(program: Program, rival: str, number: int, scale: float, device: str) -> Spelling:
    """The rival's spelling of that number. Its outcome is the first step's value and change of state."""
    state, batch = program.inputs(np.random.default_rng(0), scale)
    step = program.spellings(rival)[number]
    start = partial(_start_torch, program, step, device) if rival == TORCH else partial(_start_jax, step)

    def outcome() -> Tree:
        checking = batch | {"rate": _CHECKING_RATE} if "rate" in batch else batch
        after, value = jax.tree.map(harness.to_numpy, start((state, checking)).run())
        return {"value": value, "change": jax.tree.map(np.subtract, after, state)}

    return replace(start((state, batch)), outcome=outcome)


def _start_jax(step: Step, inputs: Inputs) -> Spelling:
    arguments = jax.tree.map(jnp.array, inputs)
    return harness.passing_on(harness.jax_spelling(step, *arguments, donate_argnums=0), *arguments)


def _start_torch(program: Program, step: Step, device: str, inputs: Inputs) -> Spelling:
    def tensor(x: np.ndarray) -> Any:
        dtype = torch.int64 if x.dtype == np.int32 else None
        return torch.tensor(x, dtype=dtype, device="cuda" if device == "gpu" else "cpu")

    state, batch = program.prepare_torch(*jax.tree.map(tensor, inputs))
    return harness.torch_spelling(lambda: step(state, batch))
