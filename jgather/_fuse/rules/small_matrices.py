"""Linear algebra on many tiny matrices, spelled in element-wise equations that an edge program can hold.

The derivative of `jnp.linalg.det` is an LU decomposition and triangular solves. As library calls they would
store their operands, and cost far more for each matrix than their arithmetic does.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgather._fuse import cost
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards


def small_matrices(graph: Graph, _: Setting) -> Iterator[Rewrite]:
    for eqn in backwards(graph):
        if function := spelling(eqn):
            yield Rewrite((), Cost(), Cost(), [_step(eqn, function)], "arithmetic", is_needed=True)


def _step(eqn: Any, function: Callable[..., list[jax.Array]]) -> Step:
    return Step(eqn.outvars, eqn.invars, lambda values: function(*(values[atom] for atom in eqn.invars)))


def _lu(matrices: jax.Array) -> list[jax.Array]:
    """As in LAPACK: the pivot is the first largest entry, or a NaN in first place, and 0 divides nothing."""
    number = functools.partial(jnp.full, matrices.shape[:-2], dtype=jnp.int32)
    size = matrices.shape[-1]
    # A row carries its first place with it.
    rows = [[*lax.unstack(row, -1), number(n)] for n, row in enumerate(lax.unstack(matrices, -2))]
    pivots = []
    for k in range(size):
        sizes = jnp.stack([abs(row[k]) for row in rows[k:]], -1)
        sizes = jnp.where(
            jnp.isnan(sizes),
            jnp.where(lax.broadcasted_iota(jnp.int32, sizes.shape, sizes.ndim - 1) == 0, jnp.inf, -1),
            sizes,
        )
        pivot = k + lax.argmax(sizes, sizes.ndim - 1, jnp.int32) if k < size - 1 else number(k)
        pivots.append(pivot)
        for i in range(k + 1, size):
            choose = functools.partial(lax.select, pivot == i)
            rows[k], rows[i] = list(map(choose, rows[i], rows[k])), list(map(choose, rows[k], rows[i]))
        divisor = jnp.where(rows[k][k] == 0, 1, rows[k][k])
        for row in rows[k + 1 :]:
            row[k] = row[k] / divisor
            row[k + 1 : size] = [row[j] - row[k] * rows[k][j] for j in range(k + 1, size)]
    factors = jnp.stack([jnp.stack(row[:size], -1) for row in rows], -2)
    return [factors, jnp.stack(pivots, -1), jnp.stack([row[size] for row in rows], -1)]


def _triangular_solve(
    matrices: jax.Array,
    sides: jax.Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> list[jax.Array]:
    del conjugate_a  # The numbers are real.
    is_transposed, axis = transpose_a == left_side, -2 if left_side else -1
    entries = [lax.unstack(line, -1) for line in lax.unstack(matrices, -1 if is_transposed else -2)]
    unknowns = list(lax.unstack(sides, axis))
    order = range(len(unknowns))[:: 1 if lower != is_transposed else -1]
    for solved, i in enumerate(order):
        for j in order[:solved]:
            unknowns[i] = unknowns[i] - entries[i][j][..., None] * unknowns[j]
        if not unit_diagonal:
            unknowns[i] = unknowns[i] / entries[i][i][..., None]
    return [jnp.stack(unknowns, axis)]


_SPELLINGS: dict[str, tuple[Callable[..., list[jax.Array]], set[str]]] = {
    "lu": (_lu, set()),
    "triangular_solve": (
        _triangular_solve,
        {"left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"},
    ),
}


def spelling(eqn: Any) -> Callable[..., list[jax.Array]] | None:
    """A function with the equation's results, if it is such linear algebra."""
    function, parameters = _SPELLINGS.get(eqn.primitive.name, (None, None))
    if function is None or set(eqn.params) != parameters:
        return None
    arrays = [atom.aval for atom in eqn.invars]
    *batch, rows, columns = arrays[0].shape
    are_tiny = rows == columns and all(max(x.shape[-2:]) <= cost.LARGEST_SPELLED_MATRIX for x in arrays)
    are_real = all(x.dtype.name in ("float32", "float64") for x in arrays)
    are_many = math.prod(batch) >= cost.FEWEST_SPELLED_MATRICES
    return functools.partial(function, **eqn.params) if are_tiny and are_real and are_many else None
