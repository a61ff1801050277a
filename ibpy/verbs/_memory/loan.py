"""A registration for the length of one transfer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ibpy._errors import VerbsError
from ibpy.verbs import _ring
from ibpy.verbs._enums import Access
from ibpy.verbs._failures import make
from ibpy.verbs._memory.region import explained, require_own_pages
from ibpy.verbs._remote import RemoteRegion
from ibpy.verbs._shim import ffi

if TYPE_CHECKING:
    from ibpy.verbs._memory.pd import ProtectionDomain

_LOCAL_WRITE = int(Access.LOCAL_WRITE)


class Loan(_ring.Region):
    """Far cheaper than a `MemoryRegion`, since it checks little and is not its PD's child.

    It takes over `view`, which is flat bytes, and releases that once it has been deregistered.
    """

    _native: Any = None

    def __init__(self, pd: ProtectionDomain, view: memoryview, access: int) -> None:
        self._library = library = pd.device._library
        self._view, self._pd_hold = view, pd._hold()
        self._open(0, pd)
        try:
            with ffi.from_buffer(view) as start:
                address, length = int(ffi.cast("uintptr_t", start)), len(view)
                require_own_pages(library, address, length)
                arguments = pd._native, start, length, address, access
                make(self, library, "ibv_reg_mr_iova2", pd, *arguments, pins=length)
        except VerbsError as error:
            self.close()
            raise explained(error, address, length, access) from None
        self._describe(address, length, self._native.lkey, access & _LOCAL_WRITE > 0, True)

    @property
    def remote(self) -> RemoteRegion:
        return _ring.Remote.__new__(RemoteRegion, self.address, len(self), self._native.rkey)

    def close(self) -> None:
        self._shut()

    def _read_sink_key(self) -> int:
        """Its maker has given it the remote write right, where a read needs that."""
        return self.lkey

    def _destroy(self) -> None:
        native, self._native = self._native, None
        if native:
            self._library.ibv_dereg_mr(native)  # which fails only if the device has gone
        self._view.release()
        self._pd_hold.release()
