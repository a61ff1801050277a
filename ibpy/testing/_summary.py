"""The end of a run: what ran on which device, what was skipped, idle faults, and the table."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from ibpy.testing._selection import selection

DEVICE_PROPERTY = "rdma_device"
_NOTE_PROPERTY = "rdma_note"


def add_note(item: pytest.Item, text: str) -> None:
    """A line for the summary. As a property it also gets there from xdist's workers."""
    if (_NOTE_PROPERTY, text) not in item.user_properties:
        item.user_properties.append((_NOTE_PROPERTY, text))


@dataclass(frozen=True)
class _Outcome:
    word: str
    """holds, FAILS, deviates (an expected failure) or skipped."""
    reason: str = ""


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._outcomes: dict[str, dict[str, _Outcome]] = {}  # by device, then by test
        self._notes: list[str] = []
        self._none_ran = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        device = str(dict(report.user_properties).get(DEVICE_PROPERTY, ""))
        if device and (report.when == "call" or not report.passed):
            outcomes = self._outcomes.setdefault(device, {})
            test = without_parameter(report.nodeid, device)
            if report.failed or test not in outcomes:
                outcomes[test] = _outcome(report)
        if report.when == "teardown":
            notes = (text for name, text in report.user_properties if name == _NOTE_PROPERTY)
            self._notes += (f"{report.nodeid}: {note}" for note in notes)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        option = self._config.option
        if option.rdma_required and not option.collectonly and exitstatus == pytest.ExitCode.OK:
            words = {o.word for outcomes in self._outcomes.values() for o in outcomes.values()}
            if words <= {"skipped"}:
                self._none_ran = True
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._outcomes or self._none_ran:
            terminalreporter.section("rdma")
        if self._outcomes and self._config.option.rdma_table:
            terminalreporter.line("\n".join(self._table()))
        for line in self._counts():
            terminalreporter.line(line)
        for note in self._notes:
            terminalreporter.line(note, yellow=True)
        if self._none_ran:
            terminalreporter.line("--rdma-required fails this run: no RDMA test ran", red=True)

    def _counts(self) -> Iterator[str]:
        if self._outcomes and self._config.pluginmanager.has_plugin("dsession"):
            yield from selection(self._config).describe()  # xdist's header cannot say it
        for device, outcomes in sorted(self._outcomes.items()):
            skips = Counter(o.reason for o in outcomes.values() if o.word == "skipped")
            yield f"{device}: {len(outcomes) - skips.total()} ran, {skips.total()} skipped"
            yield from (f"  {count:4} {reason}" for reason, count in skips.most_common())

    def _table(self) -> Iterator[str]:
        from importlib.metadata import version

        devices = sorted(self._outcomes)
        tests = sorted({test for outcomes in self._outcomes.values() for test in outcomes})
        folder = len(os.path.commonpath([Path(test.partition("::")[0]).parent for test in tests]))
        notes: dict[str, int] = {}

        def cell(outcome: _Outcome | None) -> str:
            if outcome and outcome.reason:
                return f"{outcome.word} [{notes.setdefault(outcome.reason, len(notes) + 1)}]"
            return outcome.word if outcome else "-"

        rows = [[*devices, "test"]]
        for test in tests:
            cells = (cell(self._outcomes[device].get(test)) for device in devices)
            rows.append([*cells, test[folder:].lstrip("/")])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield f"ibpy {version('ibpy')} on Linux {os.uname().release} {os.uname().machine}\n"
        yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        yield ""
        yield from (f"[{number}] {reason}" for reason, number in notes.items())


def _outcome(report: pytest.TestReport) -> _Outcome:
    if not report.skipped:
        return _Outcome("holds" if report.passed else "FAILS")
    if hasattr(report, "wasxfail"):
        return _Outcome("deviates", report.wasxfail.removeprefix("reason: "))
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
    return _Outcome("skipped", reason.removeprefix("Skipped: "))


def without_parameter(nodeid: str, device: str) -> str:
    """test[rxe0] gives test, and test[rxe0-64] gives test[64]."""
    name = re.escape(device)
    return re.sub(rf"\[{name}\]$|(?<=\[){name}-|-{name}(?=[-\]])", "", nodeid, count=1)
