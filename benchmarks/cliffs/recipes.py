"""Draws what a program does, and at what size, from its seed alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks import workloads

REDUCTIONS = {
    "gather": [""],
    "scatter": ["sum", "sum", "set", "prod", "max", "min", "mean"],
    "gather_reduce": ["sum", "sum", "sum", "mean", "max", "min"],
    "gather_dot": [""],
    "segment": ["sum", "sum", "mean", "max", "min", "prod", "logsumexp", "softmax"],
}
_ADDRESSING = ["rows", "rows", "rows", "columns", "elements", "pairs"]
FORMS = {
    "gather": _ADDRESSING,
    "scatter": _ADDRESSING,
    "gather_reduce": ["last axis", "padded", "offsets", "segment_ids", "sorted segment_ids"],
    "gather_dot": ["one table", "two tables", "broadcast"],
    "segment": [""],
}
SKEWS = {f.__name__: f for f in (workloads.uniform, workloads.zipf, workloads.ascending, workloads.dominant)}

# Fewer looked-up numbers would time the dispatch, and more would take seconds.
_FEWEST_NUMBERS, _MOST_NUMBERS, _MOST_LOOKUPS, _LARGEST_TABLE = 2**17, 2**22, 2**20, 2**23
_MOST_NUMBERS_COPIED = 2**26  # By a rival that passes over the whole table in each call.


@dataclass(frozen=True)
class Recipe:
    seed: int
    operator: str
    reduce: str
    form: str
    gradient: bool
    dtype: str
    rows: int  # Of the table, or the number of segments.
    width: int
    heads: int  # They divide the width between them.
    lookups: int  # In each call.
    bag: int  # The mean number of lookups that share a bag, or a row of a broadcast.
    skew: str
    weighted: bool
    include_self: bool
    surroundings: str  # "alone", "unrolled" or "scan". All calls share one table.
    calls: int
    donated: bool  # The table is updated in place: by the scatters, or by a step down its gradient.

    def describe(self) -> str:
        """Everything but the random numbers."""
        has_bags = self.operator == "gather_reduce" or self.form == "broadcast"
        parts = [
            "gradient of " * self.gradient + f"{self.operator} {self.reduce}".strip(),
            self.form,
            "weighted" * self.weighted,
            "without self" * (not self.include_self),
            f"{self.dtype} {self.rows}x{self.width}" + f" in {self.heads} heads" * (self.heads > 1),
            f"{self.lookups} {self.skew} ids" + f" in groups of {self.bag}" * has_bags,
            "alone" if self.calls == 1 else f"{self.calls} calls ({self.surroundings})",
            ("SGD step" if self.gradient else "donated") * self.donated,
        ]
        return ", ".join(filter(None, parts))


def draw(seed: int) -> Recipe:
    rng = np.random.default_rng(seed)

    def pick(options: Sequence[Any]) -> Any:
        return options[rng.integers(len(options))]

    def log_uniform(low: float, high: float) -> int:
        return round(low * (high / low) ** rng.random())

    operator = pick(["gather", "gather_dot", *["scatter", "gather_reduce", "segment"] * 2])
    reduce, form = pick(REDUCTIONS[operator]), pick(FORMS[operator])
    gradient = reduce != "prod" and pick([False, True])  # JAX cannot differentiate a scattered product.
    dtypes = ["float32"] * 4 + ["bfloat16"] * 2
    if not gradient:
        takes_integers = operator != "gather_dot" and reduce in ("", "sum", "set", "max", "min")
        dtypes += ["float16", *["int32"] * takes_integers]
    dtype = pick(dtypes)

    heads = pick([1, 1, 1, 2, 4, 8]) if operator in ("gather_reduce", "gather_dot") else 1
    width = heads * pick([pick([1, 2, 3, 4]), log_uniform(5, 512 / heads), pick([8, 16, 32, 64, 128])])
    surroundings = pick(["alone", "alone", "unrolled", "scan"])
    calls = {"alone": 1, "unrolled": log_uniform(2, 12), "scan": log_uniform(4, 100)}[surroundings]
    rows = log_uniform(16, min(_LARGEST_TABLE, _MOST_NUMBERS_COPIED / calls) / width)
    lookups = log_uniform(_FEWEST_NUMBERS / width, min(_MOST_NUMBERS / width, _MOST_LOOKUPS)) // calls + 1
    bag = min(log_uniform(2, 100), lookups)
    lookups -= lookups % bag
    skew = pick(list(SKEWS))
    if reduce == "set":  # JAX leaves open which of two updates to one row wins.
        skew, rows = "distinct", max(rows, lookups)
    return Recipe(
        seed,
        operator,
        reduce,
        form,
        gradient,
        dtype,
        rows,
        width,
        heads,
        lookups,
        bag,
        skew,
        weighted=operator == "gather_reduce" and dtype != "int32" and pick([False, True]),
        include_self=operator != "scatter" or reduce == "set" or pick([True, True, True, False]),
        surroundings=surroundings,
        calls=calls,
        donated=(gradient or operator == "scatter") and pick([False, True]),
    )
