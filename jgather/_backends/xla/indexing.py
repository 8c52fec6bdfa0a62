"""The canonical form as one `lax.gather` or one `lax.scatter`, with explicit dimension numbers."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jgather._backends.problem import Combine
from jgather._base.canonical import Layout, in_range
from jgather._base.dtypes import identity

_SCATTERS: dict[Combine, Callable[..., jax.Array]] = {
    "sum": lax.scatter_add,
    "set": lax.scatter,
    "prod": lax.scatter_mul,
    "max": lax.scatter_max,
    "min": lax.scatter_min,
}


def dimension_numbers(layout: Layout) -> lax.GatherDimensionNumbers:
    """For ids from which the window axes have been squeezed."""
    windows = [v for _, v in layout.window_axes]
    return lax.GatherDimensionNumbers(
        offset_dims=tuple(windows),
        collapsed_slice_dims=tuple(layout.indexed_axes),
        start_index_map=tuple(layout.indexed_axes),
        operand_batching_dims=tuple(t for t, _ in layout.batch_axes),
        start_indices_batching_dims=tuple(v - sum(w < v for w in windows) for _, v in layout.batch_axes),
    )


def gather(table: jax.Array, ids: jax.Array, axis: int) -> jax.Array:
    """Reads the table. XLA clamps an id that is out of range, so every read is safe."""
    layout = Layout(table.shape, ids.shape, axis)
    if _leads_with_batch(layout):
        return jax.vmap(partial(gather, axis=axis - 1))(table, ids)
    windows = dict(layout.window_axes)
    slice_sizes = [length if t in windows else 1 for t, length in enumerate(table.shape)]
    ids = lax.squeeze(ids, tuple(windows.values()))
    return lax.gather(table, ids, dimension_numbers(layout), slice_sizes, mode="promise_in_bounds")


def scatter(
    table: jax.Array, ids: jax.Array, values: jax.Array, axis: int, combine: Combine, unique: bool = False
) -> jax.Array:
    """Combines values into the table in no promised order, dropping those whose id is out of range."""
    layout = Layout(table.shape, ids.shape, axis)
    if _leads_with_batch(layout):
        return jax.vmap(partial(scatter, axis=axis - 1, combine=combine, unique=unique))(table, ids, values)
    if layout.is_static and math.prod(ids.shape[:-1]) == 1 and table.size and layout.sizes:
        ids, values = _one_good_update(table, ids, values, layout, combine)
    mirror = dimension_numbers(layout)
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=mirror.offset_dims,
        inserted_window_dims=mirror.collapsed_slice_dims,
        scatter_dims_to_operand_dims=mirror.start_index_map,
        operand_batching_dims=mirror.operand_batching_dims,
        scatter_indices_batching_dims=mirror.start_indices_batching_dims,
    )
    ids = lax.squeeze(ids, mirror.offset_dims)
    return _SCATTERS[combine](table, ids, values, numbers, unique_indices=unique, mode="drop")


def _one_good_update(
    table: jax.Array, ids: jax.Array, values: jax.Array, layout: Layout, combine: Combine
) -> tuple[jax.Array, jax.Array]:
    """A bad id becomes an update that changes nothing.

    XLA drops a lone update by writing back what it reads there. In jax 0.10 that read takes the wrong row if
    the table is itself a slice, as a shard of a larger array is.
    """
    is_good = in_range(ids, layout.sizes)
    ids = jnp.where(is_good[..., None], ids, 0)
    unchanged = gather(table, ids, layout.axis) if combine == "set" else identity(combine, values.dtype)
    return ids, jnp.where(is_good, values, unchanged)


def _leads_with_batch(layout: Layout) -> bool:
    return layout.axis > 0 and layout.ids_shape[0] != 1
