"""The claims about completion handling, and what a run's data says of them."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ibpy._errors import InvalidArgument
from ibpy.bench._plan import Cell, Plan
from ibpy.bench._results.run import (
    CPU,
    INTERRUPTS,
    LATENCY,
    OUT_OF_ORDER,
    POLLS,
    SWITCHES,
    THROUGHPUT,
    Measure,
    Trial,
    ratio,
    typical,
)
from ibpy.bench._results.statistics import Estimate
from ibpy.completion import LAYOUTS, SENDERS

NO_DIFFERENCE, NOT_MEASURED = "no clear difference", "not measured"

Measured = Mapping[Cell, list[Trial]]


@dataclass(frozen=True)
class Claim:
    """Says that `measure` is higher in one cell than in another.

    Each is "layout/strategy/sender". A * is the same in both: the first choice that was measured.
    """

    id: str
    text: str
    measure: Measure
    higher: str
    lower: str

    def candidates(self, workload: str) -> Iterator[tuple[Cell, Cell]]:
        def fill(pattern: str, layout: str, sender: str) -> Cell:
            parts = zip(pattern.split("/"), (layout, "", sender), strict=True)
            return Cell(workload, *(free if part == "*" else part for part, free in parts))

        for choice in itertools.product(LAYOUTS, SENDERS):
            yield fill(self.higher, *choice), fill(self.lower, *choice)


_SPLITTING = "With a tasklet, splitting the CQ"
_SPLIT, _SHARED = "split/tasklet/*", "shared/tasklet/*"

# fmt: off
CLAIMS = (
    Claim("1a", f"{_SPLITTING} lowers throughput", THROUGHPUT, _SHARED, _SPLIT),
    Claim("1b", f"{_SPLITTING} causes more interrupts", INTERRUPTS, _SPLIT, _SHARED),
    Claim("1c", f"{_SPLITTING} causes more context switches", SWITCHES, _SPLIT, _SHARED),
    Claim("1d", f"{_SPLITTING} causes more CQ polls", POLLS, _SPLIT, _SHARED),
    Claim("2", "Softirqs do better than a tasklet", THROUGHPUT, "*/softirq/*", "*/tasklet/*"),
    Claim("3a", "NAPI improves on handling in the interrupt",
          THROUGHPUT, "*/napi/*", "*/interrupt/*"),
    Claim("3b", "NAPI improves on a tasklet", THROUGHPUT, "*/napi/*", "*/tasklet/*"),
    Claim("3c", "NAPI keeps packets in order where softirqs do not",
          OUT_OF_ORDER, "*/softirq/*", "*/napi/*"),
    Claim("4a", "With the sender unchanged, NAPI does no better than softirqs",
          THROUGHPUT, "*/softirq/each", "*/napi/each"),
    Claim("4b", "Batching the sender improves NAPI", THROUGHPUT, "*/napi/batched", "*/napi/each"),
    Claim("4c", "With the sender batched too, NAPI beats softirqs",
          THROUGHPUT, "*/napi/batched", "*/softirq/each"),
)
# fmt: on


def narrowed_to_claims(plan: Plan) -> Plan:
    """Keeps the few combinations that the verdicts rest on, so that more repeats fit the time."""
    planned = set(plan.cells())
    compared = (
        next((pair for pair in claim.candidates(plan.workloads[0]) if set(pair) <= planned), ())
        for claim in CLAIMS
    )
    if not (needed := {cell.combination: None for pair in compared for cell in pair}):
        raise InvalidArgument("no claim can be judged with these layouts, strategies and senders")
    return replace(plan, only=tuple(needed))


@dataclass(frozen=True)
class Finding:
    claim: Claim
    workload: str
    cells: tuple[Cell, Cell] | None = None
    ratio: Estimate | None = None  #: above 1 favours the claim

    @property
    def verdict(self) -> str:
        if self.ratio is None:
            return NOT_MEASURED
        return {1: "holds", 0: NO_DIFFERENCE, -1: "reversed"}[self.ratio.direction]


def judge(claim: Claim, workload: str, measured: Measured) -> Finding:
    for higher, lower in claim.candidates(workload):
        if found := ratio(claim.measure, measured.get(higher, []), measured.get(lower, [])):
            return Finding(claim, workload, (higher, lower), found)
    return Finding(claim, workload)


GOALS = {"throughput": (THROUGHPUT, 1), "latency": (LATENCY, -1), "cpu": (CPU, -1)}


@dataclass(frozen=True)
class Recommendation:
    goal: str
    measure: Measure
    cell: Cell
    value: float
    rivals: tuple[Cell, ...]  #: the cells that are not clearly worse


def recommend(goal: str, workload: str, measured: Measured) -> Recommendation | None:
    measure, sign = GOALS[goal]
    values = {
        cell: value
        for cell, trials in measured.items()
        if cell.workload == workload and not cell.twin and (value := typical(measure, trials).value)
    }
    if not values:
        return None
    best, *others = sorted(values, key=lambda cell: -sign * values[cell])

    def clearly_worse(cell: Cell) -> bool:
        lead = ratio(measure, measured[best], measured[cell])
        return lead is not None and lead.direction == sign

    rivals = tuple(cell for cell in others if not clearly_worse(cell))
    return Recommendation(goal, measure, best, values[best], rivals)


def against_twin(twin: Cell, measured: Measured) -> Estimate | None:
    """The throughput of a cell over that of its twin."""
    return ratio(THROUGHPUT, measured.get(replace(twin, twin=None), []), measured.get(twin, []))


def difference(found: Estimate) -> str:
    return {1: "higher", 0: NO_DIFFERENCE, -1: "lower"}[found.direction]
