"""The versions of JAX that jgather knows, and how it says what it had to give up."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import jax

OLDEST_JAX, NEWEST_JAX = (0, 10, 2), (0, 12, 2)


def note_on_newer_jax() -> str:
    """A sentence for any message that an unknown JAX may have caused. Empty on a known one."""
    if jax.__version_info__[:3] <= NEWEST_JAX:
        return ""
    oldest, newest = (".".join(map(str, version)) for version in (OLDEST_JAX, NEWEST_JAX))
    return (
        f"This jgather was tested with jax {oldest} to {newest}, not {jax.__version__}: "
        "upgrade jgather, or use one of those."
    )


@contextlib.contextmanager
def naming_a_newer_jax() -> Iterator[None]:
    """Wraps imports, which a JAX that has removed something would break with a bare error."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        if note := note_on_newer_jax():
            error.add_note(note)
        raise


@functools.cache
def warn_once(loss: str, reason: str) -> None:
    """Reports a fallback that the user did not choose."""
    message = f"jgather {loss}: {reason}. Results are still right. {note_on_newer_jax()}"
    warnings.warn(message.rstrip(), RuntimeWarning, stacklevel=2)
