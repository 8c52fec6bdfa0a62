"""Applies the index policy to one call: from the user's indices to canonical ids and a plan."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgather._base import arguments, concrete, sharding
from jgather._base.canonical import Backend, Plan, Shape, is_static
from jgather._operators.indices.checking import Check
from jgather._operators.indices.parsing import Indices, as_single_tuples
from jgather._operators.indices.policy import Policy

_traced_to_ids = jax.jit(Policy.to_ids, static_argnums=(0, 2), inline=True)


def resolve(
    policy: Policy, tuples: Indices, sizes: Shape, axis: int, deterministic: bool, backend: Backend
) -> tuple[jax.Array, Plan]:
    """Ids for index tuples `[..., len(sizes)]` into the axes of the data that start at `axis`."""
    operator = policy.operator
    deterministic = arguments.static_bool(operator, "deterministic", deterministic)
    backend = arguments.one_of(operator, "backend", backend, ("auto", "xla", "native"))
    if policy.moves_indices and 0 in sizes and 0 not in tuples.shape:
        raise ValueError(
            f'{operator}: mode="{policy.mode}" cannot move an index into axis {axis + sizes.index(0)}, which '
            f'is empty (the indexed lengths are {sizes}). Pass mode="fill" to allow that.'
        )
    stands_alone = concrete.is_eager_argument(tuples)
    check = Check(policy, sizes, axis)
    is_checked = (
        policy.reports_bad_indices and is_static(sizes) and concrete.check(tuples, check.raise_if_bad)
    )
    if policy.mode == "raise" and not is_checked:
        tuples = check.raising_when_run(tuples)

    is_safe = is_checked or policy.moves_indices or policy.mode == "promise_in_bounds"
    plan = Plan(
        operator,
        axis,
        wrap_negative=policy.wrap_negative and not policy.moves_indices,
        in_bounds=is_safe and policy.padding_index is None,
        deterministic=deterministic,
        backend=backend,
        is_checked=is_checked,
        stands_alone=stands_alone,
    )
    return sharding.unshard(_to_ids(policy, tuples, sizes), [tuples.ndim - 1]), plan


def resolve_single(
    policy: Policy, indices: Indices, size: Any, deterministic: bool, backend: Backend
) -> tuple[jax.Array, Plan]:
    """`resolve` for indices into a first axis, which give ids of their own shape."""
    tuples = as_single_tuples(indices)
    ids, plan = resolve(policy, tuples, (size,), 0, deterministic, backend)
    # XLA aborts if a function under `compute_on` returns its argument after a round trip through tuples.
    return (jnp.asarray(indices) if ids is tuples else ids[..., 0]), plan


def _to_ids(policy: Policy, tuples: Any, sizes: Shape) -> jax.Array:
    if isinstance(tuples, np.ndarray):
        return jnp.asarray(policy.to_ids(tuples, sizes))
    if tuples.dtype == policy.id_dtype(sizes) and policy.padding_index is None and not policy.moves_indices:
        return tuples
    return _traced_to_ids(policy, tuples, sizes)
