"""The primitive that holds a piece of the user's program, unchanged, until it is lowered."""

from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.interpreters import partial_eval

from jgather._fuse.graph import Graph, jaxpr_of
from jgather._jaxpr.walking import REGION
from jgather._primitives.compiling import compiled_primitive

region_p = compiled_primitive(REGION)
region_p.multiple_results = True


@dataclass(frozen=True)
class Options:
    memory: int | None = None  # As given to `fuse`.
    # Another piece of the program may test this one's values for equality, so they must be rounded as there.
    keeps_bits: bool = False


@dataclass(frozen=True, eq=False)
class Region:
    jaxpr: Jaxpr  # Of primitives that `fuse` knows, with no constants or effects.
    options: Options
    slices: frozenset[Var] = frozenset()  # The inputs that a `scan` takes from its stacked operands.

    def __repr__(self) -> str:
        return " ".join(eqn.primitive.name for eqn in self.jaxpr.eqns)


@region_p.def_abstract_eval
def _result_types(*_: Any, region: Region) -> list[Any]:
    return [atom.aval for atom in region.jaxpr.outvars]


def _without_unused_results(is_used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # jax 0.12 passes the live inputs before it.
    if all(is_used) or not any(is_used):
        return [any(is_used)] * len(eqn.invars), eqn if any(is_used) else None
    region = eqn.params["region"]
    results = [atom for atom, used in zip(region.jaxpr.outvars, is_used, strict=True) if used]
    graph = Graph(region.jaxpr.eqns, results)
    is_read = [var in graph.users for var in region.jaxpr.invars]
    inputs = [var for var in region.jaxpr.invars if var in graph.users]
    return is_read, eqn.replace(
        invars=[atom for atom, read in zip(eqn.invars, is_read, strict=True) if read],
        outvars=[var for var, used in zip(eqn.outvars, is_used, strict=True) if used],
        params={"region": replace(region, jaxpr=jaxpr_of(inputs, results, graph.equations()))},
    )


partial_eval.dce_rules[region_p] = _without_unused_results
