"""ND4J's `gather` and `gather_nd`, as its source defines them. A negative index is out of range."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jgather._base import arguments
from jgather._base.canonical import Shape, is_static
from jgather._operators import gathers, shape_rules
from jgather._operators.indices.parsing import IndexLike, Indices, as_indices
from jgather._operators.indices.policy import Policy
from jgather.dialects._common import axis_from_input, axis_from_start, errors_from, reshaped, static_ints

__all__ = ["gather", "gather_nd"]


def gather(
    data: ArrayLike,
    indices: IndexLike | None = None,
    axis_input: IndexLike | None = None,
    *,
    int_args: Sequence[int] = (),
    check_indices: bool = False,
) -> jax.Array:
    """Slices along one axis: the first element of `axis_input` if given, else `int_args[0]`, else 0.

    Without `indices`, they are `int_args[1:]`: one drops the axis, and several keep it. Known bad indices
    always raise, since ND4J leaves them undefined; `check_indices` makes the error ND4J's count of them.

    >>> jgather.dialects.nd4j.gather([[1, 2], [3, 4]], int_args=(1, 0)).tolist()
    [1, 3]
    """
    operator = "nd4j.gather"
    data, integers = arguments.array(operator, "data", data), static_ints(operator, "int_args", int_args)
    axis = axis_from_input(operator, axis_input, default=integers[0] if integers else 0)
    axis = axis_from_start(operator, "axis", axis, data.shape)
    if indices is None:
        if len(integers) < 2:
            raise ValueError(
                f"{operator}: pass indices, or int_args=(axis, index, ...); got int_args={tuple(integers)}."
            )
        indices = integers[1] if len(integers) == 2 else integers[1:]
    indices = as_indices(operator, indices)
    _check(operator, check_indices, reshaped(indices, (*indices.shape, 1)), data.shape[axis : axis + 1])
    with errors_from(operator):
        return gathers.gather(data, indices, axis, wrap_negative=False)


def gather_nd(data: ArrayLike, indices: IndexLike, *, check_indices: bool = False) -> jax.Array:
    """Slices by index tuples, with no batch axes. `check_indices` counts bad components, not bad tuples.

    >>> jgather.dialects.nd4j.gather_nd([[1, 2], [3, 4]], [[1, 0], [0, 1]]).tolist()
    [3, 2]
    """
    operator = "nd4j.gather_nd"
    data, indices = arguments.array(operator, "data", data), as_indices(operator, indices)
    form = shape_rules.tuples(operator, data.shape, indices.shape, 0)
    _check(operator, check_indices, indices, data.shape[: form.depth])
    with errors_from(operator):
        return gathers.gather_nd(data, indices, wrap_negative=False)


def _check(operator: str, check_indices: Any, tuples: Indices, sizes: Shape) -> None:
    is_known = not isinstance(tuples, jax.core.Tracer) and is_static(sizes)
    if not (arguments.static_bool(operator, "check_indices", check_indices) and is_known):
        return
    known = np.asarray(tuples)
    bad = Policy(operator, wrap_negative=False).bad_components(known, sizes)
    if bad.any():
        *position, component = map(int, np.argwhere(bad)[0])
        raise IndexError(
            f"{operator}: {bad.sum()} of {bad.size} entries of indices are out of range. The first is "
            f"{known[bad][0]} at position {tuple(position)}, for an axis of size {sizes[component]}; "
            "negative indices do not wrap."
        )
