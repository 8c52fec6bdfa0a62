"""The primitives on rows: each is its plain form, or on a CPU a kernel."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jgather._backends.choice import choose
from jgather._backends.cpu.rows import RowProblem
from jgather._backends.site import Site
from jgather._base import ordering
from jgather._base.dtypes import accumulator
from jgather._base.rows import Grouping, RowCall, Slots
from jgather._primitives.composite import Arrays, shortcut
from jgather._primitives.rows import plain


class Wait(NamedTuple):
    """Gives a zero, once `results` and all that the `tables`' gradients read have been computed."""

    tables: list[Slots]
    results: list[jax.Array]


def _group_types(call: Grouping) -> list[Any]:
    return [jax.ShapeDtypeStruct((n,), np.int32) for n in (call.slots, 2 * call.slots + 1 + call.ids.size)]


def _group_by_kernel(call: Grouping, site: Site) -> Arrays | None:
    problem = RowProblem(call, call.rows)
    if not (kernels := choose("rows", problem, site, call.plan.backend).kernels):
        return None
    groups = kernels.run(problem, _group_types(call)[1])
    return [groups[: call.slots], groups]


def _types(call: RowCall) -> list[Any]:
    slots = call.slots
    if call.target is not None:
        return [call.target]
    assert slots.recipe
    wide = accumulator((slots.recipe.terms.source if slots.values is None else slots.values).dtype)
    if call.operation in ("squares", "flaws"):
        return [jax.ShapeDtypeStruct(slots.ids.shape, np.finfo(wide).dtype)]
    return [jax.ShapeDtypeStruct((*slots.ids.shape, *slots.table.row_shape), wide)]


def _kernels_for(call: RowCall, site: Site) -> tuple[Any, RowProblem]:
    problem = RowProblem(call, call.slots.table.rows)
    return choose("rows", problem, site, call.slots.plan.backend).kernels, problem


def _run_by_kernel(call: RowCall, site: Site) -> Arrays | None:
    kernels, problem = _kernels_for(call, site)
    return [kernels.run(problem, _types(call)[0])] if kernels else None


def _tables(call: RowCall) -> Any:
    return call.target, call.slots.recipe and call.slots.recipe.direction


def _wait_for_values(call: Wait) -> Arrays:
    return [ordering.zero_after(call.tables[0].ids, [call.results, [(x.ids, x.values) for x in call.tables]])]


def _wait_for_recipes(call: Wait, site: Site) -> Arrays | None:
    """Waiting for values that kernels never read would keep them from being dropped."""
    if not all(_kernels_for(RowCall("squares", slots), site.on_a_shard)[0] for slots in call.tables):
        return None
    read = [(slots.recipe.groups, slots.recipe.terms) for slots in call.tables if slots.recipe]
    return [ordering.zero_after(read[0][0], [call.results, read])]


group = shortcut("jgather_group", plain.group, _group_types, _group_by_kernel, lambda _: ())
run = shortcut("jgather_rows", plain.run, _types, _run_by_kernel, _tables)
wait = shortcut(
    "jgather_wait", _wait_for_values, lambda _: [jax.ShapeDtypeStruct((), np.int32)], _wait_for_recipes
)
