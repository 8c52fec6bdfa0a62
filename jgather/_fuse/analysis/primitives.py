"""The primitives that `fuse` knows: one row for each, which says how its axes correspond.

A signature labels axes as an einsum does. Axes with one label run in step. A label that the results lack is
reduced, and one that the operands lack is broadcast. `None` marks an axis that the primitive cannot be split
along, such as the one that it concatenates.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jgather._base import upgrades
from jgather._base.canonical import is_static
from jgather._jaxpr.access import is_indexing, windows_of

FLOATS = ("bfloat16", "float16", "float32", "float64")

Labels = Sequence[int | None]
Signature = list[Labels]  # For each operand, and then for each result.


class Kind(enum.Enum):
    VIEW = enum.auto()  # Moves or repeats elements, and changes none.
    CHEAP = enum.auto()  # Element by element, in an instruction or two.
    COSTLY = enum.auto()  # Element by element, in many.
    REDUCTION = enum.auto()  # Or other work along an axis, which XLA does not fuse.
    PRODUCT = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()


class Row(NamedTuple):
    kind: Kind
    signature: Callable[[Any], Signature] | None  # None for a reshape, whose axes merge and split.
    parameters: frozenset[str]  # One that a later JAX adds may change the meaning, unless it is None.


def _rank(atom: Any) -> int:
    return atom.aval.ndim


def _aligned(eqn: Any, blocked: Iterable[int] = ()) -> Signature:
    """Every array has the first result's axes, or is a scalar."""
    apart = set(blocked)
    labels = [None if axis in apart else axis for axis in range(_rank(eqn.outvars[0]))]
    return [labels[: _rank(atom)] for atom in (*eqn.invars, *eqn.outvars)]


def _along(parameter: str) -> Callable[[Any], Signature]:
    return lambda eqn: _aligned(eqn, np.ravel(eqn.params[parameter]).tolist())


def _where_shapes_agree(eqn: Any) -> Signature:
    """A slice takes an axis whole, or works along it."""
    arrays = [atom.aval.shape for atom in (*eqn.invars, *eqn.outvars) if _rank(atom)]
    return _aligned(
        eqn, [axis for axis, sizes in enumerate(zip(*arrays, strict=True)) if len(set(sizes)) > 1]
    )


def _pad(eqn: Any) -> Signature:
    return _aligned(eqn, [axis for axis, padding in enumerate(eqn.params["padding_config"]) if any(padding)])


def _broadcast(eqn: Any) -> Signature:
    return [eqn.params["broadcast_dimensions"], range(_rank(eqn.outvars[0]))]


def _transpose(eqn: Any) -> Signature:
    return [range(_rank(eqn.invars[0])), eqn.params["permutation"]]


def _dropping(parameter: str, reduces: bool) -> Callable[[Any], Signature]:
    def signature(eqn: Any) -> Signature:
        dropped, axes = np.ravel(eqn.params[parameter]).tolist(), range(_rank(eqn.invars[0]))
        operand = [None if axis in dropped and not reduces else axis for axis in axes]
        return [operand, *[[axis for axis in axes if axis not in dropped]] * len(eqn.outvars)]

    return signature


def _stack(eqn: Any) -> Signature:
    parts: list[int | None] = list(range(_rank(eqn.invars[0])))
    return [*[parts] * len(eqn.invars), [*parts[: eqn.params["axis"]], None, *parts[eqn.params["axis"] :]]]


def _dot(eqn: Any) -> Signature:
    contracted, batches = eqn.params["dimension_numbers"]
    rank = _rank(eqn.outvars[0])
    free = itertools.count(len(batches[0]))
    operands: Signature = []
    for atom, own_contracted, own_batches in zip(eqn.invars, contracted, batches, strict=True):
        named = {axis: rank + n for n, axis in enumerate(own_contracted)}
        named |= {axis: n for n, axis in enumerate(own_batches)}
        operands.append([named[axis] if axis in named else next(free) for axis in range(_rank(atom))])
    return [*operands, range(rank)]


