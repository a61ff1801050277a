"""Protection domains, and everything that is made from one."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Literal

from ibpy.verbs._addressing.ah import AddressHandle
from ibpy.verbs._endpoint import DEFAULT_QKEY, Endpoint
from ibpy.verbs._enums import Access, QPType
from ibpy.verbs._failures import make
from ibpy.verbs._memory import region
from ibpy.verbs._memory.bounce import BouncePool
from ibpy.verbs._memory.region import MemoryRegion
from ibpy.verbs._memory.window import MemoryWindow
from ibpy.verbs._path import Path
from ibpy.verbs._queues.qp import QueuePair
from ibpy.verbs._queues.qp_connect import choose_path
from ibpy.verbs._queues.qp_shape import Shape
from ibpy.verbs._queues.srq import SharedReceiveQueue
from ibpy.verbs._resource import Resource, expect

if TYPE_CHECKING:
    from ibpy.verbs._devices.device import Device
    from ibpy.verbs._memory.buffers import Buffer
    from ibpy.verbs._queues.cq import CompletionQueue

_numbers = itertools.count(1)


class ProtectionDomain(Resource):
    """A set of QPs, regions and address handles that may be used together, and with no others."""

    device: Device

    def __init__(self, device: Device) -> None:
        self.device = device
        self._bounce = BouncePool()
        with self._creating(device):
            make(self, device._library, "ibv_alloc_pd", device, device._native)
            self._adopt(f"PD {next(_numbers)} on {device}")

    def register(self, buffer: Buffer, access: Access | None = None) -> MemoryRegion:
        """Registers any contiguous buffer, without a copy.

        `access` defaults to LOCAL_WRITE, and to no rights for a read-only buffer. A remote
        write or atomic right brings LOCAL_WRITE with it.

        Raises:
            ProtectionError: the buffer is read-only and `access` has a write right.
            VerbsError: the device refused, often for the memlock limit.
        """
        return region.register(self, buffer, access)

    def alloc(self, size: int | str, access: Access = Access.LOCAL_WRITE) -> MemoryRegion:
        """Allocates zeroed, page-aligned memory and registers it. `size` may be like "4MiB"."""
        return region.allocate(self, size, access)

    def register_address(
        self, address: int, length: int, access: Access = Access.LOCAL_WRITE
    ) -> MemoryRegion:
        """Registers memory that Python does not own. This is the one unchecked call in ibpy.

        The caller keeps the memory valid until the region is closed. Address 0 with length
        2**64 - 1 is implicit on-demand paging.
        """
        return region.register_address(self, address, length, access)

    def register_dmabuf(
        self,
        fd: int,
        length: int,
        access: Access = Access.LOCAL_WRITE,
        *,
        offset: int = 0,
        iova: int | None = None,
    ) -> MemoryRegion:
        """Registers part of a dma-buf, such as GPU memory. The region has no `view`.

        `iova` is the address by which requests and peers name its first byte, such as the GPU's
        pointer. By default that is `offset`.
        """
        return region.register_dmabuf(self, fd, length, offset, access, iova)

    def alloc_window(self, type: Literal[1, 2] = 2) -> MemoryWindow:
        """Makes a memory window, for `QueuePair.post_bind`."""
        return MemoryWindow(self, type)

    def create_qp(
        self,
        type: QPType,
        *,
        send_cq: CompletionQueue,
        recv_cq: CompletionQueue,
        max_send_wr: int = 128,
        max_recv_wr: int = 128,
        max_send_sge: int | None = None,
        max_recv_sge: int | None = None,
        max_inline_data: int | None = None,
        srq: SharedReceiveQueue | None = None,
        pkey: int | str | None = None,
        qkey: int = DEFAULT_QKEY,
        gid_index: int | None = None,
    ) -> QueuePair:
        """Makes a queue pair that takes receives at once. A UD one can send at once too.

        Its queues hold exactly what is asked for, on every device. By default a request has up
        to 2 pieces, and up to 64 bytes go inline; `max_inline_data` says what the device allows.

        Raises:
            InvalidArgument: a size is beyond the device's limit.
            NotSupported: the device has no QPs of that type.
        """
        shape = Shape(max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data)
        return QueuePair(self, type, send_cq, recv_cq, srq, shape, pkey, qkey, gid_index)

    def create_srq(self, max_wr: int, max_sge: int = 1) -> SharedReceiveQueue:
        """Makes a receive queue that many QPs can share."""
        return SharedReceiveQueue(self, max_wr, max_sge)

    def create_ah(self, path: Path | Endpoint, *, timeout: float | None = None) -> AddressHandle:
        """Makes an address handle for a path, or for the path that `qp.connect` would choose.

        For an endpoint it may wait for the SA or for a route, as `qp.connect` does.
        """
        if isinstance(path, Endpoint):
            path = choose_path(self.device.port, path, timeout=timeout)
        expect("path", path, Path)
        return AddressHandle(self, path)

    def _free(self) -> None:
        self._bounce.clear()
        self._destroy_native(self.device._library, "ibv_dealloc_pd")
