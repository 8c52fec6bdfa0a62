"""`Rows`, the sparse gradient of a table, and all that the package does to one."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jgather._base import arguments, sharding
from jgather._base.canonical import Plan, count_from_start
from jgather._base.dtypes import accumulator, is_half, poison
from jgather._base.limits import MAX_ROWS
from jgather._base.rounding import seed_from
from jgather._base.rows import Slots, TableShape
from jgather._operators.indices.parsing import IndexLike, as_indices, as_single_tuples
from jgather._operators.indices.policy import Policy
from jgather._operators.indices.resolving import resolve
from jgather._operators.shape_rules import length
from jgather._primitives import rows as on_slots
from jgather.sparse import _opaque
from jgather.sparse._addends import addends_of, concatenate, merge


class _NamedWithAdvice(type):
    def __repr__(cls) -> str:
        advice = f"{_opaque.ADVICE}; outside lazy, give masks and labels as trees"
        return f"<class 'jgather.sparse.Rows' ({advice})>"


class Rows(metaclass=_NamedWithAdvice):
    """Some rows of an array that is zero elsewhere: `dense[ids[i]] = values[i]`.

    `ids` holds each row once, in rising order. A place for one id and its row is called a slot. The number of
    slots is fixed, so the last ones may be spare: they hold the id `shape[0]` and zeros. The constructor sums
    repeated rows.

    >>> rows = jgather.sparse.Rows([2, 0, 2], jnp.array([[1.0], [2.0], [4.0]]), (4, 1))
    >>> rows.ids.tolist(), rows.values.tolist()
    ([0, 2, 4], [[2.0], [5.0], [0.0]])
    >>> rows.to_dense().tolist()
    [[2.0], [0.0], [5.0], [0.0]]

    This is TensorFlow's `IndexedSlices`, or a coalesced sparse tensor in PyTorch. It is a pytree, but mapping
    arithmetic over its leaves raises an error, so that the ids cannot be scaled by mistake. Mapping
    `jnp.zeros_like` gives only spare slots. `vmap` and `scan` stack the ids and values, and keep `shape`.

    `array + rows` adds to those rows only, `rows + rows` is `sparse.add`, and subtraction works likewise.
    `-rows`, `rows * scalar` and `rows / scalar` keep the slots, and the dtype of floats. An update from
    `jgather.optim` is rounded stochastically as it is added to an array in half precision.

    Args:
        ids: Row numbers of any shape. Negative ones count from the end, and `shape[0]` is skipped. Others
            out of range raise `IndexError` if they are known, and are dropped if they are traced.
        values: One row for each id, of shape `ids.shape + shape[1:]`.
        shape: The dense array's shape, with at most `2**31 - 2` rows.
        row_axes: How many leading axes the ids count through. With 2, row `i` of table `f` in a stack
            `[F, V, D]` has the id `f * V + i`, a spare slot has `F * V`, and a row has the shape `shape[2:]`.
    """

    __slots__ = ("__weakref__", "_exact", "_opaque_ids", "_seed", "_table", "_values")
    # The same rows before they were rounded, with a recipe for the kernels. It is no part of the pytree.
    _exact: Slots | None
    _opaque_ids: jax.Array
    _seed: jax.Array | None  # That of the opaque ids, if the exact rows are known.
    _table: TableShape
    _values: jax.Array
    __array_ufunc__ = None  # A NumPy array on the left then defers to the methods below.

    def __new__(cls, ids: IndexLike, values: ArrayLike, shape: Sequence[int], row_axes: int = 1) -> "Rows":
        name = "sparse.Rows"
        ids, values = as_indices(name, ids, "ids"), arguments.array(name, "values", values)
        shape = tuple(length(name, "shape", n) for n in shape)
        table = TableShape(shape, arguments.static_int(name, "row_axes", row_axes))
        has_rows = 1 <= table.row_axes <= len(shape) and table.rows <= MAX_ROWS
        if not has_rows or values.shape != (*ids.shape, *table.row_shape):
            raise ValueError(
                f"{name}: values must have the shape ids.shape + shape[{row_axes}:], and shape must start "
                f"with at most 2**31 - 2 rows; got ids of shape {ids.shape}, values of shape {values.shape}, "
                f"shape={shape} and row_axes={row_axes}."
            )
        policy, sizes = Policy.parse(name, None, table.rows, True), (table.rows,)
        tuples, plan = resolve(policy, as_single_tuples(ids), sizes, 0, True, "auto")
        addends = addends_of(count_from_start(tuples, sizes, plan)[..., 0], values, table)
        return of_sums(merge(addends, Plan(name, 0, deterministic=True)), values.dtype, values)

    @property
    def ids(self) -> jax.Array:
        """The row of each slot, as int32."""
        return _opaque.ids_in(self._opaque_ids, self._table.rows)

    @property
    def values(self) -> jax.Array:
        """The contents of each slot."""
        return self._values

    @property
    def shape(self) -> tuple[int, ...]:
        """The dense array's shape."""
        return self._table.shape

    @property
    def row_axes(self) -> int:
        """How many leading axes of `shape` the ids count through: 1, or 2 for a stack of tables."""
        return self._table.row_axes

    def to_dense(self) -> jax.Array:
        """The whole array, after any axes that `vmap` or `scan` stacked."""
        if self._opaque_ids.ndim > 1:
            return jax.vmap(Rows.to_dense)(self)
        spec = (*[()] * self.row_axes, *sharding.spec_of(self.values)[1:])
        zeros = jnp.zeros(self.shape, self.values.dtype)
        return add_into(sharding.reshard(zeros, spec, sharding.mesh_of(self.values)), self)

    def __add__(self, other: "Rows | ArrayLike") -> Any:
        if isinstance(other, int) and other == 0:  # Where Python's `sum` starts.
            return self
        return plus("Rows + other", (), self, other, None)

    __radd__ = __add__

    def __sub__(self, other: "Rows | ArrayLike") -> Any:
        return -(-self + other)  # `-other` could wrap around before it is promoted.

    def __rsub__(self, other: ArrayLike) -> Any:
        return -self + other

    def __neg__(self) -> "Rows":
        return scaled(self, -1)

    def __mul__(self, factor: ArrayLike) -> "Rows":
        return scaled(self, _as_scalar("*", factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "Rows":
        divisor, wide = _as_scalar("/", divisor), product_dtype(self.values.dtype, 1.0)
        return scaled(self, jnp.reciprocal(divisor.astype(product_dtype(wide, divisor))))

    def __repr__(self) -> str:
        ids = self.ids if isinstance(self._opaque_ids, jax.Array) else self._opaque_ids
        stack = "" if self.row_axes == 1 else f", row_axes={self.row_axes}"
        return f"Rows(ids={ids!r}, values={self.values!r}, shape={self.shape}{stack})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _of_distinct, (self.ids, self.values, *self._table, seed_of(self))


@dataclass(frozen=True)
class _Structure:
    """The static part of the pytree."""

    table: TableShape
    # A weak reference to the `Rows` that was flattened. So a tree which is only taken apart and rebuilt, as
    # `nnx.Optimizer` does, keeps its recipes.
    origin: Callable[[], Rows | None] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return repr(self.table)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Structure, (self.table,)


def _flatten_with_keys(rows: Rows) -> tuple[Any, _Structure]:
    key = jax.tree_util.GetAttrKey
    leaves = (key("ids"), rows._opaque_ids), (key("values"), rows._values)
    return leaves, _Structure(rows._table, weakref.ref(rows))


def _unflatten(structure: _Structure, leaves: Iterable[Any]) -> Rows:
    opaque_ids, values = leaves
    origin = structure.origin and structure.origin()
    if origin is not None and origin._opaque_ids is opaque_ids and origin._values is values:
        return origin
    rows = object.__new__(Rows)
    rows._table, rows._opaque_ids, rows._values = structure.table, opaque_ids, values
    rows._exact = rows._seed = None
    return rows


jax.tree_util.register_pytree_with_keys(Rows, _flatten_with_keys, _unflatten)


def is_rows(leaf: Any) -> bool:
    return isinstance(leaf, Rows)


def assert_fits(operator: str, path: Any, rows: Rows, other: Any) -> None:
    """Checks that `rows` is one gradient of an array with the shape of `other`."""
    where, shape = jax.tree_util.keystr(path) or "the root", getattr(other, "shape", ())
    if rows.shape != shape:
        raise ValueError(f"{operator}: at {where}, Rows of shape {rows.shape} met an array of shape {shape}.")
    if rows._opaque_ids.ndim != 1:
        raise ValueError(
            f"{operator}: at {where}, Rows were stacked by vmap or scan (ids of shape {rows.ids.shape}). "
            "Sum them first, with sparse.Rows(rows.ids, rows.values, rows.shape, rows.row_axes)."
        )


def slots_of(rows: Rows) -> Slots:
    return rows._exact or Slots(rows._table, Plan("sparse.Rows", 0), rows.ids, rows.values)


def of_slots(slots: Slots, dtype: DTypeLike, seed: jax.Array | None = None) -> Rows:
    """Its values are rounded to `dtype`, but the package goes on using the exact ones.

    With a seed it is an update, which `+` rounds stochastically.
    """
    rows = _of_distinct(slots.ids, slots.values.astype(dtype), *slots.table, seed)
    rows._exact, rows._seed = slots, seed
    return rows


def seed_of(rows: Rows) -> jax.Array | None:
    """`None` or 0, unless `rows` is an update in half precision."""
    if rows._exact or not is_half(rows.values.dtype):
        return rows._seed
    return _opaque.seed_in(rows._opaque_ids)


def fingerprint(rows: Rows) -> tuple[jax.Array, jax.Array]:
    """Arrays that change when the rows do, and that kernels can make without storing the values."""
    slots = slots_of(rows)
    return slots.ids, on_slots.squares_by_slot(slots) if slots.recipe else slots.values


def of_sums(sums: Slots, dtype: DTypeLike, like: Any, seed: jax.Array | None = None) -> Rows:
    """What `merge` gave. On a mesh, each row is split like those of `like`."""
    row_spec = sharding.spec_of(like)[like.ndim - len(sums.table.row_shape) :]
    values = sharding.reshard(sums.values, ((), *row_spec), sharding.mesh_of(like))
    return of_slots(replace(sums, values=values), dtype, seed)


def add_into(table: jax.Array, rows: Rows, seed: jax.Array | None = None) -> jax.Array:
    """With a seed, a table in half precision is rounded stochastically."""
    table, slots = arguments.array("sparse.Rows", "table", table), slots_of(rows)
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (table, slots.values)):
        values = arguments.like_data("sparse.Rows", "values", rows.values, table, may_truncate=False)
        slots = replace(slots, values=values, recipe=None)
    return on_slots.add(table, slots, seed if is_half(table.dtype) else None)


def add_update(table: jax.Array, rows: Rows, seed: jax.Array | None) -> jax.Array:
    """`add_into`, with noise that follows the table too, so that it is new even for the same update."""
    if seed is None or not is_half(table.dtype):
        return add_into(table, rows)
    slots = slots_of(rows)
    # If any row that moved were left out, it could meet the same noise again, and move in every step.
    squares = on_slots.squares_by_slot(on_slots.stored_in(jax.lax.stop_gradient(jnp.asarray(table)), slots))
    return add_into(table, rows, jnp.where(seed == 0, seed, seed_from(seed, slots.ids, squares)))


def read_from(table: jax.Array, rows: Rows) -> jax.Array:
    """For each slot, its row of `table`. A spare slot reads zeros."""
    return on_slots.read(jnp.asarray(table), slots_of(rows))


def set_into(table: jax.Array, rows: Rows, values: jax.Array) -> jax.Array:
    """`table` with the row of each slot replaced by that of `values`. Spare slots write nothing."""
    return on_slots.write(table, slots_of(rows), values)


def plus(operator: str, path: Any, rows: Rows, other: Any, capacity: int | None) -> Rows | jax.Array:
    """The sum with an array, which is an array, or with other `Rows`."""
    assert_fits(operator, path, rows, other)
    if not is_rows(other):
        return add_update(jnp.asarray(other, jnp.result_type(other, rows.values)), rows, seed_of(rows))
    assert_fits(operator, path, other, rows)
    # A row has at most two addends, so their order cannot matter.
    return summed([rows, other], capacity, Plan(operator, 0))


def summed(parts: Sequence[Rows], capacity: int | None, plan: Plan) -> Rows:
    """The sum of `parts`, and over any axes along which they are stacked."""
    like = jax.ShapeDtypeStruct(parts[0].shape, jnp.result_type(*(part.values for part in parts)))
    sums = merge(concatenate([addends_of(x.ids, x.values, x._table) for x in parts], like), plan)
    if capacity is not None:
        sums = _with_capacity(sums, min(capacity, sums.table.rows))
    seeds = [seed for seed in map(seed_of, parts) if seed is not None]
    return of_sums(sums, like.dtype, parts[0].values, jnp.stack(seeds).max() if seeds else None)


def _with_capacity(slots: Slots, capacity: int) -> Slots:
    """With more distinct rows than that, the values are poisoned."""
    ids, values, spare = slots.ids, slots.values, max(capacity - slots.ids.size, 0)
    count = (ids < slots.table.rows).sum()
    if not isinstance(count, jax.core.Tracer) and count > capacity:
        raise ValueError(
            f"{slots.plan.operator}: the sum has {count} distinct rows, more than capacity={capacity}."
        )
    ids = jnp.pad(ids[:capacity], (0, spare), constant_values=slots.table.rows)
    values = jnp.pad(values[:capacity], [(0, spare)] + [(0, 0)] * (values.ndim - 1))
    return Slots(slots.table, slots.plan, ids, jnp.where(count > capacity, poison(values.dtype), values))


def scaled(rows: Rows, factor: ArrayLike) -> Rows:
    """`rows` times a scalar, in at least float32. Spare slots stay zero, whatever the factor."""
    own, wide = rows.values.dtype, product_dtype(rows.values.dtype, factor)
    slots = on_slots.scaled(slots_of(rows), jnp.asarray(factor, wide))
    return of_slots(slots, own if wide == accumulator(own) else wide, seed_of(rows))


def only_if(rows: Rows, flag: jax.Array) -> Rows:
    """`rows` if the scalar `flag` is true, and otherwise as many spare slots."""
    return of_slots(on_slots.only_if(slots_of(rows), flag), rows.values.dtype, seed_of(rows))


def is_finite(rows: Rows) -> jax.Array:
    slots = slots_of(rows)
    if slots.recipe is None or not (is_half(rows.values.dtype) or rows.values.dtype == np.float32):
        return jnp.isfinite(rows.values).all()
    if rows.values.dtype == np.float16:
        slots = on_slots.settled(slots)  # Or the factor below could overflow with the recipe's own.
    if is_half(rows.values.dtype):
        # So scaled, an exact value overflows just where its rounding would.
        limits = jnp.finfo(rows.values.dtype)
        slots = on_slots.scaled(
            slots, jnp.float32(2.0 ** (128 - limits.maxexp) / (1 - float(limits.eps) / 4))
        )
    return on_slots.is_finite(slots)


def with_values(rows: Rows, values: jax.Array) -> Rows:
    """The same rows with other values. Spare slots stay zero."""
    slots = slots_of(rows)
    return of_slots(replace(slots, values=on_slots.without_spares(slots, values), recipe=None), values.dtype)


def _of_distinct(
    ids: jax.Array,
    values: jax.Array,
    shape: tuple[int, ...],
    row_axes: int = 1,
    seed: jax.Array | None = None,
) -> Rows:
    """Pickles name this function."""
    table = TableShape(shape, row_axes)
    return _unflatten(_Structure(table), (_opaque.wrap(ids, table.rows, seed), values))


def product_dtype(dtype: DTypeLike, factor: ArrayLike) -> Any:
    """Only the factor's kind counts, as with a Python number, so that a float32 rate widens no table."""
    kind = jnp.result_type(factor)
    number = 1j if kind.kind == "c" else 1.0 if jnp.issubdtype(kind, jnp.floating) else 1
    with jax.numpy_dtype_promotion("standard"):
        return accumulator(jnp.result_type(dtype, number))


def _as_scalar(symbol: str, other: Any) -> jax.Array:
    if shape := getattr(other, "shape", None) or np.shape(other):
        raise TypeError(
            f"Rows {symbol} other: the other must be a scalar, got {type(other).__name__} of shape "
            f"{shape}. Compute on rows.values and build new Rows, or use rows.to_dense()."
        )
    return jnp.asarray(other)
