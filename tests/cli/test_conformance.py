import subprocess
import sys

import pytest

from ibpy._conformance.command import facts, suite, trial
from ibpy.lab._internal import ADAPTERS
from ibpy.lab.soft import SoftFabric

SMALL_SUITE = """
import os, pytest
pytestmark = pytest.mark.rdma

def test_good(): pass
def test_wrong(): assert 1 + 1 == 3, "\\x1b[2J"
def test_crash(): os.abort()
def test_missing(): pytest.skip("no such | feature")
@pytest.mark.xfail(reason="as the driver says")
def test_known(): assert False
"""

# Only the profile has --rdma-like among its options.
UNLIKE_ITS_PROFILE = """
import pytest
pytestmark = pytest.mark.rdma

def test_same(): pass
def test_other(pytestconfig): assert pytestconfig.option.rdma_like
def test_needs_a_second_host(pytestconfig): pytestconfig.option.rdma_like or pytest.skip()
"""


@pytest.fixture
def conformance(cli, tmp_path, monkeypatch):
    """Runs the command with `tests` for a suite, and gives its status, output and report."""

    def run(tests):
        (tmp_path / "suite").mkdir()
        (tmp_path / "suite/test_small.py").write_text(tests)
        monkeypatch.setattr(suite, "SUITE", tmp_path / "suite")
        status, output, _ = cli("conformance", "--device", "soft0")
        return status, output, " ".join((tmp_path / "ibpy-conformance.md").read_text().split())

    monkeypatch.chdir(tmp_path)
    return run


def test_every_outcome_is_reported_even_a_crash(conformance, tmp_path, monkeypatch):
    (tmp_path / "conftest.py").write_text("raise SystemExit('the surrounding project was loaded')")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-x")
    status, output, report = conformance(SMALL_SUITE)
    assert status == 1
    assert "soft0: 1 hold, 2 fail, 1 deviate as known, 1 skipped; no profile" in output
    for part in (
        "| holds | small: good |",
        "| FAILS | small: crash |",
        "| deviates [1] | small: known |",
        "1. as the driver says 2. no such | feature",
        "## soft0 fails small: wrong",
        "assert (1 + 1) == 3",
        "| Kernel |",
    ):
        assert part in report
    assert "\x1b" not in report


def test_the_report_says_where_a_device_differs_from_its_profile(conformance, monkeypatch):
    real, changes = (
        facts.of_device,
        iter([{"max_sge": 7, "fw_ver": "9"}]),
    )  # the first is the device
    monkeypatch.setattr(facts, "of_device", lambda name: real(name) | next(changes, {}))
    with SoftFabric.create(like="bnxt-re") as fabric, fabric.activated():
        status, output, report = conformance(UNLIKE_ITS_PROFILE)
    assert status == 1
    assert "1 hold, 1 fail, 0 deviate as known, 1 skipped" in output
    assert "differences from the profile bnxt-re: 2" in output
    assert "| max_sge | 7 | 6 | | small: other | FAILS | holds |" in report


@pytest.mark.parametrize("name", ADAPTERS)
def test_each_adapter_is_given_its_own_profile(name):
    with SoftFabric.create(like=name) as fabric, fabric.activated():
        found = facts.of_device("soft0")
    other_card = found | {"vendor_part_id": found["vendor_part_id"] + 4}
    assert trial.profile_for(other_card).name == name


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--device", "nothing0"], "cannot test nothing0"),
        (["--device", "soft0", "--output", "/missing/report.md"], "/missing/report.md: No such"),
    ],
)
def test_a_mistake_is_refused_before_any_test_runs(cli, arguments, said):
    status, output, errors = cli("conformance", *arguments)
    assert (status, output, said in errors) == (1, "", True)


def test_importing_ibpy_leaves_the_suite_alone():
    script = "import ibpy, ibpy.cli.conformance, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"ibpy._conformance", "pytest"} & set(modules)
