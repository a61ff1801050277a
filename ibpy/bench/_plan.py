"""What to measure: the cells of the matrix, the settings they share, and their order."""

import itertools
import random
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from ibpy import lab
from ibpy._errors import InvalidArgument
from ibpy._text import in_range, parse_int, quoted
from ibpy.completion import (
    DEFAULT_LAYOUT,
    DEFAULT_SENDER,
    DEFAULT_STRATEGY,
    LAYOUTS,
    SENDERS,
    STRATEGIES,
)
from ibpy.completion._internal import MAX_BUDGET

WORKLOADS = {
    "udp": "a UDP stream through the IPoIB link",
    "tcp": "a TCP stream through the IPoIB link",
    "bidirectional": "a UDP stream each way through the IPoIB link",
    "ping-pong": "UDP round trips through the IPoIB link, one at a time",
    "verbs": "a stream of UD messages, without TUN or IP",
}
FLOODS = "udp", "bidirectional"  # nothing slows their generator down when the link is full

# A twin is a cell measured a second time: unchanged, to show the noise, or loaded by iperf3.
CONTROL, IPERF3 = "control", "iperf3"
IPERF3_WORKLOADS = ("udp", "tcp")

MAX_SECONDS = 600
MAX_REPEATS = 1000
MAX_PINGS = 1_000_000
MAX_STRATEGIES = 32
MAX_STREAMS = 64
MAX_DEPTH = 16384
MAX_RATE_MBPS = 10_000_000
MIN_SIZE, MAX_SIZE = 16, 4096
MAX_CPU = 8191

# Under emulation a round trip takes milliseconds, and bringing a link up far longer.
_EMULATED = {"repeats": 3, "seconds": 0.2, "warmup": 0.02, "pings": 20}

_IMPORT_PATH = re.compile(r"\w[\w.]*:\w+")


def parse_cpus(text: str) -> frozenset[int]:
    """Reads a list as taskset does: 0-3,8."""
    cpus: set[int] = set()
    for part in text.split(","):
        first, dash, last = part.partition("-")
        low = parse_int("a CPU", first, 0, MAX_CPU)
        high = parse_int("a range's last CPU", last, low, MAX_CPU) if dash else low
        cpus.update(range(low, high + 1))
    return frozenset(cpus)


def _require_one_of(what: str, value: str, known: Collection[str], also: str = "") -> None:
    if value not in known:
        raise InvalidArgument(
            f"{what} must be one of {', '.join(known)}{also}, not {quoted(value)}"
        )


def _require_between(what: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InvalidArgument(f"{what} must be from {low} to {high}, not {quoted(value)}")


@dataclass(frozen=True)
class Cell:
    workload: str
    layout: str
    strategy: str  #: a built-in one's name, or "module:Class"
    sender: str
    twin: str | None = None

    def __post_init__(self) -> None:
        _require_one_of("workload", self.workload, WORKLOADS)
        _require_one_of("layout", self.layout, LAYOUTS)
        _require_one_of("sender", self.sender, SENDERS)
        if not _IMPORT_PATH.fullmatch(self.strategy):
            _require_one_of("strategy", self.strategy, STRATEGIES, " or module:Class")
        if self.twin is not None:
            _require_one_of("twin", self.twin, (CONTROL, IPERF3))
        if self.twin == IPERF3:
            _require_one_of("iperf3's workload", self.workload, IPERF3_WORKLOADS)

    @property
    def combination(self) -> str:
        return f"{self.layout}/{self.strategy}/{self.sender}"

    def __str__(self) -> str:
        return f"{self.workload} {self.combination}" + (f" ({self.twin})" if self.twin else "")


def _likeness_to_default(cell: Cell) -> tuple[bool, ...]:
    return (
        cell.strategy == DEFAULT_STRATEGY,
        cell.sender == DEFAULT_SENDER,
        cell.layout == DEFAULT_LAYOUT,
    )


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What every cell shares. A server checks a client's by making one of these."""

    seconds: float = 0.4  #: of load in each repeat
    warmup: float = 0.05  #: seconds of load before that, not measured
    pings: int = 200  #: round trips timed in each repeat
    size: int = 1472  #: bytes of payload in a datagram
    rate_mbps: float = 0  #: offered each way; 0 is as much as the generator can
    streams: int = 0  #: sockets, each with a thread at either end; 0 is as many as it takes
    budget: int = 64
    queue_depth: int = 512

    def __post_init__(self) -> None:
        _require_between("seconds", self.seconds, 0.001, MAX_SECONDS)
        _require_between("warmup", self.warmup, 0, MAX_SECONDS)
        if self.rate_mbps:
            _require_between("rate, in Mbit/s,", self.rate_mbps, 0.001, MAX_RATE_MBPS)
        in_range("pings", self.pings, 0, MAX_PINGS)
        in_range("size", self.size, MIN_SIZE, MAX_SIZE)
        in_range("streams", self.streams, 0, MAX_STREAMS)
        in_range("budget", self.budget, 1, MAX_BUDGET)
        in_range("queue depth", self.queue_depth, 64, MAX_DEPTH)


@dataclass(frozen=True, kw_only=True)
class Plan:
    workloads: tuple[str, ...] = ("udp",)
    layouts: tuple[str, ...] = tuple(LAYOUTS)
    strategies: tuple[str, ...] = tuple(STRATEGIES)
    senders: tuple[str, ...] = tuple(SENDERS)
    only: tuple[str, ...] = ()  #: if given, just these of them, as "layout/strategy/sender"
    repeats: int = 5
    cross_check: bool = False
    settings: Settings = Settings()

    def __post_init__(self) -> None:
        in_range("repeats", self.repeats, 1, MAX_REPEATS)
        for axis in ("workloads", "layouts", "strategies", "senders"):
            object.__setattr__(self, axis, tuple(dict.fromkeys(getattr(self, axis))))
        in_range("the number of strategies", len(self.strategies), 0, MAX_STRATEGIES)
        if not self.cells():
            raise InvalidArgument("a plan needs a workload, a layout, a strategy and a sender")
        if self.cross_check and not set(self.workloads) & set(IPERF3_WORKLOADS):
            raise InvalidArgument("the cross-check with iperf3 needs the udp or the tcp workload")

    def cells(self) -> list[Cell]:
        axes = self.workloads, self.layouts, self.strategies, self.senders
        cells = itertools.starmap(Cell, itertools.product(*axes))
        return [cell for cell in cells if not self.only or cell.combination in self.only]

    def twins(self) -> list[Cell]:
        def typical(workload: str, twin: str) -> Cell:
            cells = [cell for cell in self.cells() if cell.workload == workload]
            return replace(max(cells, key=_likeness_to_default), twin=twin)

        checked = [w for w in self.workloads if self.cross_check and w in IPERF3_WORKLOADS]
        control = [typical(self.workloads[0], CONTROL)] if self.repeats > 1 else []
        return control + [typical(workload, IPERF3) for workload in checked]

    def schedule(self) -> Iterator[tuple[int, Cell]]:
        """Each repeat visits every cell once, in a new order, so drift favours none."""
        cells = self.cells() + self.twins()
        for repeat in range(self.repeats):
            for cell in random.Random(repeat).sample(cells, len(cells)):
                yield repeat, cell


def plan_for_this_machine(**choices: Any) -> Plan:
    """Takes the fields of a Plan and of its Settings. The rest get defaults that suit the CPU."""
    inside = lab.current()
    choices = (_EMULATED if inside and inside.emulated else {}) | choices
    settings = {f.name: choices.pop(f.name) for f in fields(Settings) if f.name in choices}
    return Plan(settings=Settings(**settings), **choices)
