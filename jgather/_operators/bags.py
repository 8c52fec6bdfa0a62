"""The operator `gather_reduce`."""

from functools import partial
from typing import Any, get_args

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jgather._base import arguments, dtypes, sharding
from jgather._base.canonical import Backend, Plan, Shape
from jgather._base.sharding import ArrayType, OutSharding
from jgather._base.table import Table, contents
from jgather._operators import grouping, lookup, shape_rules
from jgather._operators.bag_reductions import Reduce, reduce_bags
from jgather._operators.eager import compiled_when_eager
from jgather._operators.indices.parsing import IndexLike, as_indices
from jgather._operators.indices.policy import Mode, Policy
from jgather._operators.means import digits_dtype
from jgather._primitives.edges import EdgeCall, Edges

_NAME = "gather_reduce"


@compiled_when_eager("data", "indices", "offsets", "segment_ids", "weights")
def gather_reduce(
    data: ArrayLike | Table,
    indices: IndexLike,
    *,
    offsets: IndexLike | None = None,
    segment_ids: IndexLike | None = None,
    num_segments: int | None = None,
    weights: ArrayLike | None = None,
    reduce: Reduce = "sum",
    dtype: DTypeLike | None = None,
    mode: Mode = None,
    padding_index: int | None = None,
    wrap_negative: bool = True,
    deterministic: bool = False,
    backend: Backend = "auto",
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Reduces rows of `data` by bag: for a sum, `out[b] = sum(weights[i] * data[indices[i]] for i in bag b)`.

    The last axis of `indices` is the bag, and the result's shape is `indices.shape[:-1] + data.shape[1:]`.
    With `offsets` or `segment_ids`, `indices` has one axis and the result has one row for each bag. It avoids
    storing the looked-up rows, in the gradients too.

    >>> table = jnp.array([[0.0, 0.5], [1.0, 1.5], [2.0, 2.5]])
    >>> jgather.gather_reduce(table, [[1, 2], [2, -1]], padding_index=-1, reduce="mean").tolist()
    [[1.5, 2.0], [2.0, 2.5]]
    >>> senders, receivers = [0, 1, 2], [2, 0, 2]
    >>> jgather.gather_reduce(table, senders, segment_ids=receivers, num_segments=3).tolist()
    [[1.0, 1.5], [0.0, 0.0], [2.0, 3.0]]

    This is `torch.nn.functional.embedding_bag`, and `jax.ops.segment_sum` of `data[indices]`. Unlike in
    PyTorch, weights work with every reduction, and ties for an extreme share its gradient.

    Args:
        data: An array with at least one axis, or a `quantized.Table`. Half precision is reduced in float32
            and rounded once.
        indices: Integers of any width: an array or nested lists.
        offsets: Where each bag starts in `indices`; the last runs to the end. Known offsets must begin at
            0, never fall and not pass the end. Traced ones cannot be checked: each is clamped between the
            one before it and the end, and lookups before the first belong to no bag.
        segment_ids: Each lookup's bag, in any order. One outside `range(num_segments)` drops the lookup.
        num_segments: The number of bags, known at trace time. It goes with `segment_ids`.
        weights: Factors that apply before any reduction. They have the shape of `indices`, and then any
            number of a row's leading axes, which may have length 1: for data `[rows, heads, width]`, one for
            each lookup, head or channel.
        reduce: `"sum"`, `"mean"`, `"weighted_mean"`, `"max"` or `"min"`. An empty bag gives 0. A mean divides
            by the number of lookups that the bag keeps. A weighted mean divides by the sum of their weights,
            and is 0 where that is 0. With an integer result, both floor.
        dtype: The result's; by default the data's. The sum is at least that wide. It lets an integer table
            take float weights, or a float32 table give bfloat16, without a cast of the table.
        mode: As in `gather`. Under `None`, a traced bad index makes its bag NaN. That lookup has no
            gradient, and in an extreme nor has the rest of its bag. Under `"fill"` it is left out of its bag.
        padding_index: An index with this value, before any wrapping, is left out of its bag.
        wrap_negative: Whether -1 is the last row. If not, it is out of range.
        deterministic: Whether results and gradients must have the same bits on every run. On a CPU they
            always have.
        backend: As in `gather`. Only CPUs have kernels for this operator.
        out_sharding: The result's sharding on a mesh. By default it is split like `indices` or `offsets`.

    Raises:
        IndexError: A known index is out of range, and `mode` is `None` or `"raise"`.
        ValueError: A shape, an option or the known offsets break a rule above.
        TypeError: The indices are not integers, or the result's dtype cannot take the weights or `reduce`.
    """
    policy = Policy.parse(_NAME, mode, padding_index, wrap_negative)
    data = _checked_data(data)
    indices = as_indices(_NAME, indices, data=data)
    shape_rules.along_axis(_NAME, data.shape, indices.shape, 0, 0)
    dtype = arguments.result_dtype(_NAME, dtype, data.dtype)
    _check_reduction(dtype, arguments.one_of(_NAME, "reduce", reduce, get_args(Reduce)))
    target, bags_shape = grouping.parse(_NAME, indices.shape, offsets, segment_ids, num_segments)
    weights = None if weights is None else _checked_weights(weights, data, dtype, reduce, indices.shape)
    source, plan = lookup.resolve_rows(data, indices, policy, deterministic, backend)
    poisons = policy.reports_bad_indices and not plan.in_bounds
    result = _reduce(
        data, weights, Edges(indices.shape, source, target), bags_shape, dtype, reduce, poisons, plan
    )
    chex.assert_shape(result, (*bags_shape, *data.shape[1:]))
    return sharding.place(result, out_sharding, _NAME)


def _checked_data(data: Any) -> Any:
    if isinstance(data, Table) and data.ndim < 2:
        raise ValueError(
            f"{_NAME}: a quantized.Table must have rows, but this one has shape {data.shape}. Use gather and "
            "reduce its result."
        )
    return arguments.array_or_table(_NAME, "data", data)


def _check_reduction(dtype: np.dtype, reduce: Reduce) -> None:
    if dtype.kind == "c" and reduce in ("max", "min"):
        raise TypeError(f"{_NAME}: {dtype} data has no reduce={reduce!r}. Cast it to a real number first.")
    if dtype.kind == "b" and reduce.endswith("mean"):
        raise TypeError(f"{_NAME}: {dtype} data has no reduce={reduce!r}. Pass dtype=jnp.float32.")


def _checked_weights(
    weights: Any, data: jax.Array, dtype: np.dtype, reduce: Reduce, shape: Shape
) -> jax.Array:
    """Weights no wider than the arithmetic. Half-precision data does not round them."""
    wide = dtypes.accumulator(data.dtype, dtype)
    given = arguments.exact_array(_NAME, "weights", weights)
    if reduce.endswith("mean") and jnp.issubdtype(wide, jnp.integer):
        wide = _holding_all(given) if jnp.issubdtype(given.dtype, jnp.integer) else digits_dtype(wide)
    if given.size and jnp.issubdtype(given.dtype, jnp.floating) and not jnp.issubdtype(wide, jnp.inexact):
        raise TypeError(
            f"{_NAME}: casting weights from {given.dtype} to the data's {dtype} would lose part of each "
            "value. Pass dtype=jnp.float32, which converts only the rows that are read."
        )
    is_narrow_float = jnp.issubdtype(given.dtype, jnp.floating) and given.dtype.itemsize < wide.itemsize
    model: Any = jax.ShapeDtypeStruct((), given.dtype if is_narrow_float else wide)
    weights = arguments.like_data(_NAME, "weights", weights, model, may_truncate=False)
    heads, row = weights.shape[len(shape) :], data.shape[1:]
    fits_row = len(heads) <= len(row) and all(n in (1, whole) for n, whole in zip(heads, row, strict=False))
    if weights.shape[: len(shape)] != shape or not fits_row:
        raise ValueError(
            f"{_NAME}: weights of shape {weights.shape} must have the shape of indices, {shape}, and then "
            f"may have leading axes of a row, {row}, or 1 in place of any. jnp.broadcast_to can repeat them."
        )
    return weights


def _holding_all(weights: Any) -> np.dtype:
    """A dtype for the integer weights of a mean. In a sum they may wrap, since the result does."""
    own = digits_dtype(jax.dtypes.canonicalize_dtype(weights.dtype))
    if own.itemsize >= weights.dtype.itemsize:
        return own
    own = np.dtype(np.int32 if weights.min(initial=0) < 0 else np.uint32)
    if (misfits := weights[weights.astype(own) != weights]).size:
        raise ValueError(
            f"{_NAME}: weights holds {misfits[0]}, but the weights of a mean of integers must all fit int32, "
            'or all fit uint32. For more, call jax.config.update("jax_enable_x64", True).'
        )
    return own


@partial(jax.jit, static_argnums=(3, 4, 5, 6, 7), inline=True)
def _reduce(
    data: jax.Array | Table,
    weights: jax.Array | None,
    edges: Edges,
    bags_shape: Shape,
    dtype: np.dtype,
    reduce: Reduce,
    poisons: bool,
    plan: Plan,
) -> jax.Array:
    source, packing = contents(data) if isinstance(data, Table) else (data, None)
    target, row_spec = edges.target, sharding.spec_of(source)[1:]
    row_spec = (*row_spec[:-1], ()) if packing else row_spec
    bags_spec = sharding.spec_of(edges.source.ids)[:-1]
    if target.has_index:
        bags_spec = ((),) if target.offsets is None else sharding.spec_of(target.offsets)
    spec = (*bags_spec, *(sharding.without(names, sharding.mesh_axes(bags_spec)) for names in row_spec))
    result = ArrayType((*bags_shape, *data.shape[1:]), dtype, spec)
    sums = EdgeCall("sum", result, plan, edges, source, weights, poison=poisons, packing=packing)
    return reduce_bags(sums, reduce)
