"""Lists of rows with repeats, kept factored, and how they are joined and become one row for each id."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgather._base.canonical import Plan
from jgather._base.dtypes import accumulator, rounded
from jgather._base.masks import mask_bytes
from jgather._base.rows import Slots, TableShape, Terms
from jgather._base.sharding import ArrayType, whole
from jgather._primitives import rows
from jgather._primitives.edges import End


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Addends:
    """Term `i` is to be added to row `ids[i]`. Ids may repeat, and `table.rows` means no row.

    All arrays are whole on every device.
    """

    table: TableShape = field(metadata={"static": True})
    ids: Any
    terms: Terms


def addends_of(ids: jax.Array, values: jax.Array, table: TableShape) -> Addends:
    """From ids of any shape and their rows. Negative ids, and those past the end, name no row."""
    return factored(ids, Terms(whole(values).reshape(ids.size, *table.row_shape)), table)


def factored(ids: jax.Array, terms: Terms, table: TableShape) -> Addends:
    ids = whole(ids).ravel()
    return Addends(
        table, jnp.where((ids >= 0) & (ids < table.rows), ids, table.rows).astype(jnp.int32), terms
    )


def merge(addends: Addends, plan: Plan) -> Slots:
    return rows.sum_by_row(addends.ids, addends.terms, addends.table, plan)


def spelled_out(addends: Addends, dtype: Any = None) -> Addends:
    """With a row of its own for each term, in `dtype` or else one wide enough to sum in."""
    terms, count = addends.terms, addends.ids.size
    dtype = dtype or accumulator(terms.source.dtype)
    if terms.are_the_source(count):
        return replace(addends, terms=Terms(rounded(terms.source, dtype)))
    like = ArrayType((count, *addends.table.row_shape), dtype, ((),) * terms.source.ndim)
    # On XLA, which fuses these terms with their uses.
    plan = Plan("sparse.grad", 0, backend="xla")
    return replace(addends, terms=Terms(rows.sum_terms(terms, count, End((0,)), like, plan)))


def compact(addends: Addends) -> Addends:
    """With no more rows in the source than there are terms, so that copying it costs no more than they do."""
    return spelled_out(addends) if len(addends.terms.source) > addends.ids.size else addends


def refined(addends: Addends, row_axes: int) -> Addends:
    """With each row cut into the rows of a table that has more `row_axes`."""
    coarse, table = addends.table, TableShape(addends.table.shape, row_axes)
    if coarse == table:
        return addends
    parts = math.prod(table.shape[coarse.row_axes : row_axes])
    ids = jnp.where(addends.ids < coarse.rows, addends.ids * parts, -parts)[:, None]
    ids += lax.iota(jnp.int32, parts)[None]
    return addends_of(ids, spelled_out(addends).terms.source, table)


def unstacked(addends: Addends) -> Addends:
    """One list, from compact lists that are stacked along a leading axis."""
    terms = addends.terms
    if terms.picks is not None:
        firsts = lax.iota(jnp.int32, len(terms.picks)) * terms.source.shape[1]
        addends = replace(addends, terms=replace(terms, picks=terms.picks + firsts[:, None]))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), addends)


def concatenate(lists: Sequence[Addends], like: Any) -> Addends:
    """One list, for a table with the shape and dtype of `like`."""
    wide, table = (
        accumulator(like.dtype),
        TableShape(like.shape, max((x.table.row_axes for x in lists), default=1)),
    )
    lists = [_summed_in(refined(x, table.row_axes), wide) for x in lists if x.ids.size]
    if not lists:
        return Addends(table, jnp.zeros(0, jnp.int32), Terms(jnp.zeros((0, *table.row_shape), wide)))
    if len(lists) == 1:
        return lists[0]
    if any(x.terms.source is not lists[0].terms.source for x in lists):
        lists = list(map(compact, lists))
    terms = Terms(*_joined_sources(lists, wide), _joined_weights(lists, wide), _joined_masks(lists))
    return Addends(table, jnp.concatenate([x.ids for x in lists]), terms)


def _summed_in(addends: Addends, wide: np.dtype) -> Addends:
    dtypes = [x.dtype for x in (addends.terms.source, addends.terms.weights) if x is not None]
    return addends if accumulator(*dtypes) == wide else spelled_out(spelled_out(addends), wide)


def _joined_sources(lists: Sequence[Addends], wide: np.dtype) -> tuple[jax.Array, jax.Array | None]:
    """One source, in which a shared one comes once, and the picks."""
    owners = [next(n for n, y in enumerate(lists) if y.terms.source is x.terms.source) for x in lists]
    sources = {n: lists[n].terms.source for n in owners}
    dtypes = {source.dtype for source in sources.values()}
    source = jnp.concatenate([x.astype(wide) if len(dtypes) > 1 else x for x in sources.values()])
    runs = {x.ids.size // len(x.terms.source) if x.terms.picks is None else None for x in lists}
    if len(sources) == len(lists) and len(runs) == 1 and None not in runs:
        return source, None
    firsts = dict(zip(sources, np.cumsum([0, *map(len, sources.values())]).tolist(), strict=False))
    picks = [rows.picks_of(x.terms, x.ids.size) + firsts[n] for x, n in zip(lists, owners, strict=True)]
    return source, jnp.concatenate(picks)


def _joined_weights(lists: Sequence[Addends], wide: np.dtype) -> jax.Array | None:
    ranks = [x.terms.weights.ndim for x in lists if x.terms.weights is not None]
    if not ranks:
        return None
    heads = lists[0].table.row_shape[: max(ranks) - 1]
    weights = [jnp.ones(x.ids.size, wide) if x.terms.weights is None else x.terms.weights for x in lists]
    return jnp.concatenate([lax.broadcast_in_dim(x, (len(x), *heads), range(x.ndim)) for x in weights])


def _joined_masks(lists: Sequence[Addends]) -> jax.Array | None:
    if all(x.terms.mask is None for x in lists):
        return None
    length = mask_bytes(lists[0].table.row_shape)
    return jnp.concatenate(
        [
            jnp.full((x.ids.size, length), 255, jnp.uint8) if x.terms.mask is None else x.terms.mask
            for x in lists
        ]
    )
