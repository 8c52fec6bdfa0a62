"""The Python state that a function can reach, recorded so that a change to it is quick to notice.

A snapshot lists places: variables, attributes and the contents of containers. It holds for as long as each
place has the very same objects in it. Installed libraries are trusted not to keep state in their globals.
"""

import array
import collections
import contextvars
import enum
import functools
import gc
import inspect
import io
import itertools
import logging
import operator
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jgather._fuse.calling.bytecode import (
    WHOLE,
    Uses,
    by_attribute,
    global_names,
    imported_names,
    is_library_file,
    uses_of,
)

_MOST_OBJECTS = 50_000  # To compare more would take about as long as a trace.
_SAMPLED_NUMBERS = 4096  # Of a NumPy array, evenly spaced.
_LOGGING = {("append",), ("extend",)}
_CELL = vars(types.CellType)["cell_contents"]
_CODE = vars(types.FunctionType)["__code__"]
_UNSET = object()
_VALUES = (
    str,
    bytes,
    int,
    float,
    complex,
    type(None),
    range,
    np.generic,
    np.dtype,
    jax.Ref,
    types.CodeType,
)
_VIEWS: Any = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_OUTLETS = (logging.Logger, io.IOBase)  # What is written to these cannot affect a trace.


class Unwatched:
    """A base for the caches, whose changes are not the user's."""


class Place(NamedTuple):
    name: str  # Of the variable or attribute through which it was reached.
    is_public: bool  # It lies in a root, and not behind a private name or in a library's object.
    read: Callable[[], Any]
    seen: Any
    restore: Callable[[], Any]


def _nothing() -> None:
    pass


