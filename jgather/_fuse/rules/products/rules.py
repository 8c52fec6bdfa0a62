"""Four passes over the same matches, from those that gain the most to those that only become more exact."""

from collections.abc import Callable, Iterator
from typing import Any

from jgather._fuse import cost
from jgather._fuse.analysis.axes import among, size, without
from jgather._fuse.analysis.reading import constant
from jgather._fuse.analysis.terms import Factor, Product
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Refusal, Rewrite, Setting, Step, backwards
from jgather._fuse.rules.ordering import SINGLE_UPDATE, UPDATE
from jgather._fuse.rules.products import kernels
from jgather._fuse.rules.products.matching import Matcher, Total
from jgather._fuse.rules.products.reductions import Reduction, Route, is_filler, route_of
from jgather._fuse.rules.products.totals import compute_total
from jgather._fuse.rules.products.updates import is_half
from jgather._jaxpr.access import is_indexing, values_of
from jgather._jaxpr.walking import Atom, variables

Found = Iterator[Rewrite | Refusal]


def wide_products(graph: Graph, setting: Setting) -> Found:
    """Those that an edge program could not beat: wide rows with nothing else as large, and sparse updates."""

    def is_best(match: Total) -> bool:
        return all(
            _is_wide_and_whole(reduction) or (bool(match.starts) and _is_sparse(reduction))
            for _, reduction in match.reductions
        )

    return _for_speed(graph, setting, Matcher(graph), is_best)


def products(graph: Graph, setting: Setting) -> Found:
    return _for_speed(graph, setting, Matcher(graph), lambda _: True)


def scatters(graph: Graph, setting: Setting) -> Found:
    """Of updates that XLA computes and stores."""
    return _for_speed(graph, setting, Matcher(graph, reads_terms=False), lambda _: True)


def half_sums(graph: Graph, _: Setting) -> Found:
    """On every platform and at every size, a scatter in half precision is summed in float32."""
    matcher = Matcher(graph, reads_terms=False, for_speed=False)
    for match in filter(None, map(matcher.match, backwards(graph))):
        yield _rewrite(graph, match, is_needed=True)


def _for_speed(graph: Graph, setting: Setting, matcher: Matcher, is_wanted: Callable[[Total], bool]) -> Found:
    if setting.why_no_kernels or (setting.keeps_bits and matcher.reads_terms):
        return
    for match in filter(is_wanted, filter(None, map(matcher.match, backwards(graph)))):
        rewrite = _rewrite(graph, match)
        if cost.is_small(rewrite.lookups):
            yield Refusal(rewrite.lookups, "it is too small to gain")
        elif _copies_its_table(match, rewrite) or any(
            cost.is_updated_in_place(graph, eqn) for eqn in rewrite.lookups
        ):
            yield Refusal(rewrite.lookups, "XLA updates these few rows in place")
        elif any(map(is_half, match.root.invars[:1])) or all(
            _is_held(graph, start.atom) for start in match.starts
        ):
            yield rewrite


def _copies_its_table(match: Total, rewrite: Rewrite) -> bool:
    """A kernel cannot read the table that it overwrites. Beside many lookups, the copy is no matter."""
    gathers: list[Any] = [eqn for eqn in rewrite.lookups if eqn.primitive.name == "gather"]
    own = [eqn for eqn in gathers if any(eqn.invars[0] is start.atom for start in match.starts)]
    return any(values_of(eqn).aval.size < cost.RARE * eqn.invars[0].aval.size for eqn in own)


def _is_held(graph: Graph, start: Atom) -> bool:
    """Otherwise XLA computes it in the pass that uses the sum."""
    return cost.is_written(graph, start) or constant(graph, start) is not None


def _routes(reduction: Reduction) -> list[tuple[Product, Route]]:
    return [(p, route) for p in reduction.term if not is_filler(p) and (route := route_of(p, reduction))]


def _is_wide_and_whole(reduction: Reduction) -> bool:
    routes, whole = _routes(reduction), size(reduction.axes)
    has_full_factor = any(size(factor.axes) == whole for _, route in routes for factor in route.factors)
    narrowest = cost.WIDE_ROW * len(routes)  # Each takes a pass over the edges, where a program takes one.
    return bool(routes) and not has_full_factor and all(size(route.row) >= narrowest for _, route in routes)


def _is_sparse(reduction: Reduction) -> bool:
    return size(reduction.axes) <= size(reduction.result_axes)


