"""PyTorch's `embedding` and `embedding_bag`, whose options change the gradient but not the result."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jgather._base import arguments, dtypes
from jgather._operators.bags import gather_reduce
from jgather._operators.gathers import gather, gather_elements
from jgather._operators.indices.parsing import IndexLike, Indices
from jgather._operators.scatters import scatter
from jgather.dialects._common import errors_from, same_dtype, signed_indices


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
    `max_norm` and `sparse=True` are refused.

    >>> embed = lambda table: jgather.dialects.torch.embedding([0, 1, 1], table, padding_idx=0)
    >>> embed(jnp.ones((2, 1))).tolist(), jax.grad(lambda t: embed(t).sum())(jnp.ones((2, 1))).tolist()
    ([[1.0], [1.0], [1.0]], [[0.0], [2.0]])
    """
    operator = "torch.embedding"
    ids, table, padding = _inputs(operator, input, weight, padding_idx, max_norm, sparse)
    with errors_from(operator):
        frozen_row = None if padding is None else gather(lax.stop_gradient(table), padding)
        rows = gather(table, ids, padding_index=padding, fill_value=frozen_row, wrap_negative=False)
    if not arguments.static_bool(operator, "scale_grad_by_freq", scale_grad_by_freq):
        return rows
    return _divide_gradient(rows, gather(_occurrences(ids, table), ids, mode="fill"))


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
    Unlike in `jgather.gather_reduce`, the first maximum gets all of the gradient; to find it, `"max"` holds
    every looked-up row in memory. The other options are those of `embedding`.

    >>> table = jnp.array([[1.0], [2.0], [4.0]])
    >>> jgather.dialects.torch.embedding_bag([0, 1, 2], table, [0, 2, 2]).tolist()
    [[1.5], [0.0], [4.0]]
    """
    operator = "torch.embedding_bag"
    ids, table, padding = _inputs(operator, input, weight, padding_idx, max_norm, sparse)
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
    if arguments.static_bool(operator, "scale_grad_by_freq", scale_grad_by_freq):
        if mode == "max":
            raise ValueError(f'{operator}: scale_grad_by_freq needs mode="sum" or "mean", got "max".')
        table = _divide_gradient(table, _occurrences(ids, table))
    with errors_from(operator):
        bags = gather_reduce(
            lax.stop_gradient(table) if mode == "max" else table,
            ids,
            offsets=starts,
            weights=per_sample_weights,
            reduce=reduce,
            padding_index=padding,
            wrap_negative=False,
        )
    if mode == "max":
        bags = _first_maxima(table, ids, starts, bags, padding)
    # What follows the last offset has formed one bag too many.
    return bags[:-1] if ends_at_last and starts is not None else bags


def refuse_sparse(operator: str, name: str, value: Any) -> None:
    if arguments.static_bool(operator, name, value):
        raise ValueError(
            f"{operator}: {name}=True is not supported, as jax.grad has only dense gradients. Leave it "
            "out, and differentiate with jgather.sparse.grad(loss, sparse=...)."
        )


def _inputs(
    operator: str, input: Any, weight: Any, padding_idx: Any, max_norm: Any, sparse: Any
) -> tuple[Indices, jax.Array, int | None]:
    """The ids, the table, and the padding row counted from the start."""
    refuse_sparse(operator, "sparse", sparse)
    if max_norm is not None:
        raise ValueError(
            f"{operator}: max_norm is not supported, as it rewrites the table in place. Rescale the table "
            "after each update: weight * jnp.minimum(1, max_norm / jnp.linalg.norm(weight, axis=1)[:, None])."
        )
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


def _occurrences(ids: Indices, table: jax.Array) -> jax.Array:
    return scatter(jnp.zeros(table.shape[0], jnp.int32), ids, 1, mode="drop", wrap_negative=False)


@jax.custom_jvp
def _divide_gradient(rows: jax.Array, counts: jax.Array) -> jax.Array:
    return rows


@_divide_gradient.defjvp
def _divide_gradient_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    rows, counts = primals
    wide = dtypes.accumulator(rows.dtype)
    divided = tangents[0].astype(wide) / jnp.maximum(counts, 1).astype(wide)[..., None]
    return _divide_gradient(rows, counts), divided.astype(rows.dtype)


def _first_maxima(
    table: jax.Array, ids: Indices, starts: Indices | None, maxima: jax.Array, padding: int | None
) -> jax.Array:
    """`maxima` again, read from the first lookup in each bag that attains it."""
    count, width = math.prod(ids.shape), table.shape[1]
    rows = gather(table, ids, wrap_negative=False).reshape(count, width)
    positions = jnp.arange(count)
    if starts is None:
        bag = jnp.repeat(jnp.arange(ids.shape[0]), ids.shape[1])
    else:
        bag = jnp.searchsorted(lax.cummax(jnp.asarray(starts, int)), positions, side="right") - 1
    if padding is not None:
        bag = jnp.where(jnp.asarray(ids, int).ravel() == padding, -1, bag)
    attains = (rows == gather(maxima, bag, mode="fill")) | jnp.isnan(rows)
    candidates = jnp.where(attains, positions[:, None], count)
    nowhere = jnp.full(maxima.shape, count, positions.dtype)
    first = scatter(nowhere, bag, candidates, reduce="min", mode="drop", wrap_negative=False)
    return gather_elements(rows, first, mode="fill")
