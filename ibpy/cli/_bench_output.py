"""What `ibpy bench` shows: progress while it measures, and then the results."""

import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import click

from ibpy._errors import InvalidArgument
from ibpy._text import printable
from ibpy.bench import Run, _page, _tables, compare, document
from ibpy.bench._plan import Cell
from ibpy.bench._store import holds_results, require_writable, write_whole
from ibpy.bench._summary import FORMAT, Document, other_settings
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
        if then < done < total:
            line += f", about {(now - since) / (done - then) * (total - done):.0f} s left"
        line += f": {printable(str(cell))}"
        if self._at_terminal:
            click.echo(f"\r{line[:79]}\x1b[K", err=True, nl=False)
        elif self._logging and (now >= self._next_line or done == total):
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
    report: Path | None
    csv: Path | None

    def check(self, results: Sequence[Path]) -> None:
        """Fails before the work is done. No output may land on another, or on one of `results`."""
        taken = {path.resolve() for path in results}
        for path in filter(None, (self.report, self.csv)):
            require_writable(path)
            if path.resolve() in taken:
                raise InvalidArgument(f"{path} is named twice; give each file a name of its own")
            if holds_results(path):
                raise InvalidArgument(f"{path} holds a saved run; name another file")
            taken.add(path.resolve())
        if self.report:
            _page.require_libraries()

    def show(self, runs: Mapping[str, Run]) -> None:
        """Shows each run under its name, and every later one against the first."""
        documents = {name: document(run) for name, run in runs.items()}
        baseline, *others = runs
        comparisons = [
            {
                "file": name,
                "baseline": baseline,
                "other_settings": other_settings(runs[baseline], runs[name]),
                "cells": compare(runs[baseline], runs[name]),
            }
            for name in others
        ]
        try:
            if self.csv:
                write_whole(self.csv, _tables.to_csv(list(documents.values())))
            if self.report:
                write_whole(self.report, _page.to_html(documents, comparisons))
        finally:  # a full disk must not cost the results too
            if not self.as_json:
                _print_tables(documents, comparisons)
            elif others:
                print_json(
                    {"format": FORMAT, "runs": list(documents.values()), "comparisons": comparisons}
                )
            else:
                print_json(documents[baseline])


def _print_tables(documents: Mapping[str, Document], comparisons: Sequence[Document]) -> None:
    for name, run in documents.items():
        click.echo(printable(f"{name}: " * bool(comparisons) + _tables.heading(run)) + "\n")
        for table in _tables.all_tables(run):
            show_table(table)
        for caveat in run["caveats"]:
            click.echo(f"Note: {printable(caveat)}")
    for compared in comparisons:
        click.echo()
        show_table(_tables.comparison(compared))


def show_table(table: _tables.Table) -> None:
    click.echo(printable(table.title))
    print_table(table.headings, table.rows)
    click.echo()
