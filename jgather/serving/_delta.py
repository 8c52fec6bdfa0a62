"""Delta encoding: a byte string without the long stretches that it shares with another, such as weights."""

from collections.abc import Sequence
from typing import Any

_BLOCK = 4096

# Where a stretch starts in the other string, or -1 for the next bytes of the rest; and its length.
Piece = tuple[int, int]


def subtract(whole: bytes, other: bytes) -> tuple[list[Piece], bytes]:
    """The pieces of `whole`, and the bytes of those that `other` lacks."""
    pieces: list[Piece] = []
    rest, expected = bytearray(), 0
    for at in range(0, len(whole), _BLOCK):
        block = whole[at : at + _BLOCK]
        start = expected if other.startswith(block, expected) else other.find(block)
        if start < 0:
            rest += block
        if pieces and start >= 0 and pieces[-1][0] >= 0 and sum(pieces[-1]) == start:
            pieces[-1] = (pieces[-1][0], pieces[-1][1] + len(block))
        else:
            pieces.append((start, len(block)))
        expected = max(start, 0) + len(block)
    return pieces, bytes(rest)


def fit(pieces: Sequence[Any], other: bytes, rest: bytes) -> bool:
    """Whether these are pieces that lie within `other`, and take exactly `rest`."""
    if not all(isinstance(piece, list) and list(map(type, piece)) == [int, int] for piece in pieces):
        return False
    are_within = all(
        length > 0 and (start == -1 or 0 <= start <= len(other) - length) for start, length in pieces
    )
    return are_within and sum(length for start, length in pieces if start < 0) == len(rest)


def restore(pieces: Sequence[Sequence[int]], other: bytes, rest: bytes) -> bytes:
    parts, used = [], 0
    for start, length in pieces:
        if start < 0:
            parts.append(memoryview(rest)[used : used + length])
            used += length
        else:
            parts.append(memoryview(other)[start : start + length])
    return b"".join(parts)
