"""The bag primitive and its type.

A weighted sum of bags and its two gradients are the three derivatives of one number,

    the sum over lookups i and columns c of  table[ids[i], c] * weights[i] * bags[bag of i, c],

so one primitive takes two of these factors and returns the third. Its transposes only swap names.

    table, max_table                         [*some of batch, rows, *width]
    ids, segment_ids, weights, max_weights   [*batch, lookups]
    offsets                                  [*batch, bags]
    bags, maxima, ties                       [*batch, bags, *width]

With neither offsets nor segment ids, each batch entry is one bag and there is no `bags` axis. Absent weights
are ones. A lookup whose id or segment id is out of range is left out.

`maxima` holds each bag's largest `max_table[ids[i]] * max_weights[i]`, and `ties` how many lookups reach it.
Given those three, the sum above keeps only the terms that reach it, which makes the derivatives of a maximum.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import chex
import jax
import numpy as np
from jax.sharding import NamedSharding

from jgather._base import sharding
from jgather._base.canonical import Plan, Shape, in_range
from jgather._operators.indices.policy import Policy
from jgather._primitives.compiling import compiled_primitive

Result = Literal["bags", "table", "weights", "maxima", "ties"]
Arrays = dict[str, Any]  # Operands by name.

FACTORS = ("table", "weights", "bags")
TABLES = ("table", "max_table")
PER_BAG = ("bags", "maxima", "ties")
PER_LOOKUP = ("ids", "segment_ids", "weights", "max_weights")

bag_p = compiled_primitive("jgather_bag")


@dataclass(frozen=True)
class Call:
    """The static part of a call."""

    result: Result
    shape: Shape  # The result's, as are the next two.
    dtype: np.dtype
    spec: sharding.Spec
    plan: Plan
    policy: Policy
    table_batch: tuple[bool, ...]  # Which of the batch axes the table has.
    max_table_batch: tuple[bool, ...]  # Never one that the table lacks.
    mean: bool = False  # Each bag is divided by how many lookups it keeps.
    poison: bool = False  # A bag with a bad id that is not padding comes out as NaN.
    zero_if_empty: bool = False  # Otherwise an empty bag's maximum is the lowest value.

    def returning(self, result: Result, like: Any) -> "Call":
        """The call for another result, with the shape, dtype and split of `like`."""
        typed = replace(self, shape=like.shape, dtype=like.dtype, spec=sharding.spec_of(like))
        return replace(typed, result=result, poison=False, zero_if_empty=False)

    def batch_of(self, name: str) -> list[int]:
        """The batch axes that an operand has."""
        flags = {"table": self.table_batch, "max_table": self.max_table_batch}
        return [axis for axis in range(len(self.table_batch)) if name not in flags or flags[name][axis]]


@dataclass(frozen=True)
class Geometry:
    """One fact about each kind of axis: its length, or the mesh axes that split it."""

    batch: tuple[Any, ...]
    lookups: Any
    rows: Any
    bags: tuple[Any, ...]  # Empty if each batch entry is one bag.
    width: tuple[Any, ...]

    @classmethod
    def read(cls, call: Call, facts: dict[str, tuple[Any, ...]]) -> "Geometry":
        """From the shapes, or the specs, of the operands and the result."""
        table = next(name for name in TABLES if name in facts)
        rows, *width = facts[table][len(call.batch_of(table)) :]
        per_bag = next(facts[name] for name in PER_BAG if name in facts)
        *batch, lookups = facts["ids"]
        return cls(tuple(batch), lookups, rows, per_bag[len(batch) : len(per_bag) - len(width)], tuple(width))

    @classmethod
    def of(cls, call: Call, arrays: Arrays) -> "Geometry":
        return cls.read(call, {call.result: call.shape} | {name: x.shape for name, x in arrays.items()})

    def axes(self, call: Call, name: str) -> tuple[Any, ...]:
        """The shape, or the spec, of an operand or the result."""
        batch = tuple(self.batch[axis] for axis in call.batch_of(name))
        if name in TABLES:
            return (*batch, self.rows, *self.width)
        if name in PER_LOOKUP:
            return (*batch, self.lookups)
        return (*batch, *self.bags, *(self.width if name in PER_BAG else ()))


def bind(call: Call, arrays: Arrays) -> jax.Array:
    # Resharding an array to its own split settles any `reduced` or `unreduced` mark on it.
    operands = sharding.vary_together(*(sharding.reshard_like(x, x) for x in arrays.values()))
    return bag_p.bind(*operands, call=call, names=tuple(arrays))


def is_empty(call: Call, arrays: Arrays) -> bool:
    return 0 in call.shape or any(0 in x.shape for x in arrays.values())


def names_a_row(call: Call, ids: jax.Array, rows: Any) -> jax.Array:
    return in_range(ids[..., None], (rows,), call.plan)


@bag_p.def_abstract_eval
def _bag_type(*operands: Any, call: Call, names: tuple[str, ...]) -> Any:
    arrays = dict(zip(names, operands, strict=True))
    geometry = Geometry.of(call, arrays)
    split = NamedSharding(sharding.mesh_of(*operands), sharding.partition_spec(call.spec))
    result = arrays["ids"].update(shape=call.shape, dtype=call.dtype, sharding=split, weak_type=False)
    for name, x in (arrays | {call.result: result}).items():
        chex.assert_shape(x, geometry.axes(call, name))
    return result
