"""How a run's coordinator talks to its nodes: a line of JSON each way for every step.

A request holds benchmark parameters and nothing else, and is checked against their limits as it
is parsed. Every wait has a deadline, and a peer that hangs up is noticed at once.

A node refuses a field that it does not know. So a field at its default is never sent, and the
coordinator asks of a node only what its revision has.
"""

import json
import math
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from typing import Self, TypeVar

from ibpy._errors import InvalidArgument
from ibpy._runtime import poller_for
from ibpy._text import in_range, quoted
from ibpy.bench import _schema
from ibpy.bench._errors import BenchError, reason
from ibpy.bench._plan import MAX_PINGS, MAX_SECONDS, MAX_STREAMS, Cell, Settings, require_rate
from ibpy.bench._results.statistics import Histogram

VERSION = 1
REVISION = 2  # added the rc workload, a rate for each stream, probes, instruments and the pause
HEARTBEAT_SECONDS = 0.25
MAX_MESSAGE = 256 * 1024
SUBNETS = 1 << 15  # the /30s of 198.18.0.0/15, which RFC 2544 sets aside for benchmarks

#: Each step, and what an error calls it.
PHASES = {
    "hello": "the handshake",
    "open": "setting up",
    "connect": "connecting",
    "flush": "waiting for a packet to cross",
    "ping": "timing round trips",
    "begin": "starting the load",
    "send": "the load",
    "end": "collecting the counts",
    "close": "tearing down",
    "pause": "looking for other work on the CPUs",
    "finish": "finishing",
}

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    cell: Cell
    settings: Settings
    subnet: int
    side: int  #: 0 sends and pings, 1 receives and echoes

    def __post_init__(self) -> None:
        in_range("subnet", self.subnet, 0, SUBNETS - 1)
        in_range("side", self.side, 0, 1)
        in_range("streams", self.settings.streams, 1, MAX_STREAMS)


@dataclass(frozen=True)
class Request:
    step: str
    seconds: float = 0  #: how long the step may take, beyond the usual timeout
    count: int = 0  #: of pings or probes; in a hello, the coordinator's revision
    needs_link: bool = False
    setup: Setup | None = None
    peer: str = ""
    rate_mbps: float | None = None  #: of this stream, in place of the setup's
    time_gil: bool = False
    time_device: bool = False
    skip_idle_return: bool = False

    def __post_init__(self) -> None:
        if self.step not in PHASES or (self.step == "open") != (self.setup is not None):
            raise InvalidArgument(f"{quoted(self.step)} is not a step of a benchmark")
        if self.seconds > MAX_SECONDS:
            raise InvalidArgument(f"seconds must be at most {MAX_SECONDS}, not {self.seconds}")
        in_range("count", self.count, 0, MAX_PINGS)
        require_rate(self.rate_mbps or 0)


@dataclass(kw_only=True)
class Counts:
    """What one node saw of one stream of load."""

    seconds: float = 0
    sent: int = 0
    resent: int = 0
    packets: int = 0
    payload_bytes: int = 0
    sink_drops: int = 0
    out_of_order: int = 0
    interrupts: int = 0
    context_switches: int = 0
    cq_polls: int = 0
    empty_polls: int = 0
    completions: int = 0
    cpu_seconds: float = 0
    gil_seconds: float | None = None
    device_seconds: float = 0  #: the part of `cpu_seconds` that is the device's, if it was timed
    probes: Histogram | None = None


def _without_defaults(value: object) -> object:
    if not is_dataclass(value):
        return value
    given = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: _without_defaults(item) for field, item in given if item != field.default}


class Channel:
    """One end of a stream socket. `name` says who is at the other."""

    def __init__(self, connection: socket.socket, name: str) -> None:
        self.name = name
        self._socket = connection
        self._unread = b""
        self.is_remote = connection.family != socket.AF_UNIX
        if self.is_remote:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._socket.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, value: object) -> None:
        self._write({"value": _without_defaults(value)})

    def send_error(self, text: str) -> None:
        self._write({"error": text[: _schema.MAX_TEXT]})

    def receive(self, kind: type[T], timeout: float | None) -> T:
        return self.parse(kind, gather([self], timeout)[0])

    def parse(self, kind: type[T], value: object) -> T:
        try:
            return _schema.parse(kind, value, kind.__name__.lower())
        except InvalidArgument as error:
            raise BenchError(f"{self.name} sent a bad message: {error}") from None

    def _write(self, message: dict[str, object]) -> None:
        try:
            self._socket.settimeout(10)
            self._socket.sendall(json.dumps(message, allow_nan=False).encode() + b"\n")
        except OSError as error:
            raise BenchError(f"{self.name} is gone ({reason(error)})") from None

    def _send_heartbeat(self) -> None:
        """A space, which the JSON after it may begin with."""
        with suppress(OSError):  # reading will tell why
            self._socket.send(b" ")

    def _read_more(self) -> None:
        try:
            data = self._socket.recv(MAX_MESSAGE)
        except OSError as error:
            raise BenchError(f"{self.name} is gone ({reason(error)})") from None
        if not data:
            raise BenchError(f"{self.name} is gone")
        self._unread = (self._unread + data).lstrip(b" ")
        if len(self._unread) > MAX_MESSAGE:
            raise BenchError(f"{self.name} sent more than {MAX_MESSAGE} bytes at once")

    def _take(self) -> object:
        line, _, self._unread = self._unread.partition(b"\n")
        try:
            message = _schema.loads(line)
        except ValueError:
            message = None
        match message:
            case {"value": value}:
                return value
            case {"error": str(text)}:
                raise BenchError(f"{self.name}: {' '.join(text[: _schema.MAX_TEXT].split())}")
        raise BenchError(f"{self.name} does not speak ibpy's benchmark protocol")


def gather(
    channels: Sequence[Channel],
    timeout: float | None,
    watching: Sequence[Channel] = (),
    silence: float = math.inf,
) -> list[object]:
    """One message from each channel. Fails at once if any, or one of `watching`, hangs up.

    A step may be long. So hosts send each other heartbeats, and `silence` seconds without is a
    failure too.
    """
    started = beat_at = time.monotonic()
    by_descriptor = {channel.fileno(): channel for channel in (*channels, *watching)}
    heard_at = {channel: started for channel in by_descriptor.values() if channel.is_remote}
    poll = poller_for(*by_descriptor)
    values: dict[Channel, object] = {}
    while True:
        for channel in channels:
            if channel not in values and b"\n" in channel._unread:
                values[channel] = channel._take()
        if not (silent := [channel for channel in channels if channel not in values]):
            return [values[channel] for channel in channels]
        now = time.monotonic()
        left = math.inf if timeout is None else started + timeout - now
        if left <= 0:
            raise BenchError(f"{silent[0].name} did not answer within {timeout:g} s")
        if now >= beat_at + HEARTBEAT_SECONDS:
            beat_at = now
            for channel in heard_at:
                channel._send_heartbeat()
        left = min(left, HEARTBEAT_SECONDS) if heard_at else left
        for descriptor, _ in poll(None if left == math.inf else left * 1000):
            channel = by_descriptor[descriptor]
            channel._read_more()
            if channel.is_remote:
                heard_at[channel] = time.monotonic()
        for channel, when in heard_at.items():
            if now - when > silence:
                raise BenchError(f"{channel.name} did not answer within {silence:g} s")
