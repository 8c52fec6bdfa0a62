"""Reduces a product that needs no edge kernel: stored updates, or what stands in where a mask fails."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base.dtypes import accumulator, widened
from jgather._base.loops import COMBINE
from jgather._fuse.analysis.axes import Axes, among, arrange, flat, size, without
from jgather._fuse.analysis.terms import Place, Product
from jgather._fuse.rules.common import IDENTITY, PLAN, REDUCE
from jgather._fuse.rules.products.reductions import Reduction, is_filler
from jgather._fuse.values import Values
from jgather._primitives import pair


def nothing(reduction: Reduction, dtype: np.dtype) -> jax.Array:
    return jnp.full([size(dim) for dim in reduction.result_dims], IDENTITY[reduction.combine], dtype)


def reduce(
    product: Product, reduction: Reduction, total: jax.Array | None, values: Values, dtype: np.dtype
) -> jax.Array:
    """`total`, or the reduction's identity, combined with the product."""
    wide = accumulator(dtype)
    if reduction.target is None:
        part = _over_axes(product, reduction, values, wide)
    elif is_filler(product):
        kept = among(reduction.axes, (*product.axes, *reduction.target.axes))
        part = _scatter(product, kept, reduction, reduction.target, None, values, wide)
    else:
        return _scatter(product, reduction.axes, reduction, reduction.target, total, values, dtype)
    return (part if total is None else COMBINE[reduction.combine](total, part)).astype(dtype)


def _over_axes(product: Product, reduction: Reduction, values: Values, dtype: np.dtype) -> jax.Array:
    axes, reduced, identity = reduction.axes, reduction.reduced, IDENTITY[reduction.combine]
    inner = [mask for mask in product.masks if among(mask.test.axes, reduced)]
    terms = values.product(product.constant, product.factors, axes, dtype)
    terms = jnp.where(values.passes(inner, axes), terms, identity)
    part = REDUCE[reduction.combine](terms, [axes.index(axis) for axis in reduced], keepdims=True)
    if reduction.combine == "sum":
        part = part * float(size(without(reduced, product.axes)))
    part = jnp.where(
        values.passes([mask for mask in product.masks if mask not in inner], axes), part, identity
    )
    return arrange(part, without(among(axes, product.axes), reduced), reduction.result_dims)


def _scatter(
    product: Product,
    kept: Axes,
    reduction: Reduction,
    target: Place,
    total: jax.Array | None,
    values: Values,
    dtype: np.dtype,
) -> jax.Array:
    """Scatters along the axes `kept`, and repeats the result along the others."""
    before, after = among(target.before, kept), among(without(target.shared, target.before), kept)
    ends = [(axis,) for axis in before], [(axis,) for axis in after]
    # The lookups keep their axes, since a mesh may split any of them.
    lookups: list[Axes] = [(axis,) for axis in without(target.axes, target.shared)]
    dims, table_dims = ([*ends[0], *middle, *ends[1]] for middle in (lookups or [()], [target.indexed]))
    identity, is_sum = IDENTITY[reduction.combine], reduction.combine == "sum"
    terms = values.terms(product.constant, product.factors, reduction.axes, accumulator(dtype))
    if product.masks:
        terms = jnp.where(values.passes(product.masks, reduction.axes), terms, identity)
    # Only a float32 sum takes half-precision values as they are.
    if not (is_sum and dtype == np.float32 and terms.dtype.itemsize == 2):
        terms = terms.astype(dtype)
    terms = arrange(terms, among(reduction.axes, product.axes), dims)
    ids = arrange(values.rows(target, target.axes), target.axes, [among(dim, target.axes) for dim in dims])
    if total is None:
        table = jnp.full([size(dim) for dim in table_dims], identity, dtype)
    else:
        table = arrange(total, target.table_axes, table_dims)
    # Rounding all of it once is quicker than row by row, but only in jax 0.10 does XLA spend that memory too.
    if is_sum and total is not None and terms.size >= table.size and jax.__version_info__ < (0, 11):
        table = widened(table)
    plan = replace(PLAN, axis=len(before))
    table = pair.scatter(table, ids[..., None], terms, plan, reduction.combine, total is None and is_sum)
    return arrange(table.astype(dtype), flat(table_dims), target.table_dims)
