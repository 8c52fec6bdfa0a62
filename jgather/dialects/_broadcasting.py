"""The element gather of NumPy and PyTorch, in which data and indices broadcast against each other."""

import jax
import numpy as np

from jgather._base.concrete import rearranged
from jgather._operators.gathers import gather, gather_elements
from jgather._operators.indices.parsing import Indices
from jgather.dialects._common import errors_from


def take_broadcasting(operator: str, data: jax.Array, indices: Indices, axis: int) -> jax.Array:
    """Expands neither side: a broadcast table would cost a copy for each lookup in the gradient."""
    received = f"Got data of shape {data.shape} and indices of shape {indices.shape}."
    if data.ndim != indices.ndim:
        raise ValueError(
            f"{operator}: indices must have the same rank as data; add axes of length 1 with "
            f"indices[..., None]. {received}"
        )
    batch, window, lookup = [], [], []
    for other, (available, spanned) in enumerate(zip(data.shape, indices.shape, strict=True)):
        if other != axis and available == spanned:
            batch.append(other)
        elif other == axis or available == 1:
            lookup.append(other)
        elif spanned == 1:
            window.append(other)
        else:
            raise ValueError(
                f"{operator}: on every axis but {axis}, the lengths of data and indices must be equal or one "
                f"of them 1; axis {other} has {available} and {spanned}. {received}"
            )
    with errors_from(operator):
        if lookup == [axis] and not window:
            return gather_elements(data, indices, axis)
        before, after = [a for a in window if a < axis], [a for a in window if a > axis]
        table = _only_axes(data, [*batch, *before, axis, *after])
        ids = rearranged(indices, lambda x: _only_axes(x, [*batch, *lookup]))
        result = gather(table, ids, len(batch) + len(before), batch_dims=len(batch))
    return result.transpose(np.argsort([*batch, *before, *lookup, *after]).tolist())


def _only_axes(x: Indices, axes: list[int]) -> Indices:
    """`x` with `axes` in that order, and without the others, which have length 1."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    return x.transpose([*axes, *others]).squeeze(tuple(range(len(axes), x.ndim)))
