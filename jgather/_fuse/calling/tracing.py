"""Traces one call, and refuses a function whose effects a trace would lose."""

import contextlib
import enum
import functools
import itertools
import random
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jgather._fuse.calling import nnx_objects
from jgather._fuse.calling.ambient import ADVICE, ambient_state
from jgather._fuse.calling.arguments import ARRAYS, Call, Outline, take_apart
from jgather._fuse.calling.snapshots import USUAL_LIMITS, Limits, Place, Snapshot, is_a_value

_RETURN_IT = "Return the new value instead, or keep it in a flax nnx object that is an argument."
_NUMBERS = (float, np.ndarray, np.number, np.bool_)
# Behind `np.random.rand` and `random.random`. Others draw from them too, so they count only during a trace.
_GENERATORS = {"random": [vars(np.random)["rand"].__self__, vars(random)["random"].__self__]}


class RefusalError(TypeError):
    """No choice of the arguments to trace would help."""


class _UnknownValueError(TypeError):
    """The function needs the value of something that is traced."""


class Results(NamedTuple):
    """All but the arrays of what the function returned, and of its nnx objects."""

    leaves: list[Any]  # With None for each array.
    array_places: list[int]
    numpy_places: list[int]  # These arrays are the same at every call, but the caller may change them.
    outline: Outline
    object_structure: Any | None

    def rebuild(self, arrays: Sequence[Any], call: Call) -> Any:
        """The function's result. The caller's nnx objects get their changes."""
        leaves = self.leaves.copy()
        for place, array in zip(self.array_places, arrays, strict=True):
            leaves[place] = array
        for place in self.numpy_places:
            leaves[place] = leaves[place].copy()
        if self.object_structure is None:
            return self.outline.fill(leaves)
        count = self.outline.structure.num_leaves
        originals = call.originals or nnx_objects.Originals(())
        objects = originals.update(*self.object_structure.unflatten(leaves[count:]))
        return self.outline.fill(leaves[:count], objects)


@dataclass(frozen=True)
class Trace:
    program: Any  # A closed jaxpr, from the traced leaves to the arrays of `results`.
    traced: list[int]  # The numbers of those leaves.
    results: Results
    snapshot: Snapshot | None  # While it holds, another trace would be the same. None if that is never sure.
    reaches_too_much: bool  # There were more objects than a snapshot may record.


def trace(
    operator: str,
    f: Callable[..., Any],
    call: Call,
    traced: list[int] | None = None,
    limits: Limits = USUAL_LIMITS,
) -> Trace:
    """`f`'s program. `traced` is the choice of leaves that served earlier calls of this kind."""
    arrays, generators = call.arrays(), Snapshot(_GENERATORS)
    in_numpy = [n for n, x in enumerate(call.leaves) if isinstance(x, np.ndarray)]
    state_with = functools.cache(functools.partial(_State, f, call, limits, generators))

    def state(choice: Collection[int]) -> _State:
        return state_with(frozenset(in_numpy).difference(choice))

    def first_to_work(*choices: list[int]) -> Trace:
        """The function may fail in any way on a tracer, where it was given a value."""
        errors, distinct = [], list(dict.fromkeys(map(tuple, choices)))
        for choice in distinct:
            try:
                return _Tracing(operator, f, call, list(choice), state(choice)).run()
            except Exception as error:
                errors += [error] if set(choice) <= set(arrays) else []
                if isinstance(error, RefusalError):
                    raise
                # With the most values, its error is its own, and so are the changes that it made until then.
                is_own = choice == distinct[-1] and not isinstance(error, _UnknownValueError)
                if (is_own and not Snapshot(state(choice).roots).tracers) or not state(choice).undo():
                    raise
        raise ([error for error in errors if not isinstance(error, _UnknownValueError)] or errors)[-1]

    first = sorted(arrays + call.usual_numbers()) if traced is None else traced
    if not state(first).before.can_restore:  # A second try would find an iterator further on.
        return _Tracing(operator, f, call, arrays, state(arrays)).run()
    # NumPy's arrays may have to stay as they are, as a mask or sizes must.
    found = first_to_work(first, arrays, sorted(set(arrays).difference(in_numpy)))
    if traced is None and (counters := _counters(call, found.results)) and state(found.traced).undo():
        return first_to_work(sorted({*found.traced, *counters}), found.traced, arrays)
    return found


