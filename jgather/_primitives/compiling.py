"""How jgather's primitives run eagerly and how they reach their lowering."""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jgather._backends.site import Site
from jgather._base import sharding


def compiled_primitive(name: str) -> Primitive:
    """A primitive that runs through its lowering even when called eagerly, where it picks a back end."""
    primitive = Primitive(name)

    @functools.lru_cache(maxsize=1024)
    def compiled(**params: Any) -> Callable[..., jax.Array]:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run(*operands: jax.Array, **params: Any) -> jax.Array:
        # Either setting would turn the `jit` back into this very call, for ever.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return compiled(**params)(*operands)

    primitive.def_impl(run)
    return primitive


def x64_for(types: Iterable[Any]) -> AbstractContextManager[Any]:
    """Allows 64 bits if any of the types has them. A `with jax.enable_x64()` may have ended since tracing."""
    is_wide = any(
        dtype.name in ("float64", "int64", "uint64", "complex128") for dtype in {x.dtype for x in types}
    )
    return jax.enable_x64(is_wide or bool(jax.config.jax_enable_x64))  # type: ignore[attr-defined]


def lower_through(primitive: Primitive, function: Callable[..., Any], is_local: bool = False) -> None:
    """Lowers `primitive` by tracing `function(*operands, site=..., **params)`.

    A function that `is_local` has no collectives, so inside `shard_map` it is not told which operands vary.
    """

    def rule(platform: str, context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        site = Site.of(context, platform)
        at_site, context = functools.partial(function, site=site, **params), site.showing_devices(context)
        if is_local:
            context = context.replace(avals_in=[sharding.unvarying(array) for array in context.avals_in])
        with x64_for((*context.avals_in, *context.avals_out)):
            return mlir.lower_fun(at_site, multiple_results=primitive.multiple_results)(context, *operands)

    mlir.register_lowering(primitive, functools.partial(rule, "other"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform=platform)
