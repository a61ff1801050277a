"""What `ibpy bench` shows: progress while it measures, and then the results."""

import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import click

from ibpy._text import printable
from ibpy.bench import Run
from ibpy.bench._internal import Cell, Destinations, Report, tables
from ibpy.cli._output import print_json, print_table

LOG_EVERY = 10  # seconds between lines of progress where there is no terminal


class Progress:
    """One line on standard error: redrawn at a terminal, and repeated now and then in a log."""

    def __init__(self, *, logging: bool = True) -> None:
        self._logging = logging
        self._at_terminal = sys.stderr.isatty()
        self._first: tuple[float, int] | None = None
        self._next_line = 0.0

    def __call__(self, run: Run, cell: Cell) -> None:
        now, done = time.monotonic(), len(run.trials) // run.pairs
        total = run.plan.repeats * len(run.plan.cells() + run.plan.twins())
        self._first = since, then = self._first or (now, done)
        line = f"trial {done} of {total}"
        if budget := run.plan.time_budget:
            line = f"trial {done}, {run.spent:.0f} of {budget:g} s"
        elif then < done < total:
            line += f", about {(now - since) / (done - then) * (total - done):.0f} s left"
        line += f": {printable(str(cell))}"
        if self._at_terminal:
            click.echo(f"\r{line[:79]}\x1b[K", err=True, nl=False)
        elif self._logging and (now >= self._next_line or (done == total and not budget)):
            self._next_line = now + LOG_EVERY
            click.echo(line, err=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._at_terminal:
            click.echo("\r\x1b[K", err=True, nl=False)


@dataclass(frozen=True)
class Outputs:
    as_json: bool
    files: Destinations

    def show(self, runs: Mapping[str, Run]) -> None:
        report = Report(runs)
        try:
            report.write(self.files)
        finally:  # a full disk must not cost the results too
            if self.as_json:
                print_json(report.as_json())
            else:
                _print_tables(report)


def _print_tables(report: Report) -> None:
    for name, run in report.documents.items():
        for reason in run["untrusted_because"]:
            click.echo(f"UNTRUSTED: {printable(reason)}")
        click.echo(printable(f"{name}: " * bool(report.comparisons) + tables.heading(run)) + "\n")
        for table in tables.all_tables(run):
            show_table(table)
        for caveat in run["caveats"]:
            click.echo(f"Note: {printable(caveat)}")
    for compared in report.comparisons:
        click.echo()
        show_table(tables.comparison(compared))


def show_table(table: tables.Table) -> None:
    click.echo(printable(table.title))
    print_table(table.headings, table.rows)
    click.echo()
