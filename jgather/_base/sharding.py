"""Reading and matching the sharding in an array's type. Without a mesh, nothing here does anything."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jgather._base.canonical import Shape

Spec = tuple[tuple[str, ...], ...]  # For each axis of an array, the explicit mesh axes that split it.
OutSharding = NamedSharding | PartitionSpec | None


class ArrayType(NamedTuple):
    """What a call needs to know of an array that it is to make."""

    shape: Shape
    dtype: np.dtype
    spec: Spec

    @classmethod
    def of(cls, x: Any) -> "ArrayType":
        return x if isinstance(x, ArrayType) else cls(x.shape, x.dtype, spec_of(x))


def type_of(x: Any) -> Any:
    return x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)


def spec_of(x: Any) -> Spec:
    """How an array, or an array's type, is split over explicit mesh axes."""
    return spec_from(type_of(x).sharding.spec)


def spec_from(spec: PartitionSpec) -> Spec:
    return tuple(() if e is None else e if isinstance(e, tuple) else (e,) for e in spec.partitions)


def merged_spec(specs: Iterable[Spec]) -> Spec:
    """For each axis, the split of the first spec that has one on mesh axes which are still free."""
    merged, *others = map(list, specs)
    for spec in others:
        for axis, names in enumerate(spec):
            merged[axis] = merged[axis] or without(names, mesh_axes(merged))
    return tuple(merged)


def mesh_of(*arrays: Any) -> jax.sharding.AbstractMesh:
    """The mesh that the arrays are on, else the one in context, which may be empty."""
    meshes = (type_of(x).sharding.mesh for x in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def partition_spec(spec: Sequence[tuple[str, ...]]) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in spec))


def mesh_axes(spec: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(name for names in spec for name in names)


def without(names: tuple[str, ...], taken: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in taken)


def shard_shape(shape: Sequence[Any], spec: Spec, mesh: jax.sharding.AbstractMesh) -> tuple[Any, ...]:
    return tuple(
        n // math.prod(mesh.shape[name] for name in names) for n, names in zip(shape, spec, strict=True)
    )


def reshard(x: jax.Array, spec: Sequence[tuple[str, ...]], mesh: jax.sharding.AbstractMesh) -> jax.Array:
    current = jax.typeof(x).sharding.spec
    if spec_of(x) == tuple(spec) and not current.reduced and not current.unreduced:
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, partition_spec(spec)))


@contextlib.contextmanager
def on_one_mesh(*arrays: jax.Array) -> Iterator[Sequence[jax.Array]]:
    """Yields the arrays, all on the explicit mesh that any is on, with that mesh in context.

    An array or a constant whose type names no mesh fails some of JAX's sharding rules, most under `vmap`.
    """
    context = jax.sharding.get_abstract_mesh()
    mesh = mesh_of(*arrays) if context.empty else context
    # Eager code, as under `disable_jit`, cannot run on an abstract mesh.
    if not mesh.explicit_axes or not isinstance(arrays[0], jax.core.Tracer):
        yield arrays
        return
    replicated = NamedSharding(mesh, PartitionSpec())
    with jax.sharding.use_abstract_mesh(mesh):
        yield [jax.sharding.reshard(x, replicated) if type_of(x).sharding.mesh.empty else x for x in arrays]


def reshard_like(x: jax.Array, model: Any) -> jax.Array:
    return reshard(x, spec_of(model), mesh_of(model, x))


def unshard(x: jax.Array, axes: Iterable[int]) -> jax.Array:
    """`x`, whole along `axes` on every device."""
    joined = set(axes)
    return reshard(x, [() if axis in joined else names for axis, names in enumerate(spec_of(x))], mesh_of(x))


def whole(x: jax.Array) -> jax.Array:
    """All of `x` on every device."""
    return unshard(x, range(x.ndim))


def select(mask: jax.Array, x: jax.Array, otherwise: ArrayLike) -> jax.Array:
    """`jnp.where` with the shape, dtype and split of `x`, however the other two are split."""
    others = (mask, jnp.asarray(otherwise, x.dtype))
    mask, otherwise = (reshard_like(jnp.broadcast_to(other, x.shape), x) for other in others)
    return jax.lax.select(mask, x, otherwise)


def full_like(model: Any, value: Any, dtype: DTypeLike, shape: Sequence[Any] | None = None) -> jax.Array:
    """A constant array split like `model`, except along axes that `shape` shrinks."""
    model = type_of(model)
    shape = model.shape if shape is None else tuple(shape)
    kept = zip(spec_of(model), model.shape, shape, strict=True)
    spec = [names if old == new else () for names, old, new in kept]
    return reshard(jax.lax.broadcast(jnp.asarray(value, dtype), shape), spec, mesh_of(model))


def varying_axes(x: jax.Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def unvarying(array: Any) -> Any:
    """A type of JAX's, without its `shard_map` axes."""
    return array.update(manual_axis_type=jax.sharding.ManualAxisType())


def vary_together(*arrays: jax.Array) -> list[jax.Array]:
    """The arrays, all varying over the same `shard_map` axes.

    The casts transpose to sums over devices. Without them a replicated table's gradient is silently partial.
    """
    varying = [varying_axes(x) for x in arrays]
    union = frozenset().union(*varying)
    return [
        jax.lax.pcast(x, tuple(sorted(union - own, key=str)), to="varying")
        for x, own in zip(arrays, varying, strict=True)
    ]


def place(x: jax.Array, out_sharding: OutSharding, operator: str = "jgather") -> jax.Array:
    """Applies an operator's `out_sharding`: a change of type on an explicit mesh, else a constraint."""
    if out_sharding is None:
        return x
    if not isinstance(out_sharding, PartitionSpec | jax.sharding.Sharding):
        raise TypeError(
            f"{operator}: out_sharding must be a PartitionSpec or a NamedSharding; got {out_sharding!r}."
        )
    mesh = out_sharding.mesh if isinstance(out_sharding, NamedSharding) else mesh_of(x)
    spec = getattr(out_sharding, "spec", out_sharding)
    misfit = f"{operator}: out_sharding={spec} does not fit a result of shape {x.shape}"
    if isinstance(out_sharding, PartitionSpec) and mesh.empty:
        raise ValueError(f"{misfit}: there is no mesh. Call jax.set_mesh, or pass a NamedSharding.")
    if isinstance(spec, PartitionSpec) and any(spec.partitions[x.ndim :]):
        raise ValueError(f"{misfit}: it splits an axis that the result does not have.")
    try:
        if not mesh.explicit_axes:
            return jax.lax.with_sharding_constraint(x, out_sharding)
        if isinstance(out_sharding, PartitionSpec):
            out_sharding = NamedSharding(mesh, out_sharding)
        return jax.sharding.reshard(x, out_sharding)
    except Exception as error:  # JAX's complaints share no narrower class.
        raise ValueError(f"{misfit} on the mesh {dict(mesh.shape)}: {error}") from error
