"""Makes an update in place wait for the reads of its table, which XLA would otherwise copy."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jgather._base import ordering
from jgather._fuse import cost
from jgather._fuse.cost import Cost
from jgather._fuse.graph import Graph
from jgather._fuse.inlining import is_own_call
from jgather._fuse.rewriting import Rewrite, Setting, Step, backwards
from jgather._fuse.values import Values
from jgather._jaxpr.walking import bind, descendants

UPDATE = "update"  # The name of a call whose first operands are the table that it overwrites, and its ids.
SINGLE_UPDATE = f"{UPDATE}_at_once"  # One with a single write, which needs all the operands.


def reads_before_updates(graph: Graph, setting: Setting) -> Iterator[Rewrite]:
    if setting.why_no_kernels:
        return
    for eqn in backwards(graph):
        if not is_own_call(eqn, UPDATE):
            continue
        reads = _reads(graph, eqn)
        # Otherwise a copy of the table would be smaller than what must be stored to avoid it.
        if reads and cost.forcing(graph, reads).bytes < cost.nbytes(eqn.invars[0]):
            yield Rewrite(
                (), Cost(), Cost(), [_after(eqn, reads)], "an update after the reads", is_needed=True
            )


def _reads(graph: Graph, update: JaxprEqn) -> list[Var]:
    """The first results after each read of the table that XLA is sure to write out.

    Those that its first write needs come before it anyway, unless XLA may compute them again later.
    """
    earlier = set(graph.cut(update.invars, ())[1]) if is_own_call(update, SINGLE_UPDATE) else set()
    later = descendants(graph.equations(), update.outvars)
    table: Any = update.invars[0]
    waiting, seen, found = [table], {table}, []
    while waiting:
        var = waiting.pop()
        for user in graph.users[var]:
            for result in (result for result in user.outvars if result in graph.users and result not in seen):
                seen.add(result)
                if result in later:
                    found += [] if user is update or var is table else [var]
                elif cost.is_fusable(user) and result not in graph.results:
                    waiting.append(result)
                elif user not in earlier or cost.is_fusable(user) or user.primitive.name == "jit":
                    found.append(result)
    return list(dict.fromkeys(found))


def _after(update: JaxprEqn, reads: list[Var]) -> Step:
    def emit(values: Values) -> Any:
        table, ids, *others = (values[atom] for atom in update.invars)
        return bind(update, [table, *ordering.after([ids], [values[var] for var in reads]), *others])

    return Step(list(update.outvars), [*update.invars, *reads], emit)
