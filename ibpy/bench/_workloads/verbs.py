"""Load without TUN or IP: UD messages, made by a source and checked by the handler."""

import itertools
import statistics
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue

from ibpy.bench import _load
from ibpy.bench._nodes.protocol import Setup
from ibpy.bench._workloads.base import PING_SIZE, RxStats, Workload, engine_options
from ibpy.completion import Engine, Transmit
from ibpy.verbs import Completions, Destination, Device, Endpoint, QPType

GRH = 40
PING, PONG = 0xFFFF_FFFE, 0xFFFF_FFFF  # streams that no load reaches
IDLE_PROBES = 5


class VerbsWorkload(Workload):
    _peer: Destination

    def __init__(self, setup: Setup, resources: ExitStack, device: Device) -> None:
        super().__init__(setup, resources)
        depth, slot = self.settings.queue_depth, GRH + max(self.settings.size, PING_SIZE)
        self._sending_done = threading.Event()
        pd = resources.enter_context(device.alloc_pd())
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
        self._qp = pd.create_qp(
            QPType.UD,
            send_cq=self.engine.send_cq,
            recv_cq=self.engine.recv_cq,
            max_send_wr=depth,
            max_recv_wr=depth,
        )
        tx, rx = pd.alloc(depth * slot), pd.alloc(depth * slot)
        self._tx_slots, self._rx_slots = (tx, tx.view, slot), (rx, rx.view, slot)
        pieces = [rx[i * slot : (i + 1) * slot] for i in range(depth)]
        self._qp.recv_batch(pieces, wr_ids=range(depth)).post()
        self.address = self._qp.endpoint.pack().hex()

        self._stats = RxStats(0)
        self._stream = self._posted = 0
        self._window: tuple[float, float] | None = None  # when sending began, and must end
        self._messages: deque[tuple[int, int]] = deque()  # pings and pongs to send
        self._pongs: SimpleQueue[int] = SimpleQueue()
        self._ping_ids = itertools.count()
        self._source = self.engine.add_source(self._transmit)

    def connect(self, peer: str) -> None:
        self._peer = self._qp.destination(Endpoint.unpack(bytes.fromhex(peer)))
        self.engine.start()

    def round_trips(self, count: int, seconds: float, timeout: float) -> Sequence[int]:
        samples: list[int] = []
        deadline = time.monotonic() + seconds
        while len(samples) < count and time.monotonic() < deadline:
            sequence, start = next(self._ping_ids), time.perf_counter_ns()
            self._queue_message(PING, sequence)
            with suppress(Empty):
                while self._pongs.get(timeout=timeout) != sequence:
                    pass
                samples.append(time.perf_counter_ns() - start)
        return samples

    def start_receiving(self, stream: int) -> None:
        self._stream, self._stats = stream, RxStats(stream)

    def send(self, seconds: float) -> None:
        if self.is_client:
            self._sending_done.clear()
            self.engine.check()
            now = time.monotonic()
            self._window = now, now + seconds
            self._source.wake()
            self._sending_done.wait()

    def stop_receiving(self) -> None:
        self._stats.add_to(self.counts)

    def _queue_message(self, stream: int, sequence: int) -> None:
        self._messages.append((stream, sequence))
        self._source.wake()

    def _handle(self, done: Completions) -> None:
        done.check()
        for stream, sequence in _load.receive(done, self._qp, self._rx_slots, self._stats.words):
            if stream == PING:
                self._queue_message(PONG, sequence)
            elif stream == PONG:
                self._pongs.put(sequence)

    def _transmit(self, chain: int) -> Transmit:
        while self._messages:
            if not self._post(*self._messages[0], PING_SIZE, 1, chain):
                return Transmit.FULL
            self._messages.popleft()
        if not self._window:
            return Transmit.IDLE
        (start, end), now = self._window, time.monotonic()
        if now >= end:
            self._window = None
            self._sending_done.set()
            return Transmit.IDLE
        size, sent, due = self.settings.size, self.counts.sent, self.settings.queue_depth
        if rate := self.bytes_per_second / size:
            due = int((now - start) * rate) + 1 - sent
            if due <= 0:
                time.sleep(max(0, min(start + sent / rate, end) - now))
                return Transmit.MORE
        posted = self._post(self._stream, sent, size, due, chain)
        self.counts.sent += posted
        return Transmit.MORE if posted else Transmit.FULL

    def _post(self, stream: int, sequence: int, size: int, count: int, chain: int) -> int:
        posted = _load.post(
            self._qp, self._peer, self._tx_slots, self._posted, stream, sequence, size, count, chain
        )
        self._posted += posted
        return posted


def idle_return_us(device: Device, setup: Setup) -> float:
    """How long after a source's last post its buffer comes back, when no other traffic follows.

    It uses a queue pair of its own, which sends to itself and posts no receive.
    """
    posted_at: SimpleQueue[int] = SimpleQueue()
    delays: SimpleQueue[int | BaseException] = SimpleQueue()
    wanted: list[Destination] = []

    def transmit(chain: int) -> Transmit:
        if wanted:
            posted_at.put(time.perf_counter_ns())
            qp.post_send(message, to=wanted.pop())
        return Transmit.IDLE

    def handle(done: Completions) -> None:
        delays.put(time.perf_counter_ns() - posted_at.get())
        done.check()

    def probe() -> int:
        time.sleep(0.001)  # lets every thread fall asleep
        wanted.append(itself)
        source.wake()
        if isinstance(delay := delays.get(), BaseException):
            raise delay
        return delay

    with (
        device.alloc_pd() as pd,
        Engine(device, handle, on_error=delays.put, **engine_options(setup)) as engine,
    ):
        qp = pd.create_qp(QPType.UD, send_cq=engine.send_cq, recv_cq=engine.recv_cq)
        message, itself = pd.alloc(PING_SIZE), qp.destination(qp.endpoint)
        source = engine.add_source(transmit)
        engine.start()
        return statistics.median(probe() for _ in range(IDLE_PROBES)) / 1e3
