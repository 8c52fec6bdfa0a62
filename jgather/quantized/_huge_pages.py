"""Huge pages for a long-lived table. With small ones, half of a random lookup's time is finding its page."""

import ctypes
import sys

import jax

_HUGE_PAGE = 2**21
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25


def move_to(table: jax.Array) -> None:
    """Asks Linux to move a CPU array. It may decline, and nothing but speed depends on it."""
    if sys.platform != "linux" or isinstance(table, jax.core.Tracer) or table.nbytes < 2 * _HUGE_PAGE:
        return
    for shard in table.block_until_ready().addressable_shards:
        start = shard.data.unsafe_buffer_pointer() if shard.device.platform == "cpu" else 0
        first, end = -(-start // _HUGE_PAGE), (start + shard.data.nbytes) // _HUGE_PAGE
        if start and first < end:
            pages = ctypes.c_void_p(first * _HUGE_PAGE), ctypes.c_size_t((end - first) * _HUGE_PAGE)
            for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE):
                ctypes.CDLL(None).madvise(*pages, advice)
