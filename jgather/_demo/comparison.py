"""Prints plain JAX beside jgather: the whole step's time and memory, the gradient's error, and training."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled

import jgather
from jgather._demo import measuring, model
from jgather._demo.model import Score

SCORES: dict[str, Score] = {"plain JAX": model.plain_scores, "jgather": model.fused_scores}
BATCH = 65536  # Lookups in a step, two for each pair.

_PROGRESS_MARKS = 5


def compare(ids: np.ndarray, rows: int, width: int, dtype: str, steps: int) -> None:
    print(f"{len(ids):,} ids, {BATCH:,} lookups a step, into a {rows:,} x {width} {dtype} table")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    table = model.initial_table(rows, width, dtype)
    pairs = jnp.asarray(model.sample_pairs(np.random.default_rng(1), ids, BATCH // 2))

    print("jgather runs the same plain JAX code, under jgather.fuse. jgather.explain says of its gradient:")
    print(jgather.explain(jax.grad(partial(model.loss, model.plain_scores)), table, pairs), end="\n\n")

    _print_row("", list(SCORES))
    tested = dict.fromkeys([dtype, "float32", "bfloat16"])
    compiled = {name: _compare_steps(table.astype(name), pairs) for name in tested}

    print(f"\nTraining for {steps} steps")
    for name, step in zip(SCORES, compiled[dtype], strict=True):
        _train(name, step, table.copy(), ids, steps)
    print(f"\nBack end of the gradient: {measuring.back_end(SCORES['jgather'], table, pairs)}")


def _compare_steps(table: jax.Array, pairs: jax.Array) -> list[Compiled]:
    print(table.dtype, flush=True)
    steps = [measuring.compiled_step(score, table, pairs) for score in SCORES.values()]
    theirs, ours = times = measuring.seconds(steps, table, pairs)
    remark = f"   {theirs / ours:.2f}x the speed"
    _print_row("  Whole training step", [f"{1e3 * seconds:.2f} ms" for seconds in times], remark)
    sizes = map(measuring.temporary_bytes, steps)
    _print_row(
        "  Temporary memory", ["unknown" if size is None else f"{size / 1e6:.1f} MB" for size in sizes]
    )
    errors = measuring.gradient_errors(list(SCORES.values()), table, pairs)
    _print_row("  Gradient's error against float64", [f"{error:.1e}" for error in errors])
    return steps


def _train(name: str, step: Compiled, table: jax.Array, ids: np.ndarray, steps: int) -> None:
    print(f"  {name:9} loss", end="", flush=True)
    rng = np.random.default_rng(0)
    for number in range(steps):
        table, loss = step(table, model.sample_pairs(rng, ids, BATCH // 2))
        if number % max(steps // _PROGRESS_MARKS, 1) == 0 or number == steps - 1:
            print(f" {float(loss):.3f}", end="", flush=True)
    print()


def _print_row(label: str, cells: list[str], remark: str = "") -> None:
    print(f"{label:35}" + "".join(f"{cell:>16}" for cell in cells) + remark, flush=True)
