"""The primitive that holds a match's original equations until they are lowered.

Every transform is applied to those equations by JAX itself, so a derivative treats bad indices, ties and NaN
exactly as it did before. Only the lowering swaps in kernels, and only values have to be equal there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import DebugInfo, Jaxpr, JaxprEqn, Var

from jgather._jaxpr.walking import REGION
from jgather._primitives.compiling import compiled_primitive

region_p = compiled_primitive(REGION)


@dataclass(frozen=True, eq=False)
class Region:
    jaxpr: (
        Jaxpr  # With one result, and no constants or effects. It runs after any input that it does not use.
    )
    name: str  # Of its function in the lowered program.

    @classmethod
    def of(cls, inputs: Sequence[Var], eqns: Sequence[JaxprEqn], result: Any, name: str) -> "Region":
        return cls(Jaxpr([], inputs, [result], eqns, debug_info=DebugInfo("fuse", name, None, None)), name)

    def __repr__(self) -> str:
        return " ".join(eqn.primitive.name for eqn in self.jaxpr.eqns)


@region_p.def_abstract_eval
def _result_type(*_: Any, region: Region) -> Any:
    return region.jaxpr.outvars[0].aval
