"""The Python state that a function can reach, recorded so that a change to it is quick to notice.

A snapshot lists places: variables, attributes and the contents of containers. It holds for as long as each
place has the very same objects in it, and never if there was too much to record. Of an installed library's
globals, it watches only the thread-local ones and the context variables.
"""

import array
import collections
import contextvars
import ctypes
import enum
import functools
import gc
import inspect
import io
import itertools
import logging
import mmap
import operator
import pickle
import queue
import random
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jgather._fuse.calling.bytecode import (
    WHOLE,
    Uses,
    by_attribute,
    global_names,
    imported_names,
    is_unpredictable,
    uses_of,
)
from jgather._fuse.calling.libraries import contexts_of, is_from_library, is_library_file, may_hide_state

_ITEMS_PER_OBJECT = 10  # A container's items are this much quicker to record than an object's attributes.
_COPIED_BYTES = 2**16  # A larger NumPy array gets a checksum.
_FORM = {("shape",), ("ndim",), ("size",), ("dtype",), ("__len__",)}
_LOGGING = {("append",), ("extend",)}
_CELL = vars(types.CellType)["cell_contents"]
_OF_FUNCTIONS = [vars(types.FunctionType)[name] for name in ("__code__", "__defaults__", "__kwdefaults__")]
_REACH_ANY_GLOBAL = ("globals", "eval", "exec")
_UNSET = object()
_VALUES = str, bytes, int, float, complex, type(None), range, np.generic, np.dtype, jax.Ref, types.CodeType
_NO_VALUES = enum.Enum, np.void  # An enum may have the user's methods, and a record is a view of its array.
_BUFFERS: Any = (array.array, bytearray, memoryview, np.void, ctypes.Array.__base__)
_OF_JAX = "jax._", "jaxlib"
_MEMO = type(functools.cache(len))
_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
# What is taken from these cannot be put back.
_STREAMS = (Iterator, queue.Queue, queue.SimpleQueue, np.random.SeedSequence)


class Unwatched:
    """A base for the caches, whose changes are not the user's."""


class Limits(NamedTuple):
    """How much a snapshot may record."""

    objects: int
    bytes: float  # Of NumPy arrays.


USUAL_LIMITS = Limits(objects=50_000, bytes=2**22)


class Place(NamedTuple):
    name: str  # Of the variable or attribute through which it was reached.
    is_public: bool  # It lies in an argument, and not behind a private name or in a library's object.
    read: Callable[[], Any]
    seen: Any
    restore: Callable[[], Any] | None = None