def _rewrite(graph: Graph, match: Total, is_needed: bool = False) -> Rewrite:
    (result,) = match.root.outvars
    atoms = variables(match.atoms())
    inputs, eqns = graph.cut([result], set(atoms))
    lookups = list(filter(is_indexing, eqns))
    first = match.reductions[0][1]
    overwritten = (
        [match.starts[0].atom, first.target.indices] if len(match.starts) == 1 and first.target else []
    )
    writes = sum(not product.is_zero for _, reduction in match.reductions for product in reduction.term)
    update = SINGLE_UPDATE if writes == 1 else UPDATE

    step = Step(
        [result],
        [*overwritten, *atoms, *inputs],
        lambda x: [compute_total(match, x)],
        update if len(variables(overwritten)) == 2 else "sum",
    )
    after = cost.total(_kernel_cost(graph, reduction) for _, reduction in match.reductions)
    after += cost.forcing(graph, atoms)
    if not match.starts:
        after += cost.writing(cost.nbytes(result))
    # Without a start, the first reduction writes the table that the others update.
    updates = [x for n, (_, x) in enumerate(match.reductions) if match.starts or (n and _is_sparse(x))]
    if updates:
        after += Cost(cost.update((size(x.target.axes), size(x.axes)) for x in updates if x.target))
    if len(lookups) == 1 and any(len(route.lookups) == 2 for _, route in _routes(first)):
        # A norm of rows that are read anyway costs XLA next to nothing, in any dtype.
        own = graph.only_for(result, eqns)
        if lookups[0] not in own:
            eqns = [eqn for eqn in own if eqn.primitive.name != "convert_element_type"]
    is_plain = not any(_routes(reduction) for _, reduction in match.reductions)
    # It becomes more exact. An update around it need not join in, unless that gains.
    is_alone = not match.starts or is_half(result)
    is_needed |= (
        is_plain and is_alone and first.combine == "sum" and any(is_half(values_of(eqn)) for eqn in lookups)
    )
    return Rewrite(
        lookups, cost.on_xla(graph, eqns), after, [step], _described(match), is_needed, counted=eqns
    )


def _kernel_cost(graph: Graph, reduction: Reduction) -> Cost:
    if routes := _routes(reduction):
        # What stands in under the user's own mask must be looked at too, since it may be NaN.
        masked = [
            p for p in reduction.term if is_filler(p) and any(isinstance(x.test, Factor) for x in p.masks)
        ]
        filling = Cost(sum(cost.filler(size(set(p.axes))) for p in masked if not p.is_zero))
        return filling + cost.total(_route_cost(route, reduction) for _, route in routes)
    assert reduction.target
    target, whole = reduction.target, size(reduction.axes)
    order = (*target.before, *without(target.axes, target.shared), *without(target.shared, target.before))
    total = Cost(cost.scatter_kernel(size(target.axes), whole)) + cost.writing(
        4 * whole * (order != reduction.axes)
    )
    if len(target.indexed) > 1:
        total += cost.writing(4 * size(target.axes))  # One id for each lookup.
    if size(without(target.before, target.axes)) > 1:
        total += cost.turning(graph, (atom for product in reduction.term for atom in product.atoms()))
    return total


def _route_cost(route: Route, reduction: Reduction) -> Cost:
    """With the ids, weights and rows that the kernel must be given, where the program does not hold them."""
    edges, row = size(route.edge), route.row
    places = [*(lookup.place for lookup in route.lookups), *filter(None, [reduction.target])]
    elements = sum(edges for place in places if size(place.axes) < edges)
    elements += sum(
        size(place.table_axes) for place in places if place.table_axes != place.leading(row) + row
    )
    dense, factors = kernels.dense_rows(route, reduction)
    spanned = {axis for factor in factors for axis in factor.axes}
    heads = size(without(row, reduction.reduced) if route.is_dot else among(row, spanned))
    if len(route.lookups) < 1 + route.is_dot:
        elements += _copied(dense, size(among(route.edge, (a for x in dense for a in x.axes))) * size(row))
    if factors and not route.is_dot:
        are_widened = any(is_half(factor.atom) for factor in factors)
        elements += edges * heads if are_widened else _copied(factors, edges * heads)
    all_heads = edges * (heads if heads < size(row) else 1)
    time = cost.edge_kernel(all_heads, size(reduction.axes), edges * bool(reduction.target), route.is_dot)
    return Cost(time) + cost.writing(4 * elements)


def _copied(factors: list[Factor], elements: int) -> int:
    return 0 if [size(factor.axes) for factor in factors] == [elements] else elements


def _described(match: Total) -> str:
    kinds = []
    for _, reduction in match.reductions:
        routes = [route for product in reduction.term if (route := route_of(product, reduction))]
        kinds += ["edge dot" if route.is_dot else f"edge {reduction.combine}" for route in routes]
        kinds += [] if routes else [f"scatter {reduction.combine}"]
    is_in_place = match.starts and match.reductions[0][1].combine == "sum"
    return " and ".join(dict.fromkeys(kinds)) + (" onto an array" if is_in_place else "")
