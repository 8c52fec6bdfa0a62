"""Random weights, ids and graphs for the programs."""

from itertools import pairwise

import numpy as np
from numpy.random import Generator

from benchmarks.steps.program import RATE, Tree


def scaled(count: int, scale: float) -> int:
    return max(2, round(count * scale))


def normal(rng: Generator, *shape: int, std: float = 1.0) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * np.float32(std)


def layers(rng: Generator, *widths: int) -> list[np.ndarray]:
    return [normal(rng, n, m, std=n**-0.5) for n, m in pairwise(widths)]


def dense_layers(rng: Generator, *widths: int) -> list[Tree]:
    return [{"weights": w, "bias": normal(rng, w.shape[1], std=0.1)} for w in layers(rng, *widths)]


def lattice(side: int) -> np.ndarray:
    """The integer points of a cube, in row-major order."""
    return np.indices((side,) * 3).reshape(3, -1).T


def power_law(rng: Generator, size: int, shape: tuple[int, ...], exponent: float) -> np.ndarray:
    """Ids below `size`. The k-th most common has weight `k**-exponent`, and sits anywhere in the range."""
    weights = np.arange(1, size + 1) ** -exponent
    return rng.choice(size, shape, p=rng.permutation(weights / weights.sum())).astype(np.int32)


def labelled_graph(rng: Generator, nodes: int, classes: int) -> Tree:
    """An undirected power-law graph with self loops and about 15 edges a node, sorted by receiver."""
    a, b = power_law(rng, nodes, (2, 7 * nodes), 0.6).astype(np.int64)
    edges = np.unique(np.concatenate([a * nodes + b, b * nodes + a, np.arange(nodes) * (nodes + 1)]))
    return {
        "senders": (edges % nodes).astype(np.int32),
        "receivers": (edges // nodes).astype(np.int32),
        "features": normal(rng, nodes, 64),
        "labels": rng.integers(classes, size=nodes, dtype=np.int32),
        "rate": RATE,
    }
