"""How fast are segment sums and graph aggregation, for each reduction?"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jgather
from benchmarks.gathers import random_array
from benchmarks.harness import (
    JAX,
    OURS,
    TORCH,
    Comparison,
    Spelling,
    has_torch,
    jax_spelling,
    to_torch,
    torch,
    torch_spelling,
)
from benchmarks.workloads import Workload


def comparisons(workload: Workload, device: str) -> Iterator[Comparison]:
    shape, ids = workload.inputs(device)
    data, noise = (random_array(s, workload.dtype) for s in (shape, ids.shape + shape[1:]))
    for reduce in ("sum", "mean", "max", "prod", "set"):
        # Factors of -1 and 1 keep a long product finite.
        updates = jnp.where(noise < 0, -1, 1).astype(noise.dtype) if reduce == "prod" else noise
        operands = data, jnp.asarray(ids), updates
        rivals = {
            OURS: [jax_spelling(partial(jgather.scatter, reduce=reduce), *operands)],
            JAX: [jax_spelling(partial(_plain, reduce), *operands)],
            TORCH: _torch(reduce, *map(to_torch, operands)) if has_torch() else [],
        }
        expected = _expected(reduce, np.asarray(data, np.float64), ids, np.asarray(updates, np.float64))
        moved = 2 * data.nbytes + ids.nbytes + updates.nbytes
        yield Comparison(workload.name, reduce, workload.dtype, expected, rivals, moved)


def _plain(reduce: str, data: jax.Array, ids: jax.Array, updates: jax.Array) -> jax.Array:
    if reduce == "mean":
        counts = jnp.ones(len(data), "float32").at[ids].add(1)
        return (data.at[ids].add(updates).T / counts).T.astype(data.dtype)
    if reduce == "set" and jax.default_backend() != "cpu":
        # Only XLA's CPU scatter happens to keep the last of several updates.
        order = jnp.arange(len(ids))
        ids = jnp.where(jnp.zeros(len(data), int).at[ids].max(order)[ids] == order, ids, len(data))
    return getattr(data.at[ids], {"sum": "add", "prod": "multiply"}.get(reduce, reduce))(updates)


def _torch(reduce: str, data: Any, ids: Any, updates: Any) -> list[Spelling]:
    if reduce == "set":
        return []  # PyTorch does not say which of several updates stays.
    spread = ids.reshape(-1, *[1] * (data.ndim - 1)).expand_as(updates)
    spellings = [lambda: torch.scatter_reduce(data, 0, spread, updates, {"max": "amax"}.get(reduce, reduce))]
    if reduce == "sum":
        spellings += [lambda: data.index_add(0, ids, updates), lambda: data.scatter_add(0, spread, updates)]
    return [torch_spelling(spelling) for spelling in spellings]


def _expected(reduce: str, data: np.ndarray, ids: np.ndarray, updates: np.ndarray) -> np.ndarray:
    order = np.argsort(ids, kind="stable")
    rows, starts, counts = np.unique(ids[order], return_index=True, return_counts=True)
    if reduce == "set":
        data[rows] = updates[order[starts + counts - 1]]
        return data
    operation = {"max": np.maximum, "prod": np.multiply}.get(reduce, np.add)
    data[rows] = operation(data[rows], operation.reduceat(updates[order], starts))
    if reduce == "mean":
        data[rows] = (data[rows].T / (counts + 1)).T
    return data
