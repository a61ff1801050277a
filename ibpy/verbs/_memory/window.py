"""Memory windows: remote access to part of a region, granted and revoked by a posted request."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING, Literal

from ibpy._errors import ClosedError, InvalidArgument, NotSupported, ProtectionError, StateError
from ibpy._text import in_range
from ibpy.verbs._enums import Access, Feature
from ibpy.verbs._failures import make
from ibpy.verbs._memory.region import MemoryRegion
from ibpy.verbs._remote import RemoteRegion
from ibpy.verbs._resource import Resource, expect
from ibpy.verbs._ring import Piece
from ibpy.verbs._shim import lib

if TYPE_CHECKING:
    from ibpy.verbs._memory.pd import ProtectionDomain
    from ibpy.verbs._queues.qp import QueuePair

_REMOTE_RIGHTS = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC


class MemoryWindow(Resource):
    """A key of its own to a piece of a region.

    A device refuses to destroy a region or QP under a bound window, and a failed request can leave
    it bound to an earlier one. So it closes with any region or QP that it was ever bound through.
    """

    pd: ProtectionDomain
    type: Literal[1, 2]
    rkey: int
    """The key of its latest binding."""

    def __init__(self, pd: ProtectionDomain, type: Literal[1, 2]) -> None:
        device = pd.device
        if 2 not in device._capabilities.window_types:
            raise device._lacks(Feature.MEMORY_WINDOWS.value)
        if in_range("type", type, 1, 2) not in device._capabilities.window_types:
            raise device._lacks(f"memory windows of type {type}")
        self.pd, self.type = pd, type
        self._bound_through: QueuePair | None = None
        with self._creating(pd):
            try:
                native = make(self, lib, "ibv_alloc_mw", pd, pd._native, type)
            except NotSupported:  # bnxt_re claims windows that its provider does not have
                raise device._lacks(Feature.MEMORY_WINDOWS.value) from None
            self.rkey = native.rkey
            self._adopt(f"window {native.rkey:#x}", pd)

    def _bind(
        self,
        qp: QueuePair,
        target: Piece | MemoryRegion,
        access: Access,
        wr_id: int,
        signaled: bool,
    ) -> RemoteRegion:
        piece = target[:] if isinstance(target, MemoryRegion) else target
        expect("the target", piece, Piece)
        region = piece.region
        if not region.access & Access.MW_BIND:
            raise ProtectionError(f"{region} takes no windows; register it with Access.MW_BIND")
        if in_range("access", access, 0, 2**31 - 1) & ~int(_REMOTE_RIGHTS):
            raise InvalidArgument(f"a window takes only Access.REMOTE_* rights, not {access!r}")
        with self._hold(), qp._lock:
            # The upper 24 bits are the device's; changing the rest makes the old key useless.
            rkey = self.rkey & ~0xFF | (self.rkey + 1) & 0xFF
            with region._hold(), qp._hold():
                qp._post_window(self, piece, rkey, access, wr_id, signaled)
                if self.type == 2:
                    self._native.rkey = rkey  # for type 1, libibverbs has done this
                self.rkey, self._bound_through = self._native.rkey, qp
                self._follow(region, qp)
        return RemoteRegion(region.address + piece.offset, len(piece), self.rkey)

    def _invalidate(self, qp: QueuePair, wr_id: int, signaled: bool) -> None:
        if self.type == 1:
            raise InvalidArgument(f"{self} is of type 1; revoke it by binding it to mr[0:0]")
        with self._hold(), qp._lock:
            # rxe in Linux 6.12 answers an unbound window with a kernel oops.
            if self._bound_through is not qp:
                raise StateError(errno.EINVAL, f"{self} is not bound through {qp}; bind it first")
            qp._post_window(self, None, self.rkey, 0, wr_id, signaled)
            self._bound_through = None

    def _follow(self, *parents: Resource) -> None:
        try:
            for parent in parents:
                self._join(parent)
        except ClosedError:
            self.close()
            raise

    def _free(self) -> None:
        self._destroy_native(lib, "ibv_dealloc_mw")
        self._bound_through = None
