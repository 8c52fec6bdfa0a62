"""Integers of several words, for sums that no dtype can hold."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Words = list[jax.Array]  # Unsigned, lowest first, in two's complement.


def from_digits(digits: Sequence[Words], bits: int) -> Words:
    """The number that has these digits in base `2**bits`, highest first. A digit may have any value."""
    number, *lower = digits
    for digit in lower:
        number = _plus(_shifted(number, bits), digit)
    return number


def extended(x: jax.Array, count: int) -> Words:
    """`x`, read as signed, in `count` words."""
    word = x.astype(f"u{x.dtype.itemsize}")
    return [word, *[_sign(word)] * (count - 1)]


def floor_divide(dividend: Words, divisor: Words) -> jax.Array:
    """The lowest word of the quotient, or 0 where the divisor is 0. It finds one bit in each step."""
    count, flip = len(dividend), _sign(divisor[-1])
    is_zero = jnp.stack(divisor).max(0) == 0
    dividend, divisor = (_plus([x ^ flip for x in n], [0] * count, flip & 1) for n in (dividend, divisor))
    # For a negative dividend, the floor is `~(~dividend // divisor)`.
    sign = _sign(dividend[-1])

    def step(_: Any, words: Words) -> Words:
        """The dividend moves up into the remainder, and the quotient fills its place."""
        words = _shifted(words, 1)
        remainder = words[count:]
        rest = _plus(remainder, [~x for x in divisor], 1)
        fits = ~_sign(rest[-1])
        remainder = [new & fits | old & ~fits for new, old in zip(rest, remainder, strict=True)]
        return [words[0] | fits & 1, *words[1:count], *remainder]

    start = [x ^ sign for x in dividend] + [sign & 0] * count
    quotient = lax.fori_loop(0, count * _bits(sign), step, start)[0] ^ sign
    return quotient * (~is_zero).astype(quotient.dtype)


def _bits(word: jax.Array) -> int:
    return 8 * word.dtype.itemsize


def _sign(word: jax.Array) -> jax.Array:
    """The top bit in every place."""
    return -(word >> (_bits(word) - 1))


def _shifted(words: Words, bits: int) -> Words:
    lower: list[Any] = [0, *(word >> (_bits(word) - bits) for word in words[:-1])]
    return [word << bits | carried for word, carried in zip(words, lower, strict=True)]


def _plus(first: Words, second: Sequence[Any], carry: Any = 0) -> Words:
    words = []
    for x, y in zip(first, second, strict=True):
        words.append(x + y + carry)
        carry = ((x + y < x) | (words[-1] < x + y)).astype(x.dtype)
    return words
