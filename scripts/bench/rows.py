"""One line of `make bench`: a figure of ibpy's, what it is held against, and the verdict."""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass

from ibpy.bench._report.tables import number
from ibpy.cli._output import print_table

FLAT = 1.5
"""How much dearer a crowd may make one message: enough for cache misses, but for no search."""


@dataclass(frozen=True)
class Row:
    measure: str
    unit: str
    ibpy: float
    against: str | None = None
    baseline: float | None = None
    ratio: float | None = None
    """ibpy's figure over the baseline's: the median of the pairs."""
    ratios: Sequence[float] = ()
    target: str | None = None
    holds: bool | None = None

    @property
    def range(self) -> str:
        return f"{min(self.ratios):.3g} to {max(self.ratios):.3g}" if len(self.ratios) > 1 else ""


def paired(
    measure: str,
    unit: str,
    against: str,
    pairs: Sequence[tuple[float, float]],
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Row:
    """From (ibpy, baseline) figures that were taken in turns, and a bound on their ratio."""
    ratios = [ours / theirs for ours, theirs in pairs]
    ratio = statistics.median(ratios)
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    target, holds = _judge(ratio, at_least, at_most)
    return Row(measure, unit, ours, against, theirs, ratio, ratios, target, holds)


def alone(
    measure: str,
    unit: str,
    figure: float,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Row:
    """From a figure that has no baseline, and a bound on the figure itself."""
    target, holds = _judge(figure, at_least, at_most)
    return Row(measure, unit, figure, target=target and f"{target} {unit}", holds=holds)


def in_turns(
    ours: Callable[[], float], theirs: Callable[[], float], rounds: int
) -> list[tuple[float, float]]:
    """Each goes first in every other round."""
    pairs = []
    for turn in range(rounds):
        figures = {run: run() for run in ((ours, theirs) if turn % 2 else (theirs, ours))}
        pairs.append((figures[ours], figures[theirs]))
    return pairs


def _judge(
    value: float, at_least: float | None, at_most: float | None
) -> tuple[str | None, bool | None]:
    if at_least is not None:
        return f">= {at_least:.3g}", value >= at_least
    if at_most is not None:
        return f"<= {at_most:.3g}", value <= at_most
    return None, None


def show(rows: Iterable[Row], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps([asdict(row) for row in rows], indent=2))
        return
    print_table(
        ("Measure", "ibpy", "Against", "Theirs", "Ratio", "Range", "Target", ""),
        (
            (
                row.measure,
                f"{number(row.ibpy)} {row.unit}",
                row.against or "",
                "" if row.baseline is None else number(row.baseline),
                "" if row.ratio is None else f"{row.ratio:.3g}",
                row.range,
                row.target or "",
                {True: "holds", False: "MISSED", None: ""}[row.holds],
            )
            for row in rows
        ),
    )
