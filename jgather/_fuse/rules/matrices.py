"""A product with a looked-up matrix becomes `gather_matmul`, and so does its gradient in the matrices."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jgather._base.dtypes import accumulator
from jgather._fuse import cost
from jgather._fuse.analysis import axes
from jgather._fuse.analysis.axes import Axes, Dims, among, arrange, flat, size, without
from jgather._fuse.analysis.primitives import doubt, is_float
from jgather._fuse.analysis.reading import constant, fill_of, known_maker, place_of, stored
from jgather._fuse.analysis.terms import Factor, Place
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards
from jgather._fuse.rules.common import PLAN
from jgather._fuse.values import Values
from jgather._jaxpr.walking import Atom, variables
from jgather._primitives import matmuls


def looked_up_matrices(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    if setting.keeps_bits or (setting.why_no_kernels and setting.memory is None):
        return
    for eqn in backwards(graph):
        match = _MATCHES.get(eqn.primitive.name)
        if match and not doubt(eqn) and is_float(eqn.outvars[0]) and (rewrite := match(graph, eqn)):
            yield rewrite


def _factors(graph: Graph, eqn: JaxprEqn | None, dims: Dims) -> list[Factor]:
    """The two operands of a product with these dims, or none."""
    is_product = eqn and eqn.primitive.name in ("mul", "dot_general") and all(map(is_float, eqn.invars))
    found = axes.operand_dims(eqn, dims) if eqn and is_product else None
    if not eqn or not found:
        return []
    factors = [stored(graph, atom, own) for atom, own in zip(eqn.invars, found, strict=True)]
    # An axis along which both are only repeated still counts in a sum.
    return [] if without(flat(found[0]), flat(dims) + factors[0].axes + factors[1].axes) else factors


def _terms(graph: Graph, atom: Atom, dims: Dims) -> tuple[list[Factor], Any]:
    whole = stored(graph, atom, dims)
    maker = known_maker(graph, whole.atom)
    return _factors(graph, maker, whole.dims), maker.params.get("precision") if maker else None


def _product(graph: Graph, root: Any) -> Rewrite | None:
    (result,) = root.outvars
    result_dims = axes.name(result.aval.shape)
    if root.primitive.name == "dot_general":
        factors, precision = _factors(graph, root, result_dims), root.params["precision"]
    else:
        dims = (axes.operand_dims(root, result_dims) or [()])[0]
        factors, precision = _terms(graph, root.invars[0], dims)
        if set(flat(dims)) != {axis for factor in factors for axis in factor.axes}:
            return None
    for rows, matrices in (factors, factors[::-1]) if factors else ():
        gather = known_maker(graph, matrices.atom)
        place = place_of(gather, matrices.dims) if gather and gather.primitive.name == "gather" else None
        if gather and place and not among(place.axes, place.shared):
            inner, outer = among(place.shared, rows.axes), without(place.shared, rows.axes)
            is_plain = not without(rows.axes, place.axes + inner) and not among(inner, flat(result_dims))
            if is_plain and not without(outer, flat(result_dims)):
                emit = _emit_product(
                    gather, place, rows, (inner, outer), result_dims, result.aval.dtype, precision
                )
                return _rewrite(
                    graph, result, gather, place, (inner, outer), [rows.atom, *gather.invars], emit
                )
    return None


def _emit_product(
    gather: JaxprEqn,
    place: Place,
    rows: Factor,
    sides: tuple[Axes, Axes],
    dims: Dims,
    dtype: Any,
    precision: Any,
) -> Callable[[Values], jax.Array]:
    def emit(values: Values) -> jax.Array:
        (inner, outer), wide = sides, accumulator(dtype)
        is_transposed = place.shared == outer + inner
        order = (place.indexed, *(sides[::-1] if is_transposed else sides))
        table = arrange(values[gather.invars[0]], place.table_axes, order)
        x = arrange(values[rows.atom], rows.axes, (place.axes, inner))
        ids = values.rows(place, place.axes).ravel()
        y = matmuls.grouped_product(x, table, ids, wide, PLAN, transposed=is_transposed, precision=precision)
        if not place.access.clamps:
            filled = (x.astype(wide) * fill_of(gather)).sum(1, keepdims=True)
            y = jnp.where(((ids >= 0) & (ids < len(table)))[:, None], y, filled)
        every, kept = place.axes + outer, flat(dims)
        y = y.reshape([axis.size for axis in every]).sum([every.index(axis) for axis in without(every, kept)])
        return arrange(y, among(every, kept), dims).astype(dtype)

    return emit


def _gradient(graph: Graph, scatter: Any) -> Rewrite | None:
    (start, indices, updates), (result,) = scatter.invars, scatter.outvars
    dims = axes.name(updates.aval.shape)
    place, (factors, precision) = place_of(scatter, dims), _terms(graph, updates, dims)
    if not place or not factors or among(place.axes, place.shared):
        return None
    factors.sort(key=lambda factor: place.shared[:1] != among(place.shared, factor.axes)[:1])
    first, second = (without(factor.axes, place.axes) for factor in factors)
    if among(first, second) or set(first + second) != set(place.shared):
        return None

    def emit(values: Values) -> jax.Array:
        x, y = (
            arrange(values[f.atom], f.axes, (place.axes, own))
            for f, own in zip(factors, (first, second), strict=True)
        )
        ids, wide = values.rows(place, place.axes).ravel(), accumulator(result.aval.dtype)
        sums = matmuls.grouped_outer(x, y, ids, size(place.indexed), wide, PLAN, precision=precision)
        sums = arrange(sums, place.indexed + first + second, place.table_dims)
        return (sums if constant(graph, start) == 0 else sums + values[start].astype(wide)).astype(
            result.aval.dtype
        )

    return _rewrite(
        graph, result, scatter, place, (first, second), [start, indices, *(f.atom for f in factors)], emit
    )


def _rewrite(
    graph: Graph,
    result: Any,
    lookup: JaxprEqn,
    place: Place,
    sides: tuple[Axes, Axes],
    atoms: list[Atom],
    emit: Callable[[Values], jax.Array],
) -> Rewrite | None:
    count, widths = size(place.axes), list(map(size, sides))
    if min(widths) < cost.NARROWEST_MATRIX or count < cost.ROWS_PER_MATRIX * size(place.indexed):
        return None
    if cost.is_small([lookup]):
        return None
    before = cost.on_xla(graph, graph.cut([result], set(variables(atoms)))[1])
    after = cost.looked_up_matrices(count, widths[0], widths[1], result.aval.dtype.itemsize)
    after += cost.forcing(graph, atoms)
    step = Step([result], atoms, lambda values: [emit(values)], "matmul")
    return Rewrite([lookup], before, after, [step], "gather_matmul", calls_kernels=False)


_MATCHES = {"dot_general": _product, "reduce_sum": _product, "scatter-add": _gradient}
