"""Writes a run's figures into the tables of docs/performance.md.

The page decides which rows stand where. A comment such as `<!-- make bench: soft -->` names the
section for the tables after it, and a line is the row with its measure and its peer.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from rows import Row

from ibpy.bench._report.tables import number

PAGE = Path(__file__).parents[2] / "docs/performance.md"
_MARK = re.compile(r"<!-- make bench: (\S+) -->")


def write(section: str, rows: Iterable[Row]) -> None:
    text, remarks = rewritten(PAGE.read_text(), section, rows)
    PAGE.write_text(text)
    for remark in remarks:
        print(f"{PAGE.name}: a row of {section} {remark}", file=sys.stderr)


def rewritten(page: str, section: str, rows: Iterable[Row]) -> tuple[str, list[str]]:
    """The page with these figures, and a remark on each row or line that has no partner."""
    unplaced = {(row.measure, row.against or ""): row for row in rows}
    lines, remarks, current = page.splitlines(), [], None
    for index, line in enumerate(lines):
        if mark := _MARK.fullmatch(line):
            current = mark[1]
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if current != section or len(cells) != 5 or cells[0] in ("Measure", "---"):
            continue
        if row := unplaced.pop((cells[0].replace("`", ""), cells[2].rpartition(":")[0]), None):
            lines[index] = _line(cells[0], row)
        else:
            remarks.append(f"was not measured, and is out of date: {line}")
    remarks += [f"is not on the page: {_line(row.measure, row)}" for row in unplaced.values()]
    return "\n".join(lines) + "\n", remarks


def _line(title: str, row: Row) -> str:
    target = (row.target or "").replace(">=", "≥").replace("<=", "≤")
    cells = (
        title,
        f"{number(row.ibpy)} {row.unit}".replace(" /", "/"),
        f"{row.against}: {number(row.baseline)}" if row.against else "",
        "" if row.ratio is None else f"{row.ratio:.3g}" + (row.range and f" ({row.range})"),
        f"{target}, **missed**" if row.holds is False else target,
    )
    return "".join(f"| {cell} " if cell else "| " for cell in cells) + "|"
