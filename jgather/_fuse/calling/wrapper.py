"""`fuse` itself."""

import functools
import inspect
import math
import numbers
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jgather._base.upgrades import warn_once
from jgather._fuse.analysis.primitives import doubt_on_jax
from jgather._fuse.calling.arguments import Call
from jgather._fuse.calling.cache import Cache
from jgather._fuse.calling.nnx_objects import unbound
from jgather._fuse.calling.tracing import trace

P = ParamSpec("P")
R = TypeVar("R")

CACHE_ATTRIBUTE = "_jgather_cache"


def fuse(f: Callable[P, R], *, memory: int | None = None) -> Callable[P, R]:
    """`f`, with its gathers and scatters, and the work between them, run by jgather.

    >>> def propagate(x, weights, senders, receivers):
    ...     return jax.ops.segment_sum(x[senders] * weights[:, None], receivers, len(x))
    >>> x, weights = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1.0, 10.0])
    >>> jgather.fuse(propagate)(x, weights, jnp.array([0, 1]), jnp.array([1, 1])).tolist()
    [[0.0, 0.0], [31.0, 42.0]]

    It avoids storing the looked-up rows, in both directions. Speed, memory and rounding change, and nothing
    else: bad indices, NaN, effects and derivative rules behave as in JAX. What cannot be shown to be equal,
    or would not gain, is left alone, and `explain` says which. `jit`, `vmap` and derivatives work on either
    side.

    Args:
        f: Any function that `jax.jit` could trace, with arguments of any type. Arrays are traced, and so are
            Python floats in a call from plain Python. Other arguments are static. It is traced again when an
            object that it reads has changed, and compiled again only if the trace differs. Its changes to
            flax nnx objects among its arguments reach the caller.
        memory: A number of bytes that the arrays along one set of edges should stay under. `fuse` then works
            through the edges a tile at a time, which it otherwise does only on a CPU, where that is faster.
            A bound that cannot be met is no error: `explain` says what is still stored.

    Raises:
        TypeError: From the fused function, if `f` changes any other argument, stores an array outside its
            result, or returns no array and changes nothing.
    """
    check_callable("fuse", f)
    if reason := doubt_on_jax():
        warn_once("is leaving fused functions as they are", reason)
    cache = _cache_of(unbound(f)[0], _checked_memory(memory))
    if isinstance(f, (types.MethodType, staticmethod)) or not hasattr(type(f), "__get__"):
        # Like `f`, a partial takes no `self` from a class, and is copied and pickled with its object.
        return functools.update_wrapper(functools.partial(_run, f, cache), f, updated=())

    @functools.wraps(f, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        return _run(f, cache, *args, **kwargs)

    return fused


def _run(f: Callable[..., R], cache: Cache, /, *args: Any, **kwargs: Any) -> R:
    function, bound_args, bound_kwargs = unbound(f)
    return cache.run(function, Call(bound_args + args, bound_kwargs | kwargs))


def program_of(operator: str, f: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """The closed jaxpr that `fuse(f)` would rewrite for this call, and its operands. No object is updated."""
    function, bound_args, bound_kwargs = unbound(f)
    call = Call(bound_args + args, bound_kwargs | kwargs)
    found = trace(operator, function, call)
    return found.program, [call.leaves[n] for n in found.traced]


def check_callable(operator: str, f: Any) -> None:
    if not callable(f):
        raise TypeError(f"{operator}: pass the function itself, not its result; got {type(f).__name__}.")


def _checked_memory(memory: Any) -> int | None:
    if memory is None:
        return None
    if isinstance(memory, bool) or not isinstance(memory, numbers.Real):
        raise TypeError(f"fuse: memory must be a number of bytes, such as 2**28; got {memory!r}.")
    if not 1 <= float(memory) < math.inf:
        raise ValueError(
            f"fuse: memory must be a positive number of bytes, or None for no bound; got {memory}."
        )
    return int(float(memory))


def _cache_of(f: Callable[..., Any], memory: int | None) -> Cache:
    """Every `fuse(f)` shares a cache. It refers to `f`, so `f` holds it, and they are freed together."""
    if not inspect.isfunction(f):
        return Cache(memory)
    name = f"{CACHE_ATTRIBUTE}_{memory}"
    owner, cache = vars(f).get(name, (None, None))
    if owner is not f:  # `functools.wraps` copies attributes.
        vars(f)[name] = f, (cache := Cache(memory))
    return cache
