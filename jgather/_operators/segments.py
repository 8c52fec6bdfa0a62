"""Reductions over the rows that share a segment id. They stand in for `jax.ops.segment_*`."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode
from jax.typing import ArrayLike

from jgather._base import arguments, dtypes, sharding
from jgather._base.canonical import Backend, Plan, Shape
from jgather._base.sharding import OutSharding
from jgather._operators import lookup, segmented, shape_rules
from jgather._operators.eager import compiled_when_eager
from jgather._operators.indices.parsing import IndexLike, Indices, as_indices, as_single_tuples
from jgather._operators.indices.policy import Mode, Policy
from jgather._operators.indices.resolving import resolve
from jgather._operators.segmented import Segments

SegmentMode = Mode | Literal["one_hot"] | GatherScatterMode

# In `jax.ops`, every mode but "clip" drops a bad id. The last two are jgather's own.
_MODES: dict[str | None, Mode] = {
    **dict.fromkeys((None, "fill", "drop", "promise_in_bounds", "one_hot"), "fill"),
    "clip": "clip",
    "wrap": "wrap",
    "raise": "raise",
}


def segment_sum(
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
    """Sums the rows that share an id: `out[segment_ids[i]] += data[i]`. An empty segment is 0.

    The result has the shape `(num_segments, *data.shape[1:])` and the dtype of `data`.

    >>> jgather.segment_sum(jnp.array([1.0, 2.0, 4.0, 8.0]), [2, 0, 2, -1], 3).tolist()
    [2.0, 0.0, 5.0]

    This is `jax.ops.segment_sum`, except that half precision is summed in float32 and rounded once.

    Args:
        data: A row for each id. As in JAX, it broadcasts to `(*segment_ids.shape, *data.shape[1:])`.
        segment_ids: Integers of any width, in any order. A negative one never counts from the end.
        num_segments: The result's length, known at trace time. By default it is one more than the largest
            id, and then the ids must not be traced.
        indices_are_sorted: Accepted for JAX's sake. The result does not depend on it.
        unique_indices: Likewise.
        bucket_size: Sums each stretch of this many rows apart, which makes a long float sum more exact on
            XLA; the CPU kernels need no such help. A stretch has at least 8 rows for each segment, so the
            memory stays in proportion to the data.
        mode: What an id outside `[0, num_segments)` does. `"clip"` clamps it, and JAX's other modes, as
            strings or as `jax.lax.GatherScatterMode`, drop its row. `"wrap"` and `"raise"` are as in
            `gather`.
        out_sharding: The result's sharding on a mesh. By default every device holds every segment, and the
            other axes are split like those of `data`.
        deterministic: Whether results and gradients must have the same bits on every run.
        backend: As in `gather`.

    Raises:
        ValueError: A shape or option breaks a rule above.
        TypeError: The ids are not integers, or the dtype has no such reduction.
    """
    options = (indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic, backend)
    return _segment("sum", data, segment_ids, num_segments, *options)


def segment_mean(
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
    """The mean of the rows that share an id. An empty segment is 0, and an integer mean floors.

    >>> jgather.segment_mean(jnp.array([1.0, 2.0, 4.0]), [2, 0, 2], 3).tolist()
    [2.0, 0.0, 2.5]

    This is `tf.math.unsorted_segment_mean`. The options and errors are those of `segment_sum`.
    """
    options = (indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic, backend)
    return _segment("mean", data, segment_ids, num_segments, *options)


def segment_max(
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
    """The maximum of the rows that share an id. An empty segment is -inf, or the dtype's lowest value.

    >>> jgather.segment_max(jnp.array([1.0, 2.0, 4.0]), [2, 0, 2], 3).tolist()
    [2.0, -inf, 4.0]

    This is `jax.ops.segment_max`. Ties share the gradient, and a NaN wins. The options and errors are those
    of `segment_sum`.
    """
    options = (indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic, backend)
    return _segment("max", data, segment_ids, num_segments, *options)


def segment_min(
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
    """The minimum of the rows that share an id. An empty segment is inf, or the dtype's highest value.

    >>> jgather.segment_min(jnp.array([1.0, 2.0, 4.0]), [2, 0, 2], 3).tolist()
    [2.0, inf, 1.0]

    This is `jax.ops.segment_min`. Ties share the gradient, and a NaN wins. The options and errors are those
    of `segment_sum`.
    """
    options = (indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic, backend)
    return _segment("min", data, segment_ids, num_segments, *options)


def segment_prod(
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
    """The product of the rows that share an id. An empty segment is 1.

    >>> jgather.segment_prod(jnp.array([3.0, 2.0, 4.0]), [2, 0, 2], 3).tolist()
    [2.0, 1.0, 12.0]

    This is `jax.ops.segment_prod`, with derivatives for repeated ids and for zeros too. The options and
    errors are those of `segment_sum`.
    """
    options = (indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic, backend)
    return _segment("prod", data, segment_ids, num_segments, *options)


def segment_logsumexp(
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
    """`log(segment_sum(exp(data)))`, without overflow. An empty segment is -inf.

    >>> jgather.segment_logsumexp(jnp.array([1000.0, 2.0, -jnp.inf]), [2, 0, 2], 3).tolist()
    [2.0, -inf, 1000.0]

    Its derivative is `segment_softmax`, so no infinity makes a gradient NaN. Integers give floats. The
    options and errors are those of `segment_sum`.
    """
    options = (indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic, backend)
    return _segment("logsumexp", data, segment_ids, num_segments, *options)


def segment_softmax(
    scores: ArrayLike,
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
    """A softmax over the rows that share an id, for each column apart. The result has the shape of `scores`.

    >>> jgather.segment_softmax(jnp.array([7.0, 2.0, 7.0, 1.0]), [2, 0, 2, -1], 3).tolist()
    [0.5, 1.0, 0.5, 0.0]

    A dropped row gets 0, and so does a score of -inf, even if its whole segment is -inf. Whatever gets 0
    has no gradient and passes none on. Scores of +inf share their segment equally, a NaN makes its segment
    NaN, and integers give floats. `segment_ids` has the shape `scores.shape[:1]`, and the result is split
    over a mesh like `scores`. The other options and the errors are those of `segment_sum`.
    """
    options = (indices_are_sorted, unique_indices, bucket_size, mode, out_sharding, deterministic, backend)
    return _segment("softmax", scores, segment_ids, num_segments, *options)


@compiled_when_eager("data", "segment_ids")
def _segment(kind: str, data: Any, segment_ids: Any, *options: Any) -> jax.Array:
    return by_segment(kind, segmented.compute, (kind,), data, segment_ids, *options)


def by_segment(
    kind: str,
    compute: Callable[..., jax.Array],
    settings: tuple[Any, ...],
    data: Any,
    segment_ids: Any,
    num_segments: Any,
    indices_are_sorted: Any,
    unique_indices: Any,
    bucket_size: Any,
    mode: Any,
    out_sharding: OutSharding,
    deterministic: bool,
    backend: Backend,
) -> jax.Array:
    """Checks a segment function's arguments, and returns `compute(*settings, values, segments)`."""
    operator, name = f"segment_{kind}", "scores" if kind == "softmax" else "data"
    data = arguments.array(operator, name, data)
    indices = as_indices(operator, segment_ids, "segment_ids", **{name: data})
    _check_dtype(operator, kind, name, data.dtype)
    _check_shapes(operator, kind, name, data.shape, indices.shape)
    arguments.static_bool(operator, "indices_are_sorted", indices_are_sorted)
    arguments.static_bool(operator, "unique_indices", unique_indices)
    if (
        bucket_size is not None
        and (bucket_size := arguments.static_int(operator, "bucket_size", bucket_size)) < 1
    ):
        raise ValueError(f"{operator}: bucket_size must be 1 or more, or None; got {bucket_size}.")
    count = _count(operator, num_segments, indices)
    policy = Policy(operator, _mode(operator, mode), wrap_negative=False)
    ids, plan = resolve(policy, as_single_tuples(indices), (count,), 0, deterministic, backend)
    return sharding.place(
        _compute(data, ids, compute, settings, count, plan, bucket_size), out_sharding, operator
    )


