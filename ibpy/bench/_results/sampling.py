"""Which trials a run takes next: first those that every cell gets, then those still needed."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ibpy.bench._plan import IPERF3, MAX_REPEATS, Cell, interleaved
from ibpy.bench._results.measures import CPU, Measure, fit_to_judge
from ibpy.bench._results.questions import MAIN_MEASURES, self_checks
from ibpy.bench._results.run import Run
from ibpy.bench._results.verdicts import Judge

SELF_CHECK_EVERY = 4  # repeats


class Step(NamedTuple):
    repeat: int
    cell: Cell
    measures: Collection[Measure | None]  #: a trial leaves out the load that only others need


def steps(run: Run) -> Iterator[Step]:
    """Reads `run` anew for each repeat, so add each step's trials before taking the next."""
    plan = run.plan
    for repeat, cell in run.remaining():
        wanted = (CPU,) if cell.twin == IPERF3 else MAIN_MEASURES
        yield Step(repeat, cell, {fit_to_judge(measure, plan, cell.load) for measure in wanted})
    while run.spent < plan.time_budget and (further := _further_repeat(run)):
        for step in further:
            if run.spent < plan.time_budget:
                yield step


def is_complete(run: Run) -> bool:
    return next(steps(run), None) is None


def _further_repeat(run: Run) -> list[Step]:
    repeat = 1 + max(trial.repeat for trial in run.trials)
    if repeat >= MAX_REPEATS or not (asked := Judge(run).open_questions):
        return []
    if repeat % SELF_CHECK_EVERY == 0:
        asked += [check for check in self_checks(run.plan) if check.measure is CPU]
    wanted: dict[Cell, set[Measure]] = defaultdict(set)
    for a, b, measure in asked:
        wanted[a].add(measure)
        wanted[b].add(measure)
    return [Step(repeat, cell, wanted[cell]) for cell in interleaved(wanted, repeat)]
