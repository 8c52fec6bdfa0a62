"""How fast are bags of embeddings and graph message passing, beside PyTorch's `embedding_bag`?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import jgather
from benchmarks import harness
from benchmarks.gathers import random_array
from benchmarks.harness import JAX, OURS, TORCH, Comparison, Spelling, jax_spelling, to_torch, torch
from benchmarks.workloads import uniform, zipf


@dataclass(frozen=True)
class Bags:
    """Sizes for a CPU. A GPU gets eight times the rows and bags."""

    name: str
    dtype: str
    draw: Callable[[np.random.Generator, int, int], np.ndarray]
    rows: int
    width: int
    bags: int
    size: int  # The mean number of lookups in a bag.
    reduce: Literal["sum", "mean", "max"] = "sum"
    grouping: Literal["last axis", "offsets", "segment_ids"] = "last axis"
    weighted: bool = False


WORKLOADS = [
    Bags("bag_pairs", "float32", uniform, 100_000, 64, 65536, 2),
    Bags("bag_clicks", "float32", zipf, 500_000, 16, 16384, 30, grouping="offsets"),
    Bags("bag_items", "float32", uniform, 100_000, 128, 4096, 32),
    Bags("bag_items_bf16", "bfloat16", zipf, 100_000, 128, 4096, 32),
    Bags("bag_weighted", "float32", zipf, 100_000, 64, 8192, 20, grouping="offsets", weighted=True),
    Bags("bag_weighted_bf16", "bfloat16", uniform, 100_000, 32, 32768, 8, weighted=True),
    Bags("bag_documents", "float32", zipf, 30_000, 300, 256, 200, "mean", "offsets"),
    Bags("bag_ngrams_bf16", "bfloat16", uniform, 100_000, 100, 16384, 5, "mean", "offsets"),
    Bags("bag_max", "float32", zipf, 50_000, 64, 8192, 16, "max"),
    Bags("bag_long_max_bf16", "bfloat16", uniform, 50_000, 128, 512, 200, "max"),
    Bags("bag_graph", "float32", uniform, 20_000, 64, 20_000, 12, grouping="segment_ids"),
]


def comparisons(workload: Bags, device: str) -> Iterator[Comparison]:
    scale = 8 if device == "gpu" else 1
    rows, bags, rng = workload.rows * scale, workload.bags * scale, np.random.default_rng(0)
    ids = workload.draw(rng, rows, bags * workload.size)
    segment_ids = uniform(rng, bags, ids.size)
    if workload.grouping != "segment_ids":
        is_ragged = workload.grouping == "offsets"
        segment_ids = np.sort(segment_ids) if is_ragged else np.arange(ids.size) // workload.size
    offsets = np.searchsorted(np.sort(segment_ids), np.arange(bags))
    indices = [jnp.asarray(x) for x in (ids, offsets, segment_ids)]
    table, cotangent = (random_array((length, workload.width), workload.dtype) for length in (rows, bags))
    factors = [table, random_array(ids.shape, workload.dtype)][: 1 + workload.weighted]
    ours, plain = partial(_ours, workload), partial(_plain, workload)

    exact, pull_back = _vjp(plain, indices, [x.astype("float32") for x in factors])
    forward = {OURS: [jax_spelling(ours, indices, *factors)], JAX: [jax_spelling(plain, indices, *factors)]}
    torch_calls = _torch(workload, *map(to_torch, indices)) if harness.has_torch() else []
    tensors = [to_torch(x) for x in factors] if torch_calls else []
    forward[TORCH] = [harness.torch_spelling(partial(call, *tensors)) for call in torch_calls]
    yield Comparison(workload.name, "forward", workload.dtype, np.asarray(exact), forward)

    for wanted, gradient in enumerate(pull_back(cotangent.astype("float32"))):
        backward = {
            name: [jax_spelling(partial(_gradient, wanted), _vjp(function, indices, factors)[1], cotangent)]
            for name, function in ((OURS, ours), (JAX, plain))
        }
        backward[TORCH] = [_torch_backward(call, tensors, wanted, cotangent) for call in torch_calls]
        direction = ("backward", "backward in weights")[wanted]
        yield Comparison(workload.name, direction, workload.dtype, np.asarray(gradient), backward)


def _vjp(function: Callable[..., jax.Array], indices: list[jax.Array], factors: list[jax.Array]) -> Any:
    """Under `jit`, so that the indices are traced, as they are in training."""
    return jax.jit(lambda indices, factors: jax.vjp(partial(function, indices), *factors))(indices, factors)


def _gradient(wanted: int, pull_back: Any, cotangent: jax.Array) -> jax.Array:
    return pull_back(cotangent)[wanted]


def _ours(workload: Bags, indices: list[jax.Array], table: jax.Array, weights: Any = None) -> jax.Array:
    ids, offsets, segment_ids = indices
    call = partial(jgather.gather_reduce, table, reduce=workload.reduce)
    if workload.grouping == "offsets":
        return call(ids, offsets=offsets, weights=weights)
    if workload.grouping == "segment_ids":
        return call(ids, segment_ids=segment_ids, num_segments=len(offsets), weights=weights)
    shape = (len(offsets), workload.size)
    return call(ids.reshape(shape), weights=None if weights is None else weights.reshape(shape))


def _plain(workload: Bags, indices: list[jax.Array], table: jax.Array, weights: Any = None) -> jax.Array:
    ids, offsets, segment_ids = indices
    rows = table[ids] if weights is None else table[ids] * weights[:, None]
    if workload.grouping == "last axis":
        return getattr(jnp, workload.reduce)(rows.reshape(len(offsets), workload.size, -1), axis=1)
    sums = jax.ops.segment_sum(rows, segment_ids, len(offsets))
    if workload.reduce == "sum":
        return sums
    return sums / jnp.maximum(jnp.diff(offsets, append=len(ids)), 1)[:, None]


def _torch(workload: Bags, ids: Any, offsets: Any, segment_ids: Any) -> list[Callable[..., Any]]:
    def embedding_bag(ids: Any, offsets: Any, table: Any, weights: Any = None) -> Any:
        options = {"mode": workload.reduce, "per_sample_weights": weights}
        return torch.nn.functional.embedding_bag(ids, table, offsets, **options)

    def by_scatter(table: Any) -> Any:
        messages = table.index_select(0, ids)
        zeros = table.new_zeros(len(offsets), workload.width)
        return zeros.scatter_add_(0, segment_ids[:, None].expand_as(messages), messages)

    def by_sorting(table: Any) -> Any:
        return embedding_bag(ids[segment_ids.argsort()], offsets, table)

    if workload.grouping == "segment_ids":
        return [by_scatter, by_sorting]
    return [partial(embedding_bag, ids, offsets), partial(embedding_bag, ids.int(), offsets.int())]


def _torch_backward(
    call: Callable[..., Any], tensors: list[Any], wanted: int, cotangent: jax.Array
) -> Spelling:
    leaves = [x.detach().requires_grad_(place == wanted) for place, x in enumerate(tensors)]
    result, seed = call(*leaves), to_torch(cotangent)
    return harness.torch_spelling(
        lambda: torch.autograd.grad(result, leaves[wanted], seed, retain_graph=True)[0]
    )


JOBS = {workload.name: partial(comparisons, workload) for workload in WORKLOADS}
