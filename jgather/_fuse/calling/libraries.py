"""Tells installed libraries from the user's program, and finds what their `with` blocks set."""

import contextvars
import functools
import sys
import sysconfig
import threading
import types
from typing import Any

_FOLDERS = ("<frozen", sysconfig.get_path("stdlib"), __file__.rpartition("_fuse")[0])
# JAX's options are a part of each call's key, and the others keep nothing that could change a trace.
_UNWATCHED = frozenset({"jax", "jaxlib", "jgather", *sys.stdlib_module_names})


def is_library_file(path: str) -> bool:
    """Whether a source file belongs to Python or to an installed package, and not to the user's program."""
    return path.startswith(_FOLDERS) or "site-packages" in path or "dist-packages" in path


def is_from_library(namespace: Any) -> bool:
    module = sys.modules.get(namespace.__module__) if isinstance(namespace, type) else namespace
    if module is None or module.__name__ == "__main__":
        return False
    members = vars(module)
    if path := members.get("__file__") or next(iter(members.get("__path__", ())), None):
        return is_library_file(path)  # A package without an `__init__.py` has only folders.
    return module.__name__ in sys.modules  # Otherwise the program made it, as from a file of settings.


@functools.lru_cache(1024)
def may_hide_state(kind: Any) -> bool:
    """Whether a library's compiled code holds the state of its objects, which are no functions or values."""
    if "__call__" in dir(kind) or kind.__hash__ not in (None, object.__hash__):
        return False
    return any(
        isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        and base.__module__.partition(".")[0] not in _UNWATCHED
        for base in kind.__mro__
    )


def contexts_of(module: str) -> list[Any]:
    """The thread-local objects and context variables among the globals of this module's whole package."""
    package = module.partition(".")[0]
    return [] if package in _UNWATCHED else _contexts_in(package, len(sys.modules))


@functools.lru_cache(256)
def _contexts_in(package: str, _imported: int) -> list[Any]:
    modules = [x for name, x in sys.modules.copy().items() if name.partition(".")[0] == package]
    members = [x for module in modules for x in getattr(module, "__dict__", {}).copy().values()]
    return [x for x in members if issubclass(type(x), (threading.local, contextvars.ContextVar))]
