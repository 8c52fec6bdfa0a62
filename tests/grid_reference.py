"""`interpolate` and `deposit` by their definitions: loops over points and corners, in float64."""

import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import jax
import numpy as np

import jgather

BOUNDARIES = ("clip", "wrap", "fill", "hash")
PRIMES = (1, 2654435761, 805459861, 3674653429, 2097192037, 1434869437)
TAPS = {"nearest": 1, "linear": 2, "cubic": 4, "bspline2": 3, "bspline3": 4}


def _keys(t):
    """Keys' kernel at a signed distance, and its derivative."""
    d, sign = abs(t), 1 if t >= 0 else -1
    if d <= 1:
        return 1.5 * d**3 - 2.5 * d**2 + 1, sign * (4.5 * d**2 - 5 * d)
    return -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2, sign * (-1.5 * d**2 + 5 * d - 4)


def _bspline(degree, t):
    """By the recurrence of Cox and de Boor."""
    if degree == 0:
        return float(-0.5 <= t < 0.5), 0
    half, (left, _), (right, _) = (degree + 1) / 2, *(_bspline(degree - 1, t + s) for s in (0.5, -0.5))
    return ((half + t) * left + (half - t) * right) / degree, left - right


def _taps(x, method, boundary):
    """Each cell that a coordinate touches, with its share and the share's derivative."""
    count, x = TAPS[method], Fraction(x)
    centre = math.floor(x + Fraction(count % 2, 2))
    first = min(max(centre, -(2**31)), 2**31 - 1) if boundary == "hash" else centre
    for step in range(-((count - 1) // 2), count // 2 + 1):
        # A float64 would round -1e-30 + 1 up to the next cell.
        t = math.floor((x - centre - step) * 2**48) / 2**48
        yield first + step, *(_keys(t) if method == "cubic" else _bspline(count - 1, t))


def _place(cell, sizes, boundary):
    """The index of a cell, which is any tuple of Python's integers; None if it has no place."""
    if boundary == "hash":
        key = 0
        for number, prime in zip(cell, PRIMES, strict=False):
            key ^= number * prime % 2**32
        return (key % sizes[0],)
    pairs = list(zip(cell, sizes, strict=True))
    if boundary == "fill":
        return cell if all(0 <= i < n for i, n in pairs) else None
    return tuple(i % n if boundary == "wrap" else min(max(i, 0), n - 1) for i, n in pairs)


def _corners(point, sizes, boundary, method):
    """Each corner's index, weight, and the weight's gradient in the point."""
    for taps in itertools.product(*(_taps(x, method, boundary) for x in point)):
        cell, shares, slopes = zip(*taps, strict=True)
        if (place := _place(cell, sizes, boundary)) is not None:
            gradient = [slope * math.prod(shares[:a] + shares[a + 1 :]) for a, slope in enumerate(slopes)]
            yield place, math.prod(shares), np.array(gradient)


class Case(NamedTuple):
    grid: np.ndarray
    coords: np.ndarray
    values: np.ndarray
    boundary: str
    batch_dims: int
    method: str

    @property
    def operands(self):
        return self[:3]

    def function(self, **options):
        """From the operands to `expected`. The gradients are those of `values · interpolate`."""
        options |= {"boundary": self.boundary, "batch_dims": self.batch_dims, "method": self.method}

        def run(grid, coords, values):
            read, pullback = jax.vjp(lambda g, x: jgather.interpolate(g, x, **options), grid, coords)
            return read, *pullback(values), jgather.deposit(grid, coords, values, **options)

        return run

    def expected(self):
        grid, coords, values = (np.asarray(x, np.result_type(x.dtype, float)) for x in self.operands)
        sizes = grid.shape[self.batch_dims :][: 1 if self.boundary == "hash" else coords.shape[-1]]
        read, sums, slopes = np.zeros_like(values), np.zeros_like(grid), np.zeros_like(coords)
        for at in np.ndindex(coords.shape[:-1]):
            if not np.isfinite(coords[at]).all():
                read[at] = np.nan
                continue
            for place, weight, gradient in _corners(coords[at].tolist(), sizes, self.boundary, self.method):
                cell = at[: self.batch_dims] + place
                if weight:
                    read[at] += weight * grid[cell]
                    sums[cell] += weight * values[at]
                slopes[at] += gradient * np.where(gradient, np.sum(grid[cell] * values[at]).real, 0)
        return read, sums, slopes, grid + sums


def make_case(
    rng,
    boundary,
    sizes=(4, 6),
    channels=(3,),
    points=(9,),
    batch=(),
    dtype=np.float32,
    rows=11,
    method="linear",
):
    """Some points lie outside the grid, and some coordinates are whole numbers or halves."""
    coords = rng.uniform(-1.5, np.add(sizes, 0.5), (*batch, *points, len(sizes))).astype(np.float32)
    coords = np.where(rng.random(coords.shape) < 0.2, (2 * coords).round() / 2, coords)
    grid = rng.standard_normal((*batch, *((rows,) if boundary == "hash" else sizes), *channels))
    values = rng.standard_normal((*batch, *points, *channels))
    return Case(grid.astype(dtype), coords, values.astype(dtype), boundary, len(batch), method)
