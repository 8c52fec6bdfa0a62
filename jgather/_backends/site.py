"""The static facts about where a call will run."""

import math
import os
import re
from dataclasses import dataclass, field

from jax.interpreters import mlir

from jgather._backends.surroundings import Surroundings, surroundings_of

_DETERMINISM_FLAG = re.compile(r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(?:=(\S*))?(?!\S)")


@dataclass(frozen=True)
class Site:
    platform: str  # "cpu", "cuda", or "other" for TPUs and the rest.
    for_export: bool = False
    devices: int = 1
    partitioned: bool = False  # XLA will split the call over devices, which it cannot do to a kernel.
    surroundings: Surroundings = field(default_factory=Surroundings)

    @classmethod
    def of(cls, context: mlir.LoweringRuleContext, platform: str) -> "Site":
        for_export = context.module_context.lowering_parameters.for_export
        axes = context.module_context.axis_context
        if isinstance(axes, mlir.ShardingContext):
            devices = automatic = axes.num_devices
        else:
            devices = axes.mesh.size
            automatic = math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
        return cls(platform, for_export, devices, automatic > 1, surroundings_of(context))


def xla_flags_ask_for_determinism() -> bool:
    last_values = dict(_DETERMINISM_FLAG.findall(os.environ.get("XLA_FLAGS", "")))
    return any(value.lower() not in ("false", "0") for value in last_values.values())
