"""Runs an eager call as one compiled program, where step by step it would cost twenty times as much.

The program is the operator itself under `jax.jit`, whose cache already follows shapes, dtypes, shardings,
devices and JAX's settings. The checks of known values that its trace recorded (`_base/concrete.py`) come back
beside the result, and are repeated at every call. Whatever is unusual or goes wrong is handed to the
operator as it was given, which alone raises errors.
"""

import enum
import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jgather._base import concrete
from jgather._base.table import Table

Operator = TypeVar("Operator", bound=Callable[..., Any])

_SIGNATURES = 128  # Kept for each operator.
_MOST_HOST_BYTES = 2**20  # Beyond this, one more copy would cost more than the steps do.
_INT32 = range(-(2**31), 2**31)
_NUMBERS = frozenset({bool, int, float})

# Options of these types are equal only if they mean the same. Floats are not: 0.0 equals -0.0.
_OPTION_TYPES = (type(None), int, str, np.integer, np.bool_, np.dtype, type, enum.Enum)


class _Role(enum.IntEnum):
    OPTION = enum.auto()
    DEVICE = enum.auto()
    HOST = enum.auto()
    TREE = enum.auto()
    UNUSUAL = enum.auto()


_OPTION, _DEVICE, _HOST, _TREE, _UNUSUAL = _Role

# Each argument's position or keyword, its role, and for an option its type and value.
_Signature = tuple[tuple[Any, ...], ...]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Checks:
    """A result that is not an array, so that `jit` caches it with the program."""

    tests: tuple[tuple[concrete.Origin, concrete.Test], ...]


def compiled_when_eager(*array_names: str) -> Callable[[Operator], Operator]:
    """Decorates a function whose named parameters take arrays, or pytrees of them, and the rest options.

    It must look at the values of those arrays only through `concrete.check`.
    """

    def decorate(operator: Operator) -> Operator:
        positions = list(inspect.signature(operator).parameters)
        array_places = {*array_names, *map(positions.index, array_names)}
        program_for = functools.lru_cache(_SIGNATURES)(functools.partial(_program, operator))

        @functools.wraps(operator)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                if parts := _split([*enumerate(args), *kwargs.items()], array_places):
                    signature, given, operands = parts
                    result, checks = program_for(signature)(*operands)
                    if checks is not None:
                        # Meanwhile the program runs, which no index can make unsafe.
                        for origin, test in checks.tests:
                            test(origin.read(given))
                        return result
            except Exception:  # If the cause is real, the operator raises it again in its own words.
                pass
            return operator(*args, **kwargs)

        return cast(Operator, call)

    return decorate


def _split(
    arguments: list[tuple[Any, Any]], array_places: set[Any]
) -> tuple[_Signature, list[Any], list[Any]] | None:
    """The signature, and the arrays as given and as `jit` takes them. None if the call is not for `jit`."""
    signature: list[tuple[Any, ...]] = []
    given, operands = [], []
    for place, value in arguments:
        kind: Any = type(value)
        role = _role(kind, place in array_places)
        if role is _OPTION:
            signature.append((place, role, kind, value))
            continue
        if kind is list and role is _HOST:
            if not _holds_only_numbers(value):
                return None
            value = np.asarray(value)
        if role is _DEVICE or (role is _TREE and _holds_only_device_arrays(value)):
            operands.append(value)
        elif role is _HOST and (operand := _from_host(value)) is not None:
            operands.append(operand)
        else:
            return None
        signature.append((place, role))
        given.append(value)
    return tuple(signature), given, operands


@functools.lru_cache(256)
def _role(kind: type, takes_array: bool) -> _Role:
    if not takes_array or kind is type(None):
        return _OPTION if issubclass(kind, _OPTION_TYPES) else _UNUSUAL
    if kind is not Table and issubclass(kind, (tuple, jax.core.Tracer)):
        return _UNUSUAL
    if issubclass(kind, jax.Array):
        return _DEVICE
    return _HOST if kind in (np.ndarray, list, *_NUMBERS) or issubclass(kind, np.generic) else _TREE


def _holds_only_device_arrays(tree: Any) -> bool:
    return all(_role(cast(Any, type(leaf)), True) is _DEVICE for leaf in jax.tree.leaves(tree))


def _holds_only_numbers(items: list[Any]) -> bool:
    kinds = set(map(type, items))
    if kinds and kinds <= {list, tuple}:
        return _holds_only_numbers(list(itertools.chain.from_iterable(items)))
    return kinds <= _NUMBERS


def _from_host(value: Any) -> Any:
    """A copy in JAX's dtype, since the caller may write to it while the program runs. None if unfit."""
    kind = type(value)
    if kind in _NUMBERS:
        return None if kind is int and value not in _INT32 else value
    values = np.asarray(value)
    if values.nbytes > _MOST_HOST_BYTES:
        return None
    # A cached program would take the bytes to be in this machine's order.
    copy = values.astype(jax.dtypes.canonicalize_dtype(values.dtype.newbyteorder("=")))
    is_cut = copy.itemsize < values.itemsize and copy.dtype.kind in "iu" and np.count_nonzero(copy != values)
    return None if is_cut else copy


def _program(operator: Callable[..., Any], signature: _Signature) -> Callable[..., Any]:
    """From the arrays to the result and its checks, or to no checks if the operator must run step by step."""
    are_host = [role is _HOST for _, role, *_ in signature if role is not _OPTION]

    def program(*operands: Any) -> tuple[Any, _Checks | None]:
        # As under `jax.disable_jit`. The operator would take the converted copies for the caller's values.
        if not all(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(operands)):
            return None, None
        arrays = iter(operands)
        values = {place: option[1] if option else next(arrays) for place, _, *option in signature}
        args = [value for place, value in values.items() if isinstance(place, int)]
        kwargs = {place: value for place, value in values.items() if isinstance(place, str)}
        try:
            with concrete.recording(operands, are_host) as tests:
                return operator(*args, **kwargs), _Checks(tuple(tests))
        except Exception:  # Returned, so that the refusal is cached too.
            return None, None

    program.__name__ = program.__qualname__ = operator.__name__.lstrip("_")
    return jax.jit(program)
