"""Kernels on an automatic mesh, where XLA decides how arrays are split only after JAX has lowered a program.

A call is lowered in its XLA form, through which the splits spread as they would without kernels. Its results
then pass through a `custom_partitioning`, which XLA calls back once the splits are known. That either hands
them on, or computes them anew shard by shard, and XLA drops the form that went unused.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from jgather._backends.cpu.calling import INTERFACE
from jgather._backends.site import Site
from jgather._base import sharding
from jgather._base.sharding import Spec
from jgather._jaxpr.walking import opened
from jgather._primitives.compiling import x64_for

Arrays = Sequence[jax.Array]


class ByShard(NamedTuple):
    """How a call runs on a mesh: a function of one device's shards, and the splits that go in and out."""

    function: Callable[..., Arrays]
    operands: Sequence[Spec]
    results: Sequence[Spec]
    suits_xla: bool = False  # XLA's partitioner would move less.


# From the types of the operands and the results, which show their splits on this explicit mesh.
Split = Callable[[Sequence[Any], Sequence[Any], AbstractMesh], ByShard]


def on_one_device(function: Callable[..., Any], operands: Arrays) -> Any:
    """The function's program, for arrays like these that are on no mesh."""
    with _no_mesh():
        return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))


def calls_a_kernel(program: Any) -> bool:
    return any(
        eqn.primitive.name == "ffi_call" or any(map(calls_a_kernel, jaxprs_in_params(eqn.params)))
        for eqn in opened(program)[0].eqns
    )


def take_over(results: Arrays, operands: Arrays, split: Split, site: Site, insists: bool = False) -> Arrays:
    """The `results` of a call's XLA form, or the same by shard.

    Unless it `insists`, XLA keeps a call that suits it, and one whose shards are uneven.
    """
    choose = custom_partitioning(lambda _, results: results)
    choose.def_partition(
        lambda _, given, wanted: _partition(given[0], given[1], wanted, split, site, insists),
        decode_shardings=False,
        sharding_rule=_rule(operands, results),
    )
    # JAX's cache of executables cannot see into the callback. The XLA form tells it all but these.
    with set_xla_metadata(jgather_interface=INTERFACE, jgather_insists=insists):
        return choose(list(operands), list(results))


def _no_mesh() -> AbstractContextManager[Any]:
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def _rule(operands: Arrays, results: Arrays) -> SdyShardingRule:
    """Each result is split like its XLA form, and no other two axes have anything to do with each other."""
    arrays = enumerate((*operands, *results))
    axes = tuple(ArrayMapping(*(f"a{n}_{axis}" for axis in range(x.ndim))) for n, x in arrays)
    return SdyShardingRule(axes, axes[len(operands) :])


def _partition(operands: Any, from_xla: Any, results: Any, split: Split, site: Site, insists: bool) -> Any:
    arrays = [*operands, *results]
    mesh, specs = _on_one_mesh(arrays, site.stand_ins)
    even = [_even_part(x.shape, specs and specs[n], mesh) for n, x in enumerate(arrays)]
    explicit = AbstractMesh(mesh.axis_sizes, mesh.axis_names, (AxisType.Explicit,) * len(mesh.axis_names))
    with _no_mesh(), x64_for(arrays):
        types = [
            jax.core.ShapedArray(x.shape, x.dtype, sharding=_named(explicit, spec))
            for x, spec in zip(arrays, even, strict=True)
        ]
        plan = split(types[: len(operands)], types[len(operands) :], explicit)
    as_given = [[x.sharding for x in own] for own in (operands, from_xla)]
    if (plan.suits_xla or even != specs) and not insists:
        return mesh, lambda _, results: results, as_given[1], tuple(as_given)

    def on_shards(shards: Arrays, _: Arrays) -> Arrays:
        with _no_mesh(), x64_for(arrays):
            return list(plan.function(*shards))

    needed, made = ([_named(mesh, spec) for spec in own] for own in (plan.operands, plan.results))
    return mesh, on_shards, made, (needed, as_given[1])


def _named(mesh: Mesh | AbstractMesh, spec: Spec) -> NamedSharding:
    return NamedSharding(mesh, sharding.partition_spec(spec))


def _even_part(shape: Sequence[int], spec: Any, mesh: Mesh) -> Spec:
    """Without the splits that leave some shards short. XLA pads those with anything at all."""
    pairs = zip(shape, spec or [()] * len(shape), strict=True)
    return tuple(() if n % math.prod(mesh.shape[name] for name in names) else names for n, names in pairs)


def _on_one_mesh(arrays: Sequence[Any], devices: Sequence[Any]) -> tuple[Mesh, list[Spec] | None]:
    """A mesh on which each array's split can be named, and those splits, if there is such a mesh.

    Its axes are primes, since the user's mesh may be unknown here, and XLA may use a part of one axis.
    """
    places = [_places(x, devices) for x in arrays]
    for shape in _factorings(len(devices)):
        mesh = Mesh(np.reshape(devices, shape), tuple(f"devices_{n}" for n in range(len(shape))))
        specs: Any = [tuple(_axes_that_count(own, mesh) for own in axes) for axes in places]
        if not any(None in spec for spec in specs):
            return mesh, specs
    return mesh, None


def _places(array: Any, devices: Sequence[Any]) -> list[np.ndarray]:
    """For each axis of the array, the number of each device's shard along it."""
    count = len(devices)
    slices = array.sharding.devices_indices_map((count,) * array.ndim)
    starts = [[slices[device][axis].start or 0 for device in devices] for axis in range(array.ndim)]
    return [np.unique(own, return_inverse=True)[1] for own in starts]


def _factorings(count: int) -> Iterator[tuple[int, ...]]:
    """Each order of the prime factors."""
    if count == 1:
        yield ()
    for prime in range(2, count + 1):
        if count % prime == 0 and all(prime % other for other in range(2, prime)):
            yield from ((prime, *rest) for rest in _factorings(count // prime))


def _axes_that_count(places: np.ndarray, mesh: Mesh) -> tuple[str, ...] | None:
    """The mesh axes through which `places` count in row-major order, if any do."""
    sizes = mesh.axis_sizes
    strides = {axis: places[math.prod(sizes[axis + 1 :])] for axis in range(len(sizes))}
    axes = sorted((axis for axis in strides if strides[axis]), key=lambda axis: -strides[axis])
    counted = np.zeros(sizes, int)
    for axis in axes:
        counted = counted * sizes[axis] + np.indices(sizes)[axis]
    return tuple(mesh.axis_names[axis] for axis in axes) if (counted.ravel() == places).all() else None
