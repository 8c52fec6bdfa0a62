"""Runs an optax transformation on the rows that a step touches."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import GetAttrKey, keystr

from jgather._base.dtypes import is_half, widened
from jgather._base.rounding import round_stochastically
from jgather.optim._by_row import check_acts_by_row
from jgather.optim._half_precision import finished, seed_at, step_counts
from jgather.optim._states import Path, leaves_by_path, owner
from jgather.sparse._rows import (
    Rows,
    assert_fits,
    is_rows,
    read_from,
    set_into,
    slots_of,
    with_values,
)

_NAME = "optim.lazy"
# Where `optax.MultiSteps` and `optax.apply_every` keep their sums.
_HELD_GRADIENTS = frozenset(map(GetAttrKey, ("acc_grads", "grad_acc")))


def lazy(transformation: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`transformation` on the rows that each `Rows` holds. Other rows, and their state, stay still.

    >>> import optax
    >>> table, rows = jnp.ones(3), jgather.sparse.Rows([2], jnp.array([4.0]), (3,))
    >>> optimizer = jgather.optim.lazy(optax.adamw(0.5, weight_decay=0.2))
    >>> updates, state = optimizer.update(rows, optimizer.init(table), table)
    >>> [round(x, 3) for x in jgather.optim.apply_updates(table, updates).tolist()]
    [1.0, 1.0, 0.4]

    It reads those rows of the table and of each array of state that mirrors it, runs `transformation` on
    them and on the dense leaves together, and writes them back. So weight decay and momentum act on a row
    only in steps that look it up, while counts and schedules advance in every step. The state is that of
    `transformation`, in float32 for half-precision parameters, whose updates are computed in float32 too.

    Args:
        transformation: Acts on tables element by element, as AdamW, momentum, RMSProp, Lion, clipping and
            decay do. It sees each table as an array with a row for each slot, zeros in the spare ones. The
            norm of a gradient is therefore right. Choose masks and labels by path, not by size.

    Raises:
        ValueError: Some of a table's state is neither a scalar nor of the table's shape, as Adafactor's, or
            holds gradients for a later step, as that of `optax.MultiSteps`. Or `transformation` depends on
            a table's size, or takes the norm of a whole table, as LAMB and LARS do.
    """
    inner = optax.with_extra_args_support(transformation)
    checked: set[Any] = set()

    def update(grads: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        by_path = leaves_by_path(grads)
        tables = {path: leaf for path, leaf in by_path.items() if is_rows(leaf)}
        whole_params, whole_state = leaves_by_path(params), leaves_by_path(state)
        for path, rows in tables.items():
            assert_fits(_NAME, path, rows, rows if params is None else whole_params.get(path))
        mirrors = _mirrors(state, by_path) if tables else {}
        read_params = {} if params is None else tables

        def update_with(slots: list[Any]) -> tuple[Any, Any]:
            """From the slots of the gradients, then those of the parameters, then those of the state."""
            given = iter(slots)
            new_grads, new_params, new_state = (
                _in_float32(_replace(tree, {path: next(given) for path in paths}))
                for tree, paths in ((grads, tables), (params, read_params), (state, mirrors))
            )
            return inner.update(new_grads, new_state, new_params, **extra_args)

        slots = [widened(slots_of(rows).values) for rows in tables.values()]
        slots += [_read(whole_params[path], rows) for path, rows in read_params.items()]
        slots += [_read(whole_state[path], tables[table]) for path, table in mirrors.items()]
        shapes = params is None, *((path, rows.shape, rows.values.shape) for path, rows in tables.items())
        if tables and shapes not in checked:
            owners = zip((*tables, *read_params, *mirrors.values()), slots, strict=True)
            operands = [(path, tables[path], x.dtype) for path, x in owners]
            check_acts_by_row(_NAME, update_with, operands[: len(tables)], operands[len(tables) :])
            checked.add(shapes)
        updates, new_state = update_with(slots)
        counts = step_counts(new_state)  # They need not count steps, so the seeds below hash values too.

        def finish_update(path: Path, values: Any) -> Any:
            if path in tables:
                dtype = whole_params.get(path, tables[path].values).dtype
                return finished(path, with_values(tables[path], values), dtype, (counts, values))
            grad: Any = by_path.get(path)
            if not _is_half(grad) or not _is_half(whole_params.get(path, grad)):
                return values
            # Not a step to a neighbour of the parameter, since more transformations may follow.
            return finished(path, values, grad.dtype, (counts, values))

        def finish_state(path: Path, new: Any) -> Any:
            old: Any = whole_state.get(path)
            if _is_half(old) and owner(path, by_path) is not None:  # As in a checkpoint of optax's own.
                ids = slots_of(tables[mirrors[path]]).ids if path in mirrors else None
                new = round_stochastically(new, old.dtype, seed_at(path, counts, new), ids)
            if path in mirrors:
                return set_into(jnp.asarray(old), tables[mirrors[path]], new)
            return new.astype(old.dtype) if _is_half(old) else new

        return jax.tree.map_with_path(finish_update, updates), jax.tree.map_with_path(finish_state, new_state)

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(_in_float32(params)), update)


def _mirrors(state: Any, grads: dict[Path, Any]) -> dict[Path, Path]:
    """For each array of `state` that has a row for each of a table's, that table's path."""
    mirrors = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        parameter = owner(path, grads)
        if not jnp.ndim(leaf) or (parameter is not None and not is_rows(grads[parameter])):
            continue
        if parameter is not None and leaf.shape == grads[parameter].shape:
            if _HELD_GRADIENTS.intersection(path[: len(path) - len(parameter)]):
                raise ValueError(
                    f"{_NAME}: state{keystr(path)} holds gradients for a later step, which would apply only "
                    "the rows that it looks up itself. Accumulate with jgather.sparse.add, and divide the "
                    "sum by the number of batches."
                )
            mirrors[path] = parameter
        elif _is_float(leaf):
            whose = "any parameter" if parameter is None else f"its table, of shape {grads[parameter].shape}"
            raise ValueError(
                f"{_NAME}: state{keystr(path)}, of shape {leaf.shape}, does not mirror {whose}, so it cannot "
                "be updated row by row. Check that the state is that of these parameters. Use "
                "optax.partition to give this transformation the dense leaves, outside optim.lazy; for "
                "tables, optim.rowwise_adagrad has a small state."
            )
    return mirrors


def _replace(tree: Any, leaves: dict[Path, Any]) -> Any:
    return jax.tree.map_with_path(leaves.get, tree, is_leaf=is_rows)


def _in_float32(tree: Any) -> Any:
    """The tree with its half-precision leaves widened."""
    return jax.tree.map(lambda x: widened(jnp.asarray(x)) if _is_half(x) else x, tree)


def _read(table: Any, rows: Rows) -> jax.Array:
    return widened(read_from(table, rows))


def _is_half(leaf: Any) -> bool:
    return _is_float(leaf) and is_half(leaf.dtype)


def _is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
