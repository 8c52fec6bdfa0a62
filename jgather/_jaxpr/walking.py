"""Opening and running jaxprs. A program is a jaxpr, closed or not."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.interpreters import partial_eval

Atom = Any  # A variable or a literal.
Step = Callable[[JaxprEqn, list[Any]], Sequence[Any]]  # An equation's results, from its operands.
Lift = Callable[[Any, Any], Any]  # What stands for a constant, from its value and its type.

REGION = "jgather_fused"
_CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2")


def opened(program: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A program's jaxpr, and the values of its constants."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def rename(atoms: Iterable[Atom], renamed: dict[Var, Atom]) -> list[Atom]:
    return [renamed.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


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


def _as_it_is(value: Any, _: Any) -> Any:
    return value


def run(
    eqns: Iterable[JaxprEqn], known: MutableMapping[Var, Any], step: Step = bind, lift: Lift = _as_it_is
) -> None:
    """Adds the results of the equations to `known`, which holds their inputs."""
    for eqn in eqns:
        with context_of(eqn):
            known.update(zip(eqn.outvars, step(eqn, read(eqn.invars, known, lift)), strict=True))


def read(atoms: Iterable[Atom], known: MutableMapping[Var, Any], lift: Lift = _as_it_is) -> list[Any]:
    return [known[atom] if isinstance(atom, Var) else lift(atom.val, atom.aval) for atom in atoms]


def evaluate(program: Any, *args: Any, step: Step = bind, lift: Lift = _as_it_is) -> list[Any]:
    """The program's results. With a `step` and a `lift` of their own, values need not be arrays."""
    jaxpr, consts = opened(program)
    known = {var: lift(const, var.aval) for var, const in zip(jaxpr.constvars, consts, strict=True)}
    known.update(zip(jaxpr.invars, args, strict=True))
    run(jaxpr.eqns, known, step, lift)
    return read(jaxpr.outvars, known, lift)


def without_dead_code(function: Callable[[], Any]) -> Any:
    """`function()`, skipping what it computes and drops. Eagerly, nothing else would."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    keep = [True] * len(program.jaxpr.outvars)
    jaxpr, is_used, _ = partial_eval.dce_jaxpr_consts(program.jaxpr, keep)
    consts = [const for const, used in zip(program.consts, is_used, strict=True) if used]
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(jaxpr, consts))


def descendants(eqns: Iterable[JaxprEqn], sources: Iterable[Var]) -> set[Var]:
    """The sources, and every variable that the equations compute from one."""
    found = set(sources)
    for eqn in eqns:
        if not found.isdisjoint(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    return needed_for(jaxpr.eqns, jaxpr.outvars)


def needed_for(candidates: Sequence[JaxprEqn], results: Iterable[Atom]) -> list[JaxprEqn]:
    """The equations that the results need, and those with effects."""
    needed, eqns = set(variables(results)), []
    for eqn in reversed(candidates):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
            eqns.append(eqn)
    return eqns[::-1]
