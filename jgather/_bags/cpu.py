"""The CPU kernels for bags: which calls they take, and the call itself."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jgather._backends.cpu import calling as cpu
from jgather._bags import flat
from jgather._bags.primitive import Arrays, Call, Geometry
from jgather._base.dtypes import accumulator

# In the order of the enums and the operands in kernels/cpu/bags.h.
_RESULTS = ("bags", "table", "weights", "maxima", "ties")
_GROUPINGS = ("equal sizes", "offsets", "segment_ids")
_OPERANDS = ("ids", "groups", "table", "weights", "bags", "max_table", "max_weights", "maxima")

_FLOATS = ("float32", "float64", "bfloat16", "float16")
_MAX_LENGTH = 2**31 - 2


def refusal(call: Call, arrays: Arrays) -> str | None:
    """Why no kernel can run a call with static shapes on this machine, if none can."""
    if isinstance(reason := cpu.load(), str):
        return reason
    if (dtype := _narrowest_dtype(call, arrays)).name not in _FLOATS:
        return f"the CPU kernels for bags take {', '.join(_FLOATS)}, not {dtype}"
    shapes = Geometry.of(call, arrays)
    table_rows = math.prod(shapes.batch[axis] for axis in call.batch_of("table")) * shapes.rows
    if max(table_rows, math.prod(shapes.batch) * max((shapes.lookups, *shapes.bags))) > _MAX_LENGTH:
        return "the CPU kernels take at most 2**31 - 2 rows, lookups and bags"
    return None


def run(call: Call, arrays: Arrays) -> jax.Array:
    """The result of a call that is not empty."""
    shape = call.shape
    call, arrays = flat.flatten(call, arrays)
    grouping = next((name for name in _GROUPINGS if name in arrays), _GROUPINGS[0])
    fields = _fields(call, arrays, grouping)
    absent = jnp.zeros(0, np.int32)
    operands = (arrays.get(grouping if name == "groups" else name, absent) for name in _OPERANDS)
    return cpu.call(cpu.EDGES, fields, list(operands), call).reshape(shape)


def _dtypes(call: Call, arrays: Arrays) -> dict[str, np.dtype]:
    """Of the table and the bags. Each is the data's dtype or its accumulator."""
    dtypes = {name: x.dtype for name, x in arrays.items()} | {call.result: call.dtype}
    bags = dtypes["bags" if "bags" in dtypes else call.result]
    return {"table": dtypes["table" if "table" in dtypes else "max_table"], "bags": bags}


def _narrowest_dtype(call: Call, arrays: Arrays) -> np.dtype:
    if "max_table" in arrays:
        return arrays["max_table"].dtype
    return min(_dtypes(call, arrays).values(), key=lambda dtype: dtype.itemsize)


def _fields(call: Call, arrays: Arrays, grouping: str) -> dict:
    """The `BagProblem` of kernels/cpu/bags.h, for a flat call."""
    shapes, dtype = Geometry.of(call, arrays), _narrowest_dtype(call, arrays)
    fields = (
        _RESULTS.index(call.result),
        _GROUPINGS.index(grouping),
        cpu.DTYPES.index(dtype.name),
        *(own == accumulator(dtype) for own in _dtypes(call, arrays).values()),
        shapes.rows,
        arrays["ids"].size,
        math.prod((*shapes.batch, *shapes.bags)),
        math.prod(shapes.width),
        len(arrays.get("max_table", ())),
        call.plan.wrap_negative,
        call.mean,
        call.poison,
        call.policy.padding_index is not None,
        call.zero_if_empty,
    )
    return dict(enumerate(fields))
