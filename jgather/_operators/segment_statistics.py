"""Statistics that take a second pass over a segment's rows: where its extreme lies, and its spread."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jgather._base import arguments
from jgather._base.canonical import Backend
from jgather._base.sharding import OutSharding
from jgather._operators import segment_passes
from jgather._operators.eager import compiled_when_eager
from jgather._operators.indices.parsing import IndexLike
from jgather._operators.segments import SegmentMode, by_segment


def segment_argmax(
    data: ArrayLike,
    segment_ids: IndexLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: SegmentMode = None,
    out_sharding: OutSharding = None,
    *,
    deterministic: bool = False,
    backend: Backend = "auto",
) -> jax.Array:
    """For each segment and column, the position in `data` of its maximum. An empty segment is `len(data)`.

    The result is int32, with the shape `(num_segments, *data.shape[1:])`. Of rows that tie the first wins,
    and a NaN wins over any number.

    >>> jgather.segment_argmax(jnp.array([4.0, 2.0, 4.0, 1.0]), [2, 0, 2, 0], 3).tolist()
    [1, 4, 0]

    This is the second result of torch_scatter's `scatter_max`. An empty segment is not -1, which a lookup
    would take for the last row; `gather` with `mode="fill"` reads its fill value there. `segment_ids` has the
    shape `data.shape[:1]`. The other options and the errors are those of `segment_sum`.
    """
    options = (indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic, backend)
    return _locate("argmax", data, segment_ids, num_segments, *options)


def segment_argmin(
    data: ArrayLike,
    segment_ids: IndexLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: SegmentMode = None,
    out_sharding: OutSharding = None,
    *,
    deterministic: bool = False,
    backend: Backend = "auto",
) -> jax.Array:
    """For each segment and column, the position in `data` of its minimum. An empty segment is `len(data)`.

    >>> jgather.segment_argmin(jnp.array([4.0, 2.0, 4.0, 1.0]), [2, 0, 2, 0], 3).tolist()
    [3, 4, 0]

    All else is as in `segment_argmax`: of rows that tie the first wins, and a NaN wins over any number.
    """
    options = (indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic, backend)
    return _locate("argmin", data, segment_ids, num_segments, *options)


def segment_var(
    data: ArrayLike,
    segment_ids: IndexLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: SegmentMode = None,
    out_sharding: OutSharding = None,
    *,
    ddof: int = 0,
    deterministic: bool = False,
    backend: Backend = "auto",
) -> jax.Array:
    """The variance of the rows that share an id: their squared distances from the mean, over `count - ddof`.

    >>> jgather.segment_var(jnp.array([10001.0, 5.0, 10003.0]), [2, 0, 2], 3).tolist()
    [0.0, 0.0, 1.0]

    This is `jnp.var` for each segment, and stays accurate when the mean is large beside the spread. A segment
    with no more than `ddof` rows is 0. Integers give floats, and half precision is computed in float32.
    `ddof` is an integer of 0 or more, known at trace time. The other options and the errors are those of
    `segment_sum`.
    """
    options = (indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic, backend)
    return _spread("var", data, segment_ids, ddof, num_segments, *options)


def segment_std(
    data: ArrayLike,
    segment_ids: IndexLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: SegmentMode = None,
    out_sharding: OutSharding = None,
    *,
    ddof: int = 0,
    deterministic: bool = False,
    backend: Backend = "auto",
) -> jax.Array:
    """The standard deviation of the rows that share an id: the square root of `segment_var`.

    >>> jgather.segment_std(jnp.array([1.0, 5.0, 7.0]), [2, 0, 2], 3).tolist()
    [0.0, 0.0, 3.0]

    Where the variance is 0, as in a segment of one row, the gradient is 0 and not NaN. The options and errors
    are those of `segment_var`.
    """
    options = (indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic, backend)
    return _spread("std", data, segment_ids, ddof, num_segments, *options)


@compiled_when_eager("data", "segment_ids")
def _locate(kind: str, data: Any, segment_ids: Any, *options: Any) -> jax.Array:
    return by_segment(kind, segment_passes.first_winners, (kind,), data, segment_ids, *options)


@compiled_when_eager("data", "segment_ids")
def _spread(kind: str, data: Any, segment_ids: Any, ddof: Any, *options: Any) -> jax.Array:
    if (ddof := arguments.static_int(f"segment_{kind}", "ddof", ddof)) < 0:
        raise ValueError(f"segment_{kind}: ddof must be 0 or more, got {ddof}.")
    return by_segment(kind, segment_passes.spread, (ddof, kind == "std"), data, segment_ids, *options)
