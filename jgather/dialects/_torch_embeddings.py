"""PyTorch's `embedding` and `embedding_bag`, whose options give gradients that are not the result's."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jgather._base import arguments, dtypes, sharding
from jgather._base.canonical import Plan
from jgather._base.edges import Edges, End
from jgather._base.straight_through import with_derivative_of
from jgather._operators import grouping, lookup, reductions
from jgather._operators.bags import gather_reduce
from jgather._operators.dots import gather_dot
from jgather._operators.eager import compiled_when_eager
from jgather._operators.gathers import gather
from jgather._operators.indices.parsing import IndexLike, Indices
from jgather._operators.indices.policy import Policy
from jgather.dialects._common import errors_from, real_number, same_dtype, signed_indices
from jgather.dialects._torch_bags import Scales, weighted, with_gradients


class _NormLimit(NamedTuple):
    max_norm: float
    order: Any

    def norms(self, rows: jax.Array) -> jax.Array:
        return jnp.linalg.vector_norm(rows.astype(dtypes.accumulator(rows.dtype)), axis=-1, ord=self.order)

    def factors(self, norms: jax.Array) -> jax.Array:
        return jnp.where(norms > self.max_norm, self.max_norm / (norms + 1e-7), 1)  # PyTorch's margin.


@compiled_when_eager("input", "weight")
def embedding(
    input: IndexLike,
    weight: ArrayLike,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> jax.Array:
    """`torch.nn.functional.embedding`: the rows of a 2-D `weight`, in the shape `input.shape + (width,)`.

    Row `padding_idx` is read like any other but gets no gradient; jgather's own `padding_index` would read
    zeros. `scale_grad_by_freq` divides each row's gradient by its number of occurrences in `input`.
    `sparse=True` is refused in favour of `jgather.sparse.grad`.

    A row whose `norm_type`-norm passes `max_norm` comes back shrunk to it, and the gradient is that of the
    shrunk row, as in PyTorch. But PyTorch also writes that row into `weight`, which here is not changed.

    >>> embed = lambda table: jgather.dialects.torch.embedding([0, 1, 1], table, padding_idx=0)
    >>> embed(jnp.ones((2, 1))).tolist(), jax.grad(lambda t: embed(t).sum())(jnp.ones((2, 1))).tolist()
    ([[1.0], [1.0], [1.0]], [[0.0], [2.0]])
    """
    operator = "torch.embedding"
    ids, table, padding = _inputs(operator, input, weight, padding_idx, sparse)
    limit = _norm_limit(operator, max_norm, norm_type, table)
    with errors_from(operator):
        frozen_row = None if padding is None else gather(lax.stop_gradient(table), padding)
        rows = model = gather(table, ids, padding_index=padding, fill_value=frozen_row, wrap_negative=False)
    wide = dtypes.accumulator(table.dtype)
    if _scales_gradient(operator, scale_grad_by_freq, table):
        source, plan = lookup.resolve_rows(table, ids, Policy(operator, "fill", None, False), False, "auto")
        model = (rows.astype(wide) * _shares(table, source.ids, plan)[..., None]).astype(table.dtype)
    if limit is not None:
        frozen = lax.stop_gradient(rows)
        rows = (frozen.astype(wide) * limit.factors(limit.norms(frozen))[..., None]).astype(table.dtype)
    return rows if rows is model else with_derivative_of(model, rows)


@compiled_when_eager("input", "weight", "offsets", "per_sample_weights")
def embedding_bag(
    input: IndexLike,
    weight: ArrayLike,
    offsets: IndexLike | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: ArrayLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> jax.Array:
    """`torch.nn.functional.embedding_bag`: the `"sum"`, `"mean"` or `"max"` of each bag's rows.

    Bags are the rows of a 2-D `input`, or start at `offsets` in a 1-D one. With `include_last_offset` the
    last offset is where the last bag ends. Row `padding_idx` is left out, and an empty bag gives zeros.
    Unlike in `jgather.gather_reduce`, the first maximum gets all of the gradient. The other options are those
    of `embedding`. Like `gather_reduce` it avoids storing the rows, unless `max_norm` has a `norm_type`
    other than 2.

    >>> table = jnp.array([[1.0], [2.0], [4.0]])
    >>> jgather.dialects.torch.embedding_bag([0, 1, 2], table, [0, 2, 2]).tolist()
    [[1.5], [0.0], [4.0]]
    """
    operator = "torch.embedding_bag"
    ids, table, padding = _inputs(operator, input, weight, padding_idx, sparse)
    limit = _norm_limit(operator, max_norm, norm_type, table)
    reduce = arguments.one_of(operator, "mode", mode, ("sum", "mean", "max"))
    ends_at_last = arguments.static_bool(operator, "include_last_offset", include_last_offset)
    starts = _checked_offsets(operator, offsets, ids, ends_at_last)
    if per_sample_weights is not None:
        if mode != "sum":
            raise ValueError(
                f'{operator}: per_sample_weights needs mode="sum", got {mode!r}. jgather.gather_reduce takes '
                "weights with every reduction."
            )
        per_sample_weights = same_dtype(operator, "per_sample_weights", per_sample_weights, table)
        if per_sample_weights.shape[: ids.ndim] != ids.shape:
            raise ValueError(
                f"{operator}: per_sample_weights must have the shape of input, {ids.shape}; got "
                f"{per_sample_weights.shape}."
            )
    by_frequency = _scales_gradient(operator, scale_grad_by_freq, table)
    if by_frequency and mode == "max":
        raise ValueError(f'{operator}: scale_grad_by_freq needs mode="sum" or "mean", got "max".')
    has_tail = ends_at_last and starts is not None
    is_steered = by_frequency or limit is not None or (mode == "max" and _has_gradient(table))
    with errors_from(operator):
        if not (has_tail or is_steered):
            options: Any = {"weights": per_sample_weights, "padding_index": padding, "wrap_negative": False}
            return gather_reduce(table, ids, offsets=starts, reduce=reduce, **options)
        policy = Policy.parse("gather_reduce", None, padding, False)
        source, plan = lookup.resolve_rows(table, ids, policy, False, "auto")
        target, _ = grouping.parse(policy.operator, ids.shape, starts, None, None)
        edges = Edges(ids.shape, source, target)
        shares = _shares(table, source.ids, plan) if by_frequency else None
        edges = _without_tail(edges) if has_tail else edges
        if not is_steered:
            return _bags(table, per_sample_weights, edges, reduce, plan, table.dtype)
        return _steered_bags(table, per_sample_weights, shares, edges, limit, reduce, plan)


def refuse_sparse(operator: str, name: str, value: Any) -> None:
    if arguments.static_bool(operator, name, value):
        raise ValueError(
            f"{operator}: {name}=True is not supported, as jax.grad has only dense gradients. Leave it "
            "out, and differentiate with jgather.sparse.grad(loss, sparse=...)."
        )


def _inputs(
    operator: str, input: Any, weight: Any, padding_idx: Any, sparse: Any
) -> tuple[Indices, jax.Array, int | None]:
    """The ids, the table, and the padding row counted from the start."""
    refuse_sparse(operator, "sparse", sparse)
    ids, table = signed_indices(operator, input, "input"), arguments.array(operator, "weight", weight)
    if table.ndim != 2:
        raise ValueError(
            f"{operator}: weight must be 2-D, got shape {table.shape}. jgather.gather takes any rank."
        )
    if padding_idx is None:
        return ids, table, None
    padding, rows = arguments.static_int(operator, "padding_idx", padding_idx), table.shape[0]
    if not -rows <= padding < rows:
        raise ValueError(
            f"{operator}: padding_idx must name a row of weight, {-rows} to {rows - 1}; got {padding}. For "
            "an id outside the table, use jgather.gather(weight, input, padding_index=...)."
        )
    return ids, table, padding + rows if padding < 0 else padding


def _checked_offsets(operator: str, offsets: Any, ids: Indices, ends_at_last: bool) -> Indices | None:
    starts = None if offsets is None else signed_indices(operator, offsets, "offsets")
    if ids.ndim != (2 if starts is None else 1):
        raise ValueError(
            f"{operator}: input must be 2-D without offsets, or 1-D with them; got shape {ids.shape} "
            f"{'without' if starts is None else 'with'} offsets."
        )
    if ends_at_last and starts is not None and starts.size == 0:
        raise ValueError(f"{operator}: include_last_offset needs at least one offset; for no bags, pass [0].")
    return starts


def _has_gradient(table: jax.Array) -> bool:
    return jnp.issubdtype(table.dtype, jnp.inexact)


def _scales_gradient(operator: str, scale_grad_by_freq: Any, table: jax.Array) -> bool:
    return arguments.static_bool(operator, "scale_grad_by_freq", scale_grad_by_freq) and _has_gradient(table)


def _norm_limit(operator: str, max_norm: Any, norm_type: Any, table: jax.Array) -> _NormLimit | None:
    if max_norm is None:
        return None
    if not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(f"{operator}: max_norm needs a weight of real floats, got {table.dtype}.")
    return _NormLimit(
        real_number(operator, "max_norm", max_norm), real_number(operator, "norm_type", norm_type)
    )


@partial(jax.jit, static_argnums=2)
def _shares(table: jax.Array, ids: jax.Array, plan: Plan) -> jax.Array:
    """For each lookup, one over the number of those that read its row."""
    with sharding.on_one_mesh(table, ids) as (table, ids):
        repeats = reductions.repeats(jnp.zeros(table.shape[0], jnp.int32), ids[..., None], plan)
        shares = 1 / jnp.maximum(repeats, 1).astype(dtypes.accumulator(table.dtype))
        return sharding.reshard_like(shares, ids)


def _without_tail(edges: Edges) -> Edges:
    """The last offset ends the last bag. What follows becomes padding, which `sparse.grad` gives no slot."""
    ids, offsets = edges.source.ids, sharding.whole(edges.target.offsets)
    mark = dtypes.padding_mark(ids.dtype)
    marked = ids if edges.source.marks_padding else jnp.maximum(ids, mark + 1)
    marked = sharding.select(jnp.arange(ids.shape[0], dtype=offsets.dtype) < offsets.max(), marked, mark)
    return replace(edges, source=End(ids=marked, marks_padding=True), target=End(offsets=offsets[:-1]))


def _bags(table: jax.Array, weights: Any, edges: Edges, reduce: Any, plan: Plan, dtype: Any) -> jax.Array:
    """`gather_reduce` of indices that the policy has seen."""
    ids = edges.source.ids
    return gather_reduce(
        table,
        ids,
        offsets=edges.target.offsets,
        weights=weights,
        reduce=reduce,
        dtype=dtype,
        mode="promise_in_bounds" if plan.in_bounds and not edges.source.marks_padding else None,
        padding_index=int(dtypes.padding_mark(ids.dtype)) if edges.source.marks_padding else None,
        wrap_negative=False,
    )


def _steered_bags(
    table: jax.Array,
    weights: jax.Array | None,
    shares: jax.Array | None,
    edges: Edges,
    limit: _NormLimit | None,
    reduce: str,
    plan: Plan,
) -> jax.Array:
    """Bags of rows that are shrunk to `limit`, whose gradient for the table is scaled by `shares`."""
    frozen, ids, wide = lax.stop_gradient(table), edges.source.ids, dtypes.accumulator(table.dtype)
    factors = None
    if limit is not None and limit.order == 2:
        factors = limit.factors(jnp.sqrt(gather_dot(frozen, ids, frozen, ids, dtype=wide, mode="fill")))
    elif limit is not None:
        factors = limit.factors(limit.norms(gather(frozen, ids, mode="fill")))
    # Shrunk rows are compared with their maximum before it is rounded.
    dtype = wide if reduce == "max" and limit is not None else table.dtype
    bags = _bags(frozen, weighted(lax.stop_gradient(weights), factors), edges, reduce, plan, dtype)
    scales = Scales(weights, factors, shares)
    return with_gradients(bags, table, scales, edges, reduce, plan).astype(table.dtype)
