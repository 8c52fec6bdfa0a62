"""Finds a kernel library, checks that it fits this installation, and registers its handlers."""

import ctypes
import functools
import importlib.metadata
import re
from pathlib import Path

import jax

Version = tuple[int, int]

# XLA keeps an FFI version working for 12 months but does not expose the oldest one that it accepts.
# The minor version rose by two in the three releases from jaxlib 0.10 to 0.12.
_MINOR_VERSIONS_SUPPORTED = 4

_REBUILD = "reinstall jgather to rebuild it"


@functools.cache
def load(name: str, platform: str, interface: int, handlers: tuple[str, ...]) -> ctypes.CDLL | str:
    """The library `name` with its handlers registered, or a one-line reason why it cannot be used.

    Args:
        name: The file in `jgather/_lib`, without its `.so`.
        platform: The platform, as `jax.ffi.register_ffi_target` names it.
        interface: The number that the library must have given to `JGATHER_DEFINE_LIBRARY_VERSION`.
        handlers: Exported symbols. Each becomes the FFI target of the same name.
    """
    try:
        path = _folder() / f"{name}.so"
    except importlib.metadata.PackageNotFoundError:
        return f"{name} was not built: jgather is on the path but not installed"
    if not path.exists():
        return f"{name} was not built: its compiler was missing when jgather was installed"
    try:
        library = ctypes.CDLL(str(path))
        built_interface, major, minor = (ctypes.c_int32 * 3).in_dll(library, "jgather_library_version")
        if built_interface != interface:
            return f"{name} has interface {built_interface}, but this jgather needs {interface}: {_REBUILD}"
        # Registration may be deferred, and a refusal then takes the whole JAX back end down with it.
        if misfit := _ffi_misfit((major, minor), _jaxlib_ffi_version()):
            return f"{name} {misfit}"
        capsules = {handler: jax.ffi.pycapsule(getattr(library, handler)) for handler in handlers}
        for handler, capsule in capsules.items():
            jax.ffi.register_ffi_target(handler, capsule, platform=platform)
    except (OSError, ValueError, AttributeError, jax.errors.JaxRuntimeError) as error:
        return f"{name} did not load ({' '.join(str(error).split())}): {_REBUILD}"
    return library


def _folder() -> Path:
    # Not beside `__file__`: a checkout can shadow the installed package, and holds no libraries.
    return Path(str(importlib.metadata.distribution("jgather").locate_file("jgather/_lib")))


def _jaxlib_ffi_version() -> Version:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    major, minor = re.findall(r"^#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header, re.MULTILINE)
    return int(major), int(minor)


def _ffi_misfit(built: Version, installed: Version) -> str | None:
    versions = "was built for XLA FFI {}.{}, but jaxlib has {}.{}".format(*built, *installed)
    if built > installed:
        return f"{versions}: upgrade jaxlib, or {_REBUILD}"
    if built[0] != installed[0] or installed[1] - built[1] > _MINOR_VERSIONS_SUPPORTED:
        return f"{versions}: upgrade jgather, or reinstall it with pip's --no-build-isolation"
    return None
