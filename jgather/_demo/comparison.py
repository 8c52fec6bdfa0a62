"""Trains the model with each gather, then compares their speed and their gradients' error."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jgather
from jgather._backends import choice
from jgather._backends.problem import Problem
from jgather._backends.site import Site
from jgather._demo import model
from jgather._demo.model import Read

READS: dict[str, Read] = {"jnp.take": partial(jnp.take, axis=0), "jgather": jgather.gather}
BATCH = 65536

_ROUNDS, _CALLS_PER_ROUND, _PROGRESS_MARKS = 3, 3, 5


def compare(ids: np.ndarray, rows: int, width: int, dtype: str, steps: int) -> None:
    batch = jnp.asarray(model.sample_pairs(np.random.default_rng(1), ids, BATCH // 2))
    print(f"{len(ids):,} ids, {BATCH:,} lookups a step, into a {rows:,} x {width} {dtype} table")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n\nTraining for {steps} steps")
    table = model.initial_table(rows, width, dtype)
    train_steps = {name: jax.jit(partial(model.step, read)) for name, read in READS.items()}
    losses = [_train(name, train_step, table, ids, steps) for name, train_step in train_steps.items()]

    cotangent = _cotangent(table, batch)
    gradients = [jax.jit(partial(_pull_back, read)) for read in READS.values()]
    print(f"\n{'':35}{'jnp.take':>16}{'jgather':>16}")
    _print_row("Loss, first and last step", [f"{run[0]:.3f} -> {run[-1]:.3f}" for run in losses])
    for tested in dict.fromkeys([dtype, "float32", "bfloat16"]):
        operands = table.astype(tested), batch, cotangent.astype(tested)
        print(tested)
        _print_times("  Gradient of the lookup", gradients, *operands)
        _print_times("  Whole training step", list(train_steps.values()), *operands[:2])
        _print_row("  Gradient's error against float64", [f"{e:.1e}" for e in _errors(gradients, *operands)])
    print(f"\nBack end of the gradient: {_back_end(table, batch)}")


def _train(
    name: str, train_step: Callable[..., Any], table: jax.Array, ids: np.ndarray, steps: int
) -> list[float]:
    print(f"  {name:9} loss", end="", flush=True)
    rng, losses = np.random.default_rng(0), []
    for step in range(steps):
        table, loss = train_step(table, model.sample_pairs(rng, ids, BATCH // 2))
        losses.append(float(loss))
        if step % max(steps // _PROGRESS_MARKS, 1) == 0 or step == steps - 1:
            print(f" {losses[-1]:.3f}", end="", flush=True)
    print()
    return losses


def _cotangent(table: jax.Array, ids: jax.Array) -> jax.Array:
    """What the model sends back to the lookup, scaled up so that float16 can hold it."""
    return jax.jit(jax.grad(model.loss_of_vectors))(table[ids].astype("float32")) * ids.size


def _pull_back(read: Read, table: jax.Array, ids: jax.Array, cotangent: jax.Array) -> jax.Array:
    return jax.vjp(lambda x: read(x, ids), table)[1](cotangent)[0]


def _errors(
    gradients: Sequence[Callable[..., jax.Array]], table: jax.Array, ids: jax.Array, cotangent: jax.Array
) -> list[float]:
    """Each gradient's distance from the exact sum, over the rows that were read, relative to its size."""
    rows, slots = np.unique(ids, return_inverse=True)
    exact = np.zeros((len(rows), table.shape[1]))
    np.add.at(exact, slots.reshape(ids.shape), np.asarray(cotangent, np.float64))
    results = (np.asarray(gradient(table, ids, cotangent))[rows].astype(np.float64) for gradient in gradients)
    return [float(np.linalg.norm(result - exact) / np.linalg.norm(exact)) for result in results]


def _print_times(label: str, functions: Sequence[Callable[..., Any]], *args: jax.Array) -> None:
    def seconds(function: Callable[..., Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        return time.perf_counter() - start

    rounds = [[min(seconds(f) for _ in range(_CALLS_PER_ROUND)) for f in functions] for _ in range(_ROUNDS)]
    theirs, ours = np.min(rounds, axis=0)
    _print_row(
        label, [f"{1e3 * theirs:.2f} ms", f"{1e3 * ours:.2f} ms"], f"   {theirs / ours:.2f}x the speed"
    )


def _print_row(label: str, cells: list[str], remark: str = "") -> None:
    print(f"{label:35}" + "".join(f"{cell:>16}" for cell in cells) + remark, flush=True)


def _back_end(table: jax.Array, ids: jax.Array) -> str:
    rows, width = table.shape
    problem = Problem("sum", table.dtype, table.dtype, 1, 1, rows, ids.size, width, onto_zeros=True)
    device = jax.devices()[0]
    platform = "cuda" if "cuda" in device.client.platform_version.lower() else device.platform
    kernels, reason = choice.choose("pair", problem, Site(platform), "auto")
    return f"{f'native {platform.upper()} kernels' if kernels else 'XLA'} ({reason})"
