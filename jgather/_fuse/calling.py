"""`fuse`: which arguments are traced, and the cache."""

import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jgather._base.upgrades import warn_once
from jgather._fuse.outlining import run_outlined
from jgather._jaxpr.known import doubt_on_jax

P = ParamSpec("P")
R = TypeVar("R")

_COMPILED: weakref.WeakKeyDictionary[Any, Callable[[Any], Any]] = weakref.WeakKeyDictionary()


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Static:
    """A leaf that is not traced. One that has no hash may change between calls, so it equals no other."""

    value: Any

    def _key(self) -> Any:
        try:
            hash(self.value)
        except TypeError:
            return id(self)
        return type(self.value), self.value

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key() == other._key()


def pack(tree: Any) -> Any:
    """The tree as `jit` can take it, with every leaf that is not traced made a part of its structure."""
    leaves, structure = jax.tree.flatten(tree)
    traced = (jax.Array, jax.core.Tracer, jax.Ref, jax.ShapeDtypeStruct, np.ndarray, np.generic, float)
    return _Static(structure), [
        x if isinstance(x, traced) and not isinstance(x, str) else _Static(x) for x in leaves
    ]


def unpack(packed: Any) -> Any:
    structure, leaves = packed
    return jax.tree.unflatten(structure.value, [x.value if isinstance(x, _Static) else x for x in leaves])


def on_packed(f: Callable[..., Any]) -> Callable[[Any], Any]:
    def function(packed: Any) -> Any:
        args, kwargs = unpack(packed)
        return pack(f(*args, **kwargs))

    return function


def check_callable(operator: str, f: Any) -> None:
    if not callable(f):
        raise TypeError(f"{operator}: pass the function itself, not its result; got {type(f).__name__}.")


def _compiled(f: Callable[..., Any]) -> Callable[[Any], Any]:
    """Shared by every `fuse(f)` of a function, but not of a callable object, which may have changed."""
    function = on_packed(weakref.proxy(f) if inspect.isfunction(f) else f)

    def fused(packed: Any) -> Any:
        return function(packed) if doubt_on_jax() else run_outlined(function, packed)

    return _COMPILED.setdefault(f, jax.jit(fused)) if inspect.isfunction(f) else jax.jit(fused)


def fuse(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, with its gathers and scatters, and the products and sums between them, run by jgather.

    >>> def propagate(x, weights, senders, receivers):
    ...     return jax.ops.segment_sum(x[senders] * weights[:, None], receivers, len(x))
    >>> x, weights = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1.0, 10.0])
    >>> jgather.fuse(propagate)(x, weights, jnp.array([0, 1]), jnp.array([1, 1])).tolist()
    [[0.0, 0.0], [31.0, 42.0]]

    The looked-up rows are never stored, in either direction. Speed, memory and rounding change, and nothing
    else: bad indices, NaN, effects and derivative rules behave as in JAX. What cannot be shown to be equal,
    or would not gain, is left alone, and `explain` says which. Every transform works on either side.

    Args:
        f: Any function that `jax.jit` could trace. It is compiled and cached in the same way. Arrays and
            Python floats are traced, and other arguments are static.
    """
    check_callable("fuse", f)
    if reason := doubt_on_jax():
        warn_once("is leaving fused functions as they are", reason)
    compiled = _compiled(f)

    @functools.wraps(f, updated=())  # This also keeps `f` alive.
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return unpack(compiled(pack((args, kwargs))))

    return call
