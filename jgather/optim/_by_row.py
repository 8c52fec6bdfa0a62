"""Checks that a transformation does to a table's slots what it would do to those rows of the whole table.

It is traced on both shapes, which computes nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jax.tree_util import keystr

from jgather._jaxpr import walking
from jgather.optim._states import Path
from jgather.sparse._rows import Rows

# An operand with a row for each slot: the path of its table, that table's gradient, and its own dtype.
Operand = tuple[Path, Rows, Any]
# What an array is computed from: a gradient, or else the stored rows of one table or its state, or neither.
Origin = Operand | str | None

_GRADIENT = "gradient"
_RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})
_WAY_ROUND = "Use optax.partition to keep that to the dense leaves, or mark the table False."


def check_acts_by_row(
    operator: str, update: Callable[[list[Any]], Any], gradients: Sequence[Operand], stored: Sequence[Operand]
) -> None:
    """`update` takes an array for each of the tables' `gradients`, then for each of their `stored` arrays."""

    def trace(shape_of: Callable[[Rows], tuple[int, ...]]) -> Any:
        types = [jax.ShapeDtypeStruct(shape_of(rows), dtype) for _, rows, dtype in (*gradients, *stored)]
        return jax.make_jaxpr(update)(types)

    try:
        on_tables = trace(lambda rows: rows.shape)
    except (TypeError, ValueError):
        return  # It needs known values, or fails for a reason that the real call will give.
    _follow(operator, on_tables, [*[_GRADIENT] * len(gradients), *stored])
    by_size = ValueError(
        f"{operator}: the transformation depends on a leaf's size or rank, but it sees each table as an "
        "array with a row for each slot. Choose masks and labels by path, or pass them as a tree. A mean "
        f"over a table, as in optax.clip_by_block_rms, would count only the slots. {_WAY_ROUND}"
    )
    try:
        on_slots = trace(_unlike_the_table)
    except (TypeError, ValueError) as error:
        raise by_size from error
    if list(_arithmetic(on_slots)) != list(_arithmetic(on_tables)):
        raise by_size


def _unlike_the_table(rows: Rows) -> tuple[int, ...]:
    """The shape of the slots. If it were the table's, an array of that shape would fit the wrong rows."""
    slots, *row = rows.values.shape
    return (slots + (slots == 0 or rows.values.shape == rows.shape), *row)


def _arithmetic(jaxpr: Any) -> Iterator[str]:
    """A program's operations and numbers, without its shapes."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name not in _RESHAPES:
            yield eqn.primitive.name
        yield from (str(x.val) for x in eqn.invars if isinstance(x, Literal) and not np.ndim(x.val))
        for body in jaxprs_in_params(eqn.params):
            yield from _arithmetic(body)


def _follow(operator: str, program: Any, inputs: Sequence[Origin]) -> list[Origin]:
    """The origin of each result. Absent rows have no gradient, but do count in a norm of what is stored."""

    def step(eqn: JaxprEqn, operands: list[Origin]) -> list[Origin]:
        if body := walking.callee(eqn):
            return _follow(operator, body, operands)
        if eqn.primitive.name == "cond":
            branches = [_follow(operator, branch, operands[1:]) for branch in eqn.params["branches"]]
            return list(map(_joined, zip(*branches, strict=True)))
        origin = _joined(operands)
        if isinstance(origin, tuple) and any(axis < origin[1].row_axes for axis in _reduced_axes(eqn)):
            raise ValueError(
                f"{operator}: the transformation measures the whole of params{keystr(origin[0])} or of "
                f"its state, as LAMB and LARS do, but would see only the rows of one step. {_WAY_ROUND}"
            )
        return [origin] * len(eqn.outvars)

    return walking.evaluate(program, *inputs, step=step, lift=lambda *_: None)


def _joined(origins: Sequence[Origin]) -> Origin:
    return _GRADIENT if _GRADIENT in origins else next(filter(None, origins), None)


def _reduced_axes(eqn: JaxprEqn) -> Sequence[int]:
    if eqn.primitive.name == "dot_general":
        return eqn.params["dimension_numbers"][0][0]
    return eqn.params.get("axes", ()) if eqn.primitive.name.startswith("reduce_") else ()
