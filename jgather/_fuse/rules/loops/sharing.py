"""Shares a loop's edges among the devices of an automatic mesh, each of which runs a shorter loop.

Some tables have a block of rows for each group of consecutive edges, as under `vmap`. Those are shared out
with their edges. Every device reads the whole of any other table, and the devices add up their sums into one.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh

from jgather._backends.site import Site
from jgather._base import loops, sharding
from jgather._base.loops import Loop
from jgather._base.sharding import Spec, mesh_axes, spec_of
from jgather._fuse.analysis.cuts import compared_extremes
from jgather._fuse.analysis.edge_regions import EdgeRegion
from jgather._fuse.graph import Graph, jaxpr_of
from jgather._fuse.inlining import Inliner
from jgather._fuse.rules.loops import tiling
from jgather._fuse.rules.loops.bodies import Body
from jgather._fuse.rules.loops.emitting import Run
from jgather._jaxpr.walking import bind, evaluate
from jgather._primitives.automatic import Arrays, ByShard, on_one_device, take_over
from jgather._primitives.collectives import over_devices

Prepare = Callable[[Loop], Run | None]  # How one device runs a loop, if it can.


def why_not_shared(region: EdgeRegion, site: Site) -> str | None:
    """A loop that XLA keeps may round a term in two ways, and would then lose its gradient with no sign."""
    compared = compared_extremes(region.graph.equations()) if site.stand_ins else set()
    if any(var in compared for eqn in region.dims for var in eqn.outvars):
        return "on a mesh, a loop cannot find the winners of a maximum"
    return None


def shared(body: Body, alone: Run, prepare: Prepare, site: Site) -> Run:
    """What runs the body's loop at this site, from the program's arrays. `alone` runs it on one device."""
    if not site.stand_ins:
        return lambda arrays: alone(body.prepared(arrays))

    def run(arrays: Arrays) -> Arrays:
        loop, groups, operands = body.loop(), body.groups(), body.prepared(arrays)
        split = functools.partial(_split, loop, groups, prepare)
        # Once the edges are one axis, it no longer shows a split of an inner one, such as a sequence's.
        unflattened = [x for x in arrays[: loop.streamed] if len(x) < loop.count][:1]
        program = on_one_device(lambda *operands: alone(operands), operands)
        pairs = zip(_on_xla(loop, groups, operands), program.out_avals, strict=True)
        return take_over([x.astype(like.dtype) for x, like in pairs], [*operands, *unflattened], split, site)

    return run


def _part(loop: Loop, parts: int, is_shared_out: Sequence[bool]) -> Loop:
    """One of as many equal `parts`, whose number is one more whole operand.

    It has only its own rows of each operand and each sink that `is_shared_out`.
    """
    inputs: list[Any] = loop.body.invars[1:]
    own = {
        var: var.aval.shape[0] // parts
        for var, is_own in list(zip(inputs, is_shared_out, strict=False))[loop.streamed :]
        if is_own
    }
    are_own = is_shared_out[len(inputs) :]
    sinks = [_sink_of_a_part(sink, parts, is_own) for sink, is_own in zip(loop.sinks, are_own, strict=True)]

    def on_one_edge(edge: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        *arrays, number = operands

        def step(eqn: JaxprEqn, args: list[Any]) -> Any:
            if eqn.primitive.name == "gather" and eqn.invars[0] in own:
                args = [args[0], args[1] - number * np.int32(own[eqn.invars[0]])]
            return bind(eqn, args)

        outputs = evaluate(loop.body, edge + number * np.int32(loop.count // parts), *arrays, step=step)
        by_sink = loops.by_sink(loop, outputs)
        for sink, is_own, taken in zip(sinks, are_own, by_sink, strict=True):
            if is_own and isinstance(sink, loops.Scatter):
                taken[0] = taken[0] - number * np.int32(sink.row_count)
        return [x for taken in by_sink for x in taken]

    scalar = jax.ShapeDtypeStruct((), np.int32)
    types = [
        var.aval.update(shape=(own[var], *var.aval.shape[1:])) if var in own else var.aval for var in inputs
    ]
    jaxpr = Inliner(keeps_derivatives=False).flatten(
        jax.make_jaxpr(on_one_edge)(scalar, *types, scalar).jaxpr
    )
    body = jaxpr_of(jaxpr.invars, jaxpr.outvars, Graph(jaxpr.eqns, jaxpr.outvars).equations())
    return replace(loop, count=loop.count // parts, body=body, sinks=tuple(sinks))


def _sink_of_a_part(sink: loops.Sink, parts: int, is_own: bool) -> loops.Sink:
    if not isinstance(sink, loops.Scatter):
        return sink
    groups = sink.groups // parts if is_own and sink.groups % parts == 0 else 1
    return sink._replace(row_count=sink.row_count // parts if is_own else sink.row_count, groups=groups)


def _on_xla(loop: Loop, groups: Sequence[int], operands: Arrays) -> Arrays:
    """All the edges at once, with an axis for the groups, so that XLA sees which rows go with which edges."""
    is_a_table = [n >= loop.streamed for n in range(len(operands))]
    is_a_table += [isinstance(sink, loops.Scatter) for sink in loop.sinks]
    parts = min((count for count in itertools.compress(groups, is_a_table) if count > 1), default=1)
    is_shared_out = [count > 1 for count in groups]
    part = _part(loop, parts, is_shared_out)
    edges, axes = lax.iota(np.int32, part.count), [0 if is_own else None for is_own in is_shared_out]
    arrays = [
        x if axis is None else x.reshape(parts, -1, *x.shape[1:])
        for x, axis in zip(operands, axes, strict=False)
    ]

    def of_a_part(number: jax.Array, arrays: Arrays) -> Any:
        streamed, whole = arrays[: loop.streamed], arrays[loop.streamed :]
        return jax.vmap(lambda edge, rows: evaluate(part.body, edge, *rows, *whole, number))(edges, streamed)

    outputs = jax.vmap(of_a_part, (0, axes[: len(operands)]))(lax.iota(np.int32, parts), arrays)
    return [
        lax.collapse(jax.vmap(functools.partial(tiling.at_once, sink))(own), 0, 2)
        if is_own
        else tiling.at_once(sink, [lax.collapse(x, 0, 2) for x in own])
        for sink, own, is_own in zip(
            part.sinks, loops.by_sink(loop, outputs), is_shared_out[len(operands) :], strict=True
        )
    ]


def _axes_of_edges(
    arrays: Sequence[Any], unflattened: Sequence[Any], groups: Sequence[int], mesh: AbstractMesh
) -> tuple[str, ...]:
    """The mesh axes that share the edges, with those that flattening hid if they divide all the groups."""
    leading = (spec_of(x)[0] for x, count in zip(arrays, groups, strict=True) if count > 1)
    axes = max(leading, key=len, default=())
    shown, before = (mesh_axes(names for x in own for names in spec_of(x)) for own in (arrays, unflattened))
    wider = (*axes, *sharding.without(before, shown))
    parts = math.prod(mesh.shape[name] for name in wider)
    return wider if all(count == 1 or count % parts == 0 for count in groups) else axes


def _split(
    loop: Loop,
    groups: Sequence[int],
    prepare: Prepare,
    given: Sequence[Any],
    results: Sequence[Any],
    mesh: AbstractMesh,
) -> ByShard:
    taken = len(groups) - len(results)
    operands, unflattened = given[:taken], given[taken:]
    arrays = [*operands, *results]
    axes = _axes_of_edges(arrays, unflattened, groups, mesh)
    parts = math.prod(mesh.shape[name] for name in axes)
    is_shared_out = [count > 1 and count % parts == 0 for count in groups]
    specs: list[Spec] = [
        tuple(axes if is_own and axis == 0 else () for axis in range(x.ndim))
        for x, is_own in zip(arrays, is_shared_out, strict=True)
    ]
    # XLA too gathers a small table whose rows lie along the same mesh axes as the edges, but no other.
    may_move = [
        axes if x.ndim and x.shape[0] <= loop.count and count == 1 else ()
        for x, count in zip(arrays, groups, strict=True)
    ]
    moves_too_much = any(
        sharding.without(mesh_axes(spec_of(x)), (*mesh_axes(spec), *allowed))
        for x, spec, allowed in zip(arrays, specs, may_move, strict=True)
    )
    is_even = loop.count % parts == 0
    run = prepare(_part(loop, parts, is_shared_out)) if is_even and not moves_too_much else None

    def on_shards(*shards: jax.Array) -> Arrays:
        assert run
        made = run([*shards[:taken], lax.axis_index(axes) if axes else lax.full((), 0, np.int32)])
        return [
            x if is_own or not axes else over_devices(getattr(sink, "reducer", "sum"), x, axes)
            for x, sink, is_own in zip(made, loop.sinks, is_shared_out[taken:], strict=True)
        ]

    needed = [*specs[:taken], *map(spec_of, unflattened)]
    return ByShard(on_shards, needed, specs[taken:], suits_xla=run is None)
