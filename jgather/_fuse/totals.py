"""Computes a matched total: the start, then every product of every reduction onto it."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base import sharding
from jgather._base.dtypes import accumulator
from jgather._fuse import kernels, plain
from jgather._fuse.matching import Total
from jgather._fuse.reductions import Reduction, is_filler, route_of
from jgather._fuse.updates import Addend
from jgather._fuse.values import Values, only_if
from jgather._jaxpr.terms import Product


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
    missing = result.manual_axis_type.varying - sharding.varying_axes(total)
    return jax.lax.pcast(total, tuple(sorted(missing, key=str)), to="varying")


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
        product = product * scale
        if route := route_of(product, reduction):
            total = kernels.reduce(product, route, reduction, total, values, dtype)
        else:
            total = plain.reduce(product, reduction, total, values, dtype)
    return plain.nothing(reduction, dtype) if total is None else total
