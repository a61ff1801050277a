"""What to measure: the cells of the matrix, the settings they share, and their order."""

import itertools
import random
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from ibpy import lab
from ibpy._errors import InvalidArgument
from ibpy._text import in_range, parse_int, quoted
from ibpy._values import normalize_name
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
    "rc": "a stream of RC messages, without TUN or IP",
}
WITHOUT_LINK = "verbs", "rc"
RELIABLE = "tcp", "rc"  # these slow down instead of losing packets
FLOODS = "udp", "bidirectional"  # nothing slows their generator down when the link is full

# A twin is a cell measured a second time: unchanged, to show the noise, or loaded by iperf3.
CONTROL, IPERF3 = "control", "iperf3"
IPERF3_WORKLOADS = ("udp", "tcp")

MAX_SECONDS = 600
MAX_REPEATS = 1000
MAX_PINGS = 1_000_000
MAX_STRATEGIES = 32
MAX_STREAMS = 64
MAX_COMPARISONS = 64
MAX_LOADS = 64
MAX_TIME_BUDGET = 86400
MAX_DEPTH = 16384
MAX_RATE_MBPS = 10_000_000
MIN_SIZE, MAX_SIZE = 16, 4096
MAX_CPU = 8191

SHORT_TRIALS = {"repeats": 2, "seconds": 0.1, "warmup": 0.01, "pings": 100}
# Under emulation a round trip takes milliseconds, and bringing a link up far longer.
_EMULATED = {"repeats": 2, "seconds": 0.2, "warmup": 0.02, "pings": 20}
TIME_TO_COMPARE, TIME_FOR_MATRIX = 50, 170  # seconds for each load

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


def parse_strategy(text: str) -> str:
    return text.strip() if ":" in text else normalize_name(text)


def parse_combination(text: str) -> str:
    """Reads layout/strategy/sender in any letter case."""
    layout, strategy, sender = _parts_of(text)
    return Cell(
        "udp", normalize_name(layout), parse_strategy(strategy), normalize_name(sender)
    ).combination


def _parts_of(combination: str) -> list[str]:
    if len(parts := combination.split("/")) != 3:
        raise InvalidArgument(
            "a combination must be layout/strategy/sender, such as shared/napi/batched, "
            f"not {quoted(combination)}"
        )
    return parts


def require_rate(rate_mbps: float) -> None:
    if rate_mbps:
        _require_between("rate, in Mbit/s,", rate_mbps, 0.001, MAX_RATE_MBPS)


def _require_one_of(what: str, value: str, known: Collection[str], also: str = "") -> None:
    if value not in known:
        raise InvalidArgument(
            f"{what} must be one of {', '.join(known)}{also}, not {quoted(value)}"
        )


