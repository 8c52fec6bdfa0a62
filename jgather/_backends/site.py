"""The static facts about where a call will run."""

import math
import os
import re
from dataclasses import dataclass

from jax.interpreters import mlir

from jgather._base.upgrades import warn_once

_DETERMINISM_FLAG = re.compile(r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(?:=(\S*))?(?!\S)")


@dataclass(frozen=True)
class Site:
    platform: str  # "cpu", "cuda", or "other" for TPUs and the rest.
    for_export: bool = False
    devices: int = 1
    partitioned: bool = False  # XLA will split the call over devices, which it cannot do to a kernel.
    kernel_ban: str | None = None  # Why no kernel may be called here, beyond what the other fields say.

    @classmethod
    def of(cls, context: mlir.LoweringRuleContext, platform: str) -> "Site":
        try:
            return cls._read(context, platform)
        except (AttributeError, TypeError) as error:
            reason = f"it cannot tell where this JAX will run a program ({error})"
            warn_once("is using XLA in place of its kernels, which is slower", reason)
            return cls(platform, partitioned=True, kernel_ban=reason)

    @classmethod
    def _read(cls, context: mlir.LoweringRuleContext, platform: str) -> "Site":
        for_export = context.module_context.lowering_parameters.for_export
        axes = context.module_context.axis_context
        if isinstance(axes, mlir.ShardingContext):
            devices = automatic = axes.num_devices
        else:
            devices = axes.mesh.size
            automatic = math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
        ban = None
        if platform != "other" and platform not in context.module_context.platforms:
            # Offloaded by `compute_on`. It gets the plain forms, like the program around it.
            platform, ban = "other", "an accelerator's program cannot call a kernel on its host"
        return cls(platform, for_export, devices, automatic > 1, ban)


def xla_flags_ask_for_determinism() -> bool:
    last_values = dict(_DETERMINISM_FLAG.findall(os.environ.get("XLA_FLAGS", "")))
    return any(value.lower() not in ("false", "0") for value in last_values.values())