def _indexing(eqn: Any) -> Signature:
    """The labels are the axes of the values that are read or written."""
    windows = windows_of(eqn)
    whole = {
        axis: own for axis, own in windows.sliced.items() if windows.values[own] == windows.table[axis]
    } | windows.batches
    table = [None if axis in windows.components else whole.get(axis) for axis in range(len(windows.table))]
    values = [
        axis if axis in windows.lookups or axis in table else None for axis in range(len(windows.values))
    ]
    indices = [*windows.lookups, None]
    return [table, indices, values] if eqn.primitive.name == "gather" else [table, indices, values, table]


def _rows(names: str, kind: Kind, signature: Any = _aligned, parameters: str = "") -> dict[str, Row]:
    return dict.fromkeys(names.split(), Row(kind, signature, frozenset(parameters.split())))


_INDEXING = "dimension_numbers mode indices_are_sorted unique_indices"

PRIMITIVES = {
    **_rows("copy stop_gradient", Kind.VIEW),
    **_rows("pvary", Kind.VIEW, parameters="axes"),
    **_rows("reshard", Kind.VIEW, parameters="dst_sharding concrete_mesh"),
    **_rows("broadcast_in_dim", Kind.VIEW, _broadcast, "shape broadcast_dimensions"),
    **_rows("iota", Kind.VIEW, parameters="dtype shape dimension"),
    **_rows("transpose", Kind.VIEW, _transpose, "permutation"),
    **_rows("reshape", Kind.VIEW, None, "new_sizes"),
    **_rows("squeeze", Kind.VIEW, _dropping("dimensions", reduces=False), "dimensions"),
    **_rows("unstack", Kind.VIEW, _dropping("axis", reduces=False), "axis"),
    **_rows("stack", Kind.VIEW, _stack, "axis"),
    **_rows("concatenate", Kind.VIEW, _along("dimension"), "dimension"),
    **_rows("split", Kind.VIEW, _along("axis"), "axis sizes"),
    **_rows("rev", Kind.VIEW, _along("dimensions"), "dimensions"),
    **_rows("pad", Kind.VIEW, _pad, "padding_config"),
    **_rows("slice", Kind.VIEW, _where_shapes_agree, "start_indices limit_indices strides"),
    **_rows("dynamic_slice", Kind.VIEW, _where_shapes_agree, "slice_sizes"),
    **_rows("tile", Kind.VIEW, _where_shapes_agree, "reps"),
    **_rows("add add_any sub neg abs sign max min clamp square select_n nextafter", Kind.CHEAP),
    **_rows("floor ceil is_finite eq ne lt le gt ge and or xor not one_minus_square", Kind.CHEAP),
    **_rows("shift_left shift_right_logical shift_right_arithmetic population_count clz", Kind.CHEAP),
    **_rows("real imag complex", Kind.CHEAP),
    **_rows("conj", Kind.CHEAP, parameters="input_dtype"),
    **_rows("mul", Kind.CHEAP, parameters="out_dtype"),
    **_rows("round", Kind.CHEAP, parameters="rounding_method"),
    **_rows("integer_pow", Kind.CHEAP, parameters="y"),
    **_rows("convert_element_type", Kind.CHEAP, parameters="new_dtype weak_type"),
    **_rows("reduce_precision", Kind.CHEAP, parameters="exponent_bits mantissa_bits"),
    **_rows("div rem pow sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p logistic", Kind.COSTLY),
    **_rows("sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh", Kind.COSTLY),
    **_rows("erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e", Kind.COSTLY),
    **_rows(
        "reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or",
        Kind.REDUCTION,
        _dropping("axes", reduces=True),
        "axes",
    ),
    **_rows("argmax argmin", Kind.REDUCTION, _dropping("axes", reduces=False), "axes index_dtype"),
    **_rows("cumsum cumprod cummax cummin", Kind.REDUCTION, _along("axis"), "axis reverse"),
    **_rows("cumlogsumexp", Kind.REDUCTION, _along("axis"), "axis reverse"),
    **_rows("dynamic_update_slice", Kind.REDUCTION, _where_shapes_agree),
    **_rows("dot_general", Kind.PRODUCT, _dot, "dimension_numbers precision preferred_element_type"),
    **_rows("gather", Kind.GATHER, _indexing, f"{_INDEXING} slice_sizes fill_value"),
    **_rows(
        "scatter scatter-add scatter-sub scatter-max scatter-min",
        Kind.SCATTER,
        _indexing,
        f"{_INDEXING} update_jaxpr update_consts",
    ),
}
# No rule looks into these. They are often applied to each edge, so they do not end a region.
OPAQUE = ("sort", "top_k", "lu", "triangular_solve", "cholesky", "eigh", "svd")
SPARSE_PRODUCTS = ("bcoo_dot_general", "bcsr_dot_general", "bcoo_dot_general_sampled")
SHOWN_BY_TYPES = ("sharding", "out_sharding")


