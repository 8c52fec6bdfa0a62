"""Computes a matched total: the start, then every product of every reduction onto it."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base.dtypes import accumulator
from jgather._fuse.analysis.axes import size
from jgather._fuse.analysis.terms import Product
from jgather._fuse.rules.common import IDENTITY
from jgather._fuse.rules.products import kernels, plain
from jgather._fuse.rules.products.matching import Total
from jgather._fuse.rules.products.reductions import Reduction, is_filler, route_of
from jgather._fuse.rules.products.updates import Addend
from jgather._fuse.values import Values, only_if

_LOOKS_PER_WRITE = 4


def compute_total(match: Total, values: Values) -> jax.Array:
    result: Any = match.root.outvars[0].aval
    starts = [_start(start, values, result.dtype) for start in match.starts]
    total = functools.reduce(operator.add, starts) if starts else None
    for addend, reduction in match.reductions:
        order = addend.permutation or tuple(range(result.ndim))
        total = None if total is None else total.transpose(np.argsort(order))
        total = _reduce(reduction, addend.scale, total, values, result.dtype).transpose(order)
    assert total is not None
    scales = dict.fromkeys(addend.scale.factors for addend, _ in match.reductions if addend.scale.factors)
    if scales:
        # A scale that is not finite also spoils the rows that no update touches.
        nothing = sum(values.product(0.0, factors, (), accumulator(result.dtype)) for factors in scales)
        total = only_if(jnp.isnan(nothing), lambda x: jnp.full_like(x, np.nan), total)
    return total


def _start(start: Addend, values: Values, dtype: np.dtype) -> jax.Array:
    array = values[start.atom].astype(dtype)
    if start.scale.constant != 1 or start.scale.factors:
        array = array * values.product(start.scale.constant, start.scale.factors, (), dtype)
    return array.transpose(start.permutation) if start.permutation else array


def _reduce(
    reduction: Reduction, scale: Product, total: jax.Array | None, values: Values, dtype: np.dtype
) -> jax.Array:
    for product in sorted(reduction.term, key=is_filler):
        if product.is_zero and reduction.combine == "sum":
            continue
        is_update = total is not None and bool(scale.factors or abs(scale.constant) != 1)
        onto = functools.partial(_onto, product * scale, reduction, dtype, is_update)
        if is_filler(product):
            total = plain.nothing(reduction, dtype) if total is None else total
            is_needed = _is_needed(product * scale, reduction, values, dtype)
            total = only_if(is_needed, functools.partial(onto, values.apart()), total)
        else:
            total = onto(values, total)
    return plain.nothing(reduction, dtype) if total is None else total


def _onto(
    product: Product,
    reduction: Reduction,
    dtype: np.dtype,
    is_update: bool,
    values: Values,
    total: jax.Array | None,
) -> jax.Array:
    if route := route_of(product, reduction, is_update):
        return kernels.reduce(product, route, reduction, total, values, dtype)
    return plain.reduce(product, reduction, total, values, dtype)


def _is_needed(filler: Product, reduction: Reduction, values: Values, dtype: np.dtype) -> jax.Array:
    """False only if the filler changes nothing. Its values are tested where that is cheap."""
    is_needed = values.passes(filler.masks, reduction.axes)
    looks = size(set(filler.axes))
    is_cheap = looks * _LOOKS_PER_WRITE < size(reduction.result_axes) and looks < size(reduction.axes)
    if not filler.lookups and (is_cheap or not filler.factors):
        terms = values.product(filler.constant, filler.factors, reduction.axes, accumulator(dtype))
        is_needed &= terms != IDENTITY[reduction.combine]
    return is_needed.any()
