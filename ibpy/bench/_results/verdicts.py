"""What a run's trials say to its questions."""

import math
from dataclasses import dataclass
from functools import cached_property

from ibpy.bench._plan import Cell
from ibpy.bench._results.measures import (
    LOSSLESS_THROUGHPUT,
    Measure,
    generator_limited,
    gil_share,
    paired,
)
from ibpy.bench._results.questions import Question, questions, self_checks
from ibpy.bench._results.run import Run, Trial
from ibpy.bench._results.statistics import CONFIDENCE, Estimate, paired_ratio, sequential_ratio

A_IS_BETTER, B_IS_BETTER = "a is better", "b is better"
NO_DIFFERENCE, NOT_SETTLED = "no difference", "not settled"


@dataclass(frozen=True)
class Answer:
    question: Question
    ratio: Estimate  #: a over b
    repeats: int
    margin: float

    @property
    def verdict(self) -> str:
        low, high = self.ratio.interval or (0, math.inf)
        if 1 / (1 + self.margin) <= low and high <= 1 + self.margin:
            return NO_DIFFERENCE
        if not self.ratio.direction:
            return NOT_SETTLED
        a_is_higher = self.ratio.direction > 0
        return A_IS_BETTER if a_is_higher == self.question.measure.higher_is_better else B_IS_BETTER

    @property
    def winner_and_loser(self) -> tuple[Cell, Cell] | None:
        a, b, _ = self.question
        return {A_IS_BETTER: (a, b), B_IS_BETTER: (b, a)}.get(self.verdict)


class Judge:
    """Reads a run as it stands.

    The questions share one chance of error between them, by Bonferroni's rule. So with 95%
    confidence all of their intervals hold, all of the time.
    """

    def __init__(self, run: Run) -> None:
        self.plan = run.plan
        self.measured = run.by_cell()
        self.questions = questions(run.plan)

    @cached_property
    def answers(self) -> list[Answer]:
        """To the questions that have been measured, and that the generator does not cap."""
        found = (self.answer(q) for q in self.questions if not self.is_capped(q))
        return [answer for answer in found if answer]

    @property
    def open_questions(self) -> list[Question]:
        settled = {answer.question for answer in self.answers if answer.verdict != NOT_SETTLED}
        return [q for q in self.questions if q not in settled and not self.is_capped(q)]

    def failed_self_checks(self) -> list[Answer]:
        checks = self_checks(self.plan)
        found = (self.answer_aside(check, among=len(checks)) for check in checks)
        return [answer for answer in found if answer and answer.winner_and_loser]

    def answer(self, question: Question, among: int | None = None) -> Answer | None:
        """None if the two cells have no repeat in common."""
        if not (pairs := self._pairs(question)):
            return None
        alpha = (1 - CONFIDENCE) / max(among or len(self.questions), 1)
        margin = self._margin(question.measure)
        return Answer(question, sequential_ratio(pairs, alpha), len(pairs), margin)

    def answer_aside(self, question: Question, among: int | None = None) -> Answer | None:
        """For claims, checks and rivals. A fixed number of repeats gets Student's interval."""
        if self.plan.time_budget or not (pairs := self._pairs(question)):
            return self.answer(question, among)
        return Answer(question, paired_ratio(pairs), len(pairs), self._margin(question.measure))

    def is_capped(self, question: Question) -> bool:
        a, b, measure = question
        return measure is LOSSLESS_THROUGHPUT and all(
            generator_limited(self.trials(cell)) for cell in (a, b)
        )

    def gil_may_explain(self, answer: Answer) -> bool:
        """Whether the loser's longer wait for the GIL is at least half of its distance behind."""
        if not (cells := answer.winner_and_loser):
            return False
        winners, losers = (gil_share(self.trials(cell)) for cell in cells)
        if winners is None or losers is None:
            return False
        ratio = answer.ratio.value
        return losers - winners >= (1 - (ratio if ratio < 1 else 1 / ratio)) / 2

    def trials(self, cell: Cell) -> list[Trial]:
        return self.measured.get(cell, [])

    def _pairs(self, question: Question) -> list[tuple[float, float]]:
        return paired(question.measure, self.trials(question.a), self.trials(question.b))

    def _margin(self, measure: Measure) -> float:
        return self.plan.margin or measure.margin
