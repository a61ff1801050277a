"""The claims about completion handling, and the cells that each compares."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, replace

from ibpy._errors import InvalidArgument
from ibpy.bench._plan import Cell, Load, Plan
from ibpy.bench._results.measures import (
    INTERRUPTS,
    OUT_OF_ORDER,
    POLLS,
    SWITCHES,
    THROUGHPUT,
    Measure,
)
from ibpy.completion import LAYOUTS, SENDERS


@dataclass(frozen=True)
class Claim:
    """Says that `measure` is higher in one cell than in another.

    Each is "layout/strategy/sender". A * is the same in both: the first choice that is planned.
    """

    id: str
    text: str
    measure: Measure
    higher: str
    lower: str

    def cells(self, load: Load, among: Collection[Cell]) -> tuple[Cell, Cell] | None:
        def fill(pattern: str, layout: str, sender: str) -> Cell:
            parts = zip(pattern.split("/"), (layout, "", sender), strict=True)
            return load.cell("/".join(free if part == "*" else part for part, free in parts))

        for choice in itertools.product(LAYOUTS, SENDERS):
            higher, lower = fill(self.higher, *choice), fill(self.lower, *choice)
            if higher in among and lower in among:
                return higher, lower
        return None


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
    if plan.compare:
        raise InvalidArgument("--compare names the combinations itself; leave out --claims-only")
    compared = (claim.cells(plan.loads()[0], plan.cells()) or () for claim in CLAIMS)
    if not (needed := {cell.combination: None for pair in compared for cell in pair}):
        raise InvalidArgument("no claim can be judged with these layouts, strategies and senders")
    return replace(plan, only=tuple(needed))
