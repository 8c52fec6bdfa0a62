"""The table's gradient as one row for each lookup, for callers that keep it sparse."""

import math

import jax

from jgather._bags import finishing, flat, terms
from jgather._bags.primitive import PER_BAG, PER_LOOKUP, Call, Geometry
from jgather._base import sharding


def table_gradient_rows(
    *operands: jax.Array, call: Call, names: tuple[str, ...]
) -> tuple[jax.Array, jax.Array]:
    """Row numbers `[lookups]` and values `[lookups, *width]` that sum to `bag_p.bind` of these arguments.

    `call.result` is "table", and the table has no batch axes. A lookup that is left out has row -1 and
    zeros. Half-precision values come as float32.
    """
    arrays = dict(zip(names, operands, strict=True))
    for name in {*PER_LOOKUP, *PER_BAG, "offsets"}.intersection(names):
        arrays[name] = sharding.whole(arrays[name])
    arrays = finishing.divide_bags_for_mean(call, flat.to_segment_ids(call, arrays))
    width = Geometry.of(call, arrays).width
    call, arrays = flat.flatten(call, arrays)
    rows = terms.kept_rows(call, arrays)
    return rows.ravel(), terms.terms(call, arrays, rows).reshape(math.prod(rows.shape), *width)