def _check_dtype(operator: str, kind: str, name: str, dtype: Any) -> None:
    if dtype == jnp.bool_ and kind not in ("max", "min", "argmax", "argmin"):
        raise TypeError(f"{operator}: {name} must be numbers, got bool; to count, use .astype(int).")
    is_ordered = not jnp.issubdtype(dtype, jnp.complexfloating)
    if dtypes.is_key(dtype) or not (is_ordered or kind in ("sum", "mean", "prod")):
        raise TypeError(f"{operator}: {name} of dtype {dtype} has no {kind}.")


def _check_shapes(operator: str, kind: str, name: str, data: Shape, ids: Shape) -> None:
    if kind in ("softmax", "argmax", "argmin"):
        fits = len(ids) == 1 and ids == data[:1]
    else:
        fits = not data or (bool(ids) and data[0] in (1, ids[-1]))
    if not fits:
        advice = " To give each element its own id, flatten both." if len(ids) > 1 else ""
        raise ValueError(
            f"{operator}: segment_ids must hold one id for each row of {name}. Got {name} of shape {data} "
            f"and segment_ids of shape {ids}.{advice}"
        )


def _count(operator: str, num_segments: Any, indices: Indices) -> Any:
    if num_segments is not None:
        return shape_rules.length(operator, "num_segments", num_segments)
    if isinstance(indices, jax.core.Tracer):
        raise TypeError(
            f"{operator}: segment_ids are traced, so the result's length cannot be read from them. "
            "Pass num_segments, as a Python int."
        )
    return max(int(np.asarray(indices).max()) + 1, 0) if indices.size else 0


def _mode(operator: str, mode: Any) -> Mode:
    if isinstance(mode, GatherScatterMode):
        mode = "clip" if mode == GatherScatterMode.CLIP else "drop"
    return _MODES[arguments.one_of(operator, "mode", mode, tuple(_MODES))]


# Not inlined, so that an eager `vjp` too runs it compiled, as `on_one_mesh` needs.
@partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _compute(
    data: jax.Array,
    ids: jax.Array,
    compute: Callable[..., jax.Array],
    settings: tuple[Any, ...],
    count: Any,
    plan: Plan,
    bucket_size: int | None,
) -> jax.Array:
    with sharding.on_one_mesh(data, ids) as (data, ids):
        lookups, row = ids.shape[:-1], data.shape[1:]
        ids = jnp.expand_dims(ids, range(len(lookups), len(lookups) + len(row)))
        segments = Segments(ids, (count, *row), plan, bucket_size)
        return compute(*settings, lookup.spread(data, (*lookups, *row)), segments)
