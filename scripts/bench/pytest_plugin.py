"""How long a test takes that starts a C server and client on the embedded device."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from rows import Row, alone

EXAMPLE = Path(__file__).parents[2] / "examples/c"
TEST = f"{EXAMPLE}/test_server.py::test_the_server_answers_in_capitals"
ROUNDS = 5


def run_alone() -> tuple[float, float]:
    """Seconds for the test, from set-up to teardown, and for all of its pytest process."""
    with tempfile.NamedTemporaryFile() as report:
        options = "--rdma-device=soft0", f"--junit-xml={report.name}"
        start = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "pytest", *options, TEST])
        whole = time.perf_counter() - start
        (case,) = ElementTree.parse(report.name).iter("testcase")
    if case.find("skipped") is not None:
        sys.exit(f"{TEST} was skipped")
    return float(case.attrib["time"]), whole


def costs() -> Iterator[Row]:
    """As the only test of its run, it also pays for making the fabric."""
    subprocess.check_output(["make", "-C", EXAMPLE])
    tests, wholes = zip(*(run_alone() for _ in range(ROUNDS)), strict=True)
    yield alone("A test of a C server and client", "s", statistics.median(tests), at_most=1)
    yield alone("The same, with pytest's start and end", "s", statistics.median(wholes))