class _State:
    """What the function can reach, apart from JAX's arrays and the NumPy arrays that are traced."""

    def __init__(
        self,
        f: Callable[..., Any],
        call: Call,
        limits: Limits,
        generators: Snapshot,
        in_numpy: Collection[int],
    ) -> None:
        static = {n: x for n, x in enumerate(call.leaves) if n in in_numpy or not isinstance(x, ARRAYS)}
        arguments = {
            name: tuple(static[n] for n in numbers if n in static)
            for name, _, numbers in call.each_argument()
        }
        self.roots = {"the function": f, "a static field": tuple(call.static_fields), **arguments}
        most_bytes = limits.bytes + sum(static[n].nbytes for n in in_numpy)
        self.before = Snapshot(self.roots, arguments, limits._replace(bytes=most_bytes))
        self.generators = generators

    def undo(self) -> bool:
        """Puts back what the function changed, so that it can run again, unless some of that cannot be."""
        if can_undo := self.before.can_undo():
            self.before.restore()
            self.generators.restore()
        return can_undo


def _counters(call: Call, results: Results) -> list[int]:
    """The ints in a state that the function returns one higher or lower, or as arrays.

    One that takes larger steps, such as a count of tokens, would soon overflow as an array.
    """
    counters: list[int] = []
    for _, structure, numbers in call.each_argument() if call.is_top_level else ():
        ints = [n for n in numbers if type(call.leaves[n]) is int]
        if ints and structure.num_nodes > 1:
            for start in _starts_of(structure, results.outline.structure):
                after = {n: results.leaves[start + n - numbers.start] for n in ints}
                counters += [
                    n
                    for n, x in after.items()
                    if x is None or (type(x) is int and abs(x - call.leaves[n]) == 1)
                ]
    return counters


def _starts_of(part: Any, whole: Any, start: int = 0) -> Iterator[int]:
    if whole == part:
        yield start
    for child in whole.children() if whole.num_nodes > part.num_nodes else ():
        yield from _starts_of(part, child, start)
        start += child.num_leaves


