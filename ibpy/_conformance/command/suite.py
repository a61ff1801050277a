"""Runs the suite in a pytest of its own, whatever project or settings surround the user."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from ibpy._errors import Error
from ibpy.testing._summary import without_parameter

SUITE = Path(__file__).parents[1]

_SETTINGS = """\
[pytest]
markers = soak: takes long
timeout = 120
# Unlike a signal, this also ends a test that hangs in a driver.
timeout_method = thread
"""


@dataclass(frozen=True)
class Outcome:
    word: Literal["holds", "FAILS", "deviates", "skipped"]
    reason: str = ""


def on_device(name: str) -> dict[str, Outcome]:
    return _run(name, "--rdma-device")


def on_profile(name: str) -> dict[str, Outcome]:
    """In a lab, since only there does the embedded device have rdma_cm."""
    lab = sys.executable, "-m", "ibpy", "lab", "run", "--on", "soft", "--like", name, "--"
    return _run(name, "--rdma-like", lab)


def _run(device: str, option: str, prefix: Sequence[str] = ()) -> dict[str, Outcome]:
    """The outcomes by test. The tests run in a worker, so one that crashes fails alone."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with tempfile.TemporaryDirectory(prefix="ibpy-conformance-") as folder:
        settings, results = Path(folder, "pytest.ini"), Path(folder, "results.xml")
        settings.write_text(_SETTINGS)
        command = [sys.executable, "-m", "pytest", str(SUITE), "-c", str(settings)]
        command += [f"--rootdir={SUITE}", f"--confcutdir={SUITE}", "-o", f"cache_dir={folder}"]
        command += ["-p", "ibpy.testing", "-p", "pytest_timeout", "-p", "xdist.plugin"]
        command += ["-n1", "--max-worker-restart=100", "-m", "not soak", f"--junitxml={results}"]
        command += ["-qq", "--tb=short", "--no-summary", f"{option}={device}"]
        status = subprocess.call([*prefix, *command], cwd=folder, env=environment)
        if status not in (0, 1) or not results.exists():
            raise Error(f"the suite did not run to its end on {device}: pytest gave {status}")
        return _read(results, device)


def _read(results: Path, device: str) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = {}
    for case in ElementTree.parse(results).iter("testcase"):
        module = case.attrib["classname"].rpartition(".")[2].removeprefix("test_")
        name = without_parameter(case.attrib["name"], device).removeprefix("test_")
        # A test is listed a second time if its teardown fails too.
        if (test := f"{module}: {name}") not in outcomes or outcomes[test].word != "FAILS":
            outcomes[test] = _outcome(case)
    return outcomes


def _outcome(case: ElementTree.Element) -> Outcome:
    for child in case:
        if child.tag in ("failure", "error"):
            return Outcome("FAILS", child.text or child.attrib["message"])
    for child in case.iter("skipped"):
        expected = child.attrib["type"] == "pytest.xfail"
        return Outcome("deviates" if expected else "skipped", child.attrib["message"])
    return Outcome("holds")
