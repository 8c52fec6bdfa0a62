"""Runs one rival's spelling of a program in this process, passing the state from step to step."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jgather
from benchmarks import harness
from benchmarks.harness import COMPILED_TORCH, TORCH, Spelling, torch
from benchmarks.steps.program import FUSED, Inputs, LibraryProgram, Program, Step, Tree

# So large that the change of the state is the gradient to full precision, and not the weights' rounding.
_CHECKING_RATE = np.float32(2**20)
_NOISE = 1e-8
DEVICES = 2  # For a program that is split.


def spelling(
    program: Program | LibraryProgram, rival: str, number: int, scale: float, device: str
) -> Spelling:
    """The rival's spelling of that number. Its outcome is the first step's value and change of state."""
    if isinstance(program, LibraryProgram):
        return _library_spelling(program, rival, scale)
    state, batch = program.inputs(np.random.default_rng(0), scale)
    step = program.spellings(rival)[number]
    is_torch = rival in (TORCH, COMPILED_TORCH)
    start = partial(_start_torch, program, step, device) if is_torch else partial(_start_jax, program, step)

    def outcome() -> Tree:
        checking = batch | {"rate": _CHECKING_RATE} if "rate" in batch else batch
        after, value = jax.tree.map(harness.to_numpy, start((state, checking)).run())
        return {"value": value, "change": jax.tree.map(np.subtract, after, state)}

    return replace(start((state, batch)), outcome=outcome)


def _library_spelling(program: LibraryProgram, rival: str, scale: float) -> Spelling:
    """Its outcome is the leaves of the result."""
    function, args = program.build(np.random.default_rng(0), scale)
    once = harness.jax_spelling(jgather.fuse(function) if rival == FUSED else function, *jax.device_put(args))

    def outcome() -> list[np.ndarray]:
        # A gradient that should be zero, such as that of attention's key bias, is nothing but rounding.
        leaves = map(harness.to_numpy, jax.tree.leaves(once.run()))
        return [np.ones_like(x) if np.abs(x).max(initial=0) < _NOISE else x for x in leaves]

    return replace(once, outcome=outcome)


def placed(program: Program, inputs: Inputs) -> Inputs:
    if not program.split:
        return jax.tree.map(jnp.array, inputs)
    mesh = jax.make_mesh((DEVICES,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:DEVICES])

    def put(name: str, x: np.ndarray) -> jax.Array:
        if name not in program.split:
            return jax.device_put(np.array(x), NamedSharding(mesh, PartitionSpec()))
        return jax.device_put(
            np.array(x[: len(x) - len(x) % DEVICES]), NamedSharding(mesh, PartitionSpec("data"))
        )

    state, batch = ({name: jax.tree.map(partial(put, name), x) for name, x in own.items()} for own in inputs)
    return state, batch


def _start_jax(program: Program, step: Step, inputs: Inputs) -> Spelling:
    arguments = placed(program, inputs)
    return harness.passing_on(harness.jax_spelling(step, *arguments, donate_argnums=0), *arguments)


def _start_torch(program: Program, step: Step, device: str, inputs: Inputs) -> Spelling:
    def tensor(x: np.ndarray) -> Any:
        dtype = torch.int64 if x.dtype == np.int32 else None
        return torch.tensor(x, dtype=dtype, device="cuda" if device == "gpu" else "cpu")

    state, batch = program.prepare_torch(*jax.tree.map(tensor, inputs))
    return harness.torch_spelling(lambda: step(state, batch))