class Snapshot:
    def __init__(
        self, roots: Mapping[str, Any], arguments: Container[str] = (), limits: Limits = USUAL_LIMITS
    ) -> None:
        """`arguments` names the roots whose places are public."""
        self.tracers: list[tuple[str, Any]] = []  # Each with the name of its place.
        self._variables: list[Place] = []  # These hold one object,
        self._containers: list[Place] = []  # these several,
        self._digests: list[Place] = []  # and these state that is not made of objects.
        self._logs: list[Place] = []  # Lists that are only added to, so that no trace depends on them.
        self.is_complete = self.can_restore = True
        self._room = limits.objects
        self._arrays: list[tuple[np.ndarray, str, bool]] = []
        self._libraries: set[str] = set()
        self._visited: dict[tuple[int, bool, Any], Any] = {}
        # The nearest objects come first, since the function is likeliest to change those.
        self._waiting = collections.deque((x, name, name in arguments, WHOLE) for name, x in roots.items())
        while self._waiting and self._room > 0:
            self._visit(*self._waiting.popleft())
        self.ran_out_of_room = bool(self._waiting)
        self.is_complete &= not self._waiting and sum(x.nbytes for x, *_ in self._arrays) <= limits.bytes
        self._record_arrays(limits.bytes)
        del self._visited, self._libraries, self._waiting, self._arrays
        self._readers = [[place.read for place in places] for places in (self._variables, self._containers)]
        self._lengths = [len(place.seen) for place in self._containers]
        self._seen = [place.seen for place in self._variables]
        self._seen += [x for place in self._containers for x in place.seen]

    def holds(self) -> bool:
        """Whether everything is sure to be as it was. Every call asks, so the long loops are left to C."""
        values, contents = map(operator.call, self._readers[0]), list(map(operator.call, self._readers[1]))
        return (
            self.is_complete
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

    def can_undo(self) -> bool:
        return self.can_restore and all(place.restore for place in self.changes())

    def restore(self) -> None:
        for place in self.changes():
            if place.restore:
                place.restore()

    def logged_tracers(self) -> list[tuple[str, Any]]:
        """Those that have been added to a log since."""
        added = {log.name: tuple(log.read()[len(log.seen) :]) for log in self._logs}
        return Snapshot(added).tracers

    def _visit(self, x: Any, name: str, is_public: bool, uses: Uses) -> None:
        """Records the places in `x`, or only those that its `uses` reach."""
        if type(x) in weakref.ProxyTypes:
            x = _behind_proxy(x)
        if is_a_value(x) or (id(x), is_public, uses) in self._visited:
            return
        self._visited[id(x), is_public, uses] = x
        self._room -= 1
        if isinstance(x, jax.core.Tracer):
            self.tracers.append((name, x))
        elif isinstance(x, (jax.Array, Unwatched, io.IOBase)):
            return
        elif isinstance(x, logging.Logger):  # What is written to it cannot affect a trace.
            self._digest(name, False, x.getEffectiveLevel)
        elif isinstance(x, enum.Enum):
            self._visit_object(x, name, False)
        elif isinstance(x, (np.ndarray, *_BUFFERS)):
            self._visit_array(x, name, is_public, uses)
        elif isinstance(x, _GENERATORS):
            self._visit_generator(x, name)
        elif isinstance(x, _STREAMS):
            self.is_complete = self.can_restore = False
        elif isinstance(x, types.FunctionType):
            self._visit_function(x)
        elif isinstance(x, types.MethodType):
            self._visit_method(x.__func__, x.__self__, name)
        elif isinstance(x, (type, types.ModuleType)):
            self._visit_namespace(x, uses)
        elif type(x) is list and uses and uses <= _LOGGING:
            self._logs.append(_container_place(x, name, is_public, itertools.repeat(x).__next__))
        elif not callable(x) and type(x).__module__.startswith(_OF_JAX):
            return
        elif hasattr(type(x), "__array__") and not hasattr(type(x), "__jax_array__"):
            self.is_complete = False  # pandas and torch keep their numbers out of sight, in compiled code.
        else:
            self.is_complete &= not may_hide_state(type(x))  # type: ignore[arg-type]
            self._visit_identity(x, name)
            if () in uses or not self._visit_attributes(x, name, by_attribute(uses)):
                self._visit_contents(x, name, is_public)
                self._visit_object(x, name, is_public)

    def _visit_array(self, x: Any, name: str, is_public: bool, uses: Uses) -> None:
        if not isinstance(x, np.ndarray):
            self._digest(name, is_public, getattr(x, "tobytes", None) or functools.partial(bytes, x))
            return
        self._digest(name, is_public, functools.partial(_form_of, x))
        if uses <= _FORM:
            return
        if x.nbytes <= _COPIED_BYTES or _can_be_written(x):  # A lock can be lifted for a moment.
            self._arrays.append((np.asarray(x), name, is_public))
        if x.dtype.hasobject:
            self._follow(x.ravel().tolist(), name, is_public)
        if type(x) is not np.ndarray:  # It may have a mask, for one.
            self._visit_object(x, name, is_public)

    def _record_arrays(self, most_bytes: float) -> None:
        """If the snapshot cannot hold anyway, it needs only the small ones, to undo changes to them."""
        for x, name, is_public in self._arrays:
            if x.nbytes <= min(_COPIED_BYTES, most_bytes) or x.dtype.hasobject:
                most_bytes -= x.nbytes
                self._digest(name, is_public, x.tobytes, functools.partial(np.copyto, x, x.copy()))
            elif self.is_complete:
                self._digest(name, is_public, functools.partial(_checksum, x))

    def _visit_generator(self, x: Any, name: str) -> None:
        if isinstance(x, random.SystemRandom):  # It has no state to read.
            self.is_complete = False
            return
        x = x.bit_generator if isinstance(x, np.random.Generator) else x
        read = x.get_state if isinstance(x, np.random.RandomState) else x.__getstate__
        write = x.set_state if isinstance(x, np.random.RandomState) else x.__setstate__
        self._digest(name, False, lambda: pickle.dumps(read()), functools.partial(write, read()))

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._slot(cell, _CELL, name, False, uses_of(code, name))
        if is_library_file(code.co_filename):
            self._follow([function.__defaults__, function.__kwdefaults__], function.__name__)
            self._visit_library(function.__globals__.get("__name__", ""))
        else:
            for slot in _OF_FUNCTIONS:
                self._slot(function, slot, function.__name__, False, WHOLE)
            self._container(vars(function), function.__name__, False, vars(function).keys)
            for name in list(vars(function)):
                self._item(vars(function), name, False, WHOLE)
            self.is_complete &= not is_unpredictable(code)
            imported = imported_names(code, function.__globals__.get("__package__"))
            self._follow(list(map(sys.modules.get, imported)), function.__name__)
            for name in global_names(code):
                self._item(function.__globals__, name, False, uses_of(code, name))
                self.is_complete &= name not in _REACH_ANY_GLOBAL or name in function.__globals__

    def _visit_method(self, function: Any, owner: Any, name: str) -> None:
        code = function.__code__ if isinstance(function, types.FunctionType) else None
        uses = uses_of(code, code.co_varnames[0]) if code and code.co_argcount else WHOLE
        self._waiting += [(function, name, False, WHOLE), (owner, name, False, uses)]

    def _visit_namespace(self, namespace: Any, uses: Uses) -> None:
        if is_from_library(namespace):
            self._visit_library(namespace.__module__ if isinstance(namespace, type) else namespace.__name__)
            return
        is_class, members = isinstance(namespace, type), vars(namespace)
        used = by_attribute(uses - WHOLE)
        if is_class or () in uses:
            used |= dict.fromkeys(members, WHOLE)
            self._digest(namespace.__name__, False, members.__len__, _nothing)  # One may be added.
        if "__getattr__" in members:  # It may stand in for any name.
            used["__getattr__"] = WHOLE
        for name, own_uses in used.items():
            member = members.get(name)
            if not name.startswith("__") or callable(member) or inspect.ismethoddescriptor(member):
                self._item(members, name, False, own_uses, namespace if is_class else None)
        self._follow([type(namespace), *(namespace.__bases__ if is_class else ())], namespace.__name__)

    def _visit_library(self, module: str) -> None:
        if module not in self._libraries:
            self._libraries.add(module)
            self._follow(contexts_of(module), module)

    def _visit_identity(self, x: Any, name: str) -> None:
        """All attributes may be replaced at once, as pydantic does to change one. Threads have their own."""
        if type(x).__dictoffset__ or isinstance(x, threading.local):
            read = functools.partial(getattr, x, "__dict__", None)
            if (stored := read()) is read():
                self._variable(name, read, functools.partial(object.__setattr__, x, "__dict__", stored))
            self._variable(name, functools.partial(type, x))

    def _visit_attributes(self, x: Any, name: str, used: dict[str, Uses]) -> bool:
        """Records these attributes alone, unless one is more than a plain method or a stored value."""
        stored = getattr(x, "__dict__", {})
        members = {key: inspect.getattr_static(type(x), key, _UNSET) for key in used}
        methods = {key: member for key, member in members.items() if isinstance(member, types.FunctionType)}
        if not all(key in stored or key in methods for key in used):
            return False
        intercepts = isinstance(type(x).__getattribute__, types.FunctionType)
        if intercepts or any(inspect.isdatadescriptor(member) for member in members.values()):
            return False
        for key, uses in used.items():
            self._item(stored, key, False, uses)
        for key, method in methods.items():
            self._variable(key, functools.partial(getattr, type(x), key, _UNSET))
            self._visit_method(method, x, name)
        return True

    def _visit_contents(self, x: Any, name: str, is_public: bool) -> None:
        if isinstance(x, collections.defaultdict):
            self._follow([x.default_factory], name)
        if isinstance(x, (tuple, frozenset)):
            self._follow(x if self._take_room(len(x) // _ITEMS_PER_OBJECT) else (), name, is_public)
        elif isinstance(x, dict):
            keys: Any = collections.OrderedDict.keys if isinstance(x, collections.OrderedDict) else dict.keys
            self._container(x, name, is_public, functools.partial(keys, x))
            self._container(x, name, is_public, functools.partial(dict.values, x))
        elif isinstance(x, (list, set, collections.deque)):
            self._container(x, name, is_public, itertools.repeat(x).__next__)
        elif isinstance(x, weakref.ref):
            self._follow([x()], name)
        elif isinstance(x, contextvars.ContextVar):
            self._variable(name, functools.partial(x.get, _UNSET))
            self._follow([x.get(None), *gc.get_referents(x)], name)  # Its default is among those.
        elif isinstance(x, functools.partial):
            self._follow([x.func, x.args, x.keywords], name, is_public)
        elif isinstance(x, _MEMO):
            if not is_from_library(sys.modules.get(x.__module__)):
                self._visit_memo(x, name)
        elif not isinstance(x, threading.local) and not type(x).__module__.startswith(_OF_JAX):
            self._visit_hidden(x, name)

    def _visit_hidden(self, x: Any, name: str) -> None:
        """A compiled type, such as a property, may show its parts only to the garbage collector."""
        if not any(vars(base).get("__slots__") for base in type(x).__mro__) and (seen := _hidden_in(x)):
            self._containers.append(Place(name, False, functools.partial(_hidden_in, x), seen))
            self._follow(seen, name)

    def _visit_memo(self, memo: Any, name: str) -> None:
        """A function under `functools.cache` may hand out settings, or keep an array from the trace."""
        read = functools.partial(_held_by_memo, memo)
        if self._take_room(memo.cache_info().currsize):
            seen = tuple(read())
            self._containers.append(Place(name, False, read, seen, functools.partial(_forget, memo, seen)))
            self._follow(seen, name)

    def _visit_object(self, x: Any, name: str, is_public: bool) -> None:
        self._follow([type(x)], name)
        is_public &= not is_from_library(type(x))  # A library's objects keep books of their own.
        if isinstance(stored := getattr(x, "__dict__", None), dict):
            # An attribute that is added, such as a cached property, is no change to the object's meaning.
            self._container(stored, name, False, stored.keys)
            for key in list(stored):
                self._item(stored, key, is_public and not str(key).startswith("_"), WHOLE)
        for base in type(x).__mro__:
            for key, member in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(member, types.MemberDescriptorType):
                    self._slot(x, member, key, is_public and not key.startswith("_"), WHOLE)

    def _item(self, members: Any, key: str, is_public: bool, uses: Uses, owner: type | None = None) -> None:
        seen = members.get(key, _UNSET)
        read = functools.partial(members.get, key, _UNSET)
        write = functools.partial(_put, members if owner is None else owner, key, seen)
        self._variables.append(Place(key, is_public, read, seen, write))
        self._waiting.append((seen, key, is_public, uses))

    def _variable(self, name: str, read: Callable[[], Any], restore: Callable[[], Any] | None = None) -> None:
        self._variables.append(Place(name, False, read, read(), restore))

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
        if self._take_room(len(read()) // _ITEMS_PER_OBJECT):
            self._containers.append(place := _container_place(x, name, is_public, read))
            self._follow(place.seen, name, is_public)

    def _digest(
        self, name: str, is_public: bool, read: Callable[[], Any], restore: Callable[[], Any] | None = None
    ) -> None:
        self._digests.append(Place(name, is_public, read, read(), restore))

    def _follow(self, values: Collection[Any], name: str, is_public: bool = False) -> None:
        self._waiting += [(x, name, is_public, WHOLE) for x in values if not is_a_value(x)]

    def _take_room(self, objects: int) -> bool:
        fits = objects <= self._room
        self._room -= objects if fits else 0
        self.is_complete &= fits
        return fits


def _nothing() -> None:
    pass


def _container_place(x: Any, name: str, is_public: bool, read: Callable[[], Any]) -> Place:
    saved = dict(x) if isinstance(x, dict) else list(x)
    return Place(name, is_public, read, tuple(read()), functools.partial(_refill, x, saved))


def is_a_value(x: Any) -> bool:
    if type(x) in weakref.ProxyTypes or not isinstance(x, _VALUES) or isinstance(x, _NO_VALUES):
        return False
    return not type(x).__dictoffset__ or is_from_library(type(x))  # The user's subclass may have attributes.


def _hidden_in(x: Any) -> list[Any]:
    shown = type(x), getattr(x, "__dict__", None) if type(x).__dictoffset__ else None
    return [part for part in gc.get_referents(x) if part is not shown[0] and part is not shown[1]]


def _held_by_memo(memo: Any) -> list[Any]:
    """In an order that a hit does not change. The table itself must stay out of reach of `restore`."""
    parts = [x for x in gc.get_referents(memo) if x is not vars(memo)]
    table = [x for x in parts if type(x) is dict][-1]  # A bounded one lists its results first.
    return sorted([*(x for x in parts if x is not table), *table, *table.values()], key=id)


def _forget(memo: Any, seen: Sequence[Any]) -> None:
    """It can only forget everything, so new entries stay unless they hold tracers."""
    old = set(map(id, seen))
    if Snapshot({"new": tuple(x for x in _held_by_memo(memo) if id(x) not in old)}).tracers:
        memo.cache_clear()


def _behind_proxy(proxy: Any) -> Any:
    try:
        return getattr(proxy.__repr__, "__self__", None)
    except ReferenceError:
        return None


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def read_cell(cell: types.CellType) -> Any:
    return _read_slot(_CELL, cell)


def _read_slot(slot: Any, x: Any) -> Any:
    try:
        return slot.__get__(x)
    except (AttributeError, ValueError):  # As an empty slot and an empty cell raise.
        return _UNSET


def _can_be_written(x: Any) -> bool:
    """Whether this array can, or the one that it is a view of."""
    if isinstance(x, np.ndarray):
        return x.flags.writeable or (x.base is not None and _can_be_written(x.base))
    if isinstance(x, (memoryview, mmap.mmap)):
        return not memoryview(x).readonly
    return not isinstance(x, bytes) and type(x).__name__ != "PyCapsule"  # A capsule holds a copy from JAX.


def _form_of(x: np.ndarray) -> Any:
    return x.shape, x.dtype, x.flags.writeable


def _checksum(x: np.ndarray) -> int:
    return zlib.crc32(x.ravel("K").view(np.uint8).data)


def _put(members: Any, key: str, value: Any) -> None:
    if isinstance(members, type):
        delattr(members, key) if value is _UNSET else setattr(members, key, value)
    elif isinstance(members, dict):
        members.pop(key, None) if value is _UNSET else members.update({key: value})


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(contents)
