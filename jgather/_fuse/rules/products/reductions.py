"""A term with the reduction that consumes it, and the kernel that can take each of its products."""

import math
from dataclasses import dataclass
from typing import Literal

from jgather._base.limits import MAX_ROWS
from jgather._fuse import cost
from jgather._fuse.analysis.axes import Axes, Dims, among, flat, size, without
from jgather._fuse.analysis.terms import Factor, Lookup, Place, Product, Term

Combine = Literal["sum", "max", "min"]


@dataclass(frozen=True, eq=False)
class Reduction:
    """A term over `dims`, either scattered to `target` or reduced to `result_dims`."""

    combine: Combine
    term: Term
    dims: Dims
    result_dims: Dims
    target: Place | None = None

    @property
    def axes(self) -> Axes:
        return flat(self.dims)

    @property
    def result_axes(self) -> Axes:
        return flat(self.result_dims)

    @property
    def reduced(self) -> Axes:
        return without(self.axes, self.result_axes)


@dataclass(frozen=True, eq=False)
class Route:
    """How a product's axes divide into those of the edges and those of a row, and whose rows are read."""

    is_dot: bool
    edge: Axes
    row: Axes
    lookups: tuple[Lookup, ...]  # At most one for a sum, and two for a dot.
    factors: tuple[Factor, ...]  # With the lookups that have to be stored.
    channels: tuple[Factor, ...]  # Factors that are the same for every edge, and scale the source instead.


def route_of(product: Product, reduction: Reduction, is_update: bool = False) -> Route | None:
    """None if no edge kernel would spare the product an array of edges by width.

    A scaled update takes the edge kernel at any width, since it sums each row's terms before it adds them.
    """
    if is_update and not product.lookups and not is_filler(product):
        return route_of(product, reduction) or _route((), product, reduction, is_worth_it=True)
    if not product.lookups:
        return _route((), product, reduction) if _scales_stored_rows(product, reduction) else None
    if len(product.lookups) == 2 and (route := _route(product.lookups, product, reduction)):
        return route
    return next(filter(None, (_route((lookup,), product, reduction) for lookup in product.lookups)), None)


def is_filler(product: Product) -> bool:
    """Whether the product only stands in where a mask fails, so that it often changes nothing."""
    is_only_constant = not product.factors and not product.lookups
    return bool(product.masks) and (
        is_only_constant or product.constant == 0 or not math.isfinite(product.constant)
    )


def _scales_stored_rows(product: Product, reduction: Reduction) -> bool:
    is_stored_whole = [size(factor.axes) for factor in product.factors] == [size(reduction.axes)]
    is_plain_scatter = is_stored_whole and product.constant == 1 and not product.masks
    is_narrow_filler = is_filler(product) and bool(without(reduction.axes, product.axes))
    return reduction.target is not None and not is_narrow_filler and not is_plain_scatter


def _is_worth_a_scatter(
    factors: tuple[Factor, ...], lookups: tuple[Lookup, ...], width: int, whole: int
) -> bool:
    """XLA makes the updates in one pass, and a plain scatter of narrow rows is faster than an edge sum."""
    stored = sum(size(factor.axes) == whole for factor in factors)
    if stored:
        return stored == 1 and width >= cost.NARROWEST_STORED_ROW
    return not lookups or width >= cost.NARROWEST_LOOKED_UP_ROW


def _route(
    lookups: tuple[Lookup, ...], product: Product, reduction: Reduction, is_worth_it: bool = False
) -> Route | None:
    places = [lookup.place for lookup in lookups] + ([reduction.target] if reduction.target else [])
    indexing = {*product.mask_axes, *(axis for place in places for axis in place.axes)}
    # A table whose rows start after some of its axes is a stack of tables, which needs no transpose.
    stacking = {axis for place in places for axis in place.before}
    row = without(places[0].shared, indexing | stacking) or without(places[0].shared, indexing)
    edge = without(reduction.axes, row)
    is_dot = bool(among(row, reduction.reduced))
    if not (row or is_worth_it) or not indexing or (is_dot and reduction.combine != "sum"):
        return None
    factors = (*product.factors, *(other.rows for other in product.lookups if other not in lookups))
    # Such a factor would make the weights as large as the looked-up rows.
    channels = tuple(factor for factor in factors if factor.axes and not among(factor.axes, edge))
    if lookups and size(places[0].table_axes) > size(reduction.axes):
        channels = ()
    factors = tuple(factor for factor in factors if factor not in channels)
    spans_the_dot = any(among(factor.axes, among(row, reduction.reduced)) for factor in factors)
    if len(lookups) == 2 and (not is_dot or spans_the_dot):
        return None
    is_worth_it = is_worth_it or _is_worth_a_scatter(factors, lookups, size(row), size(reduction.axes))
    if reduction.target and not is_worth_it:
        return None
    if is_dot:
        row = (*without(row, reduction.reduced), *among(row, reduction.reduced))
    # The kernels are fastest when the edges of one stored row follow each other.
    edge = (*without(edge, reduction.reduced), *among(edge, reduction.reduced))
    for place in places:
        if place.table_axes != place.leading(row) + row and size(place.table_axes) > size(reduction.axes):
            return None  # Transposing the table would cost more than storing the rows.
        if size(place.leading(row)) > MAX_ROWS:
            return None
    return Route(is_dot, edge, row, lookups, factors, channels)
