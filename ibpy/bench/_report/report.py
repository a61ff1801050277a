"""One or more runs, each later one compared with the first, and the files made from them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ibpy._errors import InvalidArgument
from ibpy.bench._report import page, tables
from ibpy.bench._results.run import Run
from ibpy.bench._results.store import document, holds_results, require_writable, write_atomically
from ibpy.bench._results.summary import FORMAT, Document, compare, other_settings


class Report:
    """`runs` holds each run under its title."""

    def __init__(self, runs: Mapping[str, Run]) -> None:
        self.documents = {name: document(run) for name, run in runs.items()}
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

    def write(self, *, html: Path | None, csv: Path | None) -> None:
        if csv:
            write_atomically(csv, tables.to_csv(list(self.documents.values())))
        if html:
            write_atomically(html, page.to_html(self.documents, self.comparisons))


def check_destinations(results: Sequence[Path], *, html: Path | None, csv: Path | None) -> None:
    """Fails before the work is done. No file may land on another, or on one of `results`."""
    taken = {path.resolve() for path in results}
    for path in filter(None, (html, csv)):
        require_writable(path)
        if path.resolve() in taken:
            raise InvalidArgument(f"{path} is named twice; give each file a name of its own")
        if holds_results(path):
            raise InvalidArgument(f"{path} holds a saved run; name another file")
        taken.add(path.resolve())
    if html:
        page.require_libraries()
