"""The best combination for each goal, with those that a run cannot tell from it."""

from collections.abc import Iterator
from typing import NamedTuple

from ibpy.bench._plan import Cell, Load
from ibpy.bench._results.measures import (
    CPU,
    LATENCY,
    LOADED_LATENCY,
    THROUGHPUT,
    Measure,
    fit_to_judge,
    typical,
)
from ibpy.bench._results.questions import Question
from ibpy.bench._results.verdicts import Judge

GOALS = {"throughput": THROUGHPUT, "latency": LATENCY, "cpu": CPU, "loaded latency": LOADED_LATENCY}


class Recommendation(NamedTuple):
    goal: str
    measure: Measure
    cell: Cell
    value: float
    rivals: list[Cell]  #: the cells that are not clearly worse


def recommend(judge: Judge, load: Load) -> Iterator[Recommendation]:
    for goal, wanted in GOALS.items():
        measure = fit_to_judge(wanted, judge.plan, load)
        if measure and (found := _best(judge, load, goal, measure)):
            yield found


def _best(judge: Judge, load: Load, goal: str, measure: Measure) -> Recommendation | None:
    medians = {cell: typical(measure, judge.trials(cell)) for cell in judge.plan.cells(load)}
    values = {cell: median.value for cell, median in medians.items() if median and median.value}
    ranked = sorted(values, key=values.__getitem__, reverse=measure.higher_is_better)
    # A cell that is in no question has had too few repeats for its lead to be more than luck.
    asked = {cell for a, b, asks in judge.questions if asks is measure for cell in (a, b)}
    eligible = [cell for cell in ranked if cell in asked] if judge.plan.time_budget else ranked
    best = next(iter(eligible), None)
    if not best or judge.is_capped(Question(best, best, measure)):
        return None

    def clearly_worse(cell: Cell) -> bool:
        answer = judge.answer_aside(Question(best, cell, measure))
        return answer is not None and answer.winner_and_loser == (best, cell)

    rivals = [cell for cell in ranked if cell != best and not clearly_worse(cell)]
    if judge.plan.time_budget and len(rivals) == len(ranked) - 1 > 0:
        return None  # it is not known to be better than anything
    return Recommendation(goal, measure, best, values[best], rivals)
