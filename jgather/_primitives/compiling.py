"""How jgather's primitives run eagerly and how they reach their lowering."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jgather._backends.site import Site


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


def lower_through(primitive: Primitive, function: Callable[..., jax.Array]) -> None:
    """Lowers `primitive` by tracing `function(*operands, site=..., **params)`."""

    def rule(platform: str, context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        at_site = functools.partial(function, site=Site.of(context, platform), **params)
        return mlir.lower_fun(at_site, multiple_results=False)(context, *operands)

    mlir.register_lowering(primitive, functools.partial(rule, "other"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform=platform)
