"""NumPy's `take` and `take_along_axis`."""

from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from jgather._base import arguments
from jgather._base.concrete import rearranged
from jgather._operators import gathers
from jgather._operators.eager import compiled_when_eager
from jgather._operators.indices.parsing import IndexLike, as_indices
from jgather._operators.indices.policy import Mode
from jgather.dialects._broadcasting import take_broadcasting
from jgather.dialects._common import axis_from_start, errors_from, refuse_out

__all__ = ["take", "take_along_axis"]

_MODES: dict[str | None, Mode] = {"raise": None, "wrap": "wrap", "clip": "clip", None: None}


@compiled_when_eager("a", "indices")
def take(
    a: ArrayLike,
    indices: IndexLike,
    axis: int | None = None,
    out: None = None,
    mode: Literal["raise", "wrap", "clip"] = "raise",
) -> jax.Array:
    """`np.take`: slices along `axis`, or elements of the flattened data if `axis` is `None`.

    `"wrap"` is a true modulo, and `"clip"` sends every negative index to 0. `"raise"` raises on known
    indices and gives NaN at traced ones. Bool indices are 0 and 1, not a mask.

    >>> jgather.dialects.numpy.take([[1, 2], [3, 4]], [-1, 9], mode="clip").tolist()
    [1, 4]
    """
    operator = "numpy.take"
    refuse_out(operator, out)
    policy = _MODES[arguments.one_of(operator, "mode", mode, list(_MODES))]
    data, indices = arguments.array(operator, "a", a), as_indices(operator, _bools_as_ints(indices))
    if axis is None or data.ndim == 0:
        data = data.ravel()
    axis = axis_from_start(operator, "axis", 0 if axis is None else axis, data.shape)
    if policy is not None and 0 in (*data.shape[:axis], *data.shape[axis + 1 :]):
        policy = "fill"  # The result is empty, so an empty axis is no obstacle.
    with errors_from(operator):
        return gathers.gather(data, indices, axis, mode=policy, wrap_negative=mode != "clip")


@compiled_when_eager("arr", "indices")
def take_along_axis(arr: ArrayLike, indices: IndexLike, axis: int | None = -1) -> jax.Array:
    """`np.take_along_axis`: one element for each index, where the other axes broadcast both ways.

    With `axis=None` the data is flattened and the indices must be 1-D. Unlike `jgather.gather_elements`, an
    axis of length 1 in `indices` is repeated over the data's:

    >>> jgather.dialects.numpy.take_along_axis([[1, 2], [3, 4]], [[1]]).tolist()
    [[2], [4]]
    """
    operator = "numpy.take_along_axis"
    data, indices = arguments.array(operator, "arr", arr), as_indices(operator, indices)
    if axis is None:
        if indices.ndim != 1:
            raise ValueError(
                f"{operator}: with axis=None the indices must be 1-D, got shape {indices.shape}; "
                "use indices.ravel(), or name an axis."
            )
        data, axis = data.ravel(), 0
    return take_broadcasting(operator, data, indices, axis_from_start(operator, "axis", axis, data.shape))


def _bools_as_ints(indices: Any) -> Any:
    def convert(x: Any) -> Any:
        if isinstance(x, bool):
            return int(x)
        return rearranged(x, lambda x: x.astype(np.int32)) if getattr(x, "dtype", None) == np.bool_ else x

    return jax.tree.map(convert, indices)
