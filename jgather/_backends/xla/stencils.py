"""The cells that a grid call's points touch, and their weights, in pure `lax`."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgather._base.canonical import is_static, size_vector
from jgather._base.grids import PRIMES, GridCall, period_of

Taps = tuple[Any, ...]  # A corner's tap on each axis: an int, or an array that meets the points.
Orders = tuple[int, ...]  # How often each axis's share is differentiated.

_BITS_IN_A_STEP = 18  # Of a long division. float32 finds so short a quotient to within a tenth.


def total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def weighted(weight: jax.Array, x: jax.Array) -> jax.Array:
    """A weight of 0 hides even a number that is not finite."""
    return jnp.where(weight == 0, 0, weight.astype(x.dtype) * x)


class Stencil:
    def __init__(self, call: GridCall) -> None:
        self._call, self._spline = call, call.spline
        coords = jnp.unstack(call.coords, axis=-1)
        self.is_finite = functools.reduce(jnp.logical_and, map(jnp.isfinite, coords))
        self._centres, self._fractions = zip(*map(self._split, coords), strict=True)
        self._ones = jnp.ones_like(self._fractions[0])
        # Many corners have each of these.
        self._shares, self._cells = functools.cache(self._find_shares), functools.cache(self._find_cells)
        self._wrapped = functools.cache(self._find_wrapped)

    def spread(self, x: jax.Array) -> jax.Array:
        """A number for each point, ready to meet its channels."""
        return jnp.expand_dims(x, range(x.ndim, x.ndim + len(self._call.channels_shape)))

    @functools.cached_property
    def terms(self) -> dict[Orders, jax.Array]:
        """The derivative along the call's directions, as a factor for each partial derivative."""
        terms = {(0,) * self._call.depth: self._ones}
        for direction in self._call.directions:
            given, earlier, terms = jnp.unstack(direction.astype(self._ones.dtype), axis=-1), terms, {}
            steps = [self.unless_flat(axis, step) for axis, step in enumerate(given)]
            for orders, factor in earlier.items():
                for axis, step in enumerate(steps):
                    if orders[axis] < self._spline.degree:
                        higher = (*orders[:axis], orders[axis] + 1, *orders[axis + 1 :])
                        terms[higher] = terms.get(higher, 0) + factor * step
        return terms

    def unless_flat(self, axis: int, slope: jax.Array) -> jax.Array:
        """0 where clipping makes all of an axis's taps one cell. Their slopes cancel, but with rounding."""
        if self._call.boundary != "clip":
            return slope
        return jnp.where(self._cells(axis, 0) == self._cells(axis, self._spline.degree), 0, slope)

    def share(self, axis: int, tap: Any, order: int) -> jax.Array:
        return _pick(self._shares(axis, order), tap)

    def product(self, taps: Taps, orders: Orders, without: int | None = None) -> jax.Array:
        shares = [self.share(axis, tap, orders[axis]) for axis, tap in enumerate(taps) if axis != without]
        return functools.reduce(operator.mul, shares or [self._ones])

    def weight(self, taps: Taps) -> jax.Array:
        if not self._call.directions:
            return self.product(taps, (0,) * len(taps))
        return total(weighted(self.product(taps, orders), factor) for orders, factor in self.terms.items())

    def ids(self, taps: Taps) -> jax.Array:
        """The pair's ids for a corner, out of range where it lies outside."""
        call = self._call
        find = [self._cells if isinstance(tap, int) else self._find_cells for tap in taps]
        cells = [find[axis](axis, tap) for axis, tap in enumerate(taps)]
        if call.boundary == "hash":
            rows = functools.reduce(operator.xor, cells) % jnp.asarray(call.sizes[0], jnp.uint32)
            cells = [rows.astype(jnp.int32)]
        ids = jnp.stack([self.spread(cell) for cell in jnp.broadcast_arrays(*cells)], -1)
        return ids if call.origin is None else ids - size_vector(tuple(call.origin), ids)

    def _split(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The cell that the taps lie around, as a float, and the fraction."""
        centre = jnp.floor(x)
        fraction = x - centre
        if self._spline.taps % 2:  # Adding a half first could round.
            is_above = fraction >= 0.5
            centre = jnp.where(is_above, centre + 1, centre)
            fraction = jnp.where(is_above, fraction - 0.5, fraction + 0.5)
        return centre, fraction.astype(self._call.weights_dtype)

    def _find_shares(self, axis: int, order: int) -> list[jax.Array]:
        spline, fraction, shares = self._spline, self._fractions[axis], []
        for tap in range(spline.taps):
            x = 1 - fraction if spline.is_mirrored(tap) else fraction
            highest, *lower = reversed(spline.coefficients(tap, order))
            share = jnp.full_like(x, highest)
            for coefficient in lower:
                share = share * x + coefficient if coefficient else share * x
            shares.append(share)
        return shares

    def _find_cells(self, axis: int, tap: Any) -> jax.Array:
        """A tap's cell, which under "fill" may lie outside. Under "hash", its key."""
        boundary, centres = self._call.boundary, self._centres[axis]
        step = jnp.asarray(tap - self._spline.taps_below, jnp.int32)
        if boundary == "hash":
            return (_saturated(centres) + step).astype(jnp.uint32) * np.uint32(PRIMES[axis])
        size = jnp.asarray(self._call.sizes[axis], jnp.int32)
        if boundary == "fill":
            return _saturated(centres) + step  # If this overflows, it is still outside.
        if boundary == "clip":
            return jnp.clip(_saturated(centres), -step, size - 1 - step) + step
        period = jnp.asarray(self._period(axis), jnp.int32)
        cell = self._wrapped(axis) - (period - step % period)  # In this order nothing overflows.
        cell = jnp.where(cell < 0, cell + period, cell)
        if boundary == "wrap":
            return cell
        return jnp.where(cell < size, cell, period - int(boundary == "reflect") - cell)

    def _period(self, axis: int) -> Any:
        return period_of(self._call.boundary, self._call.sizes[axis])

    def _find_wrapped(self, axis: int) -> jax.Array:
        """The cell that the taps lie around, within the axis's first period."""
        centres, length = self._centres[axis], self._period(axis)
        period, digits = jnp.asarray(length, jnp.int32), jnp.finfo(centres.dtype).nmant + 1
        if digits >= 31 or (is_static((length,)) and length <= 2**digits):
            far = lax.rem(centres, period.astype(centres.dtype)).astype(jnp.int32)
        else:
            far = _congruent(centres, period)
        return jnp.where(jnp.abs(centres) < 2.0**31, centres.astype(jnp.int32), far) % period


def _congruent(centres: jax.Array, period: jax.Array) -> jax.Array:
    """For large float32 numbers: int32 ones with the same remainders, by a period that float32 would round.

    This is long division. Each quotient is estimated in floats, closely enough that what is left fits int32,
    where the overflows of the two products cancel.
    """
    mantissa, exponent = jnp.frexp(centres)
    rest = (mantissa * 2**24).astype(jnp.int32) % period
    for done in range(24, jnp.finfo(np.float32).maxexp, _BITS_IN_A_STEP):
        factor = jnp.int32(1) << jnp.clip(exponent - done, 0, _BITS_IN_A_STEP)
        quotient = jnp.round(rest.astype(np.float32) * factor.astype(np.float32) / period.astype(np.float32))
        rest = rest * factor - quotient.astype(jnp.int32) * period
    return rest


def _pick(choices: list[jax.Array], tap: Any) -> jax.Array:
    if isinstance(tap, int):
        return choices[tap]
    return lax.select_n(*jnp.broadcast_arrays(tap, *choices))


def _saturated(centres: jax.Array) -> jax.Array:
    inside = jnp.clip(centres, -(2.0**31), 2.0**31).astype(jnp.int32)
    return jnp.where(centres >= 2.0**31, np.int32(2**31 - 1), inside)
