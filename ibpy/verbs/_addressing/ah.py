"""Address handles: a path that the device has been told about, for UD sends."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING

from ibpy._errors import VerbsError
from ibpy._text import in_range
from ibpy.verbs import _ring
from ibpy.verbs._addressing.routing import fill_address
from ibpy.verbs._endpoint import DEFAULT_QKEY
from ibpy.verbs._enums import Feature
from ibpy.verbs._failures import make
from ibpy.verbs._path import Path
from ibpy.verbs._resource import Resource
from ibpy.verbs._shim import ffi

if TYPE_CHECKING:
    from ibpy.verbs._memory.pd import ProtectionDomain

UNREACHABLE = {errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENODATA}
UNREACHABLE_HINT = "the GID does not answer ARP or neighbour discovery, or has no route; ping it"


class AddressHandle(Resource):
    """A path for datagrams. Every QP at its far end can share it."""

    pd: ProtectionDomain
    path: Path

    def __init__(self, pd: ProtectionDomain, path: Path, gid_index: int | None = None) -> None:
        device = pd.device
        device.require(Feature.UD)
        self.pd, self.path = pd, path
        vector = ffi.new("struct ibv_ah_attr *")
        with self._creating(pd):
            fill_address(vector, device.port, path, gid_index)
            label = f"the address handle for {path.dgid}"
            try:
                make(self, device._library, "ibv_create_ah", label, pd._native, vector)
            except VerbsError as error:
                if error.errno in UNREACHABLE:
                    error.strerror = f"{error.strerror}; {UNREACHABLE_HINT}"
                raise
            self._adopt(label, pd)

    def to(self, qp_num: int, qkey: int = DEFAULT_QKEY) -> _ring.Destination:
        """What `post_send` takes as `to`. A multicast group's `qp_num` is 0xFFFFFF."""
        self._require_open()
        qp_num = in_range("qp_num", qp_num, 0, 0xFFFFFF)
        return _ring.new_destination(self, qp_num, in_range("qkey", qkey, 0, 2**32 - 1))

    def _free(self) -> None:
        self._destroy_native(self.pd.device._library, "ibv_destroy_ah")
