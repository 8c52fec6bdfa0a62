"""Checks the arguments that say which lookups form a bag."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jgather._base import concrete
from jgather._base.canonical import Shape, is_static
from jgather._base.edges import End
from jgather._operators.indices.parsing import Indices, as_indices
from jgather._operators.indices.policy import Policy
from jgather._operators.indices.resolving import resolve_single
from jgather._operators.shape_rules import length


def parse(
    operator: str, indices_shape: Shape, offsets: Any, segment_ids: Any, num_segments: Any
) -> tuple[End, Shape]:
    """The end at which lookups meet their bags, and the shape that the bags form."""
    if offsets is not None and segment_ids is not None:
        raise ValueError(
            f"{operator}: offsets and segment_ids each define the bags, so pass only one of them."
        )
    if (segment_ids is None) != (num_segments is None):
        raise ValueError(
            f"{operator}: segment_ids and num_segments go together, since the number of bags must be known "
            "at trace time. Pass both, as in segment_ids=[0, 0, 1], num_segments=2, or neither."
        )
    if offsets is None and segment_ids is None:
        if not indices_shape:
            raise ValueError(
                f"{operator}: the last axis of indices is the bag, but indices is a scalar. Write it as [i]."
            )
        return End(tuple(range(len(indices_shape) - 1))), indices_shape[:-1]

    name = "segment_ids" if offsets is None else "offsets"
    given = as_indices(operator, segment_ids if offsets is None else offsets, name)
    shapes = f"Got indices of shape {indices_shape} and {name} of shape {given.shape}."
    if len(indices_shape) != 1 or given.ndim != 1:
        raise ValueError(
            f"{operator}: indices and {name} must both have one axis; flatten them, or use jax.vmap. {shapes}"
        )
    if offsets is not None:
        concrete.check(given, partial(_check_offsets, operator, indices_shape[0]))
        return End(offsets=_narrow(operator, given, indices_shape[0])), given.shape
    if given.shape != indices_shape:
        raise ValueError(f"{operator}: segment_ids must name one bag for each index. {shapes}")
    bags = length(operator, "num_segments", num_segments)
    return End(ids=_narrow(operator, given, bags)), (bags,)


def _narrow(operator: str, given: Indices, size: Any) -> jax.Array:
    """Integers of any width as ids into an axis of `size`. What is out of range stays so."""
    return resolve_single(Policy(operator, "fill"), given, size, False, "auto")[0]


def _check_offsets(operator: str, lookups: Any, offsets: Indices) -> None:
    if offsets.size == 0:
        return
    if isinstance(offsets, jax.Array) and not (offsets.is_fully_addressable or offsets.is_fully_replicated):
        return
    starts = offsets if type(offsets) is np.ndarray else np.asarray(jax.device_get(offsets))
    falls = starts[1:] < starts[:-1]
    if starts[0] != 0:
        fault = f"the first is {starts[0]}"
    elif falls.any():
        at = int(falls.argmax()) + 1
        fault = f"offsets[{at}] is {starts[at]}, after {starts[at - 1]}"
    elif is_static((lookups,)) and int(starts[-1]) > lookups:
        fault = f"the last is {starts[-1]}"
    else:
        return
    raise ValueError(
        f"{operator}: offsets holds the bags' starts, so it must begin at 0, never fall, and not pass the "
        f"number of indices, {lookups}; but {fault}. For bags in any order, pass segment_ids."
    )
