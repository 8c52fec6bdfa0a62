"""Reductions, running sums and products within one edge."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jgather._backends.cpu.programs.elementwise import Numbers, cast, formula
from jgather._backends.cpu.programs.graph import aval_of, require_room
from jgather._backends.cpu.programs.simplifying import SimplifyingGraph
from jgather._base.dtypes import identity

_LONGEST_CHAIN = 16  # Of additions, so that a long sum does not drift.

REDUCTIONS = {f"reduce_{name}": name for name in ("sum", "prod", "max", "min", "and", "or", "xor")}
_RUNNING = {f"cum{name}": name for name in ("sum", "prod", "max", "min")}

PRIMITIVES = frozenset((*REDUCTIONS, *_RUNNING, "argmax", "argmin", "dot_general"))


def translate(graph: SimplifyingGraph, eqn: JaxprEqn, *operands: np.ndarray) -> np.ndarray:
    name, params = eqn.primitive.name, eqn.params
    sources = [Numbers(graph, aval_of(x).dtype) for x in eqn.invars]
    shape, dtype = aval_of(eqn.outvars[0]).shape, aval_of(eqn.outvars[0]).dtype
    target = Numbers(graph, dtype)
    if name == "dot_general":
        left, right = (
            cast(as_matrices(x, product_axes(eqn, side)), sources[side], target)
            for side, x in enumerate(operands)
        )
        return products(target, left, right).reshape(shape)
    if name in _RUNNING:
        order = slice(None, None, -1 if params["reverse"] else 1)
        combine = _combiner(_RUNNING[name], target)
        lines = np.moveaxis(operands[0], params["axis"], -1)[..., order]
        running = [list(itertools.accumulate(line, combine)) for line in _lines(lines, lines.shape[:-1])]
        return np.moveaxis(np.array(running, np.int64).reshape(lines.shape)[..., order], -1, params["axis"])
    axes = params["axes"]
    rows = _lines(np.moveaxis(operands[0], axes, range(-len(axes), 0)), shape)
    if name in REDUCTIONS:
        results = [reduce(REDUCTIONS[name], target, row) for row in rows]
    else:
        results = [_first_extreme(name == "argmax", sources[0], target, row) for row in rows]
    return np.array(results, np.int64).reshape(shape)


def reduce(reducer: str, on: Numbers, terms: Sequence[int]) -> int:
    if not terms:
        if reducer in ("and", "or", "xor"):
            return on.constant(~np.zeros((), on.dtype) if reducer == "and" else 0)
        return on.constant(identity(reducer, on.dtype))
    if len(terms) > _LONGEST_CHAIN:
        chains = [terms[at : at + _LONGEST_CHAIN] for at in range(0, len(terms), _LONGEST_CHAIN)]
        return reduce(reducer, on, [reduce(reducer, on, chain) for chain in chains])
    return functools.reduce(_combiner(reducer, on), terms)


ProductAxes = tuple[Sequence[int], Sequence[int], Sequence[int]]  # Batch, free and contracted.


def product_axes(eqn: JaxprEqn, side: int) -> ProductAxes:
    contracted, batch = (pair[side] for pair in eqn.params["dimension_numbers"])
    rank = aval_of(eqn.invars[side]).ndim
    return batch, [axis for axis in range(rank) if axis not in (*batch, *contracted)], contracted


def as_matrices(x: Any, axes: Sequence[Sequence[int]]) -> Any:
    """`x` with each group of axes merged into one."""
    lengths = [math.prod(x.shape[axis] for axis in group) for group in axes]
    return x.transpose([axis for group in axes for axis in group]).reshape(lengths)


def products(on: Numbers, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`[batch, m, n]` from `[batch, m, k]` and `[batch, n, k]`."""
    require_room(left.size * right.shape[1])
    multiply = formula("and" if on.is_bool else "mul", on)
    sums = [
        reduce("or" if on.is_bool else "sum", on, list(map(multiply, row, column)))
        for rows, columns in zip(left.tolist(), right.tolist(), strict=True)
        for row in rows
        for column in columns
    ]
    return np.array(sums, np.int64).reshape(*left.shape[:2], right.shape[1])


def _combiner(reducer: str, on: Numbers) -> Callable[[int, int], int]:
    return formula({"sum": "add", "prod": "mul"}.get(reducer, reducer), on)


def _lines(x: np.ndarray, kept: Sequence[int]) -> list[list[int]]:
    count = math.prod(kept)
    return x.reshape(count, x.size // max(count, 1)).tolist()


def _first_extreme(is_max: bool, on: Numbers, positions: Numbers, terms: Sequence[int]) -> int:
    """As in JAX, a NaN beats any number."""
    best, position = terms[0], positions.constant(0)
    for number, term in enumerate(terms[1:], 1):
        stays = on("le", term, best) if is_max else on("le", best, term)
        if on.is_float:
            stays = on.graph.apply("bit_or", "uint32", stays, on("ne", best, best))
        best, position = (
            on("select", stays, best, term),
            positions("select", stays, position, positions.constant(number)),
        )
    return position
