"""Registered memory."""

from __future__ import annotations

import errno
import mmap
import os
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ibpy._errors import InvalidArgument, ProtectionError, VerbsError
from ibpy._text import format_size, in_range
from ibpy._values import parse_size
from ibpy.verbs import _ring
from ibpy.verbs._devices.loader import hides_pages_from_children
from ibpy.verbs._enums import Access, Feature
from ibpy.verbs._failures import make
from ibpy.verbs._memory.buffers import flat_bytes, start_of
from ibpy.verbs._memory.mappings import why_not_pinned
from ibpy.verbs._remote import RemoteRegion
from ibpy.verbs._resource import Resource
from ibpy.verbs._shim import ffi

if TYPE_CHECKING:
    from ibpy.verbs._library import Library
    from ibpy.verbs._memory.buffers import Buffer
    from ibpy.verbs._memory.pd import ProtectionDomain

WRITE_RIGHTS = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
_WHOLE_ADDRESS_SPACE = 2**64 - 1


class _Source(NamedTuple):
    address: int
    """For a dma-buf, the offset into it."""
    length: int
    buffer: memoryview | None = None
    dmabuf: int | None = None
    iova: int | None = None


class _ReadSink(Resource):
    """Owns the registration of `MemoryRegion._read_sink_key`. It is never opened."""


class MemoryRegion(Resource, _ring.Region):
    """Memory that the device may use. `mr[i:j]` is a piece of it to post; slices count bytes.

    It holds its buffer until it is closed, and a close takes effect only once every request that
    names the region has completed.
    """

    pd: ProtectionDomain
    access: Access
    rkey: int

    _sink: _ReadSink | None = None
    _own_dmabuf: int | None = None

    def __init__(self, pd: ProtectionDomain, access: Access, source: _Source) -> None:
        self.pd, self.access = pd, access
        # Peers count from 0 in a zero-based region, and so does the local device.
        iova = source.address if source.iova is None else source.iova
        iova = 0 if access & Access.ZERO_BASED else iova
        self._source = source._replace(buffer=None)
        with self._creating(pd):
            try:
                native = self._register(self, access, iova)
            except VerbsError as error:
                if source.dmabuf is not None:
                    raise
                raise explained(error, source.address, source.length, access) from None
            self._buffer, self._length, self.rkey = source.buffer, source.length, native.rkey
            displaced = source.dmabuf is not None or iova != source.address
            mapped = source.buffer is not None and not displaced
            writable = Access.LOCAL_WRITE in access
            self._describe(iova, source.length, native.lkey, writable, mapped, displaced)
            self._adopt(f"region {native.lkey:#x} ({format_size(source.length)})", pd)
            if source.dmabuf is not None and pd.device._capabilities.reads_by_remote_write:
                self._own_dmabuf = os.dup(source.dmabuf)  # for the second registration

    @property
    def view(self) -> memoryview:
        """Its bytes, without a copy."""
        with self._hold():
            if self._buffer is None:
                raise InvalidArgument(f"{self} was not made from a buffer, so it has no view")
            return self._buffer[:]

    @property
    def remote(self) -> RemoteRegion:
        """What a peer needs to aim at it."""
        self._require_open()
        return self._remote

    @cached_property
    def _remote(self) -> RemoteRegion:
        return RemoteRegion(self.address, self._length, self.rkey)

    def _read_sink_key(self) -> int:
        """The key for a read on iWARP hardware, where the peer writes its answer.

        It is a second registration, so that the key that peers are given gains no right.
        """
        if self.access & Access.REMOTE_WRITE:
            return self.lkey
        with self._hold(), self.pd.device._lock:
            if not self._sink:
                self._sink = _ReadSink()
            if not self._sink._native:
                self._register(self._sink, self.access | Access.REMOTE_WRITE, self.address)
            return int(self._sink._native.lkey)

    def _register(self, owner: object, access: Access, iova: int) -> Any:
        pd, library, source = self.pd, self.pd.device._library, self._source
        length = source.length
        if source.dmabuf is not None:
            fd = source.dmabuf if self._own_dmabuf is None else self._own_dmabuf
            arguments = source.address, length, iova, fd, access
            return make(owner, library, "ibv_reg_dmabuf_mr", pd, pd._native, *arguments)
        start = ffi.cast("void *", source.address)
        return make(
            owner,
            library,
            "ibv_reg_mr_iova2",
            pd,
            pd._native,
            start,
            length,
            iova,
            access,
            pins=length,
        )

    def _free(self) -> None:
        if self._sink:
            self._sink._destroy_native(self.pd.device._library, "ibv_dereg_mr")
        self._destroy_native(self.pd.device._library, "ibv_dereg_mr")
        self._buffer = None
        if (fd := vars(self).pop("_own_dmabuf", None)) is not None:
            os.close(fd)


