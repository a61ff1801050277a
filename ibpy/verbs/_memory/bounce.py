"""A PD's default key: registered memory into which unregistered buffers are copied at the post.

Caching registrations by address would save the copy, but goes wrong when memory is freed and
mapped again, so it is never done.
"""

from __future__ import annotations

import mmap
from collections import defaultdict
from typing import TYPE_CHECKING

from ibpy.verbs import _ring
from ibpy.verbs._enums import Access
from ibpy.verbs._memory.buffers import require_plain_data, view_of
from ibpy.verbs._memory.region import MemoryRegion, allocate
from ibpy.verbs._shim import ffi, lib

if TYPE_CHECKING:
    from ibpy.verbs._memory.buffers import Buffer
    from ibpy.verbs._memory.pd import ProtectionDomain

MAX_IDLE_BYTES = 2 << 20
_LONG_COPY = 1 << 16


class BouncePool:
    """Regions in power-of-two sizes, kept for reuse up to MAX_IDLE_BYTES."""

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[MemoryRegion]] = defaultdict(list)
        self._idle_bytes = 0

    def copy(self, pd: ProtectionDomain, buffer: Buffer) -> _ring.Region:
        """A region that holds a copy of `buffer`, and comes back here when it is dropped."""
        with view_of(buffer) as source:
            require_plain_data(source)
            length = source.nbytes
            region = self._take(pd, length)
            bounce = _BounceBuffer(self, region, length)
            if not source.c_contiguous:
                region.view[:length] = source.tobytes()
            elif length >= _LONG_COPY:
                with ffi.from_buffer(source) as start:
                    lib.memcpy(ffi.cast("void *", region.address), start, length)  # frees the GIL
            elif length:
                region.view[:length] = source.cast("B")
        return bounce

    def put(self, region: MemoryRegion) -> None:
        size = len(region)
        if region.closed or self._idle_bytes + size > MAX_IDLE_BYTES:
            region.close()
        else:
            self._idle_bytes += size
            self._idle[size].append(region)

    def clear(self) -> None:
        self._idle.clear()
        self._idle_bytes = 0

    def _take(self, pd: ProtectionDomain, length: int) -> MemoryRegion:
        if length > MAX_IDLE_BYTES:
            return allocate(pd, length, Access(0))
        size = max(mmap.PAGESIZE, 1 << (length - 1).bit_length())
        try:
            region = self._idle[size].pop()
        except IndexError:
            return allocate(pd, size, Access(0))
        self._idle_bytes -= size
        return region


class _BounceBuffer(_ring.Region):
    def __init__(self, pool: BouncePool, region: MemoryRegion, length: int) -> None:
        self._pool, self._region, self._region_hold = pool, region, region._hold()
        self._describe(region.address, length, region.lkey, False, True)
        self._open(0, region.pd)

    def close(self) -> None:
        self._shut()

    def _destroy(self) -> None:
        self._region_hold.release()
        if pool := vars(self).pop("_pool", None):  # once, even if Ctrl-C brings us here again
            pool.put(self._region)
