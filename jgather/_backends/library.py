"""Finds a kernel library, checks that it fits this installation, and registers its handlers."""

import ctypes
import functools
import importlib.metadata
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jgather._base.upgrades import warn_once

# A jaxlib takes handlers from the first version of XLA's FFI up to its own. One that is newer than the second
# may have dropped old versions, which its headers would not say.
_OLDEST_FFI, _NEWEST_TESTED_FFI = (0, 1), (0, 6)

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
        """Registers the handlers at import, for executables that are deserialized and so never lowered.

        A refusal at this time would take down the back end when it starts. So an untested jaxlib is
        asked only at first use, when it answers at once.
        """
        if _ffi_of_jaxlib() <= _NEWEST_TESTED_FFI:
            self.load()


@functools.cache
def _load(wanted: Library) -> ctypes.CDLL | str:
    name = wanted.name
    try:
        path = _folder() / f"{name}.so"
    except importlib.metadata.PackageNotFoundError:
        return f"{name} was not built: jgather is on the path but not installed"
    if not path.exists():
        note = path.with_name("not_built.txt")  # See the overrides in pyproject.toml.
        missing = "its compiler was missing when jgather was installed"
        return f"{name} was not built: {note.read_text(encoding='utf-8') if note.exists() else missing}"
    try:
        library = ctypes.CDLL(str(path))
        interface, major, minor = (ctypes.c_int32 * 3).in_dll(library, "jgather_library_version")
        if interface != wanted.interface:
            return f"{name} has interface {interface}, but this jgather needs {wanted.interface}: {_REBUILD}"
        bundles = {handler: _stages(library, handler) for handler in wanted.handlers}
    except (OSError, ValueError, AttributeError) as error:
        return f"{name} did not load ({_one_line(error)}): {_REBUILD}"
    if refusal := _register(bundles, wanted.platform, (major, minor)):
        return (
            f"{name} was built for XLA FFI {major}.{minor}, and jaxlib refused it ({refusal}): "
            "reinstall jgather with pip's --no-build-isolation, which builds it for this jaxlib"
        )
    return library


@functools.cache
def _ffi_of_jaxlib() -> tuple[int, ...]:
    """From the headers that jaxlib ships. A bundler may have left them out."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text(encoding="utf-8") if header.exists() else ""
    return (
        tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", text))) or _NEWEST_TESTED_FFI
    )


def _folder() -> Path:
    # Not beside `__file__`: a checkout can shadow the installed package, and holds no libraries.
    return Path(str(importlib.metadata.distribution("jgather").locate_file("jgather/_lib")))


def _stages(library: ctypes.CDLL, handler: str) -> dict[str, Any]:
    stages = {"execute": getattr(library, handler)}
    if hasattr(library, f"{handler}_initialize"):
        stages["initialize"] = getattr(library, f"{handler}_initialize")
    return {stage: jax.ffi.pycapsule(function) for stage, function in stages.items()}


def _register(bundles: dict[str, dict[str, Any]], platform: str, version: tuple[int, int]) -> str | None:
    """Returns why jaxlib does not take the handlers, if it does not. A GPU plugin has jaxlib's version."""
    if not _OLDEST_FFI <= version <= _ffi_of_jaxlib():
        return "its own is {}.{}".format(*_ffi_of_jaxlib())
    try:
        for handler, stages in bundles.items():
            jax.ffi.register_ffi_target(handler, stages, platform=platform)
    except (RuntimeError, TypeError, ValueError) as error:
        return _one_line(error)
    return None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
