"""The primitives whose meaning is relied on, and the types for which that meaning has been checked."""

from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jgather._base import upgrades
from jgather._base.canonical import is_static

FLOATS = ("bfloat16", "float16", "float32", "float64")

# Each primitive's parameters. One that a later JAX adds may change the meaning, unless it is None.
_PARAMETERS = {
    **dict.fromkeys(
        ("add", "add_any", "sub", "div", "neg", "square", "select_n", "stop_gradient", "copy"), ""
    ),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min", "pvary"), "axes"),
    **dict.fromkeys(
        ("scatter-add", "scatter-sub", "scatter-max", "scatter-min"),
        "dimension_numbers mode indices_are_sorted unique_indices update_jaxpr update_consts",
    ),
    "broadcast_in_dim": "shape broadcast_dimensions",
    "convert_element_type": "new_dtype weak_type",
    "dot_general": "dimension_numbers precision preferred_element_type",
    "gather": "dimension_numbers mode indices_are_sorted unique_indices slice_sizes fill_value",
    "integer_pow": "y",
    "mul": "out_dtype",
    "reshape": "new_sizes",
    "squeeze": "dimensions",
    "transpose": "permutation",
}
_SHOWN_BY_TYPES = ("sharding", "out_sharding")


def doubt_on_jax() -> str | None:
    """A later series of releases may give a primitive a new meaning, which no parameter would show."""
    is_known = jax.__version_info__[:2] <= upgrades.NEWEST_JAX[:2]
    return None if is_known else f"fuse does not know the primitives of jax {jax.__version__}"


def is_float(atom: Any) -> bool:
    return atom.aval.dtype.name in FLOATS


def doubt(eqn: JaxprEqn) -> str | None:
    """Why the equation must be taken as it stands, if it must."""
    name = eqn.primitive.name
    if name not in _PARAMETERS:
        return f"fuse has no rule for `{name}`"
    for key, value in eqn.params.items():
        if value is not None and key not in (*_PARAMETERS[name].split(), *_SHOWN_BY_TYPES):
            return f"fuse has no rule for `{name}` with `{key}`"
    for atom in (*eqn.invars, *eqn.outvars):
        if reason := _doubt_on_type(atom.aval):
            return reason
    return None


def _doubt_on_type(array: Any) -> str | None:
    if not isinstance(array, jax.core.ShapedArray):
        return "an operand is not an array"
    if not is_static(array.shape):
        return "its shapes are symbolic"
    if not array.size:
        return "an array is empty"
    if array.sharding.mesh.explicit_axes:
        return "its arrays are on an explicit mesh; inside jax.shard_map it can be fused"
    if array.memory_space != jax.memory.Space.Device:
        return "an array is not in the device's memory"
    return None
