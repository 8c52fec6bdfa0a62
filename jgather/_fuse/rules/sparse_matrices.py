"""Writes the products of `jax.experimental.sparse` as lookups, for the later rules to take."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jgather._fuse import cost
from jgather._fuse.analysis.primitives import is_float
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards

Spelling = Callable[..., jax.Array]  # From an equation's operands to its result.
Ids = tuple[jax.Array, jax.Array]


def sparse_matrices(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    eqn: Any
    for eqn in backwards(graph):
        spell = _SPELLINGS.get(eqn.primitive.name)
        if spell is None or setting.why_no_kernels or not is_float(eqn.outvars[0]):
            continue
        dtypes = {atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars) if is_float(atom)}
        arrays = [atom for atom in eqn.invars if is_float(atom)]
        if len(dtypes) == 1 and len(arrays) == 2 and (function := spell(eqn)):
            yield Rewrite((), Cost(), Cost(), [_step(eqn, function)], "lookups", is_needed=True)


def _step(eqn: Any, function: Spelling) -> Step:
    return Step(eqn.outvars, eqn.invars, lambda values: [function(*(values[atom] for atom in eqn.invars))])


def _rows(dense: jax.Array, axis: int, ids: jax.Array) -> jax.Array:
    """A matrix is padded with entries whose ids are out of range."""
    return jnp.moveaxis(dense, axis, 0).at[ids].get(mode="fill", fill_value=0)


def _times_dense(eqn: Any, ids_of: Callable[..., Ids]) -> Spelling | None:
    """For a matrix, or a stack of them. `ids_of` gives the row and column of each entry of one matrix."""
    (contracted, other), (batches, dense_batches) = eqn.params["dimension_numbers"]
    data, result, count = eqn.invars[0].aval, eqn.outvars[0].aval, len(batches)
    is_a_stack = tuple(batches) == tuple(range(count)) and data.ndim == count + 1
    if not is_a_stack or len(eqn.params["lhs_spinfo"].shape) != count + 2 or len(contracted) != 1:
        return None
    if data.shape[-1] * (result.size // result.shape[count]) <= cost.SMALL:
        return None
    summed = contracted[0] - count

    def product(dense: jax.Array, data: jax.Array, *indices: jax.Array) -> jax.Array:
        ids = ids_of(*indices)
        terms = _rows(dense, 0, ids[summed]) * jnp.expand_dims(data, range(1, dense.ndim))
        return jnp.zeros(result.shape[count:], result.dtype).at[ids[1 - summed]].add(terms)

    def products(*operands: jax.Array) -> jax.Array:
        *sparse, dense = operands
        function: Spelling = product
        for axis in reversed(range(count)):
            # Under `vmap`, a matrix that all examples share has a batch axis of length 1.
            in_axes = [None if x.shape[axis] == 1 else 0 for x in sparse]
            sparse = [x.squeeze(axis) if x.shape[axis] == 1 else x for x in sparse]
            function = jax.vmap(function, (0, *in_axes))
        return function(jnp.moveaxis(dense, (*dense_batches, *other), range(count + 1)), *sparse)

    return products


def _bcoo(eqn: Any) -> Spelling | None:
    has_two_ids = eqn.invars[1].aval.shape[-1] == 2
    return _times_dense(eqn, lambda indices: (indices[:, 0], indices[:, 1])) if has_two_ids else None


def _bcsr(eqn: Any) -> Spelling | None:
    def ids_of(columns: jax.Array, offsets: jax.Array) -> Ids:
        starts = jnp.zeros(columns.shape, offsets.dtype).at[offsets].add(1)
        return jnp.cumsum(starts) - 1, columns

    # JAX has a kernel of its own, which is good on narrow rows.
    *stack, bounds = eqn.invars[2].aval.shape
    is_narrow = eqn.outvars[0].aval.size < cost.WIDE_ROW * math.prod(stack) * (bounds - 1)
    return None if is_narrow else _times_dense(eqn, ids_of)


def _sampled(eqn: Any) -> Spelling | None:
    """Each entry of the result is the dot of a row of each operand."""
    (contracted, other), (batches, _) = eqn.params["dimension_numbers"]
    first, second, indices = (atom.aval for atom in eqn.invars)
    if batches or indices.shape[1:] != (2,) or not first.ndim == second.ndim == len(contracted) + 1 <= 2:
        return None
    if indices.shape[0] * (first.shape[contracted[0]] if contracted else 1) <= cost.SMALL:
        return None

    def function(first: jax.Array, second: jax.Array, indices: jax.Array) -> jax.Array:
        axes = (1 - contracted[0], 1 - other[0]) if contracted else (0, 0)
        terms = _rows(first, axes[0], indices[:, 0]) * _rows(second, axes[1], indices[:, 1])
        return terms.sum(1) if contracted else terms

    return function


_SPELLINGS = {"bcoo_dot_general": _bcoo, "bcsr_dot_general": _bcsr, "bcoo_dot_general_sampled": _sampled}
