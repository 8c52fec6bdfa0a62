"""Which names a function's code reads, so that a change to anything else need not cause a new trace."""

import dis
import functools
import itertools
import sysconfig
from collections.abc import Iterator
from types import CodeType

_LIBRARY_FOLDERS = ("<frozen", sysconfig.get_path("stdlib"), __file__.rpartition("_fuse")[0])


def is_library_file(path: str) -> bool:
    """Whether a source file belongs to Python or to an installed package, and not to the user's program."""
    return path.startswith(_LIBRARY_FOLDERS) or "site-packages" in path or "dist-packages" in path


@functools.lru_cache(4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    names = (step.argval for step, _ in _instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return tuple(dict.fromkeys(names))


@functools.lru_cache(4096)
def attributes_read(code: CodeType, variable: str) -> tuple[str, ...] | None:
    """Each `name` of a `variable.name` in the code. None if the variable has any other use."""
    if "super" in code.co_names:
        return None
    attributes = []
    for step, following in _instructions(code):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if (
            not any(kind in step.opname for kind in ("FAST", "DEREF", "GLOBAL", "NAME"))
            or variable not in names
        ):
            continue
        if following.opname not in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR") or variable in names[:-1]:
            return None
        attributes.append(following.argval)
    return tuple(dict.fromkeys(attributes))


def _instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    """Each instruction beside the next, with those of the functions that the code defines."""
    yield from itertools.pairwise(
        step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"
    )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
