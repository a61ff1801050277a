"""One trial: a new link for one cell, on every pair of nodes at once, and what is done on it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from ibpy.bench._nodes.group import NodeGroup
from ibpy.bench._nodes.protocol import SUBNETS, Counts, Request, Setup
from ibpy.bench._plan import FLOODS, IPERF3, MAX_PINGS, RELIABLE, Cell
from ibpy.bench._results.measures import LOADED_LATENCY, LOSSLESS_THROUGHPUT
from ibpy.bench._results.run import Run, Trial
from ibpy.bench._results.sampling import Step
from ibpy.bench._results.statistics import Histogram, significant
from ibpy.bench._running.rates import Delivery, highest_rate

WARMUP_PINGS = 5
PING_SECONDS = 5  # many pings are timed in several steps, so that a dead node is noticed
BURST_SHARE, LEAST_BURST = 0.25, 0.02  # of a trial's seconds, for a search's step or a profile
LEAST_PACKETS = 10  # in a burst
PROBES_A_SECOND, EMULATED_PROBES_A_SECOND = 2000, 100
LEAST_PROBES = 100  # for a 99th percentile

Pair = tuple[Counts, Counts]


class CellLink:
    """Each trial has a link of its own, so that no luck in setting one up lasts."""

    def __init__(self, group: NodeGroup, run: Run, cell: Cell) -> None:
        self._group, self._run, self._cell = group, run, cell
        self._nodes = range(len(group.channels))
        self._has_instruments = all(node.revision > 1 for node in run.nodes)
        settings = run.plan.settings_for(cell.load)
        self._settings = replace(settings, streams=settings.streams or _streams_needed(cell, run))
        # TCP needs time to open its window, and one burst is all that a reliable workload needs.
        share = 1 if cell.workload in RELIABLE else BURST_SHARE
        self._burst_seconds = max(share * settings.seconds, LEAST_BURST)
        self._directions = 2 if cell.workload == "bidirectional" else 1

    @contextmanager
    def opened(self) -> Iterator[Self]:
        """A failure ends the run and its nodes, so then nothing is closed."""
        self._open()
        yield self
        self._close(time_idle_return=False)

    def trials(self, step: Step) -> list[Trial]:
        settings, by_iperf3 = self._settings, self._cell.twin == IPERF3
        in_full = step.repeat < self._run.plan.repeats
        self._open()
        pings = settings.pings if in_full else 0
        self._ping(WARMUP_PINGS if pings else 0)
        round_trips = self._ping(pings)[::2]
        if settings.warmup and not by_iperf3:
            self._load(settings.warmup)
        counted = self._load(settings.seconds, time_gil=self._has_instruments)
        trials = [
            self._trial(step.repeat, n, *counted[n], round_trips[n]) for n in range(len(counted))
        ]
        if LOADED_LATENCY in step.measures:
            trials = _with(trials, "loaded_round_trips", self._probe())
        if in_full and self._has_instruments and not by_iperf3:
            trials = _with(trials, "device_share", self._device_shares())
        if LOSSLESS_THROUGHPUT in step.measures:  # last, since overload may leave its mark
            highest = highest_rate(self)
            limited = highest.never_overloaded and self._cell.workload in FLOODS
            rates = [significant(self._directions * mbps) for mbps in highest.mbps]
            trials = [
                replace(t, generator_limited=limited) for t in _with(trials, "lossless_mbps", rates)
            ]
        return _with(trials, "idle_return_us", self._close(time_idle_return=in_full))

    @property
    def least_rate(self) -> float:
        return LEAST_PACKETS * 8e-6 * self._settings.size / self._burst_seconds

    def burst(self, rate_mbps: float) -> list[Delivery]:
        def delivery(a: Counts, b: Counts) -> Delivery:
            seconds = max(a.seconds, b.seconds, self._burst_seconds)
            mbps = 8e-6 * (a.payload_bytes + b.payload_bytes) / seconds / self._directions
            sent = a.sent + b.sent  # TCP counts none
            return Delivery(mbps, 1 - (a.packets + b.packets) / sent if sent else 0)

        return [delivery(*pair) for pair in self._load(self._burst_seconds, rate_mbps=rate_mbps)]

    def _probe(self) -> list[Histogram | None]:
        rate = EMULATED_PROBES_A_SECOND if self._run.emulated else PROBES_A_SECOND
        seconds = max(self._settings.seconds, LEAST_PROBES / rate)
        pairs = self._load(seconds, probes=min(round(rate * seconds), MAX_PINGS))
        return [client.probes for client, _ in pairs]

    def _device_shares(self) -> list[float | None]:
        return [
            significant(min((a.device_seconds + b.device_seconds) / total, 1), 3)
            if (total := a.cpu_seconds + b.cpu_seconds)
            else None
            for a, b in self._load(self._burst_seconds, time_device=True)
        ]

    def _open(self) -> None:
        # New addresses: TCP remembers its peers, and other runs may share the broadcast group.
        first = random.SystemRandom().randrange(SUBNETS)
        cell = replace(self._cell, size=None, rate_mbps=None)  # those are in the settings
        setups = [
            Setup(cell, self._settings, (first + n // 2) % SUBNETS, n % 2) for n in self._nodes
        ]
        addresses = self._group.ask(str, [Request("open", setup=s) for s in setups], cell)
        self._group.exchange([Request("connect", peer=addresses[n ^ 1]) for n in self._nodes], cell)
        self._flush()

    def _close(self, *, time_idle_return: bool) -> list[float]:
        close = Request("close", skip_idle_return=self._has_instruments and not time_idle_return)
        return self._group.ask(float, [close] * len(self._nodes), self._cell)[::2]

    def _flush(self) -> None:
        self._group.tell(Request("flush", self._group.timeout), self._cell)

    def _ping(self, count: int) -> list[Histogram]:
        timed = [Histogram() for _ in self._nodes]
        while any(wanted := [0 if n % 2 else count - timed[n].samples for n in self._nodes]):
            requests = [Request("ping", PING_SECONDS, count=number) for number in wanted]
            more = self._group.ask(Histogram, requests, self._cell)
            if any(number and not got.samples for number, got in zip(wanted, more, strict=True)):
                self._flush()  # which fails if the link is dead
            timed = [Histogram.merged(both) for both in zip(timed, more, strict=True)]
        return timed

    def _load(
        self,
        seconds: float,
        *,
        rate_mbps: float | None = None,
        probes: int = 0,
        time_gil: bool = False,
        time_device: bool = False,
    ) -> list[Pair]:
        self._group.tell(Request("begin", time_gil=time_gil, time_device=time_device), self._cell)
        self._group.tell(Request("send", seconds, probes, rate_mbps=rate_mbps), self._cell)
        self._flush()
        counts = self._group.ask(Counts, [Request("end")] * len(self._nodes), self._cell)
        return list(zip(counts[::2], counts[1::2], strict=True))

    def _trial(self, repeat: int, pair: int, a: Counts, b: Counts, round_trips: Histogram) -> Trial:
        packets = a.packets + b.packets
        waits = [end.gil_seconds for end in (a, b) if end.gil_seconds is not None]
        return Trial(
            cell=self._cell,
            repeat=repeat,
            pair=pair,
            seconds=round(max(a.seconds, b.seconds, self._settings.seconds), 6),
            packets=packets,
            payload_bytes=a.payload_bytes + b.payload_bytes,
            lost=max(0, a.sent + b.sent - packets) + a.resent,
            sink_drops=a.sink_drops + b.sink_drops,
            out_of_order=a.out_of_order + b.out_of_order,
            interrupts=a.interrupts + b.interrupts,
            context_switches=a.context_switches + b.context_switches,
            cq_polls=a.cq_polls + b.cq_polls,
            empty_polls=a.empty_polls + b.empty_polls,
            completions=a.completions + b.completions,
            cpu_seconds=round(a.cpu_seconds + b.cpu_seconds, 6),
            gil_seconds=round(sum(waits), 6) if len(waits) == 2 else None,
            idle_return_us=0,
            round_trips=round_trips,
        )


def _with(trials: list[Trial], name: str, values: list[Any]) -> list[Trial]:
    return [replace(trial, **{name: value}) for trial, value in zip(trials, values, strict=True)]


def _streams_needed(cell: Cell, run: Run) -> int:
    """One thread makes datagrams about as fast as the link takes them, so use spare CPUs."""
    cpus = min(len(node.cpus) for node in run.nodes)
    return min((cpus + 4) // 4, 4) if cell.workload in FLOODS else 1
