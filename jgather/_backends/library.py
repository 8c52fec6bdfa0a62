"""Finds a kernel library, checks that it fits this installation, and registers its handlers."""

import ctypes
import functools
import importlib.metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jgather._base.upgrades import warn_once

# `jax.ffi.register_ffi_target` waits for a back end to start, and a refusal then takes that back end down.
# This is what it ends up calling, so it gives jaxlib's answer at once.
try:
    from jaxlib._jax import register_custom_call_target as _register_at_once
except ImportError:
    _register_at_once = None

_REBUILD = "reinstall jgather to rebuild it"


class Library(NamedTuple):
    name: str  # The file in `jgather/_lib`, without its `.so`.
    platform: str  # As `jax.ffi.register_ffi_target` names it.
    interface: int  # What the library must have given to `JGATHER_DEFINE_LIBRARY_VERSION`.
    handlers: tuple[str, ...]  # Exported symbols. Each becomes the FFI target of the same name.

    def load(self) -> ctypes.CDLL | str:
        """The library with its handlers registered, or a one-line reason why it cannot be used."""
        return _load(self)

    def load_or_warn(self) -> ctypes.CDLL | str:
        """`load`, for a call that would have used the library."""
        if isinstance(loaded := self.load(), str):
            warn_once(
                f"is using XLA in place of its {self.platform.upper()} kernels, which is slower", loaded
            )
        return loaded

    def preload(self) -> None:
        """Registers the handlers at import, for executables that are deserialized and so never lowered."""
        if _register_at_once is not None:
            self.load()


@functools.cache
def _load(wanted: Library) -> ctypes.CDLL | str:
    name = wanted.name
    try:
        path = _folder() / f"{name}.so"
    except importlib.metadata.PackageNotFoundError:
        return f"{name} was not built: jgather is on the path but not installed"
    if not path.exists():
        return f"{name} was not built: its compiler was missing when jgather was installed"
    try:
        library = ctypes.CDLL(str(path))
        interface, major, minor = (ctypes.c_int32 * 3).in_dll(library, "jgather_library_version")
        if interface != wanted.interface:
            return f"{name} has interface {interface}, but this jgather needs {wanted.interface}: {_REBUILD}"
        bundles = {handler: _stages(library, handler) for handler in wanted.handlers}
    except (OSError, ValueError, AttributeError) as error:
        return f"{name} did not load ({_one_line(error)}): {_REBUILD}"
    try:
        _register(bundles, wanted.platform)
    except (RuntimeError, TypeError, ValueError) as error:
        return (
            f"{name} was built for XLA FFI {major}.{minor}, and jaxlib refused it ({_one_line(error)}): "
            "reinstall jgather with pip's --no-build-isolation, which builds it for this jaxlib"
        )
    return library


def _folder() -> Path:
    # Not beside `__file__`: a checkout can shadow the installed package, and holds no libraries.
    return Path(str(importlib.metadata.distribution("jgather").locate_file("jgather/_lib")))


def _stages(library: ctypes.CDLL, handler: str) -> dict[str, Any]:
    stages = {"execute": getattr(library, handler)}
    if hasattr(library, f"{handler}_initialize"):
        stages["initialize"] = getattr(library, f"{handler}_initialize")
    return {stage: jax.ffi.pycapsule(function) for stage, function in stages.items()}


def _register(bundles: dict[str, dict[str, Any]], platform: str) -> None:
    if _register_at_once is not None:
        # A GPU plugin has jaxlib's own version, so the host answers for it too.
        for handler, stages in bundles.items():
            _register_at_once(f"{handler}_trial", stages, "Host", 1)
    for handler, stages in bundles.items():
        jax.ffi.register_ffi_target(handler, stages, platform=platform)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
