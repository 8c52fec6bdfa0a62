"""The mean of integers, exact even where their sum would overflow. There may be no wider integer.

Each term is cut into digits so short that no sum of them overflows, and each digit is summed apart.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgather._base.canonical import is_static
from jgather._base.dtypes import Digit
from jgather._operators import long_integers
from jgather._operators.long_integers import Words


def digits_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which the digits of integers of `dtype` are summed."""
    return np.dtype(np.int32) if dtype.itemsize < 4 else dtype


def bits_to_count(operator: str, most_terms: Any, dtype: np.dtype) -> int:
    """The bits that the number of terms in a mean of `dtype` may take. A symbolic number gets all."""
    limit = 29 if dtype.itemsize < 8 else 40
    if not is_static((most_terms,)):
        return limit
    if most_terms.bit_length() > limit:
        raise ValueError(
            f"{operator}: a mean of {dtype} is exact for fewer than 2**{limit} terms, and this call has "
            f"{most_terms}. Split the call, or take the mean in floats or in 64 bits."
        )
    return most_terms.bit_length()


def floored_mean(
    add_up: Callable[[Digit], jax.Array], divisors: jax.Array, dtype: np.dtype, count_bits: int
) -> jax.Array:
    """Long division. `add_up` sums one digit of every term, in `digits_dtype(dtype)`.

    The terms number less than `2**count_bits`, where a term with a weight counts that many times.
    """
    wide = digits_dtype(dtype)
    bits = jnp.iinfo(wide).bits - 2 - count_bits
    top, *lower = _digits(dtype, bits)
    divisors = divisors.astype(wide)
    means, remainders = jnp.divmod(add_up(top), divisors)
    for digit in lower:
        digits, remainders = jnp.divmod((remainders << bits) + add_up(digit), divisors)
        means = (means << bits) + digits
    return means


def floored_weighted_mean(
    add_up: Callable[[jax.Array, Digit], jax.Array],
    divisors: jax.Array | Callable[[jax.Array], jax.Array],
    weights: jax.Array,
    dtype: np.dtype,
    count_bits: int,
) -> jax.Array:
    """The same for weights of any size, which are cut into digits too. A divisor of 0 gives 0.

    `add_up` takes one digit of the weights. So does `divisors`, if it is their sum.
    """
    wide = digits_dtype(dtype)
    word_bits = jnp.iinfo(wide).bits
    term_bits = (word_bits - 1 - count_bits) // 2
    weight_bits = word_bits - 1 - count_bits - term_bits
    words = -(-(jnp.iinfo(dtype).bits + jnp.iinfo(weights.dtype).bits + count_bits + 2) // word_bits)

    def sums_with(digit: jax.Array) -> list[Words]:
        sums = [long_integers.extended(add_up(digit, own), words) for own in _digits(dtype, term_bits)]
        totals = [long_integers.extended(divisors(digit), words)] if callable(divisors) else []
        return [long_integers.from_digits(sums, term_bits), *totals]

    stacked = jnp.stack([digit.of(weights).astype(wide) for digit in _digits(weights.dtype, weight_bits)])
    numbers = [
        long_integers.from_digits([list(digit) for digit in zip(*number, strict=True)], weight_bits)
        for number in lax.map(sums_with, stacked)
    ]
    divisor = numbers[1] if callable(divisors) else long_integers.extended(divisors.astype(wide), words)
    return long_integers.floor_divide(numbers[0], divisor).astype(wide)


def _digits(dtype: np.dtype, bits: int) -> list[Digit]:
    """Highest first."""
    top, *lower = reversed(range(0, jnp.iinfo(dtype).bits, bits))
    return [Digit(top), *(Digit(shift, bits) for shift in lower)]
