"""Spells a product with booleans of its own shape as the `where` that XLA makes of it.

A program may rely on that to hide a NaN. XLA no longer sees it once the cast and the product are apart.
"""

from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.extend.core.primitives import select_n_p

from jgather._fuse.analysis.primitives import FLOATS
from jgather._fuse.graph import changes_nothing


def casts_a_test(eqn: Any) -> bool:
    """Whether XLA makes a `where` of a product with its result. It multiplies bfloat16 as it is written."""
    is_cast = eqn.primitive.name == "convert_element_type" and eqn.invars[0].aval.dtype == np.bool_
    return is_cast and eqn.outvars[0].aval.dtype.name != "bfloat16"


def with_selects(jaxpr: Jaxpr) -> Jaxpr:
    tests: dict[Var, Var] = {}  # The booleans that each array of zeros and ones was cast from.
    eqns = []
    eqn: Any
    for eqn in jaxpr.eqns:
        masks = [atom for atom in eqn.invars if isinstance(atom, Var) and atom in tests]
        if casts_a_test(eqn):
            if eqn.outvars[0].aval.dtype.name in FLOATS and isinstance(eqn.invars[0], Var):
                tests[eqn.outvars[0]] = eqn.invars[0]
        elif masks and (changes_nothing(eqn) or _is_times_one(eqn)):
            tests[eqn.outvars[0]] = tests[masks[0]]
        elif masks and eqn.primitive.name == "mul" and _has_one_type(eqn):
            other = eqn.invars[eqn.invars[0] is masks[0]]
            # Where the test fails, the mask itself is a zero of the right type.
            eqn = eqn.replace([tests[masks[0]], masks[0], other], primitive=select_n_p, params={})
        eqns.append(eqn)
    return jaxpr.replace(eqns=eqns) if tests else jaxpr


def _is_times_one(eqn: JaxprEqn) -> bool:
    ones = [x for x in eqn.invars if isinstance(x, Literal) and not np.ndim(x.val) and x.val == 1]
    return eqn.primitive.name == "mul" and bool(ones) and ones[0].aval.dtype == eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]


def _has_one_type(eqn: Any) -> bool:
    return len({atom.aval.update(weak_type=False) for atom in (*eqn.invars, *eqn.outvars)}) == 1
