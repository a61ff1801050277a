"""What a run measured: its trials as they were counted, and the measures derived from them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

from ibpy._errors import InvalidArgument
from ibpy.bench._plan import Cell, Plan
from ibpy.bench._results.environment import Environment
from ibpy.bench._results.statistics import Estimate, Histogram, median, paired_ratio


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One repeat of one cell between one pair of nodes. Counts are sums over both ends."""

    cell: Cell
    repeat: int
    pair: int
    seconds: float
    packets: int  #: delivered intact; for TCP, segments by the kernel's count
    payload_bytes: int
    lost: int  #: for TCP, segments that were sent again
    sink_drops: int  #: those of `lost` that crossed the link, but found the socket full
    out_of_order: int
    interrupts: int
    context_switches: int
    cq_polls: int
    empty_polls: int
    completions: int
    cpu_seconds: float
    idle_return_us: float
    round_trips: Histogram

    def __post_init__(self) -> None:
        if self.seconds < 1e-6:
            raise InvalidArgument(f"a trial cannot last {self.seconds} seconds")


@dataclass(frozen=True)
class Measure:
    """A quantity of a trial. `floor` stands in for zero in a ratio: half of the smallest step."""

    name: str
    unit: str
    of: Callable[[Trial], float]
    floor: Callable[[Trial], float]

    def positive(self, trial: Trial) -> float:
        return max(self.of(trial), self.floor(trial))


def _per_packet(name: str, unit: str, count: Callable[[Trial], float]) -> Measure:
    return Measure(
        name, unit, lambda t: count(t) / max(t.packets, 1), lambda t: 0.5 / max(t.packets, 1)
    )


THROUGHPUT = Measure(
    "throughput", "Mbit/s", lambda t: 8e-6 * t.payload_bytes / t.seconds, lambda t: 4e-6 / t.seconds
)
LATENCY = Measure(
    "median round trip", "us", lambda t: (t.round_trips.percentile(0.5) or 0) / 1e3, lambda t: 5e-4
)
OUT_OF_ORDER = Measure("packets out of order", "", lambda t: t.out_of_order, lambda t: 0.5)
CPU = _per_packet("CPU time per packet", "us", lambda t: 1e6 * t.cpu_seconds)
INTERRUPTS = _per_packet("interrupts per packet", "", lambda t: t.interrupts)
SWITCHES = _per_packet("context switches per packet", "", lambda t: t.context_switches)
POLLS = _per_packet("CQ polls per packet", "", lambda t: t.cq_polls)


@dataclass(kw_only=True)
class Run:
    """Everything that a result file stores. All else in one is derived from this."""

    started: str  #: ISO 8601, UTC
    plan: Plan
    nodes: tuple[Environment, ...]  #: nodes 2n and 2n + 1 are pair n; the first of them sends
    notes: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.nodes or len(self.nodes) % 2:
            raise InvalidArgument(f"nodes come in pairs, so there cannot be {len(self.nodes)}")
        unused = {(*step, pair) for step in self.plan.schedule() for pair in range(self.pairs)}
        for trial in self.trials:
            if (key := (trial.repeat, trial.cell, trial.pair)) not in unused:
                raise InvalidArgument(f"a trial of {trial.cell} is unplanned or there twice")
            unused.remove(key)

    @property
    def pairs(self) -> int:
        return len(self.nodes) // 2

    @property
    def fabric(self) -> str:
        return self.nodes[0].fabric

    def remaining(self) -> list[tuple[int, Cell]]:
        done = {(trial.repeat, trial.cell) for trial in self.trials}
        return [step for step in self.plan.schedule() if step not in done]

    def by_cell(self) -> dict[Cell, list[Trial]]:
        """The cells that have been measured, in the plan's order."""
        trials: dict[Cell, list[Trial]] = {c: [] for c in self.plan.cells() + self.plan.twins()}
        for trial in self.trials:
            trials[trial.cell].append(trial)
        return {cell: measured for cell, measured in trials.items() if measured}


def typical(measure: Measure, trials: Sequence[Trial]) -> Estimate:
    """The median of the trials; for round trips, that of all their samples, as the tables show."""
    found = median([measure.of(trial) for trial in trials])
    if measure is not LATENCY:
        return found
    pooled = Histogram.merged(trial.round_trips for trial in trials)
    return found._replace(value=(pooled.percentile(0.5) or 0) / 1e3)


def per_repeat(measure: Measure, trials: Sequence[Trial]) -> dict[int, float]:
    """Pairs that run side by side share their noise, so together they make one observation."""
    values = defaultdict(list)
    for trial in trials:
        values[trial.repeat].append(measure.positive(trial))
    return {repeat: geometric_mean(group) for repeat, group in values.items()}


def ratio(measure: Measure, above: Sequence[Trial], below: Sequence[Trial]) -> Estimate | None:
    """Compares two cells of one run. None if they have no repeat in common."""
    top, bottom = per_repeat(measure, above), per_repeat(measure, below)
    pairs = [(top[repeat], bottom[repeat]) for repeat in top if repeat in bottom]
    return paired_ratio(pairs) if pairs else None
