"""The static facts about where a call will run."""

import math
import os
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jgather._base.sharding import mesh_of
from jgather._base.upgrades import warn_once

_DETERMINISM_FLAG = re.compile(r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(?:=(\S*))?(?!\S)")


class _Callbacks(list[Any]):
    """They are needed until the program is compiled, and would keep its executable from being pickled."""

    def __reduce__(self) -> Any:
        return list, ()


@dataclass(frozen=True)
class Site:
    platform: str  # "cpu", "cuda", or "other" for TPUs and the rest.
    for_export: bool = False
    devices: int = 1
    partitioned: bool = False  # XLA will split the call over devices, which it cannot do to a kernel.
    kernel_ban: str | None = None  # Why no kernel may be called here, beyond what the other fields say.
    # Devices for an automatic mesh of CPUs, on which kernels can take over from XLA a shard at a time. Any
    # will do, since a lowered program knows its devices only by their places in this list.
    stand_ins: tuple[Any, ...] = ()

    @property
    def on_a_shard(self) -> "Site":
        """Where the kernels will run, if they can take over from XLA's partitioner."""
        return replace(self, partitioned=False, stand_ins=()) if self.stand_ins else self

    def whole(self, x: jax.Array, axes: Container[int]) -> jax.Array:
        """`x`, which XLA may split over an automatic mesh anywhere but along `axes`."""
        if not self.partitioned:
            return x
        mesh = mesh_of(x)
        mesh = AbstractMesh((self.devices,), ("devices",), (AxisType.Auto,)) if mesh.empty else mesh
        spec = PartitionSpec(*(None if n in axes else PartitionSpec.UNCONSTRAINED for n in range(x.ndim)))
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    def showing_devices(self, context: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
        """`custom_partitioning` needs them, but JAX shows them only if the traced program has one itself."""
        if not self.stand_ins:
            return context
        axes = mlir.ShardingContext(self.devices, self.stand_ins)
        module, callbacks = context.module_context, _Callbacks()
        module.add_keepalive(callbacks)
        return context.replace(module_context=module.replace(axis_context=axes, keepalives=callbacks))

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
        is_automatic = isinstance(axes, mlir.ShardingContext) and devices > 1 and not for_export
        is_on_cpus = is_automatic and tuple(context.module_context.platforms) == ("cpu",) and _uses_shardy()
        cpus = tuple(jax.devices("cpu")[:devices]) if is_on_cpus else ()
        return cls(platform, for_export, devices, automatic > 1, ban, cpus if len(cpus) == devices else ())


def _uses_shardy() -> bool:
    """jax 0.10 still offers GSPMD in its place, which crashes on jgather's callback."""
    return jax.config.values.get("jax_use_shardy_partitioner", True)


def xla_flags_ask_for_determinism() -> bool:
    last_values = dict(_DETERMINISM_FLAG.findall(os.environ.get("XLA_FLAGS", "")))
    return any(value.lower() not in ("false", "0") for value in last_values.values())