class Snapshot:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.tracers: list[tuple[str, Any]] = []  # Each with the name of its place.
        self._variables: list[Place] = []  # These hold one object,
        self._containers: list[Place] = []  # these several,
        self._digests: list[Place] = []  # and these state that is not made of objects.
        self._logs: list[Place] = []  # Lists that are only added to, so that no trace depends on them.
        self._is_complete = self.can_restore = True
        self._visited: dict[tuple[int, Any], Any] = {}
        self._waiting: list[tuple[Any, str, bool, Uses]] = [
            (x, name, True, WHOLE) for name, x in roots.items()
        ]
        while self._waiting and len(self._visited) < _MOST_OBJECTS:
            self._visit(*self._waiting.pop())
        self._is_complete &= not self._waiting
        del self._visited, self._waiting
        self._readers = [[place.read for place in places] for places in (self._variables, self._containers)]
        self._lengths = [len(place.seen) for place in self._containers]
        self._seen = [place.seen for place in self._variables]
        self._seen += [x for place in self._containers for x in place.seen]

    def holds(self) -> bool:
        """Whether everything is sure to be as it was. Every call asks, so the long loops are left to C."""
        values, contents = map(operator.call, self._readers[0]), list(map(operator.call, self._readers[1]))
        return (
            self._is_complete
            and list(map(len, contents)) == self._lengths
            and all(map(operator.is_, itertools.chain(values, *contents), self._seen))
            and all(place.read() == place.seen for place in self._digests)
        )

    def changes(self) -> list[Place]:
        return [
            *(place for place in self._variables if place.read() is not place.seen),
            *(
                place
                for place in self._containers + self._logs
                if not _are_same(tuple(place.read()), place.seen)
            ),
            *(place for place in self._digests if place.read() != place.seen),
        ]

    def restore(self) -> None:
        for place in self.changes():
            place.restore()

    def logged_tracers(self) -> list[tuple[str, Any]]:
        """Those that have been added to a log since."""
        added = {log.name: tuple(log.read()[len(log.seen) :]) for log in self._logs}
        return Snapshot(added).tracers

    def _visit(self, x: Any, name: str, is_public: bool, uses: Uses) -> None:
        """Records the places in `x`, or only those that its `uses` reach."""
        if _is_a_value(x) or (id(x), uses) in self._visited:
            return
        self._visited[id(x), uses] = x
        if isinstance(x, jax.core.Tracer):
            self.tracers.append((name, x))
        elif isinstance(x, (jax.Array, Unwatched, *_OUTLETS)):
            return
        elif isinstance(x, enum.Enum):
            self._follow([type(x), x.value], name)
        elif isinstance(x, np.ndarray):
            self._digest(name, is_public, functools.partial(_sample, x))
        elif isinstance(x, (array.array, bytearray, memoryview)):
            self._digest(name, is_public, functools.partial(bytes, x))
        elif isinstance(x, (np.random.Generator, np.random.RandomState, random.Random)):
            self._visit_generator(x, name)
        elif isinstance(x, Iterator):
            self._is_complete = self.can_restore = False
        elif isinstance(x, types.FunctionType):
            self._visit_function(x)
        elif isinstance(x, types.MethodType):
            self._visit_method(x.__func__, x.__self__, name)
        elif isinstance(x, (type, types.ModuleType)):
            self._visit_namespace(x, uses)
        elif type(x) is list and uses and uses <= _LOGGING:
            self._logs.append(_container_place(x, name, is_public, itertools.repeat(x).__next__))
        elif () not in uses and self._visit_attributes(x, name, by_attribute(uses)):
            return
        elif callable(x) or not type(x).__module__.startswith(("jax._", "jaxlib")):
            self._visit_contents(x, name, is_public)
            self._visit_object(x, name, is_public)

    def _visit_generator(self, x: Any, name: str) -> None:
        if isinstance(x, random.SystemRandom):  # It has no state to read.
            self._is_complete = False
            return
        x = x.bit_generator if isinstance(x, np.random.Generator) else x
        read = x.get_state if isinstance(x, np.random.RandomState) else x.__getstate__
        write = x.set_state if isinstance(x, np.random.RandomState) else x.__setstate__
        self._digest(name, False, lambda: pickle.dumps(read()), functools.partial(write, read()))

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._follow([function.__defaults__, function.__kwdefaults__], function.__name__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._slot(cell, _CELL, name, False, uses_of(code, name))
        if not is_library_file(code.co_filename):
            self._slot(function, _CODE, function.__name__, False, WHOLE)
            for name in list(vars(function)):
                self._item(vars(function), name, False, WHOLE)
            self._follow(
                map(sys.modules.get, imported_names(code, function.__globals__.get("__package__"))),
                function.__name__,
            )
            for name in global_names(code):
                self._item(function.__globals__, name, False, uses_of(code, name))

    def _visit_method(self, function: Any, owner: Any, name: str) -> None:
        code = function.__code__ if isinstance(function, types.FunctionType) else None
        uses = uses_of(code, code.co_varnames[0]) if code and code.co_argcount else WHOLE
        self._waiting += [(function, name, False, WHOLE), (owner, name, False, uses)]

    def _visit_namespace(self, namespace: Any, uses: Uses) -> None:
        if _is_from_library(namespace):
            return
        is_class, members = isinstance(namespace, type), vars(namespace)
        used = dict.fromkeys(members, WHOLE) if is_class or () in uses else by_attribute(uses)
        for name, own_uses in used.items():
            if not name.startswith("__") or isinstance(members.get(name), types.FunctionType):
                self._item(members, name, False, own_uses)
        self._follow(namespace.__bases__ if is_class else (), namespace.__name__)

    def _visit_attributes(self, x: Any, name: str, used: dict[str, Uses]) -> bool:
        """Records these attributes alone, unless one is more than a plain method or a stored value."""
        stored = getattr(x, "__dict__", {})
        members = {key: inspect.getattr_static(type(x), key, _UNSET) for key in used}
        methods = {key: member for key, member in members.items() if isinstance(member, types.FunctionType)}
        if not all(key in stored or key in methods for key in used):
            return False
        if any(inspect.isdatadescriptor(member) for member in members.values()):
            return False
        for key, uses in used.items():
            self._item(stored, key, False, uses)
        for key, method in methods.items():
            self._variable(key, functools.partial(getattr, type(x), key, _UNSET))
            self._visit_method(method, x, name)
        return True

    def _visit_contents(self, x: Any, name: str, is_public: bool) -> None:
        if isinstance(x, (tuple, frozenset)):
            self._follow(x, name, is_public)
        elif isinstance(x, dict):
            keys: Any = collections.OrderedDict.keys if isinstance(x, collections.OrderedDict) else dict.keys
            self._container(x, name, is_public, functools.partial(keys, x))
            self._container(x, name, is_public, functools.partial(dict.values, x))
        elif isinstance(x, (list, set, collections.deque)):
            self._container(x, name, is_public, itertools.repeat(x).__next__)
        elif isinstance(x, _VIEWS):
            self._follow(gc.get_referents(x), name)
        elif isinstance(x, weakref.ref):
            self._follow([x()], name)
        elif isinstance(x, contextvars.ContextVar):
            self._variable(name, functools.partial(x.get, _UNSET))
        elif isinstance(x, functools.partial):
            self._follow([x.func, x.args, x.keywords], name, is_public)
        elif isinstance(x, property):
            self._follow([x.fget], name)
        elif isinstance(x, (staticmethod, classmethod)):
            self._follow([x.__func__], name)
        elif isinstance(x, types.BuiltinMethodType):
            self._follow([x.__self__], name)

    def _visit_object(self, x: Any, name: str, is_public: bool) -> None:
        self._follow([type(x)], name)
        is_public &= not _is_from_library(type(x))  # A library's objects keep books of their own.
        if isinstance(stored := getattr(x, "__dict__", None), dict):
            # An attribute that is added, such as a cached property, is no change to the object's meaning.
            self._container(stored, name, False, stored.keys)
            for key in list(stored):
                self._item(stored, key, is_public and not str(key).startswith("_"), WHOLE)
        for base in type(x).__mro__:
            for key, member in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(member, types.MemberDescriptorType):
                    self._slot(x, member, key, is_public and not key.startswith("_"), WHOLE)

    def _item(self, members: Any, key: str, is_public: bool, uses: Uses) -> None:
        seen = members.get(key, _UNSET)
        read = functools.partial(members.get, key, _UNSET)
        self._variables.append(Place(key, is_public, read, seen, functools.partial(_put, members, key, seen)))
        self._waiting.append((seen, key, is_public, uses))

    def _variable(self, name: str, read: Callable[[], Any]) -> None:
        self._variables.append(Place(name, False, read, read(), _nothing))
        self._follow([] if callable(read()) else [read()], name)

    def _slot(self, x: Any, slot: Any, name: str, is_public: bool, uses: Uses) -> None:
        read = functools.partial(_read_slot, slot, x)
        seen = read()
        write = (
            functools.partial(slot.__delete__, x)
            if seen is _UNSET
            else functools.partial(slot.__set__, x, seen)
        )
        self._variables.append(Place(name, is_public, read, seen, write))
        self._waiting.append((seen, name, is_public, uses))

    def _container(self, x: Any, name: str, is_public: bool, read: Callable[[], Any]) -> None:
        self._containers.append(_container_place(x, name, is_public, read))
        self._follow(read(), name, is_public)

    def _digest(
        self, name: str, is_public: bool, read: Callable[[], Any], restore: Callable[[], Any] = _nothing
    ) -> None:
        self._digests.append(Place(name, is_public, read, read(), restore))

    def _follow(self, values: Iterable[Any], name: str, is_public: bool = False) -> None:
        self._waiting += [(x, name, is_public, WHOLE) for x in values if not _is_a_value(x)]


def _container_place(x: Any, name: str, is_public: bool, read: Callable[[], Any]) -> Place:
    saved = dict(x) if isinstance(x, dict) else list(x)
    return Place(name, is_public, read, tuple(read()), functools.partial(_refill, x, saved))


def _is_a_value(x: Any) -> bool:
    return isinstance(x, _VALUES) and not isinstance(x, enum.Enum)  # An enum may have the user's methods.


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _is_from_library(namespace: Any) -> bool:
    module = sys.modules.get(namespace.__module__) if isinstance(namespace, type) else namespace
    if module is None or module.__name__ == "__main__":
        return False
    return is_library_file(vars(module).get("__file__") or "<frozen>")


def read_cell(cell: types.CellType) -> Any:
    return _read_slot(_CELL, cell)


def _read_slot(slot: Any, x: Any) -> Any:
    try:
        return slot.__get__(x)
    except (AttributeError, ValueError):  # As an empty slot and an empty cell raise.
        return _UNSET


def _sample(numbers: np.ndarray) -> bytes:
    stride = numbers.size // _SAMPLED_NUMBERS
    return (numbers.flat[:: stride | 1] if stride > 4 else numbers).tobytes()


def _put(members: Any, key: str, value: Any) -> None:
    if isinstance(members, dict):  # A class's members are not one.
        members.pop(key, None) if value is _UNSET else members.update({key: value})


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(contents)
