"""The error for a module whose optional dependency is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(module: str, package: str) -> Iterator[None]:
    """Wraps the import of `package` by `module`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{module} needs {package} ({error}). Install it with: pip install {package}", name=error.name
        ) from error
