"""Each kernel at the size that other suites give it, and whole steps whose kernels are edge programs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jgather
from benchmarks import harness, workloads
from benchmarks.harness import Spelling
from benchmarks.steps.catalogue import PROGRAMS
from benchmarks.steps.program import RATE, Tree, descend_sparsely
from benchmarks.steps.synthetic import normal, scaled

Draw = Callable[[np.random.Generator, int, int], np.ndarray]
Build = Callable[[np.random.Generator, Draw, float], Spelling]  # The last argument is the scale.

DRAWS: dict[str, Draw] = {
    "uniform": workloads.uniform,
    "zipf": workloads.zipf,
    "ranked": workloads.ranked,
    "sorted": workloads.ascending,
}


def _ids(rng: np.random.Generator, draw: Draw, rows: int, *shape: int) -> np.ndarray:
    return draw(rng, rows, math.prod(shape)).reshape(shape).astype(np.int32)


def _points(rng: np.random.Generator, draw: Draw, cells: tuple[int, ...], count: int) -> np.ndarray:
    """Anywhere in cells that are drawn as ids are."""
    corners = np.stack(np.unravel_index(draw(rng, math.prod(cells), count), cells), -1)
    return np.float32(corners + rng.random(corners.shape))


def _spelling(function: Callable[..., Any], *args: Any) -> Spelling:
    return harness.jax_spelling(function, *jax.device_put(args))


def _segment_sum(
    rows: int, row: tuple[int, ...], count: int, rng: np.random.Generator, draw: Draw, scale: float
) -> Spelling:
    rows, count = scaled(rows, scale), scaled(count, scale)
    total = partial(jgather.segment_sum, num_segments=rows)
    return _spelling(total, normal(rng, count, *row), _ids(rng, draw, rows, count))


def _edge_sum(is_sorted: bool, rng: np.random.Generator, draw: Draw, scale: float) -> Spelling:
    """The senders are uniform, and the receivers are drawn."""
    nodes, edges = scaled(20_000, scale), scaled(240_000, scale)
    senders, receivers = (_ids(rng, each, nodes, edges) for each in (workloads.uniform, draw))

    def total(table: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
        return jgather.gather_reduce(table, senders, segment_ids=receivers, num_segments=nodes)

    return _spelling(total, normal(rng, nodes, 64), senders, np.sort(receivers) if is_sorted else receivers)


def _on_grid(
    deposits: bool, shape: tuple[int, ...], rng: np.random.Generator, draw: Draw, scale: float
) -> Spelling:
    points = _points(rng, draw, tuple(length - 1 for length in shape[:-1]), scaled(250_000, scale))
    if not deposits:
        return _spelling(jgather.interpolate, normal(rng, *shape), points)
    values = normal(rng, len(points), shape[-1])
    return _spelling(lambda *args: jgather.deposit(jnp.zeros(shape, "float32"), *args), points, values)


def _sparse_sgd(rng: np.random.Generator, draw: Draw, scale: float) -> Spelling:
    rows, bags = scaled(1_000_000, scale), scaled(4096, scale)

    def loss(params: Tree, batch: Tree) -> jax.Array:
        return jnp.mean((jgather.gather_reduce(params["table"], batch["ids"]) - batch["targets"]) ** 2)

    batch = {"ids": _ids(rng, draw, rows, bags, 32), "targets": normal(rng, bags, 64), "rate": RATE}
    args = {"table": jnp.ones((rows, 64), "float32")}, jax.device_put(batch)
    return harness.passing_on(
        harness.jax_spelling(descend_sparsely(loss, True), *args, donate_argnums=0), *args
    )


def _redraw(name: str, rng: np.random.Generator, draw: Draw, state: Tree, batch: Tree) -> None:
    """Replaces the ids of a whole step, or the coordinates that they come from."""
    if name in ("pairs", "elements"):
        for key in ("senders", "receivers") if name == "pairs" else ("cells",):
            batch[key] = _ids(rng, draw, len(state["positions"]), *batch[key].shape)
    elif name == "particles":
        state["positions"] = _points(rng, draw, (256, 256), len(state["positions"]))
    elif name == "hash_grid":
        batch["points"] = _points(rng, draw, (64, 64, 64), len(batch["points"])) / 64
    else:
        cells = state["flow"].shape[2:]
        places = [_points(rng, draw, cells, math.prod(cells)).T.reshape(2, *cells) for _ in state["flow"]]
        state["flow"] = np.float32(places - np.indices(cells))


def fused_step(name: str, rng: np.random.Generator, draw: Draw | None, scale: float) -> Spelling:
    """Without a `draw`, the step has its own inputs."""
    state, batch = PROGRAMS[name].inputs(rng, scale)
    if draw:
        _redraw(name, rng, draw, state, batch)
    return _spelling(jgather.fuse(PROGRAMS[name].plain), state, batch)


KERNELS: dict[str, Build] = {
    "segment_sum_20k": partial(_segment_sum, 20_000, (64,), 2**18),
    "segment_sum_50k": partial(_segment_sum, 50_000, (64,), 2**18),
    "histogram": partial(_segment_sum, 4096, (), 2**22),
    "single_numbers": partial(_segment_sum, 1_000_000, (), 4_000_000),
    "large_table": partial(_segment_sum, 500_000, (32,), 2**19),
    "edge_sum": partial(_edge_sum, False),
    "sorted_edge_sum": partial(_edge_sum, True),
    "deposit_2d": partial(_on_grid, True, (512, 512, 3)),
    "deposit_3d": partial(_on_grid, True, (128, 128, 128, 1)),
    "interpolate_2d": partial(_on_grid, False, (512, 512, 3)),
    "interpolate_3d": partial(_on_grid, False, (128, 128, 128, 1)),
    "sparse_sgd": _sparse_sgd,
}
STEPS = ("pairs", "elements", "particles", "hash_grid", "warp")
