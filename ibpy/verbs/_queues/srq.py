"""Shared receive queues."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ibpy._text import in_range
from ibpy.verbs import _ring
from ibpy.verbs._enums import Feature
from ibpy.verbs._failures import call, make
from ibpy.verbs._queues.batches import receive_batch
from ibpy.verbs._queues.qp_shape import REQUEST_SIZE, describe_receives
from ibpy.verbs._resource import Resource
from ibpy.verbs._shim import ffi

if TYPE_CHECKING:
    from ibpy.verbs._memory.buffers import Local
    from ibpy.verbs._memory.pd import ProtectionDomain

_IBV_SRQ_LIMIT = 2
_numbers = itertools.count(1)


@_ring.own_hot_methods
class SharedReceiveQueue(Resource, _ring.Receiver):
    """Receives for many QPs. Any may complete on any of their CQs, so each counts against all."""

    pd: ProtectionDomain
    max_wr: int

    def __init__(self, pd: ProtectionDomain, max_wr: int, max_sge: int) -> None:
        device = pd.device
        device.require(Feature.SRQ)
        self.pd = pd
        self.max_wr = device._within_limit("max_wr", max_wr, 1, device.limits.max_srq_wr)
        max_sge = device._within_limit("max_sge", max_sge, 1, device.limits.max_srq_sge)
        wanted = ffi.new("struct ibv_srq_init_attr *")
        wanted.attr.max_wr, wanted.attr.max_sge = self.max_wr, max_sge
        with self._creating(device, pd):
            pins = self.max_wr * REQUEST_SIZE
            make(self, device._library, "ibv_create_srq", pd, pd._native, wanted, pins=pins)
            self._adopt(f"SRQ {next(_numbers)} on {device}", pd)
            self._make_shared_queue(self.max_wr, max_sge)
            describe_receives(self, device, datagrams=True, messages=True)

    @property
    def limit(self) -> int:
        """The limit that `arm` set, or 0 once its event has been raised."""
        attributes = ffi.new("struct ibv_srq_attr *")
        with self._hold():
            call(self.pd.device._library, "ibv_query_srq", self, self._native, attributes)
        limit: int = attributes.srq_limit
        return limit

    def arm(self, limit: int) -> None:
        """Asks for one SRQ_LIMIT_REACHED event when fewer than `limit` receives are left."""
        attributes = ffi.new("struct ibv_srq_attr *")
        attributes.srq_limit = in_range("limit", limit, 0, self.max_wr)
        with self._hold():
            library = self.pd.device._library
            call(library, "ibv_modify_srq", self, self._native, attributes, _IBV_SRQ_LIMIT)

    def recv_batch(
        self, pieces: Iterable[Local], *, wr_ids: Iterable[int] | None = None
    ) -> _ring.Batch:
        """Builds one receive for each piece. `wr_ids` default to 0, 1, 2 and so on."""
        return receive_batch(self, self.max_wr, pieces, wr_ids)

    def _free(self) -> None:
        self._destroy_native(self.pd.device._library, "ibv_destroy_srq")
        self._free_shared_queue()
