"""Derivatives and `vmap` of a region: JAX transforms its equations, and the outcome is matched afresh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching

from jgather._fuse.outlining import run_outlined
from jgather._fuse.region import Region, region_p
from jgather._jaxpr.walking import Graph, evaluate


def _in_some(region: Region, operands: Sequence[Any], places: Sequence[int]) -> Callable[..., Any]:
    """The region as a function of the operands at `places`."""

    def function(*chosen: Any) -> Any:
        given = dict(zip(places, chosen, strict=True))
        return evaluate(region.jaxpr, *(given.get(place, x) for place, x in enumerate(operands)))[0]

    return function


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, region: Region) -> tuple[Any, Any]:
    """The tangent stays one region. Reverse mode then saves its operands, and never the looked-up rows."""
    places = [place for place, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    moving = [tangents[place] for place in places]

    def tangent_of(primals: Sequence[Any], moving: Sequence[Any]) -> Any:
        return jax.jvp(_in_some(region, primals, places), [primals[place] for place in places], moving)[1]

    result = region_p.bind(*primals, region=region)
    program = jax.make_jaxpr(tangent_of)(primals, moving)
    jaxpr = program.jaxpr
    inputs, eqns = Graph(jaxpr).cut(jaxpr.outvars[0], ())
    if set(inputs).isdisjoint(jaxpr.invars[len(primals) :]):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*program.consts, *primals, *moving), strict=True))
    linear = Region.of(inputs, eqns, jaxpr.outvars[0], f"{region.name}_jvp")
    return result, region_p.bind(*(values[var] for var in inputs), region=linear)


def _transpose(cotangent: Any, *operands: Any, region: Region) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * len(operands)
    types = {place: x.aval for place, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def transposed(known: Sequence[Any], cotangent: Any) -> Any:
        return jax.linear_transpose(_in_some(region, known, list(types)), *types.values())(cotangent)

    known = [None if place in types else x for place, x in enumerate(operands)]
    results = dict(zip(types, run_outlined(transposed, known, cotangent), strict=True))
    return [results.get(place) for place in range(len(operands))]


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[int | None], *, region: Region) -> tuple[Any, Any]:
    if all(axis is None for axis in axes):
        return region_p.bind(*operands, region=region), None
    mapped = jax.vmap(_in_some(region, operands, range(len(operands))), in_axes=tuple(axes))
    return run_outlined(mapped, *operands), 0


ad.primitive_jvps[region_p] = _jvp
ad.primitive_transposes[region_p] = _transpose
batching.fancy_primitive_batchers[region_p] = _batch
