"""The CPU kernel that keeps XLA's scatter from drifting, by summing the values of hot rows itself.

A row is hot if thousands of lookups name it. XLA would add their values one by one.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jgather._backends.cpu import calling, pair
from jgather._backends.problem import Problem
from jgather._backends.site import Site

_SAMPLE_WINDOW, _HOT_SAMPLES = 128, 20  # As in kernels/cpu/scatter/hot_sums.cc.


class HotSums(NamedTuple):
    is_hot: jax.Array  # For each of the problem's ids.
    # Each slot's place in `[batch, rows]`, or with `per_column` in `[batch, rows, width]`. -1 if it is spare.
    places: jax.Array
    sums: jax.Array  # float32, `[slots, elements]`.


def refusal(problem: Problem) -> str | None:
    """Why no kernel can run `problem` on this machine, if none can."""
    if problem.table_dtype != np.float32 and not (problem.table_dtype == np.float16 and problem.onto_zeros):
        return "the sums are in float32, and must not be rounded twice"
    return pair.refusal(_in_float32(problem))


def why_prefer_xla(problem: Problem, site: Site) -> str | None:
    """Why `backend="auto"` should leave a runnable `problem` to XLA, if it should."""
    return "so few lookups cannot drift" if problem.lookups <= calling.MOST_PLAIN_ADDITIONS else None


def run(problem: Problem, ids: jax.Array, values: jax.Array) -> HotSums:
    slots = ids.size // _SAMPLE_WINDOW // (_HOT_SAMPLES - 1)
    elements = math.prod(problem.values_shape) // ids.size
    result = jax.ShapeDtypeStruct((ids.size + slots * (1 + elements),), np.int32)
    words = calling.call(calling.HOT_SUMS, pair.fields(_in_float32(problem)), (ids, values), result)
    is_hot, places, sums = jnp.split(words, [ids.size, ids.size + slots])
    return HotSums(is_hot.reshape(ids.shape) != 0, places, sums.view(np.float32).reshape(slots, elements))


def _in_float32(problem: Problem) -> Problem:
    return replace(problem, table_dtype=np.dtype(np.float32), onto_zeros=True)
