"""Writes small NumPy constants into a program as literals, so that an edge program can simplify with them.

The offsets of a cell's corners are such a constant. As an input, each of its zeros would cost an instruction.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jgather._jaxpr.walking import variables

_MOST_NUMBERS = 64


def is_small(constant: Any) -> bool:
    """A JAX array never is, since its values may be far away, or not yet computed."""
    return (
        isinstance(constant, np.ndarray)
        and constant.ndim > 0
        and 0 < constant.size <= _MOST_NUMBERS
        and constant.dtype.kind in "biuf"
    )


def spelled_out(
    constvars: Sequence[Var], consts: Sequence[Any], users: Sequence[JaxprEqn]
) -> tuple[list[JaxprEqn], dict[Var, Any]]:
    """Equations that make the small constants, and the constants that are left."""
    eqns: list[JaxprEqn] = []
    left = dict(zip(constvars, consts, strict=True))
    small = {var for var, constant in left.items() if is_small(constant)}
    for user in users if small else ():
        for var in variables(user.invars):
            if var in small and (own := _spelling(var, left[var], user)):
                eqns += own
                del left[var]
            small.discard(var)
    return eqns, left


def _spelling(var: Var, constant: np.ndarray, user: JaxprEqn) -> list[JaxprEqn]:
    with user.ctx.manager:
        program = jax.make_jaxpr(lambda: lax.stack(list(constant.flat)).reshape(constant.shape))()
    if program.consts or program.out_avals != [var.aval]:
        return []
    *first, last = (eqn.replace(source_info=user.source_info) for eqn in program.eqns)
    return [*first, last.replace(outvars=[var])]
