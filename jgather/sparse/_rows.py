"""`Rows`, the sparse gradient of a table, and the sum of two gradient trees."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike, DTypeLike

from jgather._base import arguments, sharding
from jgather._base.canonical import Plan, count_from_start
from jgather._base.limits import MAX_ROWS
from jgather._operators.indices.parsing import IndexLike, as_indices, as_single_tuples
from jgather._operators.indices.policy import Policy
from jgather._operators.indices.resolving import resolve
from jgather._operators.scatters import scatter
from jgather._operators.shape_rules import length
from jgather.sparse._merging import addends_of, concatenate, merge


def _refuse(*_: Any) -> NoReturn:
    raise TypeError("the ids of a jgather.sparse.Rows are not a random key.")


# A random key is the one opaque dtype that JAX lets a library define. Arithmetic on it raises, so code that
# maps over a gradient's leaves cannot scale, clip or add the ids.
_OPAQUE = define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="jgather_row_ids",
    tag="jgather.sparse.Rows: use jgather.optim or sparse.add",
)


class Rows:
    """Some rows of an array that is zero elsewhere: `dense[ids[i]] = values[i]`.

    `ids` holds each row once, in rising order. The number of slots is static, so spare ones follow, with
    the id `shape[0]` and zeros. The constructor sums repeated rows.

    >>> rows = jgather.sparse.Rows([2, 0, 2], jnp.array([[1.0], [2.0], [4.0]]), (4, 1))
    >>> rows.ids.tolist(), rows.values.tolist()
    ([0, 2, 4], [[2.0], [5.0], [0.0]])
    >>> rows.to_dense().tolist()
    [[2.0], [0.0], [5.0], [0.0]]

    This is TensorFlow's `IndexedSlices`, or a coalesced sparse tensor in PyTorch. It is a pytree whose ids
    have an opaque dtype, so arithmetic mapped over its leaves raises. Mapping
    `jnp.zeros_like` gives only spare slots. `vmap` and `scan` stack the ids and values, and keep `shape`.

    Args:
        ids: Row numbers of any shape. Negative ones count from the end, and `shape[0]` is skipped. Others
            out of range raise `IndexError` if they are known, and are dropped if they are traced.
        values: One row for each id, of shape `ids.shape + shape[1:]`.
        shape: The dense array's shape, with at most `2**31 - 2` rows.
    """

    __slots__ = ("_opaque_ids", "_shape", "_values")
    _opaque_ids: jax.Array
    _shape: tuple[int, ...]
    _values: jax.Array

    def __new__(cls, ids: IndexLike, values: ArrayLike, shape: Sequence[int]) -> "Rows":
        name = "sparse.Rows"
        ids, values = as_indices(name, ids, "ids"), arguments.array(name, "values", values)
        shape = tuple(length(name, "shape", n) for n in shape)
        if not shape or shape[0] > MAX_ROWS or values.shape != (*ids.shape, *shape[1:]):
            raise ValueError(
                f"{name}: values must have the shape ids.shape + shape[1:], and shape must start with at "
                f"most 2**31 - 2 rows; got ids of shape {ids.shape}, values of shape {values.shape} and "
                f"shape={shape}."
            )
        tuples = as_single_tuples(ids)
        tuples, plan = resolve(Policy.parse(name, None, shape[0], True), tuples, shape[:1], 0, True, "auto")
        addends = addends_of(count_from_start(tuples, shape[:1], plan)[..., 0], values, shape)
        distinct, sums, _ = merge(addends, shape[0], None, Plan(name, 0, deterministic=True))
        return of_sums(distinct, sums, shape, values.dtype, values)

    @property
    def ids(self) -> jax.Array:
        """The row of each slot, as int32."""
        return self._shape[0] - jax.random.key_data(self._opaque_ids)[..., 0].astype(jnp.int32)

    @property
    def values(self) -> jax.Array:
        """The contents of each slot."""
        return self._values

    @property
    def shape(self) -> tuple[int, ...]:
        """The dense array's shape."""
        return self._shape

    def to_dense(self) -> jax.Array:
        """The whole array, after any axes that `vmap` or `scan` stacked."""
        if self._opaque_ids.ndim > 1:
            return jax.vmap(Rows.to_dense)(self)
        return add_into(sharding.full_like(self.values, 0, self.values.dtype, self.shape), self)

    def __repr__(self) -> str:
        ids = self.ids if isinstance(self._opaque_ids, jax.Array) else self._opaque_ids
        return f"Rows(ids={ids!r}, values={self.values!r}, shape={self.shape})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _of_distinct, (self.ids, self.values, self.shape)


def _flatten_with_keys(rows: Rows) -> tuple[Any, tuple[int, ...]]:
    key = jax.tree_util.GetAttrKey
    return ((key("ids"), rows._opaque_ids), (key("values"), rows._values)), rows._shape


