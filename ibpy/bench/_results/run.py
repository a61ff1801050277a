"""What a run measured: its trials as they were counted."""

from dataclasses import dataclass, field

from ibpy._errors import InvalidArgument
from ibpy.bench._plan import MAX_REPEATS, Cell, Plan
from ibpy.bench._results.environment import Environment
from ibpy.bench._results.statistics import Histogram


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One repeat of one cell between one pair of nodes. Counts are sums over both ends.

    What is None was not measured in this trial.
    """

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
    idle_return_us: float  #: 0 if it was not measured
    round_trips: Histogram
    gil_seconds: float | None = None
    # Each of these has load of its own, which the counts above leave out.
    loaded_round_trips: Histogram | None = None
    lossless_mbps: float | None = None
    generator_limited: bool = False  #: the search for that rate could not overload the link
    device_share: float | None = None

    def __post_init__(self) -> None:
        if self.seconds < 1e-6:
            raise InvalidArgument(f"a trial cannot last {self.seconds} seconds")


@dataclass(kw_only=True)
class Run:
    """Everything that a result file stores. All else in one is derived from this."""

    started: str  #: ISO 8601, UTC
    plan: Plan
    nodes: tuple[Environment, ...]  #: nodes 2n and 2n + 1 are pair n; the first of them sends
    notes: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    spent: float = 0  #: seconds of measuring
    busy: list[float] = field(default_factory=list)  #: others' share of a node's CPUs, now and then

    def __post_init__(self) -> None:
        if not self.nodes or len(self.nodes) % 2:
            raise InvalidArgument(f"nodes come in pairs, so there cannot be {len(self.nodes)}")
        cells, seen = {*self.plan.cells(), *self.plan.twins()}, set()
        repeats = MAX_REPEATS if self.plan.time_budget else self.plan.repeats
        for trial in self.trials:
            planned = trial.cell in cells and trial.repeat < repeats and trial.pair < self.pairs
            if not planned or (key := (trial.repeat, trial.cell, trial.pair)) in seen:
                raise InvalidArgument(f"a trial of {trial.cell} is unplanned or there twice")
            seen.add(key)

    @property
    def pairs(self) -> int:
        return len(self.nodes) // 2

    @property
    def fabric(self) -> str:
        return self.nodes[0].fabric

    @property
    def emulated(self) -> bool:
        return any(node.emulated for node in self.nodes)

    def remaining(self) -> list[tuple[int, Cell]]:
        """Of the repeats that every cell gets."""
        done = {(trial.repeat, trial.cell) for trial in self.trials}
        return [step for step in self.plan.schedule() if step not in done]

    def by_cell(self) -> dict[Cell, list[Trial]]:
        """The cells that have been measured, in the plan's order."""
        trials: dict[Cell, list[Trial]] = {c: [] for c in self.plan.cells() + self.plan.twins()}
        for trial in self.trials:
            trials[trial.cell].append(trial)
        return {cell: measured for cell, measured in trials.items() if measured}
