"""The door to the C datapath: runs it on a completion engine, and owns its queues."""

from __future__ import annotations

import itertools
import mmap
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from ibpy.completion import Engine
from ibpy.ipoib import _packet
from ibpy.ipoib._packet import Hop, NetQueue, checksum, segment
from ibpy.verbs import Device, Gid, MemoryRegion, QueuePair, Status

if TYPE_CHECKING:
    from ibpy.ipoib._tun import Tun

__all__ = ["Datapath", "Hop", "NetQueue", "QueueOwner", "checksum", "segment"]

HOLD_UP_SECONDS = 0.4
STALL_SECONDS = 5.0
MOST_DESTINATIONS = 65536
MOST_INLINE = 64

_CACHE_LINE = 64


class QueueOwner(Protocol):
    """Is called on any thread."""

    def greeted(self, queue: NetQueue) -> None: ...

    def failed(self, queue: NetQueue, cause: str) -> None: ...


@dataclass(slots=True)
class _OpenQueue:
    queue: NetQueue
    qp: QueuePair
    region: MemoryRegion
    owner: QueueOwner
    completed: int = 0
    moved_at: float = float("inf")


class Datapath:
    """`on_packet` and `on_frame` are called on the engine's threads, and return False to drop."""

    def __init__(
        self,
        device: Device,
        tun: Tun,
        *,
        on_packet: Callable[[bytes, int], bool],
        on_frame: Callable[[bytes], bool],
        tap: Callable[[bytes, Hop | None], None] | None,
        **engine_options: Any,
    ) -> None:
        self.drops: defaultdict[str, int] = defaultdict(int)
        self._on_packet, self._on_frame = on_packet, on_frame
        self._queues: dict[int, _OpenQueue] = {}
        self._numbers = itertools.count(1)
        coalescing = (
            tun.offloads_tcp * _packet.COALESCE_TCP + tun.offloads_udp * _packet.COALESCE_UDP
        )
        self._native = _packet.Datapath(tun.fileno(), self, coalescing, tap)
        self.engine = Engine(device, self._native.complete, **engine_options)
        try:
            self.pd = device.alloc_pd()
        except BaseException:
            self.engine.close()
            raise
        self._source = self.engine.add_source(self._native.transmit, tun.fileno())

    def close(self) -> None:
        self.engine.close()
        self._native.hops.clear()
        self.pd.close()

    def counters(self) -> tuple[dict[str, int], dict[str, int]]:
        """What was carried, and what was dropped by reason."""
        carried, drops = {}, dict(self.drops)
        for name, count in self._native.counters().items():
            reason = name.removeprefix("drop_")
            if reason == name:
                carried[name] = count
            elif count:
                drops[reason] = drops.get(reason, 0) + count
        return carried, dict(sorted(drops.items()))

    # Forwarding

    def route(self, addresses: bytes, hop: Hop) -> None:
        """From now on packets with this `Outgoing.addresses` take `hop` without any Python."""
        if len(self._native.hops) >= MOST_DESTINATIONS:
            self.forget_routes()
        self._native.hops[addresses] = hop

    def forget_routes(self) -> None:
        self._native.hops.clear()

    def send(self, hop: Hop, read: bytes) -> None:
        self._native.send(hop, read)
        self.engine.reap()

    def send_frame(self, hop: Hop, frame: bytes) -> None:
        self._native.send_frame(hop, frame)
        self.engine.reap()

    # Queues

    def open_queue(
        self, qp: QueuePair, longest_receive: int, owner: QueueOwner, *, gid: Gid | None = None
    ) -> NetQueue:
        """Gives a queue pair buffers, and posts its receives. Any thread may call this."""
        slot_size = -(-longest_receive // _CACHE_LINE) * _CACHE_LINE
        sends, receives = qp.max_send_wr, qp.max_recv_wr
        memory = mmap.mmap(-1, (sends + receives) * slot_size, mmap.MAP_PRIVATE)
        region = self.pd.register(memory)
        try:
            number = next(self._numbers)
            queue = NetQueue(number, qp, region, memory, slot_size, sends, receives, qp.qp_num, gid)
        except BaseException:
            qp.close()
            region.close()
            raise
        self._queues[number] = _OpenQueue(queue, qp, region, owner)
        self._native.queues[number] = queue
        return queue

    def close_queue(self, queue: NetQueue) -> None:
        """Closes its queue pair too."""
        queue.closed = True
        if opened := self._queues.pop(queue.number, None):
            del self._native.queues[queue.number]
            self.forget_routes()  # or a hop would keep the queue's memory
            opened.qp.close()
            opened.region.close()
            self._source.wake()

    def watch_queues(self, now: float) -> None:
        """Keeps one slow peer from holding up the others, and gives up on a stalled queue."""
        for opened in list(self._queues.values()):
            queue, qp = opened.queue, opened.qp
            if queue.closed or qp.closed:
                continue
            outstanding = qp.max_send_wr - qp.send_room
            holds_up = self._native.blocked_on is queue
            if queue.sent - outstanding != opened.completed or not (outstanding or holds_up):
                opened.completed, opened.moved_at = queue.sent - outstanding, now
            elif outstanding and now - opened.moved_at >= STALL_SECONDS:
                self.queue_failed(queue, TimeoutError(f"no send finished in {STALL_SECONDS:g} s"))
            elif holds_up and queue.connected and now - opened.moved_at >= HOLD_UP_SECONDS:
                queue.drop_when_full = True
                self._source.wake()

    # What the C datapath calls: see Upcalls in _packet.pyi

    def tx_miss(self, read: bytes, longest: int) -> None:
        if not self._on_packet(read, longest):
            self.drops["driver_busy"] += 1

    def rx_control(self, frame: bytes) -> None:
        if not self._on_frame(frame):
            self.drops["driver_busy"] += 1

    def reap_sends(self) -> None:
        self.engine.reap()

    def initial_credits_received(self, queue: NetQueue) -> None:
        if opened := self._queues.get(queue.number):
            opened.owner.greeted(queue)

    def queue_failed(self, queue: NetQueue, cause: int | Exception) -> None:
        queue.closed = True
        if opened := self._queues.get(queue.number):
            text = f"a request ended with {Status(cause).name}" if isinstance(cause, int) else cause
            opened.owner.failed(queue, str(text))
