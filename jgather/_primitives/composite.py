"""Primitives that stand for a plain function of other primitives, and may be lowered to something quicker.

JAX's own transforms are applied to the plain function, so only the lowering's values have to be shown equal.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, Var
from jax.interpreters import ad, batching

from jgather._backends.site import Site
from jgather._base import sharding
from jgather._base.canonical import is_static
from jgather._base.sharding import ArrayType
from jgather._jaxpr.walking import descendants, evaluate, opened
from jgather._primitives.automatic import ByShard, on_one_device, take_over
from jgather._primitives.calls import result_type
from jgather._primitives.compiling import compiled_primitive, lower_through

Arrays = Sequence[jax.Array]
Some = dict[int, Any]  # A few of the operands or results, by their places.


def _unchanged(program: Any, tangents: Sequence[Var], **_: Any) -> Any:
    return program


def define_transforms(
    primitive: Primitive, meaning: Callable[..., Any], rewrite: Callable[..., Any] = _unchanged
) -> None:
    """Gives `primitive` the derivatives and `vmap` of the program `meaning(*types, **params)`.

    What runs is `rewrite(transformed program, those of its inputs that are new tangents, **params)`.
    """

    def program_of(operands: Iterable[Any], params: dict[str, Any]) -> Any:
        return meaning(*(x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in operands), **params)

    def run(function: Callable[..., Any], fixed: Any, moving: Any, params: Any, is_jvp: bool = False) -> Any:
        """`function(fixed, moving)`: a list, and the nonzero ones of `Some` that are linear in `moving`."""
        program, shapes = jax.make_jaxpr(function, return_shape=True)(fixed, moving)
        inputs = program.jaxpr.invars
        first = len(jax.tree.leaves(fixed))
        rewritten = rewrite(program, inputs[first:] if is_jvp else (), **params)
        arrays = evaluate(rewritten, *jax.tree.leaves((fixed, moving)))
        results, linear = jax.tree.unflatten(jax.tree.structure(shapes), arrays)
        moves = _reached(program, range(first, len(inputs)))[len(results) :]
        return results, {place: x for (place, x), moved in zip(linear.items(), moves, strict=True) if moved}

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        program = program_of(primals, params)

        def function(primals: Sequence[Any], moving: Some) -> Any:
            at = {place: primals[place] for place in moving}
            results, dots = jax.jvp(_of_some(program, primals), (at,), (moving,))
            return results, {place: dot for place, dot in enumerate(dots) if dot.dtype != jax.dtypes.float0}

        results, dots = run(function, primals, _nonzero(tangents), params, is_jvp=True)
        zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
        return results, [dots.get(place, zero) for place, zero in enumerate(zeros)]

    def transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
        program = program_of(operands, params)
        types = {place: x.aval for place, x in enumerate(operands) if ad.is_undefined_primal(x)}
        is_linear = _reached(program, types)

        def function(known: Sequence[Any], given: Some) -> Any:
            def forward(some: Some) -> Some:
                results = _of_some(program, known)(some)
                return {place: results[place] for place in given}

            return [], jax.linear_transpose(forward, types)(given)[0]

        given = {place: x for place, x in _nonzero(cotangents).items() if is_linear[place]}
        known = [None if place in types else x for place, x in enumerate(operands)]
        results = run(function, known, given, params)[1] if given else {}
        return [results.get(place) for place in range(len(operands))]

    def batch(
        axis: Any, operands: Sequence[Any], axes: Sequence[int | None], **params: Any
    ) -> tuple[Any, Any]:
        mapped = [place for place, own in enumerate(axes) if own is not None]
        # A derivative rule inside may name the axis. Without a name of the user's it has a bare object.
        name = None if type(axis.name) is object else axis.name
        if not mapped and name is None:
            results = primitive.bind(*operands, **params)
            return results, [None] * len(results)
        result_axes: list[int | None] = []

        def one(*operands: Any) -> tuple[Some, Some]:
            program = program_of(operands, params)
            result_axes.extend(0 if moves else None for moves in _reached(program, mapped))
            results = list(enumerate(zip(evaluate(program, *operands), result_axes, strict=True)))
            return tuple({n: x for n, (x, at) in results if at == own} for own in (0, None))  # type: ignore[return-value]

        def function(operands: Sequence[Any], _: Any) -> Any:
            moved, shared = jax.vmap(one, tuple(axes), (0, None), name, axis.size)(*operands)
            return [x for _, x in sorted((moved | shared).items())], {}

        return run(function, operands, (), params)[0], result_axes

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batch


def _nonzero(tangents: Sequence[Any]) -> Some:
    return {place: x for place, x in enumerate(tangents) if type(x) is not ad.Zero}


def _of_some(program: Any, operands: Sequence[Any]) -> Callable[[Some], list[Any]]:
    return lambda some: evaluate(program, *(some.get(place, x) for place, x in enumerate(operands)))


def _reached(program: Any, places: Iterable[int]) -> list[bool]:
    """For each result, whether it is computed from one of the inputs at `places`."""
    jaxpr, _ = opened(program)
    found = descendants(jaxpr.eqns, (jaxpr.invars[place] for place in places))
    return [isinstance(atom, Var) and atom in found for atom in jaxpr.outvars]


def shortcut(
    name: str,
    plain: Callable[[Any], Arrays],
    types: Callable[[Any], Sequence[Any]],
    quick: Callable[[Any, Site], Arrays | None],
    tables: Callable[[Any], Any] | None = None,
) -> Callable[[Any], Arrays]:
    """A function of one pytree that equals `plain`. `quick` gives `None` where it has no better way.

    On an automatic mesh each device runs the whole of `quick`, if the call's `tables` are known and whole.
    """
    primitive = compiled_primitive(name)
    primitive.multiple_results = True
    plain = jax.jit(plain, inline=True)

    def bind(call: Any) -> Arrays:
        leaves, tree = jax.tree.flatten(call)
        if sharding.mesh_of(*leaves).explicit_axes or not all(is_static(jax.typeof(x).shape) for x in leaves):
            return plain(call)
        if any(map(sharding.varying_axes, leaves)):
            leaves = sharding.vary_together(*leaves)
        return primitive.bind(*leaves, tree=tree)

    def result_types(*operands: Any, tree: Any) -> list[Any]:
        results = types(tree.unflatten(operands))
        return [result_type(ArrayType(x.shape, x.dtype, ((),) * x.ndim), operands) for x in results]

    def lowered(*operands: jax.Array, tree: Any, site: Site) -> Arrays:
        call = tree.unflatten(operands)
        if not (site.stand_ins and tables):
            return quick(call, site) or plain(call)

        def alone(*operands: jax.Array) -> Any:
            return quick(tree.unflatten(operands), site.on_a_shard)

        def split(types: Sequence[Any], results: Sequence[Any], _: Any) -> ByShard:
            specs = [*map(sharding.spec_of, jax.tree.leaves(tables(tree.unflatten(types))))]
            specs += [sharding.spec_of(x)[1:] for x in types]  # Only the lookups are worth gathering.
            given, made = ([((),) * x.ndim for x in own] for own in (types, results))
            return ByShard(alone, given, made, suits_xla=any(map(any, specs)))

        is_quick = bool(on_one_device(alone, operands).out_avals)
        return take_over(plain(call), operands, split, site) if is_quick else plain(call)

    def meaning(*operands: Any, tree: Any) -> Any:
        return jax.make_jaxpr(lambda *leaves: plain(tree.unflatten(leaves)))(*operands)

    primitive.def_abstract_eval(result_types)
    lower_through(primitive, lowered)
    define_transforms(primitive, meaning)
    return bind
