"""The slices of a product become products with slices of the matrix, so that each can move by itself.

This is what a layer on concatenated lookups looks like in the backward pass.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from jax import lax
from jax.extend.core import Var

from jgather._fuse import cost
from jgather._fuse.analysis.primitives import PRIMITIVES, doubt
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards
from jgather._fuse.rules.moves.before_sums import is_only_summed
from jgather._fuse.values import Values
from jgather._jaxpr.walking import bind

Piece = tuple[Var, int, int, int]  # A slice, its axis, its start and its end.


def slices_of_products(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    dot: Any
    for dot in backwards(graph):
        if dot.primitive.name != "dot_general" or doubt(dot) or setting.keeps_bits:
            continue
        (product,) = dot.outvars
        if product in graph.results or product.aval.size <= cost.SMALL:
            continue
        sliced = [_pieces(user) for user in graph.users[product]]
        pieces = [piece for own in sliced for piece in own if piece[0] in graph.users]
        side = int(dot.invars[1].aval.size <= dot.invars[0].aval.size)
        labels = PRIMITIVES["dot_general"].signature(dot)  # type: ignore[misc]
        if not all(sliced) or any(
            axis not in labels[side] or axis in labels[1 - side] for _, axis, _, _ in pieces
        ):
            continue
        spared = product.aval.size - sum(var.aval.size for var, *_ in pieces)  # type: ignore[attr-defined]
        gains = spared > 0 or (spared == 0 and any(is_only_summed(graph, var) for var, *_ in pieces))
        is_wide = any(end - start >= cost.NARROWEST_MOVE for _, _, start, end in pieces)
        if gains and is_wide and len(pieces) <= cost.MOST_SLICES:
            step = _step(dot, side, [(var, labels[side].index(axis), a, b) for var, axis, a, b in pieces])
            yield Rewrite((), Cost(), Cost(), [step], "a product for each slice", is_needed=True)


def _pieces(eqn: Any) -> list[Piece]:
    """Empty unless the equation cuts its operand along one axis."""
    if eqn.primitive.name == "split":
        ends = itertools.pairwise(itertools.accumulate(map(int, eqn.params["sizes"]), initial=0))
        return [(var, eqn.params["axis"], *own) for var, own in zip(eqn.outvars, ends, strict=True)]
    if eqn.primitive.name != "slice" or set(eqn.params["strides"] or [1]) != {1}:
        return []
    shapes = zip(eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape, strict=True)
    cut = [axis for axis, (old, new) in enumerate(shapes) if old != new]
    starts, ends = eqn.params["start_indices"], eqn.params["limit_indices"]
    return [(eqn.outvars[0], axis, starts[axis], ends[axis]) for axis in cut] if len(cut) == 1 else []


def _step(dot: Any, side: int, pieces: list[Piece]) -> Step:
    def product(values: Values, axis: int, start: int, end: int) -> Any:
        operands = [values[atom] for atom in dot.invars]
        operands[side] = lax.slice_in_dim(operands[side], start, end, axis=axis)
        return bind(dot, operands)[0]

    return Step([var for var, *_ in pieces], dot.invars, lambda x: [product(x, *cut) for _, *cut in pieces])
