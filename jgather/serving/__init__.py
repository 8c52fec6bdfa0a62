"""Exports that keep the CPU kernels, for programs that are deployed with jgather installed."""

import struct
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax

from jgather._backends import exporting
from jgather._backends.cpu import calling
from jgather._base import arguments
from jgather._base.canonical import is_static
from jgather.serving import _archive

__all__ = ["export", "load"]


def export(
    function: Any,
    *,
    platforms: Sequence[str] | None = None,
    vjp_order: int = 0,
    disabled_checks: Sequence[jax.export.DisabledSafetyCheck] = (),
) -> Callable[..., bytes]:
    """`jax.export.export` and then `serialize`, for a program that keeps jgather's CPU kernels.

    Call the result with arguments or their `jax.ShapeDtypeStruct`s to get the bytes, which `load` reads.
    They hold the program twice: with the kernels, and as plain StableHLO in case the jgather that loads it
    has other kernels or none. Large constants are stored once. Kernels need static shapes.

    >>> table, ids = jnp.ones((100, 64)), jnp.zeros((512, 8), int)
    >>> saved = jgather.serving.export(jax.jit(jgather.gather_reduce))(table, ids)
    >>> jgather.serving.load(saved).call(table, ids).shape
    (512, 64)

    Args:
        function: The result of `jax.jit`.
        platforms: As in `jax.export.export`. Those other than the CPU get StableHLO.
        vjp_order: How many reverse derivatives to store, as in `jax.export.Exported.serialize`.
        disabled_checks: As in `jax.export.export`.
    """
    if arguments.static_int("serving.export", "vjp_order", vjp_order) < 0:
        raise ValueError(f"serving.export: vjp_order must be 0 or more, got {vjp_order}.")
    with_kernels = [*disabled_checks, *map(jax.export.DisabledSafetyCheck.custom_call, calling.HANDLERS)]
    export_portable = jax.export.export(function, platforms=platforms, disabled_checks=disabled_checks)
    export_kernels = jax.export.export(function, platforms=platforms, disabled_checks=with_kernels)

    def serialize(*args: Any, **kwargs: Any) -> bytes:
        with exporting.part("kernels"):
            program = export_kernels(*args, **kwargs)
            handlers = _handlers_in(program, vjp_order)
            kernels = bytes(program.serialize(vjp_order)) if handlers else b""
        with exporting.part("portable"):
            portable = bytes(export_portable(*args, **kwargs).serialize(vjp_order))
        if not handlers and not all(is_static(given.shape) for given in program.in_avals):
            warnings.warn(
                "serving.export: this program keeps no kernel, since kernels need static shapes. Export it "
                "once for each batch size.",
                stacklevel=2,
            )
        fields = {name: calling.field_names(name) for name in sorted(handlers)}
        return _archive.write(_archive.Contents(portable, kernels, calling.INTERFACE, fields))

    return serialize


def load(saved: bytes, *, backend: Literal["auto", "xla", "native"] = "auto") -> jax.export.Exported:
    """The program that `export` saved, with this or any earlier release. Run it as `jax.jit(program.call)`.

    A saved program is code, so load only those that you trust.

    Args:
        saved: The bytes from `export`.
        backend: What happens if the kernels here are missing, or are not those that the program calls.
            `"auto"` warns and gives the StableHLO, which is slower, and `"native"` raises. `"xla"` always
            gives the StableHLO, which can be serialised for a process without jgather.

    Raises:
        ValueError: The bytes are not from `export`, or would unpack to over 16 times their size. Or
            `backend` is `"native"` and the kernels do not fit.
    """
    backend = arguments.one_of("serving.load", "backend", backend, ("auto", "xla", "native"))
    contents = _archive.read(saved)
    if backend != "xla" and contents.handlers:
        misfit = calling.misfit(contents.interface, contents.handlers)
        if misfit is None:
            return _deserialized(contents.kernels)
        complaint = f"serving.load: the program's kernels cannot run here: {misfit}."
        if backend == "native":
            raise ValueError(f'{complaint} Pass backend="xla" to run its StableHLO, which is slower.')
        warnings.warn(f"{complaint} Its StableHLO runs instead, more slowly.", RuntimeWarning, stacklevel=2)
    return _deserialized(contents.portable)


def _handlers_in(program: jax.export.Exported, vjp_order: int) -> set[str]:
    # MLIR's bytecode ends each string with a zero. As text, the module would spell out its constants.
    found = {name for name in calling.HANDLERS if f"{name}\0".encode() in program.mlir_module_serialized}
    return found | _handlers_in(program.vjp(), vjp_order - 1) if vjp_order else found


def _deserialized(program: bytes) -> jax.export.Exported:
    try:
        return jax.export.deserialize(bytearray(program))
    except (struct.error, AttributeError, IndexError, TypeError) as error:  # From reading a flatbuffer.
        raise _archive.damaged(error) from None
