"""The CPU kernel that keeps XLA's scatter exact, by summing the values of hot rows itself.

XLA would add their values one by one. In float32 a row is hot if thousands of lookups name it, and in half
precision if two do.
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
from jgather._base.dtypes import is_half

_SAMPLE_WINDOW, _HOT_SAMPLES = 128, 20  # As in kernels/cpu/scatter/hot_sums.cc.


class HotSums(NamedTuple):
    """The same sum, with one term for each hot row. Its other lookups have the id -1."""

    ids: jax.Array
    values: jax.Array
    # In half precision those terms are among the values. Otherwise these are each slot's place in
    # `[batch, rows]`, or with `per_column` in `[batch, rows, width]`, which is -1 if the slot is spare; and
    # their sums, `[slots, elements]`.
    places_and_sums: tuple[jax.Array, jax.Array] | None = None


def refusal(problem: Problem) -> str | None:
    """Why no kernel can run `problem` on this machine, if none can."""
    rounds_once = problem.onto_zeros and problem.values_dtype == problem.table_dtype
    if problem.table_dtype != np.float32 and not (is_half(problem.table_dtype) and rounds_once):
        return "the sums are in float32, and must not be rounded twice"
    return pair.refusal(problem)


def why_prefer_xla(problem: Problem, site: Site) -> str | None:
    """Why `backend="auto"` should leave a runnable `problem` to XLA, if it should."""
    if is_half(problem.table_dtype):
        return pair.why_spare_a_call(problem)
    return "so few lookups cannot drift" if problem.lookups <= calling.MOST_PLAIN_ADDITIONS else None


def run(problem: Problem, ids: jax.Array, values: jax.Array) -> HotSums:
    """For ids that count from the start."""
    fields = pair.fields(replace(problem, wrap_negative=False, onto_zeros=True))
    operands = ids, values
    if is_half(problem.table_dtype):
        fields["start"] = calling.STARTS.index("in place")
        ids, values = calling.call_for_all(calling.HOT_SUMS, fields, operands, operands, (0, 1))
        return HotSums(ids, values)
    elements = math.prod(problem.values_shape) // ids.size
    slots = ids.size // _SAMPLE_WINDOW // (_HOT_SAMPLES - 1)
    results = ids, jax.ShapeDtypeStruct((slots * (1 + elements),), np.int32)
    ids, words = calling.call_for_all(calling.HOT_SUMS, fields, operands, results, (0,))
    places, sums = jnp.split(words, [slots])
    return HotSums(ids, values, (places, sums.view(np.float32).reshape(slots, elements)))
