"""The arrays of a region's variables, made on demand while a rewrite's replacement is traced."""

import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Var

from jgather._fuse.analysis.axes import Axes, align
from jgather._fuse.analysis.terms import Factor, Mask, Place
from jgather._fuse.graph import Graph
from jgather._jaxpr import walking
from jgather._jaxpr.walking import Atom


def opaque(factor: jax.Array) -> jax.Array:
    """Changes no bit, but keeps XLA from making 0 of a NaN times a mask cast from booleans."""
    return lax.reduce_precision(factor, jnp.finfo(factor.dtype).nexp, jnp.finfo(factor.dtype).nmant)


def only_if(is_needed: jax.Array, change: Callable[[jax.Array], jax.Array], array: jax.Array) -> jax.Array:
    """`change(array)` or `array`. XLA may copy for a bare `cond`, and hoists work out of a bare loop."""

    def turn(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return ~state[0], lax.cond(state[0], change, lambda x: x, state[1])

    return lax.while_loop(lambda state: state[0], turn, (is_needed, array))[1]


def multiplied(first: jax.Array | None, others: Iterable[tuple[Factor, jax.Array]]) -> jax.Array | None:
    """Times the array of each factor in turn, or over it. None stands for one."""
    for factor, array in others:
        if factor.divides:
            first = (1 if first is None else first) / array
        else:
            first = array if first is None else first * array
    return first


class Values:
    def __init__(self, graph: Graph, known: MutableMapping[Var, Any]) -> None:
        self._graph, self._known = graph, known

    def __getitem__(self, atom: Atom) -> jax.Array:
        if isinstance(atom, Literal):
            return jnp.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
        walking.run(self._graph.cut([atom], self._known)[1], self._known)
        return self._known[atom]

    def apart(self) -> "Values":
        """For a loop's body, whose own arrays must not leak out."""
        return Values(self._graph, ChainMap({}, self._known))

    def product(self, constant: float, factors: Iterable[Factor], axes: Axes, dtype: np.dtype) -> jax.Array:
        """With one axis for each of `axes`, of length 1 where no factor has it. Small factors go first."""
        first = None if constant == 1 else jnp.full((1,) * len(axes), constant, dtype)
        ordered = sorted(factors, key=lambda factor: (factor.divides, factor.atom.aval.size))
        arrays = (align(self[factor.atom], factor.axes, axes).astype(dtype) for factor in ordered)
        is_alone = len(ordered) == 1 and constant == 1
        result = multiplied(first, zip(ordered, arrays if is_alone else map(opaque, arrays), strict=True))
        return jnp.ones((1,) * len(axes), dtype) if result is None else result

    def terms(self, constant: float, factors: Sequence[Factor], axes: Axes, dtype: np.dtype) -> jax.Array:
        """As `product`, but a lone factor keeps its dtype, so that half precision is never stored wide."""
        is_lone = constant == 1 and len(factors) == 1 and not factors[0].divides
        return self.product(constant, factors, axes, factors[0].atom.aval.dtype if is_lone else dtype)

    def rows(self, place: Place, axes: Axes) -> jax.Array:
        return align(place.access.rows(self[place.indices]), place.axes, axes)

    def passes(self, masks: Iterable[Mask], axes: Axes) -> jax.Array:
        tests = [
            self._test(mask.test, axes) if mask.wanted else ~self._test(mask.test, axes) for mask in masks
        ]
        return functools.reduce(operator.and_, tests) if tests else jnp.ones((1,) * len(axes), bool)

    def _test(self, test: Factor | Place, axes: Axes) -> jax.Array:
        if isinstance(test, Factor):
            return align(self[test.atom], test.axes, axes)
        rows = self.rows(test, axes)
        return (rows >= 0) & (rows < test.access.row_count)
