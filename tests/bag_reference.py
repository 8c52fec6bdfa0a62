"""Bags as Python loops in float64, sharing no code with jgather, and random cases to try."""

from dataclasses import dataclass, field

import jax
import numpy as np

import jgather
from tests.reference import _partial_derivatives, _place, whole_numbers

GROUPINGS = ("last axis", "offsets", "segment_ids")
REDUCTIONS = ("sum", "mean", "max")
ALL_REDUCTIONS = (*REDUCTIONS, "min", "weighted_mean")


@dataclass
class Bags:
    data: np.ndarray
    indices: np.ndarray
    weights: np.ndarray | None = None
    groups: dict = field(default_factory=dict)  # offsets or segment_ids
    num_segments: int | None = None
    reduce: str = "sum"
    policy: dict = field(default_factory=dict)

    def run(self, data, weights, indices, groups, **options):
        fixed = {"num_segments": self.num_segments, "reduce": self.reduce} | self.policy
        return jgather.gather_reduce(data, indices, weights=weights, **groups, **fixed | options)

    @property
    def operands(self):
        return self.data, self.weights, self.indices, self.groups

    @property
    def shape(self):
        if "offsets" in self.groups:
            return (len(self.groups["offsets"]), *self.data.shape[1:])
        return ((self.num_segments,) if self.groups else self.indices.shape[:-1]) + self.data.shape[1:]

    def members(self):
        """For each bag that keeps any, the positions in `indices` and the rows that they name."""
        members = {}
        for position in np.ndindex(self.indices.shape):
            bag = position[:-1]
            if "offsets" in self.groups:
                bag = (int((np.maximum.accumulate(self.groups["offsets"]) <= position[0]).sum()) - 1,)
            elif self.groups:
                bag = (int(self.groups["segment_ids"][position]),)
            row = _place(int(self.indices[position]), len(self.data), **self.policy)
            if row >= 0 and all(0 <= b < n for b, n in zip(bag, self.shape, strict=False)):
                members.setdefault(bag, []).append((position, row))
        return members

    def _factors(self):
        """The data, and weights with as many axes as a row has."""
        weights = np.ones(self.indices.shape) if self.weights is None else self.weights
        missing = self.indices.ndim + self.data.ndim - 1 - weights.ndim
        return np.asarray(self.data, np.float64), np.asarray(weights, np.float64)[..., *[None] * missing]

    def _reduced(self, terms, weights):
        if self.reduce != "weighted_mean":
            return getattr(np, self.reduce)(terms, axis=0)
        return np.sum(terms, axis=0) * _inverse(np.sum(weights, axis=0))

    def expected(self):
        (data, weights), result = self._factors(), np.zeros(self.shape)
        for bag, members in self.members().items():
            own = [weights[at] for at, _ in members]
            result[bag] = self._reduced([weights[at] * data[row] for at, row in members], own)
        return result

    def expected_gradients(self, cotangent):
        data, weights = self._factors()
        data_bar, weights_bar = np.zeros_like(data), np.zeros_like(weights)
        shared = tuple(axis for axis, n in enumerate(weights.shape[self.indices.ndim :]) if n == 1)
        for bag, members in self.members().items():
            terms, mean = np.array([weights[at] * data[row] for at, row in members]), 0
            if self.reduce == "weighted_mean":
                own = [weights[at] for at, _ in members]
                shares, mean = np.ones_like(terms) * _inverse(np.sum(own, axis=0)), self._reduced(terms, own)
            else:
                shares = (
                    np.apply_along_axis(_partial_derivatives, 0, terms, self.reduce) if terms.size else terms
                )
            for (at, row), share in zip(
                members, shares * np.asarray(cotangent, np.float64)[bag], strict=True
            ):
                data_bar[row] += weights[at] * share
                weights_bar[at] = ((data[row] - mean) * share).sum(shared, keepdims=True)
        return data_bar, None if self.weights is None else weights_bar.reshape(self.weights.shape)


def _inverse(totals):
    return np.where(totals == 0, 0, 1 / np.where(totals == 0, 1, totals))


def make_bags(
    rng, grouping, reduce, weighted=True, rows=8, bags=4, size=4, width=(3,), dtype=np.float32, heads=()
):
    """Bags of `size` lookups on average, with ties, repeats, padding, and bad and negative indices."""
    shape = (bags, size) if grouping == "last axis" else (bags * size,)
    indices = rng.integers(-rows - 1, rows + 1, shape, np.int32)
    groups = {}
    if grouping == "offsets":
        groups[grouping] = np.sort(rng.integers(0, bags * size + 1, bags, np.int32))
        groups[grouping][:1] = 0
    elif grouping == "segment_ids":
        groups[grouping] = rng.integers(-1, bags + 1, shape, np.int32)
    return Bags(
        whole_numbers(rng, (rows, *width), dtype),
        indices,
        whole_numbers(rng, (*shape, *heads), dtype) if weighted else None,
        groups,
        bags if grouping == "segment_ids" else None,
        reduce,
        {"mode": "fill", "padding_index": -1},
    )


def with_gradients(case, **options):
    """A function of a cotangent and the case's operands that gives the result and both gradients."""

    def function(cotangent, data, weights, *indices):
        result, pull_back = jax.vjp(lambda *factors: case.run(*factors, *indices, **options), data, weights)
        return result, pull_back(cotangent)

    return function


def cotangent_for(case):
    return whole_numbers(np.random.default_rng(1), case.shape, case.data.dtype)


def assert_close(actual, expected, tolerance=1e-5):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        scale = np.abs(np.nan_to_num(np.asarray(y, np.float64), posinf=0, neginf=0)).max(initial=1)
        assert x.shape == y.shape
        np.testing.assert_allclose(np.asarray(x, np.float64), y, rtol=tolerance, atol=1e-5 * scale)


def assert_matches_reference(case, tolerance=1e-5, **options):
    cotangent = cotangent_for(case)
    actual = jax.jit(with_gradients(case, **options))(cotangent, *case.operands)
    assert {x.dtype for x in jax.tree.leaves(actual)} == {case.data.dtype}
    assert_close(actual, (case.expected(), case.expected_gradients(cotangent)), tolerance)
