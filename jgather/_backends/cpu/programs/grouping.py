"""Cuts the edges into groups that each sum into their own rows, and so need no private copies of the rest."""

import math
from collections.abc import Iterator

from jgather._backends.cpu.programs.graph import aval_of
from jgather._base import loops

_MOST_GROUPS = 16
_FEWEST_EDGES = 1024  # Of a group, whose last block is partly empty.
_FEWEST_NUMBERS = 2**16  # Smaller results are cheap to copy.


def count_for(loop: loops.Loop) -> int:
    """A result that the groups share gets a table for each, so those must be small beside the others."""
    sums = list(_sums(loop))
    common = math.gcd(*(groups for groups, size in sums if size >= _FEWEST_NUMBERS))

    def gains(count: int) -> bool:
        divided, shared = (sum(n for groups, n in sums if (groups % count == 0) == x) for x in (True, False))
        return loop.count >= count * _FEWEST_EDGES and shared * count <= divided

    return max((n for n in range(2, _MOST_GROUPS + 1) if common and common % n == 0 and gains(n)), default=1)


def _sums(loop: loops.Loop) -> Iterator[tuple[int, int]]:
    """For each result that is reduced, its groups and how many numbers it has."""
    shapes = [aval_of(atom).shape for atom in loop.body.outvars]
    for sink, taken in zip(loop.sinks, loops.by_sink(loop, shapes), strict=True):
        if isinstance(sink, loops.Scatter):
            yield sink.groups, sink.row_count * taken[1][-1]
        elif isinstance(sink, loops.Contraction):
            yield 1, taken[0][1] * taken[1][1]
        elif isinstance(sink, loops.Total):
            yield 1, math.prod(taken[0])
