"""Makes an update in place wait for the reads of its table, which XLA would otherwise copy."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jgather._base import ordering
from jgather._fuse import cost
from jgather._fuse.analysis.primitives import Kind, kind_of
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.inlining import OWN_CALL
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards
from jgather._fuse.values import Values
from jgather._jaxpr.walking import bind, descendants

UPDATE = "update"  # The name of a call whose first operands are the table that it overwrites, and its ids.


def reads_before_updates(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    if setting.why_no_kernels:
        return
    for eqn in backwards(graph):
        if eqn.primitive.name != "jit" or not eqn.params["name"].startswith(OWN_CALL + UPDATE):
            continue
        table: Any = eqn.invars[0]
        later = descendants(graph.equations(), eqn.outvars)
        reads = [var for var in _read_from(graph, table) if var not in later]
        # Otherwise a copy of the table would be smaller than what must be stored to avoid it.
        if reads and sum(map(cost.nbytes, reads)) < cost.nbytes(table):
            yield Rewrite(
                (), Cost(), Cost(), [_after(eqn, reads)], "an update after the reads", is_needed=True
            )


def _read_from(graph: Graph, table: Var) -> list[Var]:
    found = []
    for user in graph.users[table]:
        results = [var for var in user.outvars if var in graph.users]
        if kind_of(user) == Kind.VIEW or user.primitive.name == "convert_element_type":
            found += [read for var in results for read in _read_from(graph, var)]
        elif kind_of(user) in (Kind.GATHER, None):
            found += results
    return list(dict.fromkeys(found))


def _after(update: JaxprEqn, reads: list[Var]) -> Step:
    def emit(values: Values) -> Any:
        table, ids, *others = (values[atom] for atom in update.invars)
        return bind(update, [table, *ordering.after([ids], [values[var] for var in reads]), *others])

    return Step(list(update.outvars), [*update.invars, *reads], emit)
