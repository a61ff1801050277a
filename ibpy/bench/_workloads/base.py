"""One node's half of a trial: what every workload must do, and the parts that they share."""

import importlib
import itertools
import random
import sys
import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from ibpy._errors import InvalidArgument
from ibpy.bench._errors import BenchError
from ibpy.bench._nodes.protocol import Counts, Setup
from ibpy.bench._results.statistics import Histogram
from ibpy.completion import STRATEGIES, Counters, Engine, Strategy

PING_SIZE = 56  # as ping(8)
PING_TIMEOUT = 1.0  # seconds, after which a timed ping counts as lost


class RxStats:
    """A receiver's counts for one stream, as native/load keeps them."""

    def __init__(self, stream: int) -> None:
        self.words = array("Q", [stream, 0, 0, 0, 0, 0, 0, 0])

    def set_packets(self, packets: int, out_of_order: int) -> None:
        """For a stream of bytes, whose packets only the kernel sees."""
        self.words[1], self.words[3] = packets, out_of_order

    def add_to(self, counts: Counts) -> None:
        _, packets, size, out_of_order, damaged, first_ns, last_ns, _ = self.words
        if damaged:
            raise BenchError(f"{damaged} packets arrived with other bytes than were sent")
        counts.packets += packets
        counts.payload_bytes += size
        counts.out_of_order += out_of_order
        counts.seconds = max(counts.seconds, (last_ns - first_ns) / 1e9)


class Probes:
    """Round trips under load. Times are nanoseconds from the start of the load.

    Each is sent on schedule, answered or not, and is timed from when it was due. So a stall shows
    in every probe that it delays: there is no coordinated omission. The schedule is a Poisson
    process (RFC 2330), which cannot fall into step with the load.
    """

    def __init__(self, count: int, seconds: float) -> None:
        self.due = array("Q", sorted(int(random.uniform(0, seconds * 1e9)) for _ in range(count)))
        self.echoed = array("Q", bytes(8 * count))
        self.end = int((seconds + min(seconds, PING_TIMEOUT)) * 1e9)

    def round_trips(self) -> Histogram:
        """One that was lost counts as the time for which it was awaited."""
        times = zip(self.due, self.echoed, strict=True)
        return Histogram.of([(echoed or self.end) - due for due, echoed in times])


def load_strategy(name: str) -> Strategy:
    """Makes a built-in strategy, or the one that "module:Class" names."""
    if name in STRATEGIES:
        return STRATEGIES[name]()
    module, _, attribute = name.partition(":")
    if "" not in sys.path:
        sys.path.append("")  # a module in the working directory is found, as by `python -m`
    try:
        kind = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise InvalidArgument(f"cannot load the strategy {name}: {error}") from None
    if not (isinstance(kind, type) and issubclass(kind, Strategy)):
        raise InvalidArgument(f"{name} is not a subclass of ibpy.completion.Strategy")
    try:
        return kind()
    except TypeError as error:
        raise InvalidArgument(f"the strategy {name} must need no arguments: {error}") from None


def engine_options(setup: Setup) -> dict[str, Any]:
    return {
        "layout": setup.cell.layout,
        "strategy": load_strategy(setup.cell.strategy),
        "sender": setup.cell.sender,
        "budget": setup.settings.budget,
    }


class Workload(ABC):
    """Both ends go through the same steps together: connect, round trips, then streams of load.

    A stream is `begin`, `offer`, `flush`, `end`. Whatever needs closing goes on `resources`.
    """

    engine: Engine
    address = ""  #: what the peer's `connect` needs
    no_reply_hint = ""  #: what to add to the error when no packet crosses

    def __init__(self, setup: Setup, resources: ExitStack) -> None:
        self.setup = setup
        self.settings = setup.settings
        self.resources = resources
        self.is_client = setup.side == 0
        self.counts = Counts()
        self._stream_ids = itertools.count(1)
        self._counters_before = Counters()

    @abstractmethod
    def connect(self, peer: str) -> None: ...

    @abstractmethod
    def round_trips(self, count: int, seconds: float, timeout: float) -> Sequence[int]:
        """Times up to `count` within `seconds`, in nanoseconds. Only the client is asked."""

    @abstractmethod
    def start_receiving(self, stream: int) -> None: ...

    @abstractmethod
    def send(self, seconds: float, bytes_per_second: float, probes: Probes | None) -> None:
        """Sends this side's part of the stream, if it has one, and adds to `counts`.

        The rate is that of all this side's sockets together; 0 is unlimited.
        """

    @abstractmethod
    def stop_receiving(self) -> None:
        """Adds what arrived to `counts`."""

    def begin(self) -> None:
        self.counts = Counts()
        self.start_receiving(next(self._stream_ids))
        self._counters_before = self.engine.counters()

    def offer(self, seconds: float, rate_mbps: float, probes: int) -> None:
        planned = Probes(probes, seconds) if probes and self.is_client else None
        self.send(seconds, rate_mbps * 1e6 / 8, planned)
        self.counts.probes = planned.round_trips() if planned else None

    def flush(self, seconds: float) -> None:
        """Waits for one round trip, which queues behind whatever is still on its way."""
        deadline, timeout = time.monotonic() + seconds, 0.01
        while self.is_client and not self.round_trips(1, timeout, timeout):
            self.engine.check()
            if time.monotonic() > deadline:
                raise BenchError(f"no packet came back within {seconds:g} s{self.no_reply_hint}")
            timeout = min(1.5 * timeout, PING_TIMEOUT)

    def end(self) -> Counts:
        used = self.engine.counters() - self._counters_before
        self.stop_receiving()
        counts = self.counts
        counts.interrupts, counts.context_switches = used.interrupts, used.context_switches
        counts.cq_polls, counts.empty_polls = used.polls, used.empty_polls
        counts.completions, counts.cpu_seconds = used.completions, used.cpu_seconds
        return counts
