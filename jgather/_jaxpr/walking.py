"""Running, searching and cutting jaxprs. A program is a jaxpr, closed or not."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.interpreters import partial_eval

Atom = Any  # A variable or a literal.

REGION = "jgather_fused"
_CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2")


def opened(program: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A program's jaxpr, and the values of its constants."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def callee(eqn: JaxprEqn) -> Any | None:
    """The program that gives the equation's results from its operands, if it is no more than a call."""
    if eqn.primitive.name == REGION:
        return eqn.params["region"].jaxpr
    if eqn.primitive.name in _CALLS:
        return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    return None


@contextlib.contextmanager
def context_of(eqn: JaxprEqn) -> Iterator[None]:
    """Gives new equations the source line, the names and the settings of `eqn`."""
    scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=scope), eqn.ctx.manager:
        yield


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def evaluate(program: Any, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(*opened(program), *args)


def without_dead_code(function: Callable[[], Any]) -> Any:
    """`function()`, skipping what it computes and drops. Eagerly, nothing else would."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    keep = [True] * len(program.jaxpr.outvars)
    jaxpr, is_used, _ = partial_eval.dce_jaxpr_consts(program.jaxpr, keep)
    consts = [const for const, used in zip(program.consts, is_used, strict=True) if used]
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(jaxpr, consts))


class Graph:
    """The live equations of one jaxpr, with each variable's maker and users."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.results = set(variables(jaxpr.outvars))
        self.users: dict[Var, list[JaxprEqn]] = {var: [] for var in self.results}
        self.eqns: list[JaxprEqn] = []
        for eqn in reversed(jaxpr.eqns):
            if eqn.effects or any(var in self.users for var in eqn.outvars):
                self.eqns.append(eqn)
                for var in variables(eqn.invars):
                    self.users.setdefault(var, []).append(eqn)
        self.eqns.reverse()
        self._places = {var: place for place, eqn in enumerate(self.eqns) for var in eqn.outvars}

    def maker(self, atom: Atom) -> JaxprEqn | None:
        return self.eqns[self._places[atom]] if isinstance(atom, Var) and atom in self._places else None

    def is_used_once(self, var: Var) -> bool:
        return var not in self.results and len(self.users[var]) == 1

    def cut(self, result: Atom, known: Collection[Var]) -> tuple[list[Var], list[JaxprEqn]]:
        """The inputs and the equations that make `result`, going back no further than `known`."""
        inputs: dict[Var, None] = {}
        places: set[int] = set()
        waiting = variables([result])
        while waiting:
            var = waiting.pop()
            if var in known or var not in self._places:
                inputs[var] = None
            elif self._places[var] not in places:
                places.add(self._places[var])
                waiting += variables(self.eqns[self._places[var]].invars)
        return list(inputs), [self.eqns[place] for place in sorted(places)]
