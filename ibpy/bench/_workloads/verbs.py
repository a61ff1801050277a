"""Load without TUN or IP: messages on a queue pair, made by a source and checked by the handler."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from ibpy.bench import _load
from ibpy.bench._nodes.protocol import Setup
from ibpy.bench._workloads.base import PING_SIZE, Probes, RxStats, Workload, engine_options
from ibpy.completion import Engine, Transmit
from ibpy.verbs import Completions, Destination, Device, Endpoint, Feature, QPType, QueuePair

GRH = 40
CREDIT, PING, PONG = range(0xFFFF_FFFD, 0x1_0000_0000)  # streams that no load reaches
CONNECT_TIMEOUT = 20


@dataclass
class _Burst:
    """Load that is being sent. Times are those of `time.monotonic`."""

    start: float
    end: float
    rate: float  #: packets a second; 0 is unlimited
    probes: deque[tuple[float, int]] = field(default_factory=deque)  #: each one's time and ping


class VerbsWorkload(Workload):
    """All but the making and connecting of the queue pair."""

    _qp: QueuePair
    _peer: Destination | None = None
    _grh = 0

    def __init__(self, setup: Setup, resources: ExitStack, device: Device) -> None:
        super().__init__(setup, resources)
        depth, slot = self.settings.queue_depth, self._grh + max(self.settings.size, PING_SIZE)
        self._sending_done = threading.Event()
        self._pd = resources.enter_context(device.alloc_pd())
        self.engine = resources.enter_context(
            Engine(
                device,
                self._handle,
                send_depth=depth,
                recv_depth=depth,
                on_error=lambda _: self._sending_done.set(),
                **engine_options(setup),
            )
        )
        self._queues: dict[str, Any] = {
            "send_cq": self.engine.send_cq,
            "recv_cq": self.engine.recv_cq,
            "max_send_wr": depth,
            "max_recv_wr": depth,
        }
        tx, rx = self._pd.alloc(depth * slot), self._pd.alloc(depth * slot)
        self._tx_slots, self._rx_slots = (tx, tx.view, slot), (rx, rx.view, slot)

        self._stats = RxStats(0)
        self._stream = self._posted = 0
        self._burst: _Burst | None = None
        self._messages: deque[tuple[int, int]] = deque()  # those that are not load
        self._pongs: SimpleQueue[tuple[int, float]] = SimpleQueue()
        self._ping_ids = itertools.count()
        self._source = self.engine.add_source(self._transmit)

    def round_trips(self, count: int, seconds: float, timeout: float) -> Sequence[int]:
        samples: list[int] = []
        deadline = time.monotonic() + seconds
        while len(samples) < count and time.monotonic() < deadline:
            sequence, start = next(self._ping_ids), time.perf_counter_ns()
            self._queue_message(PING, sequence)
            with suppress(Empty):
                while self._pongs.get(timeout=timeout)[0] != sequence:
                    pass
                samples.append(time.perf_counter_ns() - start)
        return samples

    def start_receiving(self, stream: int) -> None:
        self._stream, self._stats = stream, RxStats(stream)

    def send(self, seconds: float, bytes_per_second: float, probes: Probes | None) -> None:
        if not self.is_client:
            return
        self._sending_done.clear()
        self.engine.check()
        due = probes.due if probes else ()
        pings = [next(self._ping_ids) for _ in due]
        start = time.monotonic()
        schedule = deque(zip((start + offset / 1e9 for offset in due), pings, strict=True))
        self._burst = _Burst(
            start, start + seconds, bytes_per_second / self.settings.size, schedule
        )
        self._source.wake()
        self._sending_done.wait()
        if probes:
            self._await_echoes(probes, pings, start)

    def stop_receiving(self) -> None:
        self._stats.add_to(self.counts)

    def _await_echoes(self, probes: Probes, pings: Sequence[int], start: float) -> None:
        awaited, end = {ping: index for index, ping in enumerate(pings)}, start + probes.end / 1e9
        with suppress(Empty):
            while awaited:
                ping, when = self._pongs.get(timeout=max(end - time.monotonic(), 0))
                if ping in awaited:
                    probes.echoed[awaited.pop(ping)] = int((when - start) * 1e9)

    def _post_receives(self, qp: QueuePair) -> None:
        (region, _, slot), depth = self._rx_slots, self.settings.queue_depth
        pieces = [region[i * slot : (i + 1) * slot] for i in range(depth)]
        qp.recv_batch(pieces, wr_ids=range(depth)).post()

    def _queue_message(self, stream: int, sequence: int) -> None:
        self._messages.append((stream, sequence))
        self._source.wake()

    def _handle(self, done: Completions) -> None:
        done.check()
        count, others = _load.receive(done, self._qp, self._rx_slots, self._grh, self._stats.words)
        for stream, sequence in others:
            self._on_message(stream, sequence)
        self._on_reposted(count)

    def _on_message(self, stream: int, sequence: int) -> None:
        if stream == PING:
            self._queue_message(PONG, sequence)
        elif stream == PONG:
            self._pongs.put((sequence, time.monotonic()))

    def _on_reposted(self, count: int) -> None:
        pass

    def _transmit(self, chain: int) -> Transmit:
        burst, now = self._burst, time.monotonic()
        while burst and burst.probes and burst.probes[0][0] <= now:
            self._messages.append((PING, burst.probes.popleft()[1]))
        while self._messages:
            if not self._post(*self._messages[0], PING_SIZE, 1, chain):
                return Transmit.FULL
            self._messages.popleft()
        if not burst:
            return Transmit.IDLE
        if now >= burst.end:
            self._burst = None
            self._sending_done.set()
            return Transmit.IDLE
        sent, due = self.counts.sent, self.settings.queue_depth
        if burst.rate and (due := int((now - burst.start) * burst.rate) + 1 - sent) <= 0:
            next_probe = burst.probes[0][0] if burst.probes else burst.end
            time.sleep(max(0, min(burst.start + sent / burst.rate, next_probe) - now))
            return Transmit.MORE
        posted = self._post(self._stream, sent, self.settings.size, due, chain)
        self.counts.sent += posted
        return Transmit.MORE if posted else Transmit.FULL

    def _post(self, stream: int, sequence: int, size: int, count: int, chain: int) -> int:
        posted = _load.post(
            self._qp, self._peer, self._tx_slots, self._posted, stream, sequence, size, count, chain
        )
        self._posted += posted
        return posted


class Ud(VerbsWorkload):
    _grh = GRH

    def __init__(self, setup: Setup, resources: ExitStack, device: Device) -> None:
        super().__init__(setup, resources, device)
        self._qp = self._pd.create_qp(QPType.UD, **self._queues)
        self._post_receives(self._qp)
        self.address = self._qp.endpoint.pack().hex()

    def connect(self, peer: str) -> None:
        self._peer = self._qp.destination(Endpoint.unpack(bytes.fromhex(peer)))
        self.engine.start()


class Rc(VerbsWorkload):
    """A message that finds no receive stalls InfiniBand and ends an iWARP connection.

    So the server reports how many receives it has posted again, and the client keeps within that.
    The server sends only in answer, which needs no credit and lets the client speak first.
    """

    _CREDITS_UNDER_WAY = 8  # at most; the client keeps receives free for them

    def __init__(self, setup: Setup, resources: ExitStack, device: Device) -> None:
        super().__init__(setup, resources, device)
        self._reposted = self._credited = 0
        self._by_rdma_cm = not device.supports(Feature.DIRECT_CONNECT)
        if not self._by_rdma_cm:
            self._qp = self._pd.create_qp(QPType.RC, **self._queues)
            self.address = self._qp.endpoint.pack().hex()
        elif not self.is_client:
            self._listen(device)

    def connect(self, peer: str) -> None:
        if self._by_rdma_cm:
            self._connect_by_rdma_cm(peer)
        else:
            self._qp.connect(Endpoint.unpack(bytes.fromhex(peer)))
        self._post_receives(self._qp)  # in time, since the peer sends only in a later step
        self.engine.start()
        self.resources.callback(self.engine.stop)  # before a disconnect flushes the receives

    def _listen(self, device: Device) -> None:
        from ibpy import cm
        from ibpy.ipoib._internal import host_address

        listener = cm.listen((host_address(device), 0), pd=self._pd, **self._queues)
        self._listener = self.resources.enter_context(listener)
        self.address = "{} {}".format(*listener.address)

    def _connect_by_rdma_cm(self, peer: str) -> None:
        from ibpy import cm

        if self.is_client:
            host, _, port = peer.partition(" ")
            address = host, int(port)
            connection = cm.connect(address, pd=self._pd, timeout=CONNECT_TIMEOUT, **self._queues)
        else:
            connection = self._listener.accept(CONNECT_TIMEOUT)
        self._qp = self.resources.enter_context(connection).qp

    def _on_message(self, stream: int, sequence: int) -> None:
        if stream == CREDIT:
            self._credited = max(self._credited, sequence)
        else:
            super()._on_message(stream, sequence)

    def _on_reposted(self, count: int) -> None:
        self._reposted += count
        if not self.is_client and self._reposted - self._credited >= self.settings.queue_depth // 4:
            self._credited = self._reposted
            self._queue_message(CREDIT, self._credited)

    def _post(self, stream: int, sequence: int, size: int, count: int, chain: int) -> int:
        if self.is_client:
            window = self.settings.queue_depth - self._CREDITS_UNDER_WAY
            count = min(count, self._credited + window - self._posted)
        return super()._post(stream, sequence, size, count, chain)
