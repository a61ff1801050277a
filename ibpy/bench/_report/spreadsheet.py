"""Runs as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from ibpy._text import printable
from ibpy.bench._results.run import Run
from ibpy.bench._results.summary import Document, describe_trial

_SETTINGS = "size", "rate_mbps", "streams", "budget", "queue_depth"
_LATENCIES = {"latency_us": "round_trip", "loaded_latency_us": "loaded_round_trip"}


def of_cells(runs: Sequence[Document]) -> str:
    return _text([_about(run) | dict(_columns(cell)) for run in runs for cell in run["results"]])


def of_trials(runs: Iterable[tuple[Document, Run]]) -> str:
    return _text(
        [
            _about(document) | dict(_columns(describe_trial(trial, run.plan)))
            for document, run in runs
            for trial in run.trials
        ]
    )


def _about(run: Document) -> Document:
    return (
        {"started": run["started"], "fabric": run["fabric"], "emulated": run["emulated"]}
        | {"devices": " ".join(dict.fromkeys(node["device"] for node in run["nodes"]))}
        | {name: run["plan"]["settings"][name] for name in _SETTINGS}
    )


def _text(rows: Sequence[Document]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else [])
    writer.writeheader()
    writer.writerows({name: _escape_formula(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _columns(result: Document) -> Iterator[tuple[str, object]]:
    for name, value in result.items():
        if name.endswith("_interval"):
            yield from zip((f"{name}_low", f"{name}_high"), value or (None, None), strict=True)
        elif prefix := _LATENCIES.get(name):
            yield f"{prefix}_samples", value["samples"]
            yield from ((f"{prefix}_{k}_us", v) for k, v in value.items() if k != "samples")
        elif not isinstance(value, list):
            yield name, value


def _escape_formula(value: object) -> object:
    """Keeps a spreadsheet from taking text for a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
