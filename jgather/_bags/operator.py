"""The operator `gather_reduce`."""

from functools import partial
from typing import Any, Literal, get_args

import chex
import jax
import numpy as np
from jax.typing import ArrayLike

from jgather._bags import grouping
from jgather._bags.primitive import Arrays, Call, bind
from jgather._base import arguments, dtypes, sharding
from jgather._base.canonical import Backend, Plan, Shape
from jgather._base.sharding import OutSharding
from jgather._operators import lookup, shape_rules
from jgather._operators.indices.parsing import IndexLike, as_indices
from jgather._operators.indices.policy import Mode, Policy

Reduce = Literal["sum", "mean", "max"]
_NAME = "gather_reduce"


def gather_reduce(
    data: ArrayLike,
    indices: IndexLike,
    *,
    offsets: IndexLike | None = None,
    segment_ids: IndexLike | None = None,
    num_segments: int | None = None,
    weights: ArrayLike | None = None,
    reduce: Reduce = "sum",
    mode: Mode = None,
    padding_index: int | None = None,
    wrap_negative: bool = True,
    deterministic: bool = False,
    backend: Backend = "auto",
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Reduces rows of `data` by bag: for a sum, `out[b] = sum(weights[i] * data[indices[i]] for i in bag b)`.

    The last axis of `indices` is the bag, and the result's shape is `indices.shape[:-1] + data.shape[1:]`.
    With `offsets` or `segment_ids`, `indices` has one axis and the result has one row for each bag. Neither
    the result nor its gradients ever hold all the rows that were looked up.

    >>> table = jnp.array([[0.0, 0.5], [1.0, 1.5], [2.0, 2.5]])
    >>> jgather.gather_reduce(table, [[1, 2], [2, -1]], padding_index=-1, reduce="mean").tolist()
    [[1.5, 2.0], [2.0, 2.5]]
    >>> senders, receivers = [0, 1, 2], [2, 0, 2]
    >>> jgather.gather_reduce(table, senders, segment_ids=receivers, num_segments=3).tolist()
    [[1.0, 1.5], [0.0, 0.0], [2.0, 3.0]]

    This is `torch.nn.functional.embedding_bag`, and `jax.ops.segment_sum` of `data[indices]`. Unlike in
    PyTorch, weights work with every reduction, and ties for a maximum share its gradient.

    Args:
        data: An array with at least one axis. The result has its dtype. Half precision is reduced in
            float32 and rounded once.
        indices: Integers of any width: an array or nested lists.
        offsets: Where each bag starts in `indices`; the last runs to the end. Known offsets must begin at
            0, never fall and not pass the end. Traced ones cannot be checked: each is clamped between the
            one before it and the end, and lookups before the first belong to no bag.
        segment_ids: Each lookup's bag, in any order. One outside `range(num_segments)` drops the lookup.
        num_segments: The number of bags, known at trace time. It goes with `segment_ids`.
        weights: A factor for each lookup, with the shape of `indices`, applied before any reduction.
        reduce: `"sum"`, `"mean"` or `"max"`. An empty bag gives 0. A mean divides by the number of lookups
            that the bag keeps, not by their weights, and floors integers.
        mode: As in `gather`. Under `None`, a traced bad index makes its bag NaN. That lookup has no
            gradient, and in a `"max"` nor has the rest of its bag. Under `"fill"` it is left out of its bag.
        padding_index: An index with this value, before any wrapping, is left out of its bag.
        wrap_negative: Whether -1 is the last row. If not, it is out of range.
        deterministic: Whether results and gradients must have the same bits on every run. On a CPU they
            always have.
        backend: `"auto"` uses a kernel where there is one, `"xla"` uses only `lax`, and `"native"` uses a
            kernel for every sum or raises a `ValueError` that says why it cannot. Only CPUs have bag kernels.
        out_sharding: The result's sharding on a mesh. By default it is split like `indices` or `offsets`.

    Raises:
        IndexError: A known index is out of range, and `mode` is `None` or `"raise"`.
        ValueError: A shape, an option or the known offsets break a rule above.
        TypeError: The indices are not integers, or the dtype of `data` cannot take the weights or `reduce`.
    """
    policy = Policy.parse(_NAME, mode, padding_index, wrap_negative)
    data, indices = arguments.array(_NAME, "data", data), as_indices(_NAME, indices)
    form = shape_rules.along_axis(_NAME, data.shape, indices.shape, 0, 0)
    _check_reduction(data.dtype, arguments.one_of(_NAME, "reduce", reduce, get_args(Reduce)))
    groups, bags_shape = grouping.parse(_NAME, indices.shape, offsets, segment_ids, num_segments)
    weights = None if weights is None else _checked_weights(weights, data, indices.shape)
    ids, plan = lookup.resolve_indices(data, indices, form, policy, deterministic, backend)
    result = _reduce(data, ids, weights, groups, bags_shape, reduce, policy, plan)
    chex.assert_shape(result, (*bags_shape, *data.shape[1:]))
    return sharding.place(result, out_sharding)


def _check_reduction(dtype: np.dtype, reduce: Reduce) -> None:
    if dtypes.is_key(dtype):
        raise TypeError(f"{_NAME}: data must hold numbers, not {dtype}. Use gather to look up random keys.")
    if (np.dtype(dtype).kind, reduce) in (("c", "max"), ("b", "mean")):
        raise TypeError(f"{_NAME}: {dtype} data has no reduce={reduce!r}. Cast it to a real number first.")


def _checked_weights(weights: Any, data: jax.Array, shape: Shape) -> jax.Array:
    """Weights in the dtype of the arithmetic, so that half-precision data does not round them."""
    model: Any = jax.ShapeDtypeStruct((), dtypes.accumulator(data.dtype))
    weights = arguments.like_data(_NAME, "weights", weights, model, may_truncate=False)
    if weights.shape != shape:
        raise ValueError(
            f"{_NAME}: weights of shape {weights.shape} must have the shape of indices, {shape}. "
            "jnp.broadcast_to can repeat them."
        )
    return weights


@partial(jax.jit, static_argnums=(4, 5, 6, 7), inline=True)
def _reduce(
    data: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None,
    groups: Arrays,
    bags_shape: Shape,
    reduce: Reduce,
    policy: Policy,
    plan: Plan,
) -> jax.Array:
    ids = ids[..., 0]
    factors = {"table": data} if weights is None else {"table": data, "weights": weights}
    # On bool, a sum is an OR, like a maximum.
    dtype, is_max = (np.dtype(np.uint8), True) if data.dtype == np.bool_ else (data.dtype, reduce == "max")
    bags_spec = sharding.spec_of(groups["offsets"]) if "offsets" in groups else sharding.spec_of(ids)[:-1]
    bags_spec = ((),) if "segment_ids" in groups else bags_spec
    width_spec = (
        sharding.without(names, sharding.mesh_axes(bags_spec)) for names in sharding.spec_of(data)[1:]
    )
    no_batch = (False,) * (ids.ndim - 1)
    call = Call(
        "maxima" if is_max else "bags",
        (*bags_shape, *data.shape[1:]),
        dtype,
        (*bags_spec, *width_spec),
        plan,
        policy,
        no_batch,
        no_batch,
        mean=reduce == "mean",
        poison=policy.reports_bad_indices and not plan.in_bounds,
        zero_if_empty=is_max,
    )
    factors = {f"max_{name}" if is_max else name: x for name, x in factors.items()}
    return bind(call, {"ids": ids} | groups | factors).astype(data.dtype)
