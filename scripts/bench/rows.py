"""One line of `make bench`: a figure of ibpy's, what it is held against, and the verdict."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from ibpy.cli._output import print_table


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
    target, holds = None, None
    if at_least is not None:
        target, holds = f">= {at_least:.3g}", ratio >= at_least
    elif at_most is not None:
        target, holds = f"<= {at_most:.3g}", ratio <= at_most
    return Row(measure, unit, ours, against, theirs, ratio, ratios, target, holds)


def show(rows: Iterable[Row], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps([asdict(row) for row in rows], indent=2))
        return
    print_table(
        ("Measure", "ibpy", "Against", "Theirs", "Ratio", "Range", "Target", ""),
        (
            (
                row.measure,
                f"{row.ibpy:.4g} {row.unit}",
                row.against or "",
                "" if row.baseline is None else f"{row.baseline:.4g}",
                "" if row.ratio is None else f"{row.ratio:.3g}",
                f"{min(row.ratios):.3g} to {max(row.ratios):.3g}" if len(row.ratios) > 1 else "",
                row.target or "",
                {True: "holds", False: "MISSED", None: ""}[row.holds],
            )
            for row in rows
        ),
    )
