"""Takes a group of nodes through a plan, one trial after another."""

import random
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime

from ibpy._errors import InvalidArgument
from ibpy.bench._errors import BenchError
from ibpy.bench._nodes.group import NodeGroup
from ibpy.bench._nodes.protocol import SUBNETS, Counts, Request, Setup
from ibpy.bench._plan import FLOODS, IPERF3, Cell, Plan, Settings
from ibpy.bench._results.environment import Environment
from ibpy.bench._results.run import Run, Trial
from ibpy.bench._results.statistics import Histogram

LINK_HEADERS = 32  # IPoIB, IPv4 and UDP
WARMUP_PINGS = 5
PING_SECONDS = 5  # many pings are timed in several steps, so that a dead node is noticed


def begin(plan: Plan, group: NodeGroup) -> Run:
    """Queries the nodes, and fits the plan to what they can do."""
    nodes, notes = _query_nodes(plan, group), []
    if reason := next((node.no_link_because for node in nodes if node.no_link_because), None):
        notes.append(f"Ran the verbs workload, because no TUN device can be made: {reason}")
        plan = replace(plan, workloads=("verbs",), cross_check=False)
    if plan.cross_check and (lacking := [node.host for node in nodes if not node.has_iperf3]):
        raise BenchError(f"the cross-check needs iperf3 on {lacking[0]}; install it")

    mtu = min(node.mtu for node in nodes)
    largest = mtu if plan.workloads == ("verbs",) else mtu - LINK_HEADERS
    if (size := plan.settings.size) > largest:
        if size != Settings.size:
            raise InvalidArgument(f"size must be at most {largest} at an MTU of {mtu}, not {size}")
        notes.append(f"Datagrams have {largest} bytes, the most that an MTU of {mtu} allows.")
        plan = replace(plan, settings=replace(plan.settings, size=largest))
    started = datetime.now(UTC).isoformat(timespec="seconds")
    return Run(started=started, plan=plan, nodes=nodes, notes=notes)


def resume(run: Run, group: NodeGroup) -> None:
    """Queries the nodes, and makes sure that they are the ones with which the run began."""

    def identities(nodes: tuple[Environment, ...]) -> str:
        return ", ".join(f"{n.device} on {n.host} ({n.fabric}, {len(n.cpus)} CPUs)" for n in nodes)

    if (now := identities(_query_nodes(run.plan, group))) != (then := identities(run.nodes)):
        raise BenchError(f"cannot resume with {now}: the run began with {then}")


def _query_nodes(plan: Plan, group: NodeGroup) -> tuple[Environment, ...]:
    hello = Request("hello", needs_link=plan.workloads != ("verbs",))
    nodes = group.ask(Environment, [hello] * len(group.channels))
    if group.ranks:
        nodes = [replace(node, rank=rank) for node, rank in zip(nodes, group.ranks, strict=True)]
    return tuple(nodes)


def measure(run: Run, group: NodeGroup) -> Iterator[Cell]:
    """Adds the trials that `run` lacks, and yields each one's cell when it is in."""
    for repeat, cell in run.remaining():
        # New addresses: TCP remembers its peers, and other runs may share the broadcast group.
        subnet = random.SystemRandom().randrange(SUBNETS)
        run.trials += _TrialRunner(group, cell, _settings_for(cell, run)).trials(repeat, subnet)
        yield cell
    group.finish()


def _settings_for(cell: Cell, run: Run) -> Settings:
    """One thread makes datagrams about as fast as the link takes them, so use spare CPUs."""
    cpus = min(len(node.cpus) for node in run.nodes)
    needed = min((cpus + 4) // 4, 4) if cell.workload in FLOODS else 1
    return replace(run.plan.settings, streams=run.plan.settings.streams or needed)


class _TrialRunner:
    """One repeat of one cell, on every pair at once. Each starts from a new link."""

    def __init__(self, group: NodeGroup, cell: Cell, settings: Settings) -> None:
        self._team, self._cell, self._settings = group, cell, settings
        self._nodes = range(len(group.channels))

    def trials(self, repeat: int, first_subnet: int) -> list[Trial]:
        settings = self._settings
        self._connect(first_subnet)
        self._ping(WARMUP_PINGS if settings.pings else 0)
        round_trips = self._ping(settings.pings)
        if settings.warmup and self._cell.twin != IPERF3:
            self._load(settings.warmup)
        counts = self._load(settings.seconds)
        idle = self._team.ask(float, [Request("close") for _ in self._nodes], self._cell)
        return [
            self._trial(repeat, n // 2, counts[n], counts[n + 1], round_trips[n], idle[n])
            for n in self._nodes[::2]
        ]

    def _connect(self, first_subnet: int) -> None:
        setups = [
            Setup(self._cell, self._settings, (first_subnet + n // 2) % SUBNETS, side=n % 2)
            for n in self._nodes
        ]
        addresses = self._team.ask(str, [Request("open", setup=s) for s in setups], self._cell)
        connects = [Request("connect", peer=addresses[n ^ 1]) for n in self._nodes]
        self._team.exchange(connects, self._cell)
        self._flush()

    def _flush(self) -> None:
        self._team.tell(Request("flush", self._team.timeout), self._cell)

    def _ping(self, count: int) -> list[Histogram]:
        timed = [Histogram() for _ in self._nodes]
        while any(wanted := [0 if n % 2 else count - timed[n].samples for n in self._nodes]):
            requests = [Request("ping", PING_SECONDS, count=number) for number in wanted]
            more = self._team.ask(Histogram, requests, self._cell)
            if any(number and not got.samples for number, got in zip(wanted, more, strict=True)):
                self._flush()  # which fails if the link is dead
            timed = [Histogram.merged(both) for both in zip(timed, more, strict=True)]
        return timed

    def _load(self, seconds: float) -> list[Counts]:
        self._team.tell(Request("begin"), self._cell)
        self._team.tell(Request("send", seconds), self._cell)
        self._flush()
        return self._team.ask(Counts, [Request("end") for _ in self._nodes], self._cell)

    def _trial(
        self, repeat: int, pair: int, a: Counts, b: Counts, round_trips: Histogram, idle: float
    ) -> Trial:
        packets = a.packets + b.packets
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
            idle_return_us=idle,
            round_trips=round_trips,
        )
