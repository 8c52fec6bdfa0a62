"""The CPU kernel that keeps XLA's scatter from drifting, by summing the values of hot rows beforehand.

A row is hot if thousands of lookups name it. XLA would add their values one by one.
"""

from dataclasses import replace

import jax
import numpy as np

from jgather._backends.cpu import calling, pair
from jgather._backends.problem import Problem
from jgather._backends.site import Site
from jgather._base.dtypes import accumulator


def refusal(problem: Problem) -> str | None:
    """Why no kernel can run `problem` on this machine, if none can."""
    if accumulator(problem.table_dtype) != np.float32:
        return "only sums in float32 are merged"
    return pair.refusal(_in_float32(problem))


def why_prefer_xla(problem: Problem, site: Site) -> str | None:
    """Why `backend="auto"` should leave a runnable `problem` to XLA, if it should."""
    return "so few lookups cannot drift" if problem.lookups <= calling.MOST_PLAIN_ADDITIONS else None


def run(problem: Problem, ids: jax.Array, values: jax.Array) -> jax.Array:
    """float32 values with the same sum in each row, of which a hot row has only one that is not zero."""
    values = values.astype(np.float32)
    return calling.call(calling.MERGING, pair.fields(_in_float32(problem)), (ids, values), values, True)


def _in_float32(problem: Problem) -> Problem:
    float32 = np.dtype(np.float32)
    return replace(problem, table_dtype=float32, values_dtype=float32, onto_zeros=False, stands_alone=False)
