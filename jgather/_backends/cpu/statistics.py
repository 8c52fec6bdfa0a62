"""The CPU kernels of segment statistics: which problems they take, and the call itself."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jgather._backends.cpu import calling
from jgather._backends.site import Site
from jgather._base.dtypes import accumulator

Statistic = Literal["argmax", "argmin", "moments"]

# In the order of the enum in kernels/cpu/statistics/problem.h.
_STATISTICS: tuple[Statistic, ...] = ("argmax", "argmin", "moments")
_TINY = 64  # Elements. XLA compiles loops over so few into one function.


class StatisticsProblem(NamedTuple):
    """None of its lengths is 0, and there are fewer than 2**31 lookups."""

    statistic: Statistic
    ids: jax.Array  # [lookups]
    values: jax.Array  # [lookups, width]
    rows: int


def refusal(problem: StatisticsProblem) -> str | None:
    """Why no kernel can run `problem` on this machine, if none can."""
    if isinstance(reason := calling.load(), str):
        return reason
    if not jnp.issubdtype(problem.values.dtype, jnp.floating):
        return f"there is no CPU kernel for the {problem.statistic} of {problem.values.dtype}"
    return None


def why_prefer_xla(problem: StatisticsProblem, site: Site) -> str | None:
    """Why `backend="auto"` should leave a runnable `problem` to XLA, if it should."""
    return "so few numbers cost less than a kernel's call" if problem.values.size <= _TINY else None


def run(problem: StatisticsProblem) -> list[jax.Array]:
    """The arrays that kernels/cpu/statistics/problem.h lists, each with a row for each segment."""
    statistic, ids, values, rows = problem
    values, (lookups, width) = values.astype(accumulator(values.dtype)), values.shape
    fields = {
        "statistic": _STATISTICS.index(statistic),
        "dtype": calling.DTYPES.index(values.dtype.name),
        "lookups": lookups,
        "rows": rows,
        "width": width,
        "start": calling.STARTS.index("zeros"),
    }
    if statistic != "moments":
        like = jax.ShapeDtypeStruct((rows, width), np.int32)
        return [calling.call(calling.STATISTICS, fields, (ids, values), like)]
    like = jax.ShapeDtypeStruct((rows * (3 * width + 1),), values.dtype)
    joined = calling.call(calling.STATISTICS, fields, (ids, values), like)
    return [x.reshape(rows, -1) for x in jnp.split(joined, [k * rows * width for k in (1, 2, 3)])]
