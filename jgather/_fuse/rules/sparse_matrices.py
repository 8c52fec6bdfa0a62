"""Writes the products of `jax.experimental.sparse` as lookups, for the later rules to take."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jgather._fuse import cost
from jgather._fuse.analysis.primitives import is_float
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards


def sparse_matrices(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    eqn: Any
    for eqn in backwards(graph):
        spell = _SPELLINGS.get(eqn.primitive.name)
        if spell is None or setting.why_no_kernels or not is_float(eqn.outvars[0]):
            continue
        (contracted, other), (batches, _) = eqn.params["dimension_numbers"]
        dtypes = {atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars) if is_float(atom)}
        arrays = [atom for atom in eqn.invars if is_float(atom)]
        if (
            not batches
            and len(dtypes) == 1
            and len(arrays) == 2
            and (function := spell(eqn, contracted, other))
        ):
            yield Rewrite((), Cost(), Cost(), [_step(eqn, function)], "lookups", is_needed=True)


def _step(eqn: Any, function: Callable[..., jax.Array]) -> Step:
    return Step(eqn.outvars, eqn.invars, lambda values: [function(*(values[atom] for atom in eqn.invars))])


def _rows(dense: jax.Array, axis: int, ids: jax.Array) -> jax.Array:
    """A matrix is padded with entries whose ids are out of range."""
    return jnp.moveaxis(dense, axis, 0).at[ids].get(mode="fill", fill_value=0)


def _times_dense(eqn: Any, contracted: Any, other: Any) -> Callable[..., jax.Array] | None:
    """A function of the entries, their row and column ids, and the dense operand."""
    data, result = eqn.invars[0].aval, eqn.outvars[0].aval
    if data.ndim != 1 or len(eqn.params["lhs_spinfo"].shape) != 2 or len(contracted) != 1:
        return None
    if data.size * (result.size // result.shape[0]) <= cost.SMALL:
        return None

    def product(data: jax.Array, ids: tuple[jax.Array, jax.Array], dense: jax.Array) -> jax.Array:
        terms = _rows(dense, other[0], ids[contracted[0]]) * jnp.expand_dims(data, range(1, dense.ndim))
        return jnp.zeros(result.shape, result.dtype).at[ids[1 - contracted[0]]].add(terms)

    return product


def _bcoo(eqn: Any, contracted: Any, other: Any) -> Callable[..., jax.Array] | None:
    product = _times_dense(eqn, contracted, other)
    if product is None or eqn.invars[1].aval.shape[1:] != (2,):
        return None
    return lambda data, indices, dense: product(data, (indices[:, 0], indices[:, 1]), dense)


def _bcsr(eqn: Any, contracted: Any, other: Any) -> Callable[..., jax.Array] | None:
    product, result = _times_dense(eqn, contracted, other), eqn.outvars[0].aval
    if product is None or result.size < cost.WIDE_ROW * result.shape[0]:
        return None  # JAX has a kernel of its own, which is good on narrow rows.

    def function(data: jax.Array, columns: jax.Array, offsets: jax.Array, dense: jax.Array) -> jax.Array:
        starts = jnp.zeros(columns.shape, offsets.dtype).at[offsets].add(1)
        return product(data, (jnp.cumsum(starts) - 1, columns), dense)

    return function


def _sampled(eqn: Any, contracted: Any, other: Any) -> Callable[..., jax.Array] | None:
    """Each entry of the result is the dot of a row of each operand."""
    first, second, indices = (atom.aval for atom in eqn.invars)
    if indices.shape[1:] != (2,) or not first.ndim == second.ndim == len(contracted) + 1 <= 2:
        return None
    if indices.shape[0] * (first.shape[contracted[0]] if contracted else 1) <= cost.SMALL:
        return None

    def function(first: jax.Array, second: jax.Array, indices: jax.Array) -> jax.Array:
        axes = (1 - contracted[0], 1 - other[0]) if contracted else (0, 0)
        terms = _rows(first, axes[0], indices[:, 0]) * _rows(second, axes[1], indices[:, 1])
        return terms.sum(1) if contracted else terms

    return function


_SPELLINGS = {"bcoo_dot_general": _bcoo, "bcsr_dot_general": _bcsr, "bcoo_dot_general_sampled": _sampled}
