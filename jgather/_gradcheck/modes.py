"""What forward and reverse mode claim about a finite difference."""

from typing import NamedTuple

import numpy as np

from jgather._gradcheck.differences import Difference
from jgather._gradcheck.functions import Function
from jgather._gradcheck.programs import Program, joined


class Reading(NamedTuple):
    """Pairs of numbers that should be equal, and the scales of their errors."""

    claimed: np.ndarray
    measured: np.ndarray
    size: np.ndarray  # Of `measured`, before its terms cancel.
    noise: np.ndarray
    bend: np.ndarray


class Forward:
    """One JVP for each difference, which gives a pair for each output."""

    def __init__(self, function: Function, jvp: Program) -> None:
        self._function, self._jvp = function, jvp

    def read(self, leaf: int, span: range, difference: Difference) -> Reading:
        point = self._function.own.point
        tangents = [np.zeros(x.size) for x in point]
        tangents[leaf][span.start : span.stop] = difference.direction
        claimed = joined(self._jvp.run(dict(enumerate(tangents, len(point)))))
        return Reading(claimed, difference.slope, np.abs(difference.slope), difference.noise, difference.bend)

    def isolate(self, leaf: int, span: range, difference: Difference, pair: int) -> tuple[int, Reading]:
        """The output most to blame for a pair, and its own reading."""
        return pair, Reading(*(field[pair : pair + 1] for field in self.read(leaf, span, difference)))


class Reverse:
    """Two VJPs in all, each of which gives a pair for a weighted sum of the outputs."""

    def __init__(self, function: Function, vjp: Program) -> None:
        self._function, self._vjp = function, vjp
        mixed = joined(vjp.point[len(function.own.point) :])
        # Weights of one sign expose a sum that stalls in low precision.
        self._weights = [mixed, -np.abs(mixed)]
        self._gradients = [vjp.results, self._pull_back(self._weights[1])]

    def read(self, leaf: int, span: range, difference: Difference) -> Reading:
        pairs = zip(self._weights, self._gradients, strict=True)
        readings = [_weighted(weights, gradient[leaf], span, difference) for weights, gradient in pairs]
        return Reading(*map(np.concatenate, zip(*readings, strict=True)))

    def isolate(self, leaf: int, span: range, difference: Difference, pair: int) -> tuple[int, Reading]:
        """The output most to blame for a pair, and its own reading."""
        weights = self._weights[pair]

        def read_only(outputs: range, weights: np.ndarray) -> Reading:
            kept = np.zeros_like(weights)
            kept[outputs.start : outputs.stop] = weights[outputs.start : outputs.stop]
            return _weighted(kept, self._pull_back(kept)[leaf], span, difference)

        def error(outputs: range) -> float:
            reading = read_only(outputs, weights)
            return float(np.nan_to_num(np.abs(reading.claimed - reading.measured)[0], nan=np.inf))

        outputs = range(weights.size)
        while len(outputs) > 1:
            outputs = max(outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :], key=error)
        return outputs[0], read_only(outputs, np.ones_like(weights))

    def _pull_back(self, weights: np.ndarray) -> list[np.ndarray]:
        cotangents = self._function.split_like_output(weights)
        return self._vjp.run(dict(enumerate(cotangents, len(self._function.own.point))))


def _weighted(weights: np.ndarray, gradient: np.ndarray, span: range, difference: Difference) -> Reading:
    claimed = np.sum(gradient.ravel()[span.start : span.stop].astype(np.float64) * difference.direction)
    terms, noises = weights * difference.slope, np.abs(weights) * difference.noise
    # An output that stood still has no error, unless rounding swallowed its change.
    noise = np.sqrt(np.sum(noises[terms != 0] ** 2)) + noises.max()
    size = max(np.abs(terms.sum()), np.sqrt(np.sum(terms**2)))
    return Reading(
        *np.atleast_1d(claimed, terms.sum(), size, noise, np.sum(np.abs(weights) * difference.bend))
    )
