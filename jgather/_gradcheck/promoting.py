"""A function's own equations with every float in float64, whatever dtypes its code names or insists on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jgather._gradcheck.programs import Call
from jgather._jaxpr import walking
from jgather._primitives import edges, grids
from jgather._primitives.calls import bind_leaves, call_of

_WITH_RULES = ("custom_jvp_call", "custom_vjp_call")
# These keep their result's dtype in a record.
_WITH_RECORDS = (*edges.primitives.PRIMITIVES, *grids.primitives.PRIMITIVES.values())


def promoted(call: Call, point: list[np.ndarray]) -> Call:
    """What `call` computes from arrays like `point`, for float64 ones. It has no derivative rules."""
    program = jax.make_jaxpr(call)(point)
    return lambda arrays: _run(program, *arrays)


def _run(program: Any, *args: Any) -> list[Any]:
    def step(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        results = _step(eqn, list(map(_widened, operands)))
        if [np.shape(y) for y in results] != [_type(var).shape for var in eqn.outvars]:
            raise TypeError(f"{eqn.primitive.name} depends on the width of its operands.")
        return results

    return list(map(_widened, walking.evaluate(program, *args, step=step, lift=_constant)))


def _step(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    if body := eqn.params["call_jaxpr"] if name in _WITH_RULES else walking.callee(eqn):
        return _run(body, *args)
    if name == "reduce_precision":
        return args
    if name == "bitcast_convert_type":  # Bits have a meaning only in their own dtype.
        return walking.bind(eqn, [args[0].astype(_type(eqn.invars[0]).dtype)])
    if eqn.primitive in _WITH_RECORDS:
        call = call_of(args, eqn.params["tree"])
        result = call.result._replace(dtype=_wide(call.result.dtype))
        return [bind_leaves(eqn.primitive, replace(call, result=result))]
    return walking.bind(eqn.replace(params={key: _parameter(p) for key, p in eqn.params.items()}), args)


def _parameter(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return _wide(value)
    if type(value) is tuple:
        return tuple(map(_parameter, value))
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    types = map(_type, walking.opened(value)[0].invars)
    body = jax.make_jaxpr(partial(_run, value))(
        *(jax.ShapeDtypeStruct(t.shape, _wide(t.dtype)) for t in types)
    )
    return body if isinstance(value, ClosedJaxpr) else body.jaxpr


def _type(atom: Any) -> Any:
    return atom.aval


def _constant(value: Any, aval: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value, aval.dtype)


def _wide(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64)
    return dtype


def _widened(x: Any) -> Any:
    return x if x.dtype == _wide(x.dtype) else x.astype(_wide(x.dtype))
