"""The mean of integers, exact even where their sum would overflow. There may be no wider integer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base.canonical import is_static
from jgather._base.dtypes import Digit

_MIN_DIGIT_BITS = 4  # Keeps a 32-bit mean exact for fewer than 2**26 terms at one place.


def digits_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which the digits of integers of `dtype` are summed."""
    return np.dtype(np.int32) if dtype.itemsize < 4 else dtype


def floored_mean(
    add_up: Callable[[Digit], jax.Array], divisors: jax.Array, dtype: np.dtype, most_terms: Any
) -> jax.Array:
    """Long division, by digits so short that no sum of them overflows.

    `add_up` sums one digit of every term, in `digits_dtype(dtype)`. `most_terms` is None if it is unknown.
    """
    wide = digits_dtype(dtype)
    term_bits = most_terms.bit_length() if most_terms is not None and is_static((most_terms,)) else 64
    digit_bits = max(jnp.iinfo(wide).bits - 2 - term_bits, _MIN_DIGIT_BITS)
    top, *lower_shifts = reversed(range(0, jnp.iinfo(dtype).bits, digit_bits))
    divisors = divisors.astype(wide)
    means, remainders = jnp.divmod(add_up(Digit(top)), divisors)
    for shift in lower_shifts:
        digits, remainders = jnp.divmod(
            (remainders << digit_bits) + add_up(Digit(shift, digit_bits)), divisors
        )
        means = (means << digit_bits) + digits
    return means
