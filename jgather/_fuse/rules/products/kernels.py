"""Reduces a product with an edge primitive, which reads its rows from the tables."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgather._base.dtypes import accumulator
from jgather._base.edges import Edges, End
from jgather._base.loops import COMBINE
from jgather._base.sharding import ArrayType
from jgather._fuse.analysis.axes import Axes, Dims, align, among, arrange, flat, size, without
from jgather._fuse.analysis.terms import Factor, Lookup, Mask, Place, Product
from jgather._fuse.rules.common import PLAN
from jgather._fuse.rules.products.reductions import Reduction, Route
from jgather._fuse.values import Values, opaque
from jgather._primitives import edges


def reduce(
    product: Product,
    route: Route,
    reduction: Reduction,
    total: jax.Array | None,
    values: Values,
    dtype: np.dtype,
) -> jax.Array:
    """`total`, or the reduction's identity, combined with the product."""
    call = _Call(product, route, reduction, values, dtype)
    if reduction.combine == "sum" and not route.is_dot:
        return call.sum(total)
    part = call.dot() if route.is_dot else call.sum(None)
    return part if total is None else COMBINE[reduction.combine](total, part)


def dense_rows(route: Route, reduction: Reduction) -> tuple[list[Factor], list[Factor]]:
    """The factors that make the rows of an end without ids, and the others, which are weights."""
    if route.is_dot:
        dense = [
            factor for factor in route.factors if among(factor.axes, among(route.row, reduction.reduced))
        ]
    else:
        rows = [f for f in route.factors if set(route.row) <= set(f.axes) and not f.divides]
        dense = [] if route.lookups else sorted(rows, key=lambda factor: size(factor.axes))[-1:]
    return dense, [factor for factor in route.factors if factor not in dense]


class _Call:
    def __init__(self, product: Product, route: Route, reduction: Reduction, values: Values, dtype: np.dtype):
        self._product, self._route, self._reduction = product, route, reduction
        self._values, self._dtype, self._wide = values, dtype, accumulator(dtype)
        self._shape = tuple(axis.size for axis in route.edge)

    def sum(self, start: jax.Array | None) -> jax.Array:
        """Or the extreme, which takes no start."""
        route, reduction = self._route, self._reduction
        dense, factors = dense_rows(route, reduction)
        source, source_end = self._looked_up(route.lookups[0]) if route.lookups else self._stored(dense)
        source = self._with_channels(source)
        weights = None
        if factors or self._product.constant != 1:
            weights = self._values.product(
                self._product.constant, factors, route.edge + route.row, self._wide
            )
            weights = jnp.broadcast_to(weights, self._shape + weights.shape[len(self._shape) :])
        if reduction.target:
            dims, target_end = self._end(reduction.target)
        else:
            dims, target_end = self._dense_end(reduction.result_axes)
        like = ArrayType(tuple(size(dim) for dim in dims), self._dtype, ((),) * len(dims))
        graph = Edges(self._shape, source_end, target_end)
        if reduction.combine == "sum":
            start = None if start is None else arrange(start, reduction.result_axes, dims)
            result = edges.edge_sum(source, weights, graph, like, PLAN, start)
        else:
            result = edges.edge_extreme(reduction.combine, source, weights, graph, like, PLAN)
        return arrange(result, flat(dims), reduction.result_dims)

    def dot(self) -> jax.Array:
        route, reduction = self._route, self._reduction
        inside, outside = dense_rows(route, reduction)
        x, x_end = self._looked_up(route.lookups[0])
        y, y_end = self._looked_up(route.lookups[1]) if route.lookups[1:] else self._stored(inside)
        axes = route.edge + without(route.row, reduction.reduced)
        like = ArrayType(tuple(axis.size for axis in axes), self._wide, ((),) * len(axes))
        dots = edges.edge_dot(self._with_channels(x), y, Edges(self._shape, x_end, y_end), like, PLAN)
        if outside or self._product.constant != 1:
            dots = dots * opaque(self._values.product(self._product.constant, outside, axes, self._wide))
            dots = jnp.where(self._values.passes(self._product.masks, axes), dots, 0)
        dots = dots.sum([axes.index(axis) for axis in among(axes, reduction.reduced)])
        return arrange(dots, without(axes, reduction.reduced), reduction.result_dims).astype(self._dtype)

    def _with_channels(self, source: jax.Array) -> jax.Array:
        if not self._route.channels:
            return source
        scale = opaque(self._values.product(1.0, self._route.channels, self._route.row, self._wide))
        return source.astype(self._wide) * jnp.expand_dims(scale, range(source.ndim - scale.ndim))

    def _looked_up(self, lookup: Lookup) -> tuple[jax.Array, End]:
        dims, end = self._end(lookup.place)
        return arrange(self._values[lookup.table], lookup.place.table_axes, dims), end

    def _stored(self, factors: list[Factor]) -> tuple[jax.Array, End]:
        """The product of the factors, as the rows of an end without ids."""
        own = among(self._route.edge + self._route.row, (axis for factor in factors for axis in factor.axes))
        array = self._values.terms(1.0, factors, own, self._wide)
        dims, end = self._dense_end(own)
        return arrange(array, own, dims), end

    def _end(self, place: Place) -> tuple[Dims, End]:
        """The dims in which the primitive takes the table, and its end. Masked edges name no row."""
        edge, row = self._route.edge, self._route.row
        leading = place.leading(row)
        ids = self._values.rows(place, edge)
        # A lookup's own mask only says that its id is in range, which the primitive tests anyway.
        masks = [mask for mask in self._product.masks if not (mask.wanted and self._is_an_end(mask.test))]
        if leading != place.indexed:
            masks.append(Mask(place, True))
            ids = _into_stack(ids, leading, place.indexed, edge)
        if masks:
            ids = jnp.where(self._values.passes(masks, edge), ids, -1)
        return (leading, *((axis,) for axis in row)), End(ids=jnp.broadcast_to(ids, self._shape))

    def _is_an_end(self, test: Factor | Place) -> bool:
        return any(test is lookup.place for lookup in self._route.lookups)

    def _dense_end(self, axes: Axes) -> tuple[Dims, End]:
        batches = among(self._route.edge, axes)
        dims = tuple((axis,) for axis in batches + self._route.row)
        return dims, End(tuple(self._route.edge.index(axis) for axis in batches))


def _into_stack(ids: jax.Array, leading: Axes, indexed: Axes, edge: Axes) -> jax.Array:
    """Ids along `indexed`, as ids along all of `leading`. On the others an edge takes its own position."""
    rows = jnp.zeros_like(ids)
    for axis in leading:
        if axis not in indexed:
            rows = rows * axis.size + align(lax.iota(np.int32, axis.size), (axis,), edge)
        elif axis is indexed[0]:
            rows = rows * size(indexed) + ids
    return rows
