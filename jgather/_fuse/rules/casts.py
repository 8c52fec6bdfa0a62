"""Looks rows up first and casts them afterwards, where the table is larger than they are."""

import math
from collections.abc import Iterator
from typing import Any

from jgather._fuse import cost
from jgather._fuse.analysis.reading import fill_of, uncast
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards
from jgather._fuse.rules.products.matching import why_left
from jgather._jaxpr.walking import bind


def casts_after_lookups(graph: Graph, _: Setting) -> Iterator[Rewrite]:
    for eqn in backwards(graph):
        if eqn.primitive.name != "gather" or why_left(eqn):
            continue
        table, fill = uncast(graph, eqn.invars[0]), fill_of(eqn)
        is_large = cost.nbytes(eqn.invars[0]) > cost.nbytes(eqn.outvars[0])
        if table is not eqn.invars[0] and is_large and (fill == 0 or math.isnan(fill)):
            is_stored = cost.is_written(graph, eqn.outvars[0])
            stores = [(eqn, eqn.outvars[0], "no sum takes it as whole rows")] * is_stored
            steps, became = [_step(eqn, table)], "gather, then the cast"
            yield Rewrite(
                [eqn], Cost(), Cost(), steps, became, is_needed=True, stores=stores, calls_kernels=False
            )


def _step(gather: Any, table: Any) -> Step:
    ids, (rows,) = gather.invars[1], gather.outvars
    return Step(
        [rows], [table, ids], lambda x: [bind(gather, [x[table], x[ids]])[0].astype(rows.aval.dtype)], "cast"
    )