def kind_of(eqn: JaxprEqn | None) -> Kind | None:
    row = PRIMITIVES.get(eqn.primitive.name) if eqn else None
    return row.kind if row else None


def doubt_on_jax() -> str | None:
    """A later series of releases may give a primitive a new meaning, which no parameter would show."""
    is_known = jax.__version_info__[:2] <= upgrades.NEWEST_JAX[:2]
    return None if is_known else f"fuse does not know the primitives of jax {jax.__version__}"


def is_float(atom: Any) -> bool:
    return atom.aval.dtype.name in FLOATS


def doubt(eqn: JaxprEqn) -> str | None:
    """Why the equation must be taken as it stands, if it must."""
    name = eqn.primitive.name
    if name not in PRIMITIVES:
        return f"fuse has no rule for `{name}`"
    for key, value in eqn.params.items():
        if value is not None and key not in PRIMITIVES[name].parameters and key not in SHOWN_BY_TYPES:
            return f"fuse has no rule for `{name}` with `{key}`"
    if name == "reshard" and not _only_changes_its_type(eqn):
        return "it places an array on the devices"
    return doubt_on_types(eqn)


def has_lookups(eqn: JaxprEqn) -> bool:
    return is_indexing(eqn) or eqn.primitive.name in SPARSE_PRODUCTS


def fits_a_region(eqn: Any) -> bool:
    if eqn.primitive.name in SPARSE_PRODUCTS:
        return not doubt_on_types(eqn)
    if eqn.primitive.name not in OPAQUE:
        return not doubt(eqn)
    return not doubt_on_types(eqn) and not any(x.aval.sharding.mesh.explicit_axes for x in eqn.invars)


def _only_changes_its_type(reshard: Any) -> bool:
    """As on the way into and out of automatic axes, on which JAX runs a lookup that has an `out_sharding`."""
    old, new = reshard.invars[0].aval.sharding, reshard.outvars[0].aval.sharding
    names_the_devices = old.mesh.empty and reshard.params["concrete_mesh"] is not None
    has_explicit_axes = old.mesh.explicit_axes or new.mesh.explicit_axes
    return bool(has_explicit_axes) and not names_the_devices and (old.mesh != new.mesh or old == new)


def doubt_on_types(eqn: JaxprEqn) -> str | None:
    return next(filter(None, (_doubt_on_type(atom.aval) for atom in (*eqn.invars, *eqn.outvars))), None)


@functools.lru_cache(1024)
def _doubt_on_type(array: Any) -> str | None:
    if not isinstance(array, jax.core.ShapedArray) or not isinstance(array.dtype, np.dtype):
        return "an operand is not an array of numbers"
    if array.dtype == jax.dtypes.float0:
        return "an operand is the tangent of integers"
    if not is_static(array.shape):
        return "its shapes are symbolic"
    if not array.size:
        return "an array is empty"
    if array.sharding.spec.unreduced or array.sharding.spec.reduced:
        return "an array is marked as reduced or unreduced"
    if array.memory_space != jax.memory.Space.Device:
        return "an array is not in the device's memory"
    return None
