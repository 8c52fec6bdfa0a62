"""Takes flax nnx objects into a trace, and their changes back out. flax is used only if it is loaded."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

_TAG = "jgather.fuse"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Outcome:
    """The graphs of the objects after the call."""

    of_arguments: Any | None  # None if only the values of their variables may have changed.
    of_results: Any


@functools.lru_cache(1024)
def is_object_type(kind: Any) -> bool:
    """Whether this is a class of modules, optimizers, random streams or variables."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and issubclass(kind, (nnx.Pytree, nnx.Variable))


def _is_object(x: Any) -> bool:
    return is_object_type(x.__class__)


def unbound(f: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """`f` as a function and its first arguments, if it is an object or has one bound to it."""
    if _is_object(f):
        return type(f).__call__, (f,), {}
    if isinstance(f, types.MethodType) and _is_object(f.__self__):
        return f.__func__, (f.__self__,), {}
    if type(f) is functools.partial:
        function, args, kwargs = unbound(f.func)
        if args or any(map(_is_object, [*f.args, *f.keywords.values()])):
            return function, (*args, *f.args), kwargs | f.keywords
    return f, (), {}


class Originals:
    """The caller's objects, as a graph and its values."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._objects = tuple(objects)
        # `nnx.cached_partial` raises unless each call opens an update context, as flax's transforms do.
        with _nnx().update_context(_TAG), _nnx().split_context() as context:
            self.graph, self.values = context.flatten(self._objects, with_paths=False)
            self._indices = context.ref_index

    def update(self, outcome: Outcome, values: list[Any], result_values: list[Any]) -> tuple[Any, ...]:
        """Makes the changes that the copies met, and gives the objects among the results."""
        nnx = _nnx()
        if outcome.of_arguments is not None:
            with nnx.update_context(_TAG):
                with nnx.split_context(_TAG) as context:
                    context.flatten(self._objects, with_paths=False)
                with nnx.merge_context(_TAG, False) as context:
                    context.unflatten(outcome.of_arguments, values)
                    return context.unflatten(outcome.of_results, result_values)
        # An object from an outer trace refuses any write, so a variable that has not changed must get none.
        variables = [x for x in self._indices if isinstance(x, nnx.Variable) and not x.ref]
        for variable, value in zip(variables, values, strict=True):
            if not _has_same_leaves(variable.get_raw_value(), value):
                variable.set_raw_value(value)
        with nnx.merge_context() as context:
            context.index_ref.update({index: x for x, index in self._indices.items()})
            return context.unflatten(outcome.of_results, result_values)


class Copies:
    """The objects as the traced function sees them."""

    def __init__(self, graph: Any, values: list[Any]) -> None:
        self._graph = graph
        with _nnx().merge_context(_TAG, True) as context:
            self.objects = context.unflatten(graph, values)
        self._bare_values = self._split_off_variables()[1]

    def outcome(self, results: Sequence[Any]) -> tuple[Outcome, list[Any], list[Any]]:
        """The arguments of `Originals.update`."""
        variables, bare_values = self._split_off_variables()
        with _nnx().split_context(_TAG) as context:
            graph, values = context.flatten(self.objects, with_paths=False)
            result_graph, result_values = context.flatten(tuple(results), with_paths=False)
        if graph == self._graph.with_same_outer_index() and _has_same_leaves(bare_values, self._bare_values):
            return Outcome(None, result_graph), [x.get_raw_value() for x in variables], result_values
        return Outcome(graph, result_graph), values, result_values

    def _split_off_variables(self) -> tuple[list[Any], list[Any]]:
        """The variables that do not update themselves through a `Ref`, and the values that are in none."""
        nnx = _nnx()
        with nnx.split_context() as context:
            leaves = context.flatten(self.objects)[1].leaves
        variables = [x for x in leaves if isinstance(x, nnx.Variable) and not x.ref]
        return variables, [x for x in leaves if not isinstance(x, nnx.Variable)]


@contextlib.contextmanager
def copies_of(graph: Any, values: list[Any]) -> Iterator[Copies]:
    with _nnx().update_context(_TAG):
        yield Copies(graph, values)


def _has_same_leaves(a: Any, b: Any) -> bool:
    if a is b or isinstance(b, jax.Array):
        return a is b
    these, those = jax.tree.leaves(a), jax.tree.leaves(b)
    structures = {jax.tree.structure(a), jax.tree.structure(b)}
    return len(structures) == 1 and all(x is y for x, y in zip(these, those, strict=True))


def _nnx() -> Any:
    return sys.modules["flax.nnx"]
