"""The report, as Markdown that reads well unrendered too."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ibpy._conformance.command import facts
from ibpy._conformance.command.suite import Outcome
from ibpy._conformance.command.trial import Trial
from ibpy._text import printable


def summary(trial: Trial) -> str:
    words = Counter(outcome.word for outcome in trial.device.outcomes.values())
    counts = (
        f"{words['holds']} hold, {words['FAILS']} fail, {words['deviates']} deviate as known, "
        f"{words['skipped']} skipped"
    )
    if not trial.profile:
        return f"{trial.device.name}: {counts}; no profile models it"
    differences = f"differences from the profile {trial.profile.name}: {len(trial.differences())}"
    return f"{trial.device.name}: {counts}; {differences}"


def render(trials: Sequence[Trial]) -> str:
    return "\n\n".join(_blocks(trials)) + "\n"


def _blocks(trials: Sequence[Trial]) -> Iterator[str]:
    yield "# ibpy conformance report"
    yield "\n".join(f"- {summary(trial)}" for trial in trials)
    yield "## Versions"
    yield _table(["Of", "Version"], facts.versions().items())
    for trial in trials:
        if trial.profile and (differences := trial.differences()):
            yield f"## Where {trial.device.name} differs from its profile"
            yield _table(["In", trial.device.name, trial.profile.name], differences)

    devices = [trial.device for trial in trials]
    names = [device.name for device in devices]
    yield "## Devices"
    keys = dict.fromkeys(key for device in devices for key in device.facts)
    yield _table(["Fact", *names], ([k, *(d.facts.get(k, "-") for d in devices)] for k in keys))

    notes: dict[str, int] = {}

    def cell(outcome: Outcome | None) -> str:
        if outcome and outcome.word in ("deviates", "skipped"):
            return f"{outcome.word} [{notes.setdefault(outcome.reason, len(notes) + 1)}]"
        return outcome.word if outcome else "-"

    yield "## Tests"
    tests = sorted({test for device in devices for test in device.outcomes})
    yield _table(
        [*names, "Test"], ([*(cell(d.outcomes.get(t)) for d in devices), t] for t in tests)
    )
    yield "\n".join(f"{number}. {printable(reason)}" for reason, number in notes.items())
    for trial in trials:
        for test, text in trial.failures.items():
            yield f"## {trial.device.name} fails {test}"
            yield textwrap.indent("\n".join(map(printable, text.splitlines())), "    ")


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [
        [printable(str(cell)).replace("|", r"\|") for cell in row] for row in (headings, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
