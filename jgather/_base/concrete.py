"""Checks of concrete values, which are known on the host, also where a tracer stands in for them.

An eager call runs as one compiled program (`_operators/eager.py`). While that is traced, its arguments are
tracers whose values will be known at every call. A check of one is recorded, to be repeated each time.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

Test = Callable[[Any], None]  # Raises if it dislikes the values, which are a NumPy array or a JAX array.


class NeedsValuesError(Exception):
    """The call cannot be traced once and for all, and must run step by step."""


class Origin(NamedTuple):
    """How to get a tracer's values from the arguments of a call."""

    argument: int
    is_host: bool  # The caller passed NumPy or Python values.
    steps: tuple[Callable[[Any], Any], ...] = ()

    def read(self, arguments: Sequence[Any]) -> np.ndarray:
        values = np.asarray(arguments[self.argument])
        for step in self.steps:
            values = step(values)
        return values


@dataclass
class _Recording:
    origins: list[tuple[Any, Origin]]  # The few tracers whose values will be known.
    tests: list[tuple[Origin, Test]] = field(default_factory=list)


_recording: ContextVar[_Recording | None] = ContextVar("jgather_recording", default=None)


@contextlib.contextmanager
def recording(arguments: Sequence[Any], are_host: Sequence[bool]) -> Iterator[list[tuple[Origin, Test]]]:
    """Lets these tracers stand in for known arguments, and yields the list that collects their checks."""
    record = _Recording([(x, Origin(i, are_host[i])) for i, x in enumerate(arguments)])
    token = _recording.set(record)
    try:
        yield record.tests
    finally:
        _recording.reset(token)


def check(array: Any, test: Test) -> bool:
    """Applies `test` to `array` if its values are known, and says whether they are."""
    if not isinstance(array, jax.core.Tracer):
        test(array)
        return True
    if (record := _recording.get()) is None:
        return False
    if (origin := _origin(array)) is None:
        raise NeedsValuesError  # It was computed from the arguments, and step by step it would be known.
    record.tests.append((origin, test))
    return True


def is_eager_argument(array: Any) -> bool:
    """Whether `array` stands in for an argument of an eager call, which is then the whole program."""
    return _origin(array) is not None


def is_from_host(array: Any) -> bool:
    """Whether `array` stands in for NumPy or Python values, which `check` sees in their own dtype."""
    return isinstance(array, jax.core.Tracer) and (origin := _origin(array)) is not None and origin.is_host


def rearranged(array: Any, rearrange: Callable[[Any], Any]) -> Any:
    """`rearrange(array)`, which must work on NumPy and JAX arrays alike. Known values stay known."""
    if not isinstance(array, jax.core.Tracer):
        with jax.core.eval_context():
            return rearrange(array)
    result, record, origin = rearrange(array), _recording.get(), _origin(array)
    if record and origin and result is not array:
        record.origins.append((result, origin._replace(steps=(*origin.steps, rearrange))))
    return result


def _origin(tracer: Any) -> Origin | None:
    record = _recording.get()
    return next((origin for x, origin in record.origins if x is tracer), None) if record else None
