"""One or more runs, each later one compared with the first, and the files made from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ibpy._errors import InvalidArgument, system_errors
from ibpy.bench._report import page, spreadsheet
from ibpy.bench._results.between_runs import compare, other_settings
from ibpy.bench._results.run import Run
from ibpy.bench._results.store import document, holds_results, require_writable, write_atomically
from ibpy.bench._results.summary import FORMAT, Document


@dataclass(frozen=True)
class Destinations:
    report: Path | None
    figures: Path | None
    csv: Path | None
    trials_csv: Path | None

    def check(self, results: Sequence[Path]) -> None:
        """Fails before the work is done. No file may land on another, or on one of `results`."""
        taken = {path.resolve() for path in results}
        for path in filter(None, vars(self).values()):
            require_writable(path / "figure.svg" if path.is_dir() else path)
            if path.resolve() in taken:
                raise InvalidArgument(f"{path} is named twice; give each file a name of its own")
            if holds_results(path):
                raise InvalidArgument(f"{path} holds a saved run; name another file")
            taken.add(path.resolve())
        if self.report or self.figures:
            page.require_libraries()


class Report:
    """`runs` holds each run under its title."""

    def __init__(self, runs: Mapping[str, Run]) -> None:
        self.documents = {name: document(run) for name, run in runs.items()}
        self._runs = list(runs.values())
        baseline, *others = runs
        self.comparisons: list[Document] = [
            {
                "file": name,
                "baseline": baseline,
                "other_settings": other_settings(runs[baseline], runs[name]),
                "cells": compare(runs[baseline], runs[name]),
            }
            for name in others
        ]

    def as_json(self) -> Document:
        runs = list(self.documents.values())
        if not self.comparisons:
            return runs[0]
        return {"format": FORMAT, "runs": runs, "comparisons": self.comparisons}

    def write(self, files: Destinations) -> None:
        runs = list(self.documents.values())
        if files.csv:
            write_atomically(files.csv, spreadsheet.of_cells(runs))
        if files.trials_csv:
            write_atomically(
                files.trials_csv, spreadsheet.of_trials(zip(runs, self._runs, strict=True))
            )
        if files.report:
            write_atomically(files.report, page.to_html(self.documents, self.comparisons))
        if files.figures:
            _write_figures(runs, files.figures)


def _write_figures(runs: Sequence[Document], folder: Path) -> None:
    from ibpy.bench._report import plots

    with system_errors(f"cannot make {folder}"):
        folder.mkdir(exist_ok=True)
    for number, run in enumerate(runs, 1):
        prefix = f"run{number}-" if len(runs) > 1 else ""
        for plot in plots.all_plots(run):
            write_atomically(folder / f"{prefix}{plot.name}.svg", plot.svg)
