"""The zip archive that holds a saved program. This is a stored format: docs/inference.md describes it."""

import io
import json
import zipfile
from typing import Any, NamedTuple

from jgather.serving import _delta

_FORMAT = 1
_MANIFEST, _PORTABLE, _KERNELS = "jgather.json", "portable", "kernels"
# Neither the members together nor the program that the pieces make may pass this many times the archive.
_MOST_GROWTH = 16


class Contents(NamedTuple):
    portable: bytes  # The program as StableHLO.
    kernels: bytes  # The program with kernels. Empty if it calls none.
    interface: int
    handlers: dict[str, list[str]]  # The names of each one's arguments.


class _LaterFormatError(ValueError):
    pass


def write(contents: Contents) -> bytes:
    pieces, rest = _delta.subtract(contents.kernels, contents.portable)
    if len(contents.kernels) > _MOST_GROWTH * (len(contents.portable) + len(rest)):
        pieces, rest = [(-1, len(contents.kernels))], contents.kernels
    manifest = {
        "format": _FORMAT,
        "interface": contents.interface,
        "handlers": contents.handlers,
        "pieces": pieces,
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        members = (_MANIFEST, json.dumps(manifest)), (_PORTABLE, contents.portable), (_KERNELS, rest)
        for name, member in members:
            archive.writestr(zipfile.ZipInfo(name), member)
    return buffer.getvalue()


def read(saved: Any) -> Contents:
    if not isinstance(saved, bytes | bytearray | memoryview):
        raise TypeError(
            f"serving.load: expected the bytes from serving.export, got {type(saved).__name__}. "
            "For a file, pass pathlib.Path(name).read_bytes()."
        )
    try:
        with zipfile.ZipFile(io.BytesIO(saved)) as archive:
            return _contents(archive, _MOST_GROWTH * memoryview(saved).nbytes)
    except (MemoryError, _LaterFormatError):
        raise
    except Exception as error:  # A damaged header can name any cipher, each with its own error.
        raise damaged(error) from None


def damaged(cause: Exception) -> ValueError:
    return ValueError(
        f"serving.load: these bytes are damaged, or are not from serving.export ({cause}). "
        "Those from jax.export are read by jax.export.deserialize."
    )


def _contents(archive: zipfile.ZipFile, most_bytes: int) -> Contents:
    _check_size("its members", sum(member.file_size for member in archive.infolist()), most_bytes)
    manifest = json.loads(_member(archive, _MANIFEST))
    if (version := _field(manifest, "format", int)) != _FORMAT:
        raise _LaterFormatError(
            f"serving.load: the program has format {version}, and this jgather reads {_FORMAT}. "
            "A later release saved it, so upgrade jgather."
        )
    interface, handlers = _field(manifest, "interface", int), _field(manifest, "handlers", dict)
    pieces, portable, rest = (
        _field(manifest, "pieces", list),
        _member(archive, _PORTABLE),
        _member(archive, _KERNELS),
    )
    if not _delta.fit(pieces, portable, rest) or bool(pieces) != bool(handlers):
        raise ValueError(f"the pieces in {_MANIFEST} do not fit its members")
    _check_size("its pieces", sum(length for _, length in pieces), most_bytes)
    return Contents(portable, _delta.restore(pieces, portable, rest), interface, handlers)


def _check_size(what: str, size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise ValueError(
            f"{what} make {size} bytes, and the limit is {_MOST_GROWTH} times the archive's size"
        )


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """A header may understate the size, and only deflate can be stopped there."""
    info = archive.getinfo(name)
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is neither stored nor deflated")
    with archive.open(info) as member:
        return member.read(info.file_size)


def _field(manifest: Any, name: str, kind: type) -> Any:
    if not isinstance(manifest, dict) or type(manifest.get(name)) is not kind:
        raise ValueError(f"{_MANIFEST} lacks the {kind.__name__} {name!r}")
    return manifest[name]
