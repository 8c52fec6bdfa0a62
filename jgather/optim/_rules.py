"""Update rules written for `Rows`: SGD, Adagrad and Adam."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jgather._base import arguments
from jgather._base.dtypes import accumulator
from jgather._base.rows import Slots, TableShape
from jgather._base.rules import Decay, Direction
from jgather._primitives import rows as on_slots
from jgather.optim import _trees as trees
from jgather.optim._half_precision import finished, step_counts
from jgather.sparse._rows import Rows, assert_fits, is_rows, of_slots, slots_of, with_values


def sgd(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """Gradient descent: `update = -learning_rate * g`.

    >>> table, rows = jnp.zeros(3), jgather.sparse.Rows([2], jnp.array([4.0]), (3,))
    >>> optimizer = jgather.optim.sgd(0.5)
    >>> updates, state = optimizer.update(rows, optimizer.init(table))
    >>> jgather.optim.apply_updates(table, updates).tolist()
    [0.0, 0.0, -2.0]

    This is `optax.sgd` without momentum, which would move every row in every step.
    """
    return _descend(optax.identity(), learning_rate)


def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    eps_in_sqrt: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad: `s += g**2`, then `update = -learning_rate * g / sqrt(s + eps)`.

    >>> jgather.optim.adagrad(0.1).init(jnp.zeros((5, 2)))[0].sum_of_squares.shape
    (5, 2)

    It gives the results of `optax.adagrad` on the dense gradient, and its state has the same structure.
    With `eps_in_sqrt=False` the divisor is `sqrt(s) + eps`, as in PyTorch.
    """
    scale = _scale_by_root_of_sum("optim.adagrad", len, initial_accumulator_value, eps, eps_in_sqrt)
    return _descend(scale, learning_rate)


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    eps_in_sqrt: bool = True,
    row_axes: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad with one accumulator for each row: `s[i] += mean(g[i]**2)`.

    >>> jgather.optim.rowwise_adagrad(0.1).init(jnp.zeros((5, 2)))[0].sum_of_squares.shape
    (5,)

    The state is smaller than `adagrad`'s by the width of a row. Dense leaves follow the same rule along
    their leading axis, so a vector or a scalar gets plain Adagrad.

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator_value: What `s` starts from.
        eps: The divisor is `sqrt(s + eps)`.
        eps_in_sqrt: If not, it is `sqrt(s) + eps`. That, with `initial_accumulator_value=0` and `eps=1e-8`,
            is FBGEMM's rule.
        row_axes: With 2, a stack of tables `[F, V, D]` has accumulators `[F, V]`. A matrix keeps one for each
            row. Under `optax.inject_hyperparams`, name it in `static_args`.
    """
    name = "optim.rowwise_adagrad"
    # An integer default would become part of the state that `optax.inject_hyperparams` stores.
    axes = 1 if row_axes is None else arguments.static_int(name, "row_axes", row_axes)
    if axes < 1:
        raise ValueError(f"{name}: row_axes must be at least 1, got {row_axes}.")

    def rank(shape: tuple[int, ...]) -> int:
        return min(axes, max(len(shape) - 1, 1))

    return _descend(
        _scale_by_root_of_sum(name, rank, initial_accumulator_value, eps, eps_in_sqrt), learning_rate
    )


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Lazy Adam: `optax.adam` for dense leaves and for the rows that a `Rows` holds. Other rows stay still.

    >>> table, rows = jnp.zeros(3), jgather.sparse.Rows([2], jnp.array([4.0]), (3,))
    >>> optimizer = jgather.optim.adam(0.5)
    >>> updates, state = optimizer.update(rows, optimizer.init(table))
    >>> [round(x, 3) for x in jgather.optim.apply_updates(table, updates).tolist()]
    [0.0, 0.0, -0.5]

    In `optax.adam`, a row that a step did not look up keeps moving while its moments decay. Here it does
    neither, as in PyTorch's `SparseAdam`, and the bias correction counts all steps, as it does there. `eps`
    is added after that correction, as in optax; `SparseAdam` adds it before.

    The arguments and the state's structure are those of `optax.adam`.
    """

    def init(params: Any) -> optax.ScaleByAdamState:
        mu = jax.tree.map(lambda p: _accumulator_like(p, 0, mu_dtype), params)
        nu = jax.tree.map(lambda p: _accumulator_like(p, 0), params)
        return optax.ScaleByAdamState(count=jnp.zeros((), jnp.int32), mu=mu, nu=nu)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, optax.ScaleByAdamState]:
        count = optax.safe_increment(state.count)
        steps = count.astype(float)
        correction, squares_gain = (optax.tree.bias_correction(jnp.asarray(1.0), b, steps) for b in (b1, b2))
        gain, momentum_gain = None, correction
        if nesterov:
            gain, momentum_gain = (
                (1 - b1) * correction,
                optax.tree.bias_correction(jnp.asarray(b1, float), b1, steps + 1),
            )
        rules = Decay(b1, 1 - b1), Decay(b2, 1 - b2, is_squared=True)

        def update_leaf(path: Any, grad: Any, mu: jax.Array, nu: jax.Array) -> tuple[Any, ...]:
            if is_rows(grad):
                assert_fits("optim.adam", path, grad, mu)
            mean, squares = _decayed(mu, grad, rules[0]), _decayed(nu, grad, rules[1])
            direction = Direction(squares, squares_gain, eps_root, eps, gain, mean, momentum_gain)
            return _directed(grad, direction), mean.astype(mu.dtype), squares.astype(nu.dtype)

        updates, mu, nu = _map_leaves(update_leaf, grads, state.mu, state.nu)
        return updates, optax.ScaleByAdamState(count=count, mu=mu, nu=nu)

    return _descend(optax.GradientTransformation(init, update), learning_rate)


