"""The limits that 32-bit ids set. docs/getting-started.md says what happens past each."""

from typing import Any

import jax
import numpy as np

# Rows that int32 ids can name. It leaves room for the padding mark, and for a bad id at either end.
MAX_ROWS = 2**31 - 2

# Lookups, or rows over all batches, that one call can number.
MAX_COUNT = 2**31 - 1


def id_dtype(operator: str, sizes: tuple[Any, ...]) -> np.dtype:
    """The dtype of ids into axes of these lengths."""
    fits = any(map(jax.export.is_symbolic_dim, sizes)) or all(size <= MAX_ROWS for size in sizes)
    if not fits and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(
            f"{operator}: an axis of length {max(sizes)} needs 64-bit indices; the limit is "
            '2**31 - 2 without them. Call jax.config.update("jax_enable_x64", True).'
        )
    return np.dtype(np.int32 if fits else np.int64)
