"""`grad` and `value_and_grad` with sparse gradients for the marked tables."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jgather._base.canonical import Plan
from jgather._base.limits import MAX_ROWS
from jgather._base.rows import Slots
from jgather._jaxpr.walking import without_dead_code
from jgather._primitives import rows
from jgather.sparse._addends import Addends, concatenate, merge
from jgather.sparse._backward import Interpreter
from jgather.sparse._marks import marked_leaves
from jgather.sparse._notes import Note, Sum
from jgather.sparse._rows import of_sums


def grad(f: Callable[..., Any], *, sparse: Any, has_aux: bool = False) -> Callable[..., Any]:
    """`jax.grad` in the first argument, where each table that `sparse` marks gets a `Rows` as its gradient.

    Time and memory grow with the number of lookups, and not with the size of the table.

    >>> def loss(params, ids):
    ...     return (jgather.gather(params["table"], ids) @ params["weights"]).sum()
    >>> params = {"table": jnp.ones((1000, 2)), "weights": jnp.array([1.0, 2.0])}
    >>> grads = jgather.sparse.grad(loss, sparse={"table": True, "weights": False})(params, [7, 3, 7])
    >>> grads["table"].ids.tolist(), grads["table"].values.tolist()
    ([3, 7, 1000], [[1.0, 2.0], [2.0, 4.0], [0.0, 0.0]])

    This is PyTorch's `sparse=True`, but the loss needs no change. It may cast a table and look up its
    leading axis any number of times: with jgather's gathers and bags, `table[ids]` or `jnp.take`, and inside
    `jit`, `vmap`, `remat`, `scan`, `cond` or `shard_map`. Repeats are summed in at least float32, and in a
    fixed order on a CPU or if any lookup has `deterministic=True`. Padding and bad indices get no slot.

    Stacked tables `[F, V, D]` read with `vmap`, `batch_dims` or `tables[f, i]` get rows of width `D`.

    Args:
        f: Returns a real scalar, or with `has_aux` a pair of that and anything else.
        sparse: A prefix tree of bools over the first argument of `f`. Keys match by name, so plain dicts can
            mark an `nnx.State`. Or a function `(path, leaf) -> bool`, as for `jax.tree.map_with_path`.
        has_aux: As in `jax.grad`.

    Raises:
        ValueError: A marked table's gradient is not known to be a sum of looked-up rows, as with tied
            weights or weight decay in the loss.
    """

    @functools.wraps(f)
    def gradient(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        _, aux, grads = _differentiate(
            "sparse.grad", f, sparse, has_aux, params, args, kwargs, keeps_value=False
        )
        return (grads, aux) if has_aux else grads

    return gradient


def value_and_grad(f: Callable[..., Any], *, sparse: Any, has_aux: bool = False) -> Callable[..., Any]:
    """`jax.value_and_grad` in the first argument, with the gradients that `sparse.grad` gives.

    >>> loss = lambda table: jgather.gather(table, [4, 4]).sum()
    >>> value, rows = jgather.sparse.value_and_grad(loss, sparse=True)(jnp.arange(9.0))
    >>> float(value), rows.ids.tolist(), rows.values.tolist()
    (8.0, [4, 9], [2.0, 0.0])
    """

    @functools.wraps(f)
    def value_and_gradient(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = "sparse.value_and_grad"
        value, aux, grads = _differentiate(name, f, sparse, has_aux, params, args, kwargs, keeps_value=True)
        return ((value, aux) if has_aux else value), grads

    return value_and_gradient


def _differentiate(
    operator: str,
    f: Callable[..., Any],
    sparse: Any,
    has_aux: bool,
    params: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    keeps_value: bool,
) -> tuple[jax.Array, Any, Any]:
    leaves, structure = jax.tree.flatten_with_path(params)
    names = [f"params{jax.tree_util.keystr(path)}" for path, _ in leaves]
    marks = marked_leaves(operator, sparse, leaves)
    types = [jax.typeof(leaf) for _, leaf in leaves]
    for name, leaf_type, is_marked in zip(names, types, marks, strict=True):
        _check_leaf(operator, name, leaf_type, is_marked)
    tables = {place: types[place] for place, is_marked in enumerate(marks) if is_marked}

    def with_aux(params: Any) -> Any:
        result = f(params, *args, **kwargs)
        return result if has_aux else (result, None)

    # The forward pass is an ordinary one, so known values stay known and their indices are checked.
    value, pullback, aux = jax.vjp(with_aux, params, has_aux=True)
    if jax.tree_util.all_leaves([value]):
        value = jnp.asarray(value)  # A loss may be a Python or NumPy number.
    _check_loss(operator, value)
    seed = jnp.ones_like(value)
    backward = jax.make_jaxpr(lambda: pullback(seed))()

    def sparse_backward() -> tuple[list[Any], dict[int, Addends]]:
        dense, notes = interpreter.run(backward, [], [])
        sums = {place: _as_sum(operator, names[place], notes[place]) for place in tables}
        lists = {place: concatenate(sums[place].addends, table) for place, table in tables.items()}
        return [None if place in tables else x for place, x in enumerate(dense)], lists

    interpreter = Interpreter({table.shape for table in tables.values()})
    grads, lists = without_dead_code(sparse_backward)
    if tables:
        plan, sizes = interpreter.plan(operator), {table.size for table in tables.values()}
        merged = [_merged(lists[place], plan, sizes) for place in tables]
        merged = rows.after(merged, (value if keeps_value else None, aux, grads))
        for (place, table), slots in zip(tables.items(), merged, strict=True):
            grads[place] = of_sums(slots, table.dtype, table)
    return value, aux, jax.tree.unflatten(structure, grads)


def _merged(addends: Addends, plan: Plan, table_sizes: set[int]) -> Slots:
    """The gradient of a dot reads a table, so it must be summed before that one is updated."""
    slots = merge(addends, plan)
    may_read_a_table = addends.terms.picks is not None and addends.terms.source.size in table_sizes
    return rows.settled(slots) if may_read_a_table else slots


def _check_leaf(operator: str, name: str, leaf: Any, is_marked: bool) -> None:
    if not jnp.issubdtype(leaf.dtype, jnp.inexact):
        raise TypeError(
            f"{operator}: {name} is {leaf.dtype}, which has no gradient. Pass it as a later argument."
        )
    if is_marked and (not leaf.shape or leaf.shape[0] > MAX_ROWS):
        raise ValueError(
            f"{operator}: {name} is marked sparse, so it needs a leading axis of at most 2**31 - 2 rows; its "
            f"shape is {leaf.shape}. Mark it False."
        )


def _check_loss(operator: str, value: Any) -> None:
    if not isinstance(value, jax.Array) or value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(
            f"{operator}: the loss must be a real scalar, got {jax.tree.map(jax.typeof, value)}. Reduce it "
            "with .sum() or .mean(), and pass has_aux=True to return more beside it."
        )


def _as_sum(operator: str, name: str, note: Note) -> Sum:
    if isinstance(note, Sum):
        return note
    origin = ""
    if isinstance(note, JaxprEqn):
        line = source_info_util.summarize(note.source_info)
        origin = f" It comes from `{note.primitive.name}`{f' at {line}' if line else ''}."
    raise ValueError(
        f"{operator}: {name} is marked sparse, but its gradient is dense: the loss does more with it than "
        f"look up its leading axis.{origin} For tied weights or a penalty on the whole table, mark it False; "
        "jgather.optim takes dense leaves too. Otherwise take the rows with jgather.gather and compute on "
        "those, or wrap the other use in jax.lax.stop_gradient."
    )