def _descend(
    direction: optax.GradientTransformation, learning_rate: optax.ScalarOrSchedule
) -> optax.GradientTransformationExtraArgs:
    """Computes in at least float32, and rounds once: to the gradient's dtype, or the parameter's if wider."""
    chain = optax.chain(direction, _scale_by_learning_rate(learning_rate))

    def update(grads: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        by_path = dict(jax.tree.leaves_with_path(params))

        def finish(path: Any, grad: Any, update: Any) -> Any:
            dtypes = [own := _values(grad).dtype, getattr(by_path.get(path), "dtype", own)]
            dtype = max(dtypes, key=lambda dtype: dtype.itemsize)
            param = by_path.get(path) if dtypes[1] == dtype else None
            return finished(path, update, dtype, step_counts(state), param)

        wide = jax.tree.map(lambda x: _in_dtype(x, accumulator(_values(x).dtype)), grads, is_leaf=is_rows)
        updates, state = chain.update(wide, state)
        return jax.tree.map_with_path(finish, grads, updates, is_leaf=is_rows), state

    return optax.GradientTransformationExtraArgs(chain.init, update)


def _scale_by_learning_rate(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """optax's, with its state. What it makes of the number 1 is the factor for every leaf."""
    inner = optax.scale_by_learning_rate(learning_rate)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        factor, state = inner.update(jnp.asarray(1.0), state)
        return trees.scaled(grads, factor), state

    return optax.GradientTransformation(inner.init, update)


def _scale_by_root_of_sum(
    operator: str, rank: Callable[[Any], int], initial: ArrayLike, eps: ArrayLike, eps_in_sqrt: bool
) -> optax.GradientTransformation:
    """Adagrad's scaling. The accumulator of a parameter has the first `rank(shape)` of its axes."""
    inside, outside = (
        (eps, 0.0) if arguments.static_bool(operator, "eps_in_sqrt", eps_in_sqrt) else (0.0, eps)
    )

    def init(params: Any) -> optax.ScaleByRssState:
        def init_leaf(param: jax.Array) -> jax.Array:
            pooled = range(rank(param.shape), param.ndim)
            return _accumulator_like(param.mean(pooled) if pooled else param, initial)

        return optax.ScaleByRssState(jax.tree.map(lambda param: init_leaf(jnp.asarray(param)), params))

    def direction(sums: jax.Array) -> Direction:
        return Direction(sums, eps_root=inside, eps=outside, rests_at_zero=True)

    def update_leaf(path: Any, grad: Any, sums: jax.Array) -> tuple[Any, ...]:
        if is_rows(grad):
            assert_fits(
                operator,
                path,
                grad,
                jax.ShapeDtypeStruct((*sums.shape, *grad.shape[sums.ndim :]), sums.dtype),
            )
            if sums.ndim < grad.row_axes:
                return _by_whole_tables(grad, sums, direction)
        total = _decayed(sums, grad, Decay(is_squared=True))
        return _directed(grad, direction(total)), total.astype(sums.dtype)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, optax.ScaleByRssState]:
        updates, sums = _map_leaves(update_leaf, grads, state.sum_of_squares)
        return updates, optax.ScaleByRssState(sums)

    return optax.GradientTransformation(init, update)


def _by_whole_tables(
    grad: Rows, sums: jax.Array, direction: Callable[[jax.Array], Direction]
) -> tuple[Rows, jax.Array]:
    """For a stack whose accumulators each cover many of its rows."""
    slots = slots_of(grad)
    owners = slots.ids // max(math.prod(grad.shape[sums.ndim : grad.row_axes]), 1)
    means = on_slots.squares_by_slot(slots) / math.prod(grad.shape[sums.ndim :])
    shares = Slots(TableShape(sums.shape, sums.ndim), slots.plan, owners, means.astype(sums.dtype))
    sums = on_slots.add(jnp.asarray(sums), shares)
    return with_values(grad, direction(on_slots.read(sums, shares)).of(grad.values)), sums


def _decayed(state: jax.Array, grad: Any, rule: Decay) -> jax.Array:
    """The next state. For a dense gradient it is not yet rounded."""
    return on_slots.decay(jnp.asarray(state), slots_of(grad), rule) if is_rows(grad) else rule.of(state, grad)


def _directed(grad: Any, direction: Direction) -> Any:
    if is_rows(grad):
        return of_slots(on_slots.directed(slots_of(grad), direction), grad.values.dtype)
    return direction.of(grad)


def _map_leaves(function: Callable[..., tuple[Any, ...]], grads: Any, *states: Any) -> list[Any]:
    """Maps a function that returns an update and a leaf for each state, and gives a tree for each."""
    results = jax.tree.map_with_path(function, grads, *states, is_leaf=is_rows)
    return [
        jax.tree.map(lambda _, result, n=n: result[n], grads, results, is_leaf=is_rows)
        for n in range(1 + len(states))
    ]


def _accumulator_like(param: Any, value: ArrayLike, dtype: DTypeLike | None = None) -> jax.Array:
    return jnp.full_like(param, value, dtype or accumulator(jnp.result_type(param)))


def _values(grad: Any) -> jax.Array:
    return grad.values if is_rows(grad) else jnp.asarray(grad)


def _in_dtype(grad: Any, dtype: DTypeLike) -> Any:
    if not is_rows(grad):
        return jnp.asarray(grad, dtype)
    return grad if grad.values.dtype == dtype else of_slots(slots_of(grad), dtype)
