"""An edge loop: a function of one edge, run for every edge, and where its results go.

```python
for edge in range(loop.count):
    outputs = loop.body(edge, *(x[edge] for x in streamed), *whole)
    ...  # Each sink takes its share of the outputs.
```

`fuse` makes these, and each back end runs them in its own way, without an array for what lies in between.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr

Reducer = Literal["sum", "max", "min"]
COMBINE = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}


class Store(NamedTuple):
    """Takes a value, and gives `[count, *value.shape]`."""


class Scatter(NamedTuple):
    """Takes int32 `ids` and `rows` of `[*ids.shape, width]`, and reduces them into `[row_count, width]`.

    Ids outside `range(row_count)` are dropped. A row that nothing reaches holds the reducer's identity.
    """

    row_count: int
    reducer: Reducer = "sum"
    is_sorted: bool = False  # The ids are known to ascend with the edge. Only speed may depend on it.
    groups: int = 1  # Cut into so many equal runs, the edges each reach only that same share of the rows.


class Total(NamedTuple):
    """Takes a value, and reduces it over all edges."""

    reducer: Reducer = "sum"


class Contraction(NamedTuple):
    """Takes `[k, m]` and `[k, n]`, and sums their product `[m, n]` over all edges: a weight's gradient.

    In tiles all three may have a leading batch axis.
    """

    precision: Any = None  # As `lax.dot_general` takes it.


Sink = Store | Scatter | Total | Contraction


@dataclass(frozen=True, eq=False)
class Loop:
    """Gives one result for each sink. Sums of half precision are made in float32, and given as float32."""

    count: int  # Positive, and below 2**31.
    # Takes the edge's int32 number, then a row of each streamed operand, then each whole operand. It has no
    # constants, effects or calls, and its outputs follow the order of the sinks.
    body: Jaxpr
    streamed: int  # How many of the operands, from the first, are `[count, ...]`.
    sinks: tuple[Sink, ...]


def by_sink(loop: Loop, outputs: Sequence[Any]) -> list[list[Any]]:
    """Each sink's share of a list with an item for each of the body's outputs."""
    waiting = iter(outputs)
    counts = (2 if isinstance(sink, Scatter | Contraction) else 1 for sink in loop.sinks)
    return [[next(waiting) for _ in range(count)] for count in counts]


def take_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """How a body reads a whole operand `[rows, width]` at int32 ids of any shape. Bad ids are clipped."""
    numbers = lax.GatherDimensionNumbers((ids.ndim,), (0,), (0,))
    return lax.gather(table, jnp.expand_dims(ids, -1), numbers, (1, table.shape[1]), mode="clip")
