"""The error for a module whose optional dependency is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(module: str, extra: str) -> Iterator[None]:
    """Wraps the import of `extra`, which is the name of both a package and jgather's extra for it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{module} needs {extra} ({error}). Install it with: pip install 'jgather[{extra}]'",
            name=error.name,
        ) from error
