"""What a plan asks. The list is fixed before any trial, since its length sets every interval."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ibpy.bench._plan import CONTROL, Cell, Load, Plan, nearest_to_default
from ibpy.bench._results.claims import CLAIMS
from ibpy.bench._results.measures import CPU, LOADED_LATENCY, THROUGHPUT, Measure, fit_to_judge

MAIN_MEASURES = CPU, THROUGHPUT, LOADED_LATENCY


class Question(NamedTuple):
    a: Cell
    b: Cell
    measure: Measure


def questions(plan: Plan) -> list[Question]:
    asked: dict[object, Question] = {}
    for load in plan.loads():
        for a, b, wanted in (_compared if plan.compare else _of_matrix)(plan, load):
            if measure := fit_to_judge(wanted, plan, load):
                key = (a, b) if plan.compare else frozenset((a, b))
                asked.setdefault((key, measure), Question(a, b, measure))
    return list(asked.values())


def self_checks(plan: Plan) -> list[Question]:
    return [
        Question(replace(twin, twin=None), twin, measure)
        for twin in plan.twins()
        for wanted in (CPU, THROUGHPUT)
        if twin.twin == CONTROL and (measure := fit_to_judge(wanted, plan, twin.load))
    ]


def _compared(plan: Plan, load: Load) -> Iterator[Question]:
    for (a, b), measure in itertools.product(plan.compare, MAIN_MEASURES):
        yield Question(
            load.cell(a), replace(load.cell(b), twin=CONTROL if a == b else None), measure
        )


def _of_matrix(plan: Plan, load: Load) -> Iterator[Question]:
    """The layouts under each strategy, the link's default against each change, and the claims.

    Throughput and latency take many times as long to settle as cost. So the whole matrix asks of
    them only whether to split the CQ under the link's strategy.
    """
    cells = plan.cells(load)
    default = nearest_to_default(cells)
    for b, a in itertools.combinations(cells, 2):
        if (a.strategy, a.sender, b.sender) == (b.strategy, default.sender, default.sender):
            is_main = (a.strategy, a.layout, b.layout) == (default.strategy, "split", "shared")
            for measure in MAIN_MEASURES if is_main else [CPU]:
                yield Question(a, b, measure)
    for cell in cells:
        changes = cell.strategy != default.strategy, cell.sender != default.sender
        if cell.layout == default.layout and sum(changes) == 1:
            yield Question(cell, default, CPU)
    for claim in CLAIMS:
        if pair := claim.cells(load, cells):
            if plan.only or claim.measure is not THROUGHPUT:
                yield Question(*pair, claim.measure)
            yield Question(*pair, CPU)