def _unflatten(shape: tuple[int, ...], leaves: Iterable[Any]) -> Rows:
    rows = object.__new__(Rows)
    rows._shape, (rows._opaque_ids, rows._values) = shape, leaves
    return rows


jax.tree_util.register_pytree_with_keys(Rows, _flatten_with_keys, _unflatten)


def add(first: Any, second: Any, *, capacity: int | None = None) -> Any:
    """The sum of two gradient trees, whose leaves are arrays or `Rows`.

    Two `Rows` give `Rows`, with the slots of both but never more than the table has rows. `Rows` and an
    array give an array.

    >>> first = jgather.sparse.Rows([1], jnp.array([1.0]), (9,))
    >>> second = jgather.sparse.Rows([1, 5], jnp.array([2.0, 4.0]), (9,))
    >>> total = jgather.sparse.add({"table": first}, {"table": second})["table"]
    >>> total.ids.tolist(), total.values.tolist()
    ([1, 5, 9], [3.0, 4.0, 0.0])

    Args:
        first: A gradient tree.
        second: One with the same structure and shapes.
        capacity: Gives every sum this many slots, or one for each row if that is fewer, so that it can be
            the carry of `lax.scan`. More distinct rows than that raise a `ValueError`; under `jit` they
            turn the values into NaN.
    """
    if capacity is not None and (capacity := arguments.static_int("sparse.add", "capacity", capacity)) < 1:
        raise ValueError(f"sparse.add: capacity must be at least 1, got {capacity}.")

    def add_leaves(path: Any, a: Any, b: Any) -> Any:
        if not is_rows(a) and not is_rows(b):
            return a + b
        assert_fits("sparse.add", path, *((a, b) if is_rows(a) else (b, a)))
        if is_rows(a) and is_rows(b):
            assert_fits("sparse.add", path, b, a)
            return _add_rows(a, b, capacity)
        rows, dense = (a, b) if is_rows(a) else (b, a)
        return add_into(jnp.asarray(dense, jnp.result_type(dense, rows.values)), rows)

    return jax.tree.map_with_path(add_leaves, first, second, is_leaf=is_rows)


def is_rows(leaf: Any) -> bool:
    return isinstance(leaf, Rows)


def assert_fits(operator: str, path: Any, rows: Rows, other: Any) -> None:
    """Checks that `rows` is one gradient of an array with the shape of `other`."""
    where, shape = jax.tree_util.keystr(path) or "the root", getattr(other, "shape", ())
    if rows.shape != shape:
        raise ValueError(f"{operator}: at {where}, Rows of shape {rows.shape} met an array of shape {shape}.")
    if rows.values.ndim != len(shape):
        raise ValueError(
            f"{operator}: at {where}, Rows were stacked by vmap or scan (ids of shape {rows.ids.shape}). "
            "Sum them first, with sparse.Rows(rows.ids, rows.values, rows.shape)."
        )


def add_into(table: jax.Array, rows: Rows) -> jax.Array:
    return scatter(table, rows.ids, rows.values, mode="drop", wrap_negative=False)


def with_values(rows: Rows, values: jax.Array) -> Rows:
    """The same rows with other values. Spare slots stay zero."""
    is_used = jnp.expand_dims(rows.ids < rows.shape[0], range(1, values.ndim))
    return _unflatten(rows.shape, (rows._opaque_ids, jnp.where(is_used, values, 0)))


def of_sums(ids: jax.Array, sums: jax.Array, shape: tuple[int, ...], dtype: DTypeLike, like: Any) -> Rows:
    """What `merge` gave, rounded to `dtype`. On a mesh, each row is split like those of `like`."""
    row_spec = sharding.spec_of(like)[like.ndim - len(shape) + 1 :]
    sums = sharding.reshard(sums.astype(dtype), ((), *row_spec), sharding.mesh_of(like))
    return _of_distinct(ids, sums, shape)


def _of_distinct(ids: jax.Array, values: jax.Array, shape: tuple[int, ...]) -> Rows:
    # Counted from the end, so that zero bits are a spare slot and `zeros_like` keeps its meaning.
    bits = (shape[0] - ids).astype(jnp.uint32)[..., None]
    return _unflatten(shape, (jax.random.wrap_key_data(bits, impl=_OPAQUE), values))


def _add_rows(a: Rows, b: Rows, capacity: int | None) -> Rows:
    table = jax.ShapeDtypeStruct(a.shape, jnp.result_type(a.values, b.values))
    addends = concatenate([addends_of(x.ids, x.values, x.shape) for x in (a, b)], table)
    # A row has at most two addends, so their order cannot matter.
    ids, sums, count = merge(addends, a.shape[0], capacity, Plan("sparse.add", 0))
    if capacity is not None:
        if not isinstance(count, jax.core.Tracer) and count > capacity:
            raise ValueError(f"sparse.add: the sum has {count} distinct rows, more than capacity={capacity}.")
        sums = jnp.where(count > capacity, jnp.nan, sums)
    return of_sums(ids, sums, a.shape, table.dtype, a.values)
