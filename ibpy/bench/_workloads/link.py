"""Load through the IPoIB link, between sockets in a network namespace of the node's own."""

import ipaddress
import json
import math
import socket
import struct
import subprocess
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress

from ibpy.bench import _load
from ibpy.bench._errors import BenchError
from ibpy.bench._nodes.protocol import Counts, Setup
from ibpy.bench._plan import IPERF3
from ibpy.bench._workloads.base import (
    PING_SIZE,
    PING_TIMEOUT,
    Probes,
    RxStats,
    Workload,
    engine_options,
)
from ibpy.ipoib import Interface, Namespace
from ibpy.verbs import Device

NETWORK = ipaddress.IPv4Address("198.18.0.0")
PING_PORT, FIRST_PORT = 5200, 5201
IP_AND_UDP_HEADERS = 28
SINK_BUFFER = 16 << 20
CARRIER_TIMEOUT = 20

SO_RCVBUFFORCE, SO_MEMINFO = 33, 55
_MEMINFO = struct.Struct("32xI")  # the drops
_TCP_INFO = struct.Struct("100xI48xI68xI")  # total_retrans, data_segs_in, rcv_ooopack


def _shut_down(connection: socket.socket) -> None:
    """Ends the C loop that reads it, once that has taken what is queued."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RD)


class LinkWorkload(Workload):
    """The link, and the round trips that every workload times on it."""

    no_reply_hint = "; the link needs multicast between the nodes, which --workload verbs does not"

    def __init__(
        self, setup: Setup, resources: ExitStack, device: Device, namespace: Namespace
    ) -> None:
        super().__init__(setup, resources)
        self._namespace = namespace
        base = NETWORK + 4 * setup.subnet
        self._here, self._there = str(base + 1 + setup.side), str(base + 2 - setup.side)
        self._link = Interface(
            "bench0",
            device=device,
            netns=namespace,
            addresses=[f"{self._here}/30"],
            queue_depth=self.settings.queue_depth,
            **engine_options(setup),
        )
        resources.callback(self._link.close)
        self.engine = self._link.engine
        self._threads = resources.enter_context(ThreadPoolExecutor(2 * self.settings.streams + 1))
        self._ping_ids = iter(range(1 << 31, 1 << 32))

    def connect(self, peer: str) -> None:
        self._link.wait_for_carrier(CARRIER_TIMEOUT)
        if self.settings.size > (largest := self._link.mtu - IP_AND_UDP_HEADERS):
            raise BenchError(f"this link carries datagrams of up to {largest} bytes; lower --size")
        self._pinger = self._datagram_socket(PING_PORT)
        if not self.is_client:
            self._threads.submit(_load.echo, self._pinger.fileno())
            self.resources.callback(self._stop_echo)

    def round_trips(self, count: int, seconds: float, timeout: float) -> Sequence[int]:
        samples = array("Q", bytes(8 * count))
        self._ping(PING_SIZE, seconds, timeout, samples)
        return [sample for sample in samples if sample]

    def _ping(self, size: int, seconds: float, timeout: float, samples: "array[int]") -> Counts:
        stats, counts = RxStats(next(self._ping_ids)), Counts()
        counts.sent = _load.ping(
            self._pinger.fileno(), stats.words, size, seconds, math.ceil(timeout * 1000), samples
        )
        stats.add_to(counts)
        return counts

    def _probe(self, probes: Probes | None) -> None:
        if probes:
            descriptor, stream = self._pinger.fileno(), next(self._ping_ids)
            _load.probe(descriptor, stream, PING_SIZE, probes.due, probes.end, probes.echoed)

    def _stop_echo(self) -> None:
        _shut_down(self._pinger)
        self._threads.shutdown()

    def _socket(self, kind: int) -> socket.socket:
        return self.resources.enter_context(self._namespace.call(socket.socket, type=kind))

    def _datagram_socket(self, port: int) -> socket.socket:
        connection = self._socket(socket.SOCK_DGRAM)
        connection.bind((self._here, port))
        connection.connect((self._there, port))
        return connection

    def _on_every_stream(self, function: Callable[[int], int]) -> list[Future[int]]:
        return [self._threads.submit(function, i) for i in range(self.settings.streams)]


class PingPong(LinkWorkload):
    def start_receiving(self, stream: int) -> None:
        pass

    def send(self, seconds: float, bytes_per_second: float, probes: Probes | None) -> None:
        if self.is_client:
            echoed = self._ping(self.settings.size, seconds, PING_TIMEOUT, array("Q"))
            self.counts.sent = echoed.sent + echoed.packets
            self.counts.packets = 2 * echoed.packets
            self.counts.payload_bytes = 2 * echoed.payload_bytes
            self.counts.out_of_order = echoed.out_of_order

    def stop_receiving(self) -> None:
        pass


class Udp(LinkWorkload):
    def start_receiving(self, stream: int) -> None:
        self._stream = stream
        self._sockets = [self._sink(FIRST_PORT + i) for i in range(self.settings.streams)]
        self._stats = [RxStats(stream) for _ in self._sockets]
        self._receivers = self._on_every_stream(
            lambda i: _load.receive_datagrams(
                self._sockets[i].fileno(), self._stats[i].words, self.settings.size
            )
        )

    def send(self, seconds: float, bytes_per_second: float, probes: Probes | None) -> None:
        if self.is_client or self.setup.cell.workload == "bidirectional":
            size = self.settings.size
            rate = bytes_per_second / size / self.settings.streams
            senders = self._on_every_stream(
                lambda i: _load.send_datagrams(
                    self._sockets[i].fileno(), self._stream, size, seconds, rate
                )
            )
            self._probe(probes)
            self.counts.sent = sum(sender.result() for sender in senders)

    def stop_receiving(self) -> None:
        for sink, receiver, stats in zip(self._sockets, self._receivers, self._stats, strict=True):
            _shut_down(sink)
            receiver.result()
            stats.add_to(self.counts)
            memory = sink.getsockopt(socket.SOL_SOCKET, SO_MEMINFO, _MEMINFO.size)
            self.counts.sink_drops += _MEMINFO.unpack(memory)[0]
            sink.close()

    def _sink(self, port: int) -> socket.socket:
        sink = self._datagram_socket(port)
        try:
            sink.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, SINK_BUFFER)
        except PermissionError:
            sink.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SINK_BUFFER)
        return sink


class Tcp(LinkWorkload):
    def connect(self, peer: str) -> None:
        super().connect(peer)
        if not self.is_client:
            self._listener = self._socket(socket.SOCK_STREAM)
            self._listener.bind((self._here, FIRST_PORT))
            self._listener.listen(self.settings.streams)

    def start_receiving(self, stream: int) -> None:
        self._stats = [RxStats(stream) for _ in range(self.settings.streams)]
        self._receivers = [] if self.is_client else self._on_every_stream(self._receive)

    def send(self, seconds: float, bytes_per_second: float, probes: Probes | None) -> None:
        if self.is_client:
            sockets = [self._socket(socket.SOCK_STREAM) for _ in self._stats]
            rate = bytes_per_second / self.settings.streams
            senders = self._on_every_stream(lambda i: self._send(sockets[i], seconds, rate))
            self._probe(probes)
            self.counts.resent = sum(sender.result() for sender in senders)

    def stop_receiving(self) -> None:
        for receiver, stats in zip(self._receivers, self._stats, strict=False):
            receiver.result()
            stats.add_to(self.counts)

    def _send(self, connection: socket.socket, seconds: float, rate: float) -> int:
        connection.connect((self._there, FIRST_PORT))
        _load.send_bytes(connection.fileno(), self.settings.size, seconds, rate)
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)  # the receiver closes when it has everything
        return self._tcp_info(connection)[0]

    def _receive(self, stream: int) -> int:
        with self._listener.accept()[0] as connection:
            received = _load.receive_bytes(connection.fileno(), self._stats[stream].words)
            self._stats[stream].set_packets(*self._tcp_info(connection)[1:])
            return received

    @staticmethod
    def _tcp_info(connection: socket.socket) -> tuple[int, ...]:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        return _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))  # shorter before Linux 5.4


class Iperf3(LinkWorkload):
    """The udp or tcp workload with another's generator, to check ours against."""

    def start_receiving(self, stream: int) -> None:
        if not self.is_client:
            command = ["iperf3", "--server", "--one-off", "--forceflush", "--bind", self._here]
            self._server = self._namespace.popen(command, stdout=subprocess.PIPE)
            assert self._server.stdout
            self._server.stdout.readline()  # it first speaks when it listens

    def send(self, seconds: float, bytes_per_second: float, probes: Probes | None) -> None:
        if not self.is_client:
            return
        settings, start = self.settings, time.monotonic()
        command = ["iperf3", "--json", "--client", self._there, f"--time={math.ceil(seconds)}"]
        command += [f"--parallel={settings.streams}"]
        command += [f"--bitrate={8 * bytes_per_second / settings.streams:.0f}"]
        if self.setup.cell.workload == "udp":
            command += ["--udp", f"--length={settings.size}"]
        with self._namespace.popen(command, stdout=subprocess.PIPE) as client:
            report = json.loads(client.communicate()[0] or "{}")
        if not (received := report.get("end", {}).get("sum_received")):
            raise BenchError(f"iperf3 failed: {report.get('error', 'it must be 3.11 or later')}")
        self.counts.seconds = received["seconds"] or time.monotonic() - start
        self.counts.payload_bytes = received["bytes"]

    def stop_receiving(self) -> None:
        if not self.is_client:
            self._server.kill()
            self._server.communicate()


def link_workload(setup: Setup) -> type[LinkWorkload]:
    if setup.cell.twin == IPERF3:
        return Iperf3
    return {"tcp": Tcp, "ping-pong": PingPong}.get(setup.cell.workload, Udp)
