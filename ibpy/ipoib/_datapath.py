"""The C datapath, run on a completion engine: its flow table, its queues and its upcalls."""

from __future__ import annotations

import itertools
import mmap
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from ibpy._runtime import Loop
from ibpy.completion import Engine
from ibpy.ipoib import _packet
from ibpy.ipoib._packet import Hop, NetQueue
from ibpy.ipoib._wire.frames import HEADER_SIZE
from ibpy.ipoib._wire.ip import Outgoing
from ibpy.verbs import Device, Gid, LinkLayer, MemoryRegion, QueuePair, SharedReceiveQueue, Status

if TYPE_CHECKING:
    from ibpy.ipoib._host.tun import Tun

__all__ = ["Datapath", "Hop", "NetQueue"]

T = TypeVar("T")
OnFailure: TypeAlias = Callable[[NetQueue, str], None]

TX_TIMEOUT_SECONDS = 5.0
MAX_FLOWS = 65536

_MAX_TX_UPCALLS, _MAX_RX_UPCALLS = 256, 1024
_CACHE_LINE = 64
_CONNECTED_FRAME_BYTES = 768 << 10  # a dozen of the largest frames
_SPARE_READ_BYTES = 512 << 10  # two batches of reads, besides what a full send queue names


@dataclass(slots=True)
class _OpenQueue:
    queue: NetQueue
    qp: QueuePair | SharedReceiveQueue
    region: MemoryRegion
    on_failure: OnFailure
    on_credits: Callable[[NetQueue], None] | None = None
    channel: int | None = None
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
        self._offloads_checksums = (
            tun.offloads_tcp
            and device._capabilities.checksums_ipoib
            and device.port.query().link_layer is LinkLayer.INFINIBAND
        )
        self._native = _packet.Datapath(
            tun.fileno(), tuple(tun.queues), self, coalescing, tap, dhcp
        )
        with ExitStack() as stack:
            self.engine = stack.enter_context(
                Engine(device, self._native.complete, **engine_options)
            )
            self.pd = stack.enter_context(device.alloc_pd())
            self._sources = [
                self.engine.add_source(partial(self._native.transmit, channel), fd)
                for channel, fd in enumerate(tun.queues)
            ]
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
        self._native.send(hop, read)
        self.engine.reap()

    def send_frame(self, hop: Hop, frame: bytes) -> None:
        self._native.send_frame(hop, frame)
        self.engine.reap()

    @property
    def is_sending(self) -> bool:
        """Whether a frame has been posted and has not yet left."""
        return any(qp.send_room < qp.max_send_wr for _, qp in self._senders())

    # Queues

    def open_datagram_queue(
        self, qp: QueuePair, max_frame: int, gid: Gid, channel: int, on_failure: OnFailure
    ) -> NetQueue:
        """Gives a queue pair buffers. Only that of the first channel receives."""
        receives, half = (0 if channel else qp.max_recv_wr), qp.max_send_wr * max_frame // 2
        opened = self._open(
            qp,
            max_frame,
            receives,
            on_failure,
            gid=gid,
            frame_bytes=half // _CACHE_LINE * _CACHE_LINE,
            read_bytes=half // _CACHE_LINE * _CACHE_LINE + _SPARE_READ_BYTES,
        )
        opened.channel = channel
        opened.queue.offloads_checksums = self._offloads_checksums
        self._native.send_datagrams_on(channel, opened.queue)
        return opened.queue

    def open_connected_queue(
        self,
        qp: QueuePair,
        max_frame: int,
        receives: int,
        on_failure: OnFailure,
        on_credits: Callable[[NetQueue], None],
    ) -> NetQueue:
        """`receives` are posted, or with an SRQ only promised. Any thread may call this."""
        opened = self._open(
            qp,
            max_frame,
            0 if qp.srq else receives,
            on_failure,
            frame_bytes=_CONNECTED_FRAME_BYTES,
            receives_offered=receives,
        )
        opened.on_credits = on_credits
        if qp.srq:
            self._native.on_srq[qp.qp_num] = opened.queue
        return opened.queue

    def open_srq(self, srq: SharedReceiveQueue, max_frame: int, on_failure: OnFailure) -> NetQueue:
        return self._open(srq, max_frame, srq.max_wr, on_failure).queue

    def close_queue(self, queue: NetQueue) -> None:
        """Closes its queue pair or SRQ too."""
        queue.closed = True
        if not (opened := self._queues.pop(queue.number, None)):
            return
        del self._native.queues[queue.number]
        if isinstance(opened.qp, QueuePair) and self._native.on_srq.get(opened.qp.qp_num) is queue:
            del self._native.on_srq[opened.qp.qp_num]
        if opened.channel is not None:
            self._native.send_datagrams_on(opened.channel)
        self.flush_flows()  # or a hop would keep the queue's memory
        opened.qp.close()
        opened.region.close()
        for source in self._sources:
            source.wake()

    def tx_watchdog(self, now: float) -> None:
        """Fails a queue that has stalled."""
        for opened, qp in self._senders():
            queue, outstanding = opened.queue, qp.max_send_wr - qp.send_room
            if queue.sent - outstanding != opened.completed or not outstanding:
                opened.completed, opened.progress_at = queue.sent - outstanding, now
            elif now - opened.progress_at >= TX_TIMEOUT_SECONDS:
                self.queue_failed(
                    queue, TimeoutError(f"no send finished in {TX_TIMEOUT_SECONDS:g} s")
                )

    def _senders(self) -> list[tuple[_OpenQueue, QueuePair]]:
        return [
            (opened, opened.qp)
            for opened in list(self._queues.values())
            if isinstance(opened.qp, QueuePair) and not (opened.queue.closed or opened.qp.closed)
        ]

    def _open(
        self,
        qp: QueuePair | SharedReceiveQueue,
        max_frame: int,
        receives: int,
        on_failure: OnFailure,
        **sending: Any,
    ) -> _OpenQueue:
        slot_size = -(-max_frame // _CACHE_LINE) * _CACHE_LINE
        size = receives * slot_size + sending.get("frame_bytes", 0) + sending.get("read_bytes", 0)
        if isinstance(qp, QueuePair):
            sending |= {"send_slots": qp.max_send_wr, "qp_num": qp.qp_num}
            size += qp.max_send_wr * HEADER_SIZE
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        region = self.pd.register(memory)
        try:
            number = next(self._numbers)
            queue = NetQueue(number, qp, region, memory, slot_size, receives, **sending)
        except BaseException:
            qp.close()
            region.close()
            raise
        opened = self._queues[number] = _OpenQueue(queue, qp, region, on_failure)
        self._native.queues[number] = queue
        return opened

    # Upcalls: see _packet.pyi

    def tx_miss(self, read: bytes, segment_length: int) -> None:
        packet = Outgoing(read, segment_length)
        self._defer(packet, self._tx_upcalls, _MAX_TX_UPCALLS, self._on_packet)

    def rx_control(self, frame: bytes) -> None:
        self._defer(frame, self._rx_upcalls, _MAX_RX_UPCALLS, self._on_frame)

    def wake(self, channel: int) -> None:
        self._sources[channel].wake()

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
