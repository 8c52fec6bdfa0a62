"""Gathers that real programs run, at a size for a small CPU and at a size for a data-centre GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jgather._demo.text import english_ids

Shape = tuple[int, ...]
Sizes = tuple[Shape, Shape]  # Of the data and of the indices.


def uniform(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    return rng.integers(rows, size=count)


def zipf(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    """Like words: the id of rank k has weight 1/k, and ranks are dealt to rows at random."""
    weights = 1 / (1 + rng.permutation(rows))
    return rng.choice(rows, count, p=weights / weights.sum())


def ranked(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    """As `zipf`, but the rows are in the order of their ranks, as in a vocabulary sorted by frequency."""
    weights = 1 / np.arange(1, rows + 1)
    return rng.choice(rows, count, p=weights / weights.sum())


def balanced(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    return rng.permutation(np.arange(count) % rows)


def ascending(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    return np.sort(uniform(rng, rows, count))


def dominant(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    """Nine lookups in ten read one row, like padding that nobody masked."""
    return np.where(rng.random(count) < 0.9, rows // 2, uniform(rng, rows, count))


def text(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    return np.resize(english_ids(), count) % rows


@dataclass(frozen=True)
class Workload:
    name: str
    dtype: str
    draw: Callable[[np.random.Generator, int, int], np.ndarray]
    cpu: Sizes
    gpu: Sizes
    operator: str = "gather"
    axis: int = 0
    batch_dims: int = 0

    def inputs(self, device: str) -> tuple[Shape, np.ndarray]:
        """The data's shape and the indices."""
        rng, (shape, indices_shape) = np.random.default_rng(0), getattr(self, device)
        if self.operator == "gather_nd":
            sizes = shape[self.batch_dims : self.batch_dims + indices_shape[-1]]
            indices = np.stack([self.draw(rng, n, math.prod(indices_shape[:-1])) for n in sizes], -1)
        else:
            indices = self.draw(rng, shape[self.axis], math.prod(indices_shape))
        return shape, indices.reshape(indices_shape).astype(np.int32)


W, F32, BF16, F16, K = Workload, "float32", "bfloat16", "float16", 1024

# fmt: off
MODELS = [
    W("token_embedding", F32, zipf, ((32000, 512), (16, 2*K)), ((50304, K), (64, 2*K))),
    W("token_embedding_bf16", BF16, zipf, ((32000, 512), (16, 2*K)), ((128256, 4*K), (16, 4*K))),
    W("recommender", F32, zipf, ((500_000, 32), (512*K,)), ((4_000_000, 64), (2*K*K,))),
    W("small_table", BF16, uniform, ((16, 128), (128*K,)), ((16, 128), (K*K,))),
    W("graph_edges", F32, zipf, ((50_000, 64), (400_000,)), ((170_000, 128), (1_200_000,))),
    W("expert_dispatch", BF16, balanced, ((4*K, K), (16*K,)), ((16*K, 4*K), (128*K,))),
    W("neighbours", F32, uniform, ((8, 2*K, 64), (8, 2*K, 16)), ((32, 4*K, 64), (32, 4*K, 16)),
      axis=1, batch_dims=1),
    W("position_bias", F32, zipf, ((12, 32), (512, 512)), ((16, 32), (2*K, 2*K)), axis=1),
    W("columns", F32, uniform, ((2*K, 4*K), (2*K,)), ((16*K, 8*K), (4*K,)), axis=1),
    W("scalars", F32, uniform, ((1_000_000,), (4_000_000,)), ((4_000_000,), (32_000_000,))),
    W("label_logprob", F32, uniform, ((K, 8*K), (K, 1)), ((8*K, 32000), (8*K, 1)), "gather_elements", 1),
    W("row_shuffle", F32, uniform, ((2*K, 2*K),) * 2, ((8*K, 8*K),) * 2, "gather_elements", 1),
    W("pixel_samples", F32, uniform, ((8, 128, 128, 32), (8, 32*K, 2)), ((32, 256, 256, 64), (32, 64*K, 2)),
      "gather_nd", batch_dims=1),
]

AWKWARD = [
    W("width_3", F32, uniform, ((200_000, 3), (2*K*K,)), ((2_000_000, 3), (32*K*K,))),
    W("width_33", F32, zipf, ((50_000, 33), (256*K,)), ((500_000, 33), (4*K*K,))),
    W("width_300", F32, zipf, ((20_000, 300), (32*K,)), ((400_000, 300), (512*K,))),
    W("sorted_ids", F32, ascending, ((50_000, 64), (256*K,)), ((500_000, 64), (2*K*K,))),
    W("dominant_id", F32, dominant, ((20_000, 128), (128*K,)), ((200_000, 128), (K*K,))),
    W("middle_axis", F32, uniform, ((64, 2*K, 24), (4*K,)), ((256, 8*K, 24), (16*K,)), axis=1),
    W("first_axis_elements", F32, uniform, ((2*K, K),) * 2, ((8*K, 4*K),) * 2, "gather_elements"),
    W("float16", F16, zipf, ((20_000, 256), (64*K,)), ((100_000, K), (128*K,))),
    W("english_text", F32, text, ((8*K, 256), (64*K,)), ((8*K, K), (128*K,))),
]

SEGMENTS = [
    W("segment_sum", F32, ascending, ((20_000, 64), (256*K,)), ((200_000, 64), (2*K*K,))),
    W("graph_aggregation", F32, zipf, ((50_000, 64), (256*K,)), ((170_000, 128), (1_200_000,))),
    W("graph_aggregation_bf16", BF16, zipf, ((50_000, 64), (256*K,)), ((170_000, 128), (1_200_000,))),
    W("histogram", F32, uniform, ((4*K,), (4*K*K,)), ((4*K,), (32*K*K,))),
]
# fmt: on