class _Tracing:
    def __init__(
        self, operator: str, f: Callable[..., Any], call: Call, traced: list[int], state: _State
    ) -> None:
        self._operator, self._f, self._call, self._traced, self._state = operator, f, call, traced, state

    def run(self) -> Trace:
        before, ambient = self._state.before, ambient_state()
        tracers_in_libraries = Snapshot(ambient).tracers
        program = self._make_jaxpr()
        known = {id(x) for x in [*program.consts, *(x for _, x in before.tracers + tracers_in_libraries)]}
        changes = before.changes()
        try:
            self._check_libraries(known)
            self._check_objects(changes, known)
        except RefusalError:
            before.restore()  # The caller's objects must not be left with dead tracers in them.
            raise
        self._check_it_does_something(program)
        self._check_names()
        is_sure = (
            (before.holds() if changes else before.is_complete)
            and not (ambient or before.tracers or self._state.generators.changes())
            and not self._returns_a_new_object()
        )
        return Trace(
            program, self._traced, self._results, before if is_sure else None, before.ran_out_of_room
        )

    def _returns_a_new_object(self) -> bool:
        """Two calls must not share one, since the caller may change it."""
        given = set(map(id, self._call.leaves))
        return not all(
            is_a_value(x) or isinstance(x, (type, enum.Enum, np.ndarray)) or id(x) in given
            for x in self._results.leaves
        )

    def _make_jaxpr(self) -> Any:
        def function(*operands: Any) -> list[Any]:
            leaves = self._call.leaves.copy()
            for n, operand in zip(self._traced, operands, strict=True):
                leaves[n] = operand
            return self._run_on(leaves)

        function.__name__ = function.__qualname__ = getattr(self._f, "__name__", "fused")
        try:
            return jax.make_jaxpr(function)(*(self._call.leaves[n] for n in self._traced))
        except Exception as error:
            # JAX refuses a traced slice or shape with a built-in error that names the tracer.
            is_of_jax = isinstance(error, (jax.errors.JAXTypeError, jax.errors.JAXIndexError))
            if is_of_jax or (type(error) in (TypeError, IndexError) and "Tracer" in str(error)):
                raise _UnknownValueError(
                    f"{self._operator}: the function needs the values of an array, which are unknown while "
                    "it is traced, as under `jax.jit`. Pass such a value as a Python number, use `jnp.where` "
                    "or `lax.cond` in place of a branch, and call `jnp.asarray` on a NumPy array before you "
                    f"index it. ({str(error).splitlines()[0]})"
                ) from error
            if type(error).__name__ == "TraceContextError":  # flax's.
                raise self._refusal(
                    "the function changes a flax object that is not one of its arguments. Pass an nnx object "
                    "as an argument."
                ) from error
            raise

    def _run_on(self, leaves: list[Any]) -> list[Any]:
        call, copies = self._call, None
        plain = leaves[: call.plain_count]
        with contextlib.ExitStack() as stack:
            if call.object_structure is not None:
                graph, values = call.object_structure.unflatten(leaves[call.plain_count :])
                copies = stack.enter_context(nnx_objects.copies_of(graph, values))
            args, kwargs = call.outline.fill(plain, copies.objects if copies else ())
            given = [*args, *(kwargs[name] for name in sorted(kwargs))]
            contents = list(map(take_apart, given))
            result = self._f(*args, **kwargs)
            self._check_trees(given, contents, {id(x) for x in plain})
            results, outline, objects = take_apart(result)
            object_structure = None
            if copies or objects:
                copies = copies or stack.enter_context(
                    nnx_objects.copies_of(nnx_objects.Originals(()).graph, [])
                )
                values, object_structure = jax.tree.flatten(copies.outcome(objects))
                results += values
        in_numpy = [n for n, x in enumerate(results) if isinstance(x, np.ndarray)]
        places = [n for n, x in enumerate(results) if isinstance(x, ARRAYS) and not isinstance(x, np.ndarray)]
        arrays = [results[n] for n in places]
        for n in places:
            results[n] = None
        self._results = Results(results, places, in_numpy, outline.simplified(), object_structure)
        return arrays

    def _check_trees(self, given: list[Any], contents: list[Any], known: Collection[int]) -> None:
        """The function has copies of the dictionaries, lists and other pytrees, so a change would be lost."""
        for (name, *_), tree, before in zip(self._call.each_argument(), given, contents, strict=True):
            (old, outline, old_objects), (new, new_outline, new_objects) = before, take_apart(tree)
            # A node may make leaves of its own each time that it is flattened.
            is_changed = any(a is not b and id(a) in known for a, b in zip(old, new, strict=False))
            is_changed |= any(a is not b for a, b in zip(old_objects, new_objects, strict=False))
            if is_changed or outline != new_outline:
                raise self._refusal(f"the function changes its {name}, a {type(tree).__name__}. {_RETURN_IT}")

    def _check_libraries(self, known: Collection[int]) -> None:
        for library, state in ambient_state().items():
            if any(id(x) not in known for _, x in Snapshot({library: state}).tracers):
                raise self._refusal(
                    f"the function changes state that {library} keeps for it. {ADVICE[library]}"
                )

    def _check_objects(self, changes: list[Place], known: Collection[int]) -> None:
        if place := next((place for place in changes if place.is_public), None):
            raise self._refusal(f"the function changes an argument, at `{place.name}`. {_RETURN_IT}")
        after = Snapshot(
            {**(self._state.roots if changes else {}), "the result": tuple(self._results.leaves)}
        )
        tracers = after.tracers + self._state.before.logged_tracers()
        if name := next((name for name, x in tracers if id(x) not in known), None):
            raise self._refusal(
                f"the function stores an array in `{name}`, where it would be lost. Return it instead, "
                "by itself or in a tuple, a dictionary or another pytree."
            )

    def _check_it_does_something(self, program: Any) -> None:
        results = self._results
        returned = itertools.islice(results.leaves, results.outline.structure.num_leaves)
        if not (program.effects or results.array_places or any(isinstance(x, _NUMBERS) for x in returned)):
            raise self._refusal(
                "the function returns no array and changes no flax nnx object, so its work would be lost. "
                "If it is a numpyro model, wrap the log density in place of the model, as in "
                "`NUTS(potential_fn=fuse(potential))`."
            )

    def _check_names(self) -> None:
        """A traced number can be formatted without an error, but all such numbers then give one text."""
        if set(self._traced) <= set(self._call.arrays()):
            return
        results = self._results
        texts = [str(results.outline.structure), *(x for x in results.leaves if isinstance(x, str))]
        if any(re.search(r"Tracer[(<]|Traced<", text) for text in texts):
            raise _UnknownValueError(f"{self._operator}: the function puts a traced number in a string.")

    def _refusal(self, message: str) -> RefusalError:
        return RefusalError(f"{self._operator}: {message}")