def _require_between(what: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InvalidArgument(f"{what} must be from {low} to {high}, not {quoted(value)}")


class Load(NamedTuple):
    """One point of a sweep. What is not swept is None, and comes from the settings."""

    workload: str
    size: int | None = None
    rate_mbps: float | None = None

    def cell(self, combination: str) -> "Cell":
        layout, strategy, sender = _parts_of(combination)
        return Cell(self.workload, layout, strategy, sender, None, self.size, self.rate_mbps)


@dataclass(frozen=True)
class Cell:
    workload: str
    layout: str
    strategy: str  #: a built-in one's name, or "module:Class"
    sender: str
    twin: str | None = None
    size: int | None = None
    rate_mbps: float | None = None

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

    @property
    def load(self) -> Load:
        return Load(self.workload, self.size, self.rate_mbps)

    def __str__(self) -> str:
        return f"{self.workload} {self.combination}" + (f" ({self.twin})" if self.twin else "")


def nearest_to_default(cells: Iterable[Cell]) -> Cell:
    return max(
        cells,
        key=lambda cell: (
            cell.strategy == DEFAULT_STRATEGY,
            cell.sender == DEFAULT_SENDER,
            cell.layout == DEFAULT_LAYOUT,
        ),
    )


def interleaved(cells: Iterable[Cell], repeat: int) -> list[Cell]:
    """A new order for each repeat, so that drift favours no cell.

    Cells that differ only in layout stay together: they differ least, and so need the most alike
    conditions.
    """
    chance = random.Random(repeat)
    groups: dict[object, list[Cell]] = {}
    for cell in cells:
        groups.setdefault((cell.load, cell.strategy, cell.sender), []).append(cell)
    shuffled = chance.sample(list(groups.values()), len(groups))
    return [cell for group in shuffled for cell in chance.sample(group, len(group))]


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
        require_rate(self.rate_mbps)
        in_range("pings", self.pings, 0, MAX_PINGS)
        in_range("size", self.size, MIN_SIZE, MAX_SIZE)
        in_range("streams", self.streams, 0, MAX_STREAMS)
        in_range("budget", self.budget, 1, MAX_BUDGET)
        in_range("queue depth", self.queue_depth, 64, MAX_DEPTH)


@dataclass(frozen=True)
class FoundRate:
    workload: str
    size: int | None
    rate_mbps: float

    def __post_init__(self) -> None:
        require_rate(self.rate_mbps)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The defaults are those of format 1. `plan_for_this_machine` has the command's."""

    workloads: tuple[str, ...] = ("udp",)
    layouts: tuple[str, ...] = tuple(LAYOUTS)
    strategies: tuple[str, ...] = tuple(STRATEGIES)
    senders: tuple[str, ...] = tuple(SENDERS)
    only: tuple[str, ...] = ()  #: if given, just these of them, as "layout/strategy/sender"
    repeats: int = 5  #: that every cell gets
    cross_check: bool = False
    settings: Settings = Settings()
    compare: tuple[tuple[str, ...], ...] = ()  #: pairs of combinations, in place of the matrix
    sizes: tuple[int, ...] = ()  #: a sweep, in place of the settings' one size
    rates_mbps: tuple[float, ...] = ()  #: likewise
    find_rates: bool = False  #: offer a load below saturation, and search for the highest rate
    found_rates: tuple[FoundRate, ...] = ()  #: those loads, once the run has begun
    probes: bool = False  #: time round trips under load
    pinned: bool = False  #: give two nodes on one host CPUs of their own, unless some are named
    time_budget: float = 0  #: seconds within which open questions get further repeats
    margin: float | None = None  #: of "no difference", in place of each measure's own

    def __post_init__(self) -> None:
        in_range("repeats", self.repeats, 1, MAX_REPEATS)
        _require_between("the time budget, in seconds,", self.time_budget, 0, MAX_TIME_BUDGET)
        if self.margin is not None:
            _require_between("margin", self.margin, 0.001, 1)
        if self.compare:
            self._narrow_to_compared()
        for axis in ("workloads", "layouts", "strategies", "senders", "sizes", "rates_mbps"):
            object.__setattr__(self, axis, tuple(dict.fromkeys(getattr(self, axis))))
        in_range("the number of strategies", len(self.strategies), 0, MAX_STRATEGIES)
        loads = len(self.workloads) * max(len(self.sizes), 1) * max(len(self.rates_mbps), 1)
        in_range("workloads times sizes times rates", loads, 0, MAX_LOADS)
        for size in self.sizes:
            in_range("size", size, MIN_SIZE, MAX_SIZE)
        for rate in self.rates_mbps:
            require_rate(rate)
        if self.find_rates and self.rates_mbps:
            raise InvalidArgument("a plan either finds its rates or sweeps them")
        if not self.cells():
            raise InvalidArgument("a plan needs a workload, a layout, a strategy and a sender")
        if self.cross_check and not set(self.workloads) & set(IPERF3_WORKLOADS):
            raise InvalidArgument("the cross-check with iperf3 needs the udp or the tcp workload")

    def _narrow_to_compared(self) -> None:
        in_range("the number of comparisons", len(self.compare), 1, MAX_COMPARISONS)
        if any(len(pair) != 2 for pair in self.compare):
            raise InvalidArgument("a comparison is of two combinations")
        named = tuple(dict.fromkeys(itertools.chain(*self.compare)))
        parts = zip(*map(_parts_of, named), strict=True)
        narrowed = dict(zip(("layouts", "strategies", "senders"), parts, strict=True))
        narrowed |= {"only": named, "compare": tuple(dict.fromkeys(map(tuple, self.compare)))}
        for name, value in narrowed.items():
            object.__setattr__(self, name, value)

    @property
    def needs_link(self) -> bool:
        return not set(self.workloads) <= set(WITHOUT_LINK)

    def loads(self) -> list[Load]:
        return [
            Load(workload, size, rate)
            for workload in self.workloads
            for size in self.sizes or [None]
            for rate in (self.rates_mbps if workload != "ping-pong" else ()) or [None]
        ]

    def settings_for(self, load: Load) -> Settings:
        found = {Load(each.workload, each.size): each.rate_mbps for each in self.found_rates}
        rate = (
            found.get(load, self.settings.rate_mbps) if load.rate_mbps is None else load.rate_mbps
        )
        return replace(self.settings, size=load.size or self.settings.size, rate_mbps=rate)

    def cells(self, load: Load | None = None) -> list[Cell]:
        matrix = map("/".join, itertools.product(self.layouts, self.strategies, self.senders))
        combinations = [each for each in matrix if not self.only or each in self.only]
        return [each.cell(c) for each in ([load] if load else self.loads()) for c in combinations]

    def twins(self) -> list[Cell]:
        loads = self.loads()
        control = [load.cell(a) for load in loads for a, b in self.compare if a == b]
        if not control and (self.repeats > 1 or self.time_budget):
            control = [nearest_to_default(self.cells(loads[0]))]
        checked = [load for load in loads if self.cross_check and load.workload in IPERF3_WORKLOADS]
        return [replace(cell, twin=CONTROL) for cell in control] + [
            replace(nearest_to_default(self.cells(load)), twin=IPERF3) for load in checked
        ]

    def schedule(self) -> Iterator[tuple[int, Cell]]:
        """The repeats that every cell gets."""
        cells = self.cells() + self.twins()
        for repeat in range(self.repeats):
            for cell in interleaved(cells, repeat):
                yield repeat, cell


def plan_for_this_machine(**choices: Any) -> Plan:
    """The experiment that the command runs. Takes the fields of a Plan and of its Settings."""
    inside = lab.current()
    usual = _EMULATED if inside and inside.emulated else SHORT_TRIALS
    chosen: dict[str, Any] = {"pinned": True, "probes": True} | usual | spread_sweeps(choices)
    chosen["find_rates"] = not chosen.keys() & {"rate_mbps", "rates_mbps"}
    if "compare" in chosen and chosen.keys() & {"layouts", "strategies", "senders"}:
        raise InvalidArgument(
            "--compare names the combinations itself; leave out --layout, --strategy and --sender"
        )
    settings = {f.name: chosen.pop(f.name) for f in fields(Settings) if f.name in chosen}
    plan = Plan(settings=Settings(**settings), **chosen)
    if choices.keys() & {"repeats", "time_budget"}:
        return plan
    each = TIME_TO_COMPARE if plan.compare else TIME_FOR_MATRIX
    return replace(plan, time_budget=each * len(plan.loads()))


def spread_sweeps(choices: Mapping[str, Any]) -> dict[str, Any]:
    """The first of `sizes` or `rates_mbps` is the settings' own. One alone is no sweep."""
    spread = dict(choices)
    for sweep, setting in ("sizes", "size"), ("rates_mbps", "rate_mbps"):
        if values := tuple(dict.fromkeys(spread.pop(sweep, ()))):
            spread[setting] = values[0]
        if len(values) > 1:
            spread[sweep] = values
    return spread
