"""The C datapath, run on a completion engine: its flow table, its queues and its upcalls."""

from __future__ import annotations

import itertools
import mmap
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ibpy._runtime import Loop
from ibpy.completion import Engine
from ibpy.ipoib import _packet
from ibpy.ipoib._packet import Hop, NetQueue
from ibpy.ipoib._wire.ip import Outgoing
from ibpy.verbs import Device, Gid, MemoryRegion, QueuePair, Status

if TYPE_CHECKING:
    from ibpy.ipoib._host.tun import Tun

__all__ = ["Datapath", "Hop", "NetQueue"]

T = TypeVar("T")

TX_TIMEOUT_SECONDS = 5.0
MAX_FLOWS = 65536

_MAX_TX_UPCALLS, _MAX_RX_UPCALLS = 256, 1024
_CACHE_LINE = 64


@dataclass(slots=True)
class _OpenQueue:
    queue: NetQueue
    qp: QueuePair
    region: MemoryRegion
    on_failure: Callable[[NetQueue, str], None]
    on_credits: Callable[[NetQueue], None] | None
    completed: int = 0
    progress_at: float = float("inf")


class Datapath:
    """Upcalls come on the engine's threads. Every callback but `tap` is called on `loop`."""

    def __init__(
        self,
        device: Device,
        tun: Tun,
        loop: Loop,
        *,
        on_packet: Callable[[Outgoing], None],
        on_frame: Callable[[bytes], None],
        tap: Callable[[bytes, Hop | None], None] | None,
        dhcp: bool,
        **engine_options: Any,
    ) -> None:
        self.drops: defaultdict[str, int] = defaultdict(int)
        self.flow_generation = 0
        self._loop, self._on_packet, self._on_frame = loop, on_packet, on_frame
        self._tx_upcalls: deque[Outgoing] = deque()
        self._rx_upcalls: deque[bytes] = deque()
        self._queues: dict[int, _OpenQueue] = {}
        self._numbers = itertools.count(1)
        coalescing = (
            tun.offloads_tcp * _packet.COALESCE_TCP + tun.offloads_udp * _packet.COALESCE_UDP
        )
        self._native = _packet.Datapath(tun.fileno(), self, coalescing, tap, dhcp)
        with ExitStack() as stack:
            self.engine = stack.enter_context(
                Engine(device, self._native.complete, **engine_options)
            )
            self.pd = stack.enter_context(device.alloc_pd())
            self._source = self.engine.add_source(self._native.transmit, tun.fileno())
            stack.pop_all()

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

    def add_flow(self, addresses: bytes, hop: Hop, generation: int) -> None:
        """From now on packets with this `Outgoing.addresses` take `hop` without any Python.

        It does nothing if the flows were flushed since `flow_generation` was `generation`.
        """
        if generation != self.flow_generation:
            return
        if len(self._native.hops) >= MAX_FLOWS:
            self.flush_flows()
        self._native.hops[addresses] = hop

    def flush_flows(self) -> None:
        self.flow_generation += 1
        self._native.hops.clear()

    def send(self, hop: Hop, read: bytes) -> None:
        if not self._native.send(hop, read):
            self._source.wake()
        self.engine.reap()

    def send_frame(self, hop: Hop, frame: bytes) -> None:
        self._native.send_frame(hop, frame)
        self.engine.reap()

    @property
    def is_sending(self) -> bool:
        """Whether a frame has been posted and has not yet left."""
        pairs = (each.qp for each in list(self._queues.values()) if not each.queue.closed)
        return any(qp.send_room < qp.max_send_wr for qp in pairs)

    # Queues

    def open_queue(
        self,
        qp: QueuePair,
        max_receive: int,
        *,
        gid: Gid | None = None,
        on_failure: Callable[[NetQueue, str], None],
        on_credits: Callable[[NetQueue], None] | None = None,
    ) -> NetQueue:
        """Gives a queue pair buffers, and posts its receives. Any thread may call this."""
        slot_size = -(-max_receive // _CACHE_LINE) * _CACHE_LINE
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
        self._queues[number] = _OpenQueue(queue, qp, region, on_failure, on_credits)
        self._native.queues[number] = queue
        return queue

    def close_queue(self, queue: NetQueue) -> None:
        """Closes its queue pair too."""
        queue.closed = True
        if opened := self._queues.pop(queue.number, None):
            del self._native.queues[queue.number]
            self.flush_flows()  # or a hop would keep the queue's memory
            opened.qp.close()
            opened.region.close()
            self._source.wake()

    def tx_watchdog(self, now: float) -> None:
        """Fails a queue that has stalled."""
        for opened in list(self._queues.values()):
            queue, qp = opened.queue, opened.qp
            if queue.closed or qp.closed:
                continue
            outstanding = qp.max_send_wr - qp.send_room
            if queue.sent - outstanding != opened.completed or not outstanding:
                opened.completed, opened.progress_at = queue.sent - outstanding, now
            elif now - opened.progress_at >= TX_TIMEOUT_SECONDS:
                self.queue_failed(
                    queue, TimeoutError(f"no send finished in {TX_TIMEOUT_SECONDS:g} s")
                )

    # Upcalls: see _packet.pyi

    def tx_miss(self, read: bytes, segment_length: int) -> None:
        packet = Outgoing(read, segment_length)
        self._defer(packet, self._tx_upcalls, _MAX_TX_UPCALLS, self._on_packet)

    def rx_control(self, frame: bytes) -> None:
        self._defer(frame, self._rx_upcalls, _MAX_RX_UPCALLS, self._on_frame)

    def reap_sends(self) -> None:
        self.engine.reap()

    def initial_credits_received(self, queue: NetQueue) -> None:
        if (opened := self._queues.get(queue.number)) and opened.on_credits:
            self._loop.call_soon(opened.on_credits, queue)

    def queue_failed(self, queue: NetQueue, cause: int | Exception) -> None:
        queue.closed = True
        text = f"a request ended with {Status(cause).name}" if isinstance(cause, int) else cause
        self._loop.call_soon(self._report_failure, queue, str(text))

    def _report_failure(self, queue: NetQueue, cause: str) -> None:
        if opened := self._queues.get(queue.number):
            opened.on_failure(queue, cause)

    def _defer(self, item: T, backlog: deque[T], limit: int, handler: Callable[[T], None]) -> None:
        if len(backlog) < limit:
            backlog.append(item)
            self._loop.call_soon(lambda: handler(backlog.popleft()))
        else:
            self.drops["driver_busy"] += 1
