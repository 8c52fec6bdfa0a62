"""Which names a function's code uses, so that a change to anything else need not cause a new trace."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType

# The chains of attributes through which a value is used: `("a", "b")` for `x.a.b`, and `()` for `x` itself.
Uses = frozenset[tuple[str, ...]]
WHOLE: Uses = frozenset({()})

_LONGEST_CHAIN = 4
_CALLS = ("PRECALL", "CALL")
_UNPREDICTABLE = ("secrets", "urandom", "uuid4", "SystemRandom", "import_module", "__import__")
_SEEDED_BY_DEFAULT = ("default_rng", "RandomState", "SeedSequence", "Random", "PCG64", "Philox", "MT19937")
_ON_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")


@functools.lru_cache(4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    names = (step.argval for step in _instructions(code) if step.opname in _ON_GLOBALS)
    return tuple(dict.fromkeys(names))


@functools.lru_cache(4096)
def imported_names(code: CodeType, package: str | None) -> tuple[str, ...]:
    steps = list(_instructions(code))
    # The number of leading dots is loaded two instructions before an import.
    pairs = (
        (dots.argval, step.argval)
        for dots, step in zip(steps, steps[2:], strict=False)
        if step.opname == "IMPORT_NAME"
    )
    parts = (package or "").split(".")
    return tuple(
        ".".join([*parts[: len(parts) + 1 - dots], name]).strip(".") if dots else name for dots, name in pairs
    )


@functools.lru_cache(4096)
def is_unpredictable(code: CodeType) -> bool:
    """Whether it takes a seed from the system, or may reach any module."""
    return any(
        step.argval in _UNPREDICTABLE or (step.argval in _SEEDED_BY_DEFAULT and after.opname in _CALLS)
        for step, after in itertools.pairwise(_instructions(code))
        if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
    )


@functools.lru_cache(4096)
def uses_of(code: CodeType, variable: str) -> Uses:
    if "super" in code.co_names:
        return WHOLE
    steps, uses = list(_instructions(code)), set()
    for number, step in enumerate(steps):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if any(kind in step.opname for kind in ("FAST", "DEREF", "GLOBAL", "NAME")) and variable in names:
            following = steps[number + 1 : number + 1 + _LONGEST_CHAIN]
            chain = tuple(link.argval for link in itertools.takewhile(_names_an_attribute, following))
            if _is_len_of(steps[number - 1], steps[number + 1 + len(chain)]):
                chain += ("__len__",)
            # An instruction may load two variables, and an attribute is then the second's.
            uses.add(() if variable in names[:-1] else chain)
    return frozenset(uses)


def by_attribute(uses: Uses) -> dict[str, Uses]:
    """The uses of each attribute of a value that is not used whole."""
    return {name: frozenset(use[1:] for use in uses if use[0] == name) for name, *_ in uses}


def _is_len_of(before: dis.Instruction, after: dis.Instruction) -> bool:
    """Whether the value between these instructions is the argument of `len`."""
    is_called = "NULL" in before.argrepr  # Unlike the `len` of `map(len, x)`.
    return before.argval == "len" and is_called and after.opname in _CALLS


def _names_an_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions that the code defines."""
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
