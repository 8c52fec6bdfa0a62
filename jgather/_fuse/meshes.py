"""Lets the rules rewrite a region on an explicit mesh, by making its axes automatic.

New equations then need no splits of their own. XLA derives them from those of the inputs and the results.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jgather._fuse.analysis.primitives import SHOWN_BY_TYPES
from jgather._jaxpr.walking import bind, evaluate


def automatic_mesh(jaxpr: Jaxpr) -> AbstractMesh | None:
    """The program's mesh with no explicit axis left, if it has any."""
    arrays: list[Any] = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    for mesh in (var.aval.sharding.mesh for var in arrays):
        if mesh.explicit_axes:
            return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    return None


def made_automatic(jaxpr: Jaxpr, mesh: AbstractMesh, operands: Sequence[jax.Array]) -> Jaxpr:
    def step(eqn: JaxprEqn, operands: list[Any]) -> Any:
        if eqn.primitive.name == "reshard":
            return operands
        params = {key: None if key in SHOWN_BY_TYPES else value for key, value in eqn.params.items()}
        with jax.sharding.use_abstract_mesh(mesh):
            return bind(eqn.replace(params=params), operands)

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.make_jaxpr(lambda *x: evaluate(jaxpr, *x, step=step))(*_on(mesh, operands)).jaxpr


def run_as(original: Jaxpr, automatic: Jaxpr, mesh: AbstractMesh, operands: Sequence[jax.Array]) -> list[Any]:
    """The results of the `automatic` program, split as those of the `original` are."""
    with jax.sharding.use_abstract_mesh(mesh):
        results = evaluate(automatic, *_on(mesh, operands))
    atom: Any
    for place, atom in enumerate(original.outvars):
        if atom.aval.sharding.mesh.explicit_axes:
            with jax.sharding.use_abstract_mesh(atom.aval.sharding.mesh):
                results[place] = jax.sharding.reshard(results[place], atom.aval.sharding)
    return results


def _on(mesh: AbstractMesh, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Only their types change: along automatic axes a spec asks for nothing."""
    return [jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec())) for x in arrays]