def explained(error: VerbsError, address: int, length: int, access: int) -> VerbsError:
    """A failure to register, with the cause of an EFAULT."""
    if error.errno != errno.EFAULT:
        return error
    why = why_not_pinned(address, length, bool(access & WRITE_RIGHTS))
    return VerbsError(error.errno, f"{error.strerror}; {why}")


def require_own_pages(library: Library, address: int, length: int) -> None:
    if (address | length) % mmap.PAGESIZE and hides_pages_from_children(library):
        raise VerbsError(
            errno.EINVAL,
            "this kernel hides registered pages from a forked child, and the buffer shares a "
            "page with other objects; use pd.alloc(size), or Linux 5.12 or later",
        )


def _rights(pd: ProtectionDomain, access: Access) -> Access:
    if unknown := in_range("access", access, 0, 2**31 - 1) & ~sum(Access):
        raise InvalidArgument(f"access has unknown bits {unknown:#x}; combine ibpy.Access flags")
    if access & Access.ON_DEMAND:
        pd.device.require(Feature.ON_DEMAND_PAGING)
    # libibverbs refuses a remote write right without the local one.
    return Access(access) | (Access.LOCAL_WRITE if access & WRITE_RIGHTS else 0)


def _checked_length(pd: ProtectionDomain, length: int | str) -> int:
    return pd.device._within_limit("size", parse_size(length), 1, pd.device.limits.max_mr_size)


def register(pd: ProtectionDomain, buffer: Buffer, access: Access | None) -> MemoryRegion:
    view = flat_bytes(buffer)
    try:
        if access is None:
            access = Access(0) if view.readonly else Access.LOCAL_WRITE
        access, address = _rights(pd, access), start_of(view)
        if view.readonly and access & WRITE_RIGHTS:
            raise ProtectionError(
                f"this {type(buffer).__name__} is read-only, so it cannot have write rights; "
                "leave them out, or register a bytearray"
            )
        require_own_pages(pd.device._library, address, len(view))
        return MemoryRegion(pd, access, _Source(address, _checked_length(pd, len(view)), view))
    except BaseException:
        view.release()  # or the traceback would keep the buffer from being resized
        raise


def allocate(pd: ProtectionDomain, size: int | str, access: Access) -> MemoryRegion:
    access, size = _rights(pd, access), _checked_length(pd, size)
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise VerbsError(
            error.errno, f"cannot allocate {format_size(size)}: {error.strerror}"
        ) from None
    view = memoryview(pages)
    return MemoryRegion(pd, access, _Source(start_of(view), size, view))


def register_address(
    pd: ProtectionDomain, address: int, length: int, access: Access
) -> MemoryRegion:
    if (address, length) == (0, _WHOLE_ADDRESS_SPACE):
        pd.device.require(Feature.IMPLICIT_ODP)
        return MemoryRegion(pd, _rights(pd, access | Access.ON_DEMAND), _Source(address, length))
    length = _checked_length(pd, length)
    address = in_range("address", address, 1, _WHOLE_ADDRESS_SPACE - length)
    return MemoryRegion(pd, _rights(pd, access), _Source(address, length))


def register_dmabuf(
    pd: ProtectionDomain, fd: int, length: int, offset: int, access: Access, iova: int | None
) -> MemoryRegion:
    pd.device.require(Feature.DMABUF)
    fd, offset = in_range("fd", fd, 0, 2**31 - 1), in_range("offset", offset, 0, 2**63 - 1)
    length = _checked_length(pd, length)
    if iova is not None:
        iova = in_range("iova", iova, 0, _WHOLE_ADDRESS_SPACE - length)
        if (iova - offset) % mmap.PAGESIZE:
            raise InvalidArgument(
                f"iova {iova:#x} and offset {offset:#x} must be at the same place in a page"
            )
        if iova and access & Access.ZERO_BASED:
            raise InvalidArgument("a ZERO_BASED region starts at 0; leave iova= out")
    source = _Source(offset, length, dmabuf=fd, iova=iova)
    return MemoryRegion(pd, _rights(pd, access), source)
