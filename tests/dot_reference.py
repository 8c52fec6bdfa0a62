"""Dots of looked-up rows as Python loops in float64, sharing no code with jgather."""

import jax
import numpy as np

import jgather
from tests.reference import _place, whole_numbers

POLICY = {"mode": "fill", "padding_index": -1}


def make_dots(rng, a_shape=(4, 1), b_shape=(4, 6), row=(2, 5), rows=(8, 12), dtype=np.float32):
    """A cotangent and the four operands, with repeats, padding, and bad and negative indices."""
    a, b = (whole_numbers(rng, (n, *row), dtype) for n in rows)
    i, j = (
        rng.integers(-n - 1, n + 1, shape, np.int32)
        for n, shape in zip(rows, (a_shape, b_shape), strict=True)
    )
    return whole_numbers(rng, (*np.broadcast_shapes(a_shape, b_shape), *row[:-1]), dtype), a, i, b, j


def expected_dots(cotangent, a, i, b, j, **policy):
    """The result and both gradients."""
    a, b, cotangent = (np.asarray(x, np.float64) for x in (a, b, cotangent))
    i, j = np.broadcast_arrays(i, j)
    result, a_bar, b_bar = np.zeros(cotangent.shape), np.zeros(a.shape), np.zeros(b.shape)
    for at in np.ndindex(i.shape):
        first, second = (_place(int(ids[at]), len(x), **policy or POLICY) for ids, x in ((i, a), (j, b)))
        if first >= 0 and second >= 0:
            result[at] = (a[first] * b[second]).sum(-1)
            a_bar[first] += np.expand_dims(cotangent[at], -1) * b[second]
            b_bar[second] += np.expand_dims(cotangent[at], -1) * a[first]
    return result, (a_bar, b_bar)


def dots_with_gradients(**options):
    def function(cotangent, a, i, b, j):
        result, pull_back = jax.vjp(lambda a, b: jgather.gather_dot(a, i, b, j, **POLICY | options), a, b)
        return result, pull_back(cotangent)

    return function
