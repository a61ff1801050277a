"""Runs the C scenarios against the device, built with sanitizers."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from ibpy.lab.faults import Faults
from ibpy.lab.soft._trace import read_traces

HERE = Path(__file__).parent
SOURCES = sorted(HERE.glob("scenarios/*.c"))
SCENARIOS = sorted(
    name for file in SOURCES for name in re.findall(r"^SCENARIO\((\w+)\)", file.read_text(), re.M)
)
NOBODY = 65534


@pytest.fixture(scope="module")
def run(sanitized):
    program = sanitized("scenarios", SOURCES)

    def run(scenario, *, prefix=(), env=os.environ, **options):
        env = {**env, "IBPY_DEVICE": "soft0", "TSAN_OPTIONS": "die_after_fork=0"}
        command = [*prefix, *program, scenario]
        result = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=120, **options
        )
        assert result.returncode == 0, result.stderr

    return run


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(run, fabric, scenario):
    run(scenario)
    files = {file.name for file in fabric.directory.iterdir() if file.is_file()}
    assert files - {"cm-ports"} == {"fabric"}


@pytest.mark.parametrize("between", ["threads", "processes"])
def test_rc_delivers_exactly_once_and_in_order_on_a_bad_network(run, fabric, between):
    with Faults("soft0") as faults:
        faults.impair(drop=0.005, duplicate=0.01, reorder=0.002, seed=4, reliable=True)
        run(f"mixed_traffic_between_{between}")
        counts = faults.counters()
    for suffered in "dropped_by_fault", "duplicated_by_fault", "sequence_naks":
        assert counts[suffered] > 100


def test_a_capture_a_trace_and_a_delay_under_the_sanitizers(run, fabric, tmp_path, monkeypatch):
    monkeypatch.setenv("IBPY_SOFT_TRACE", str(tmp_path))
    with Faults("soft0") as faults, fabric.capture(tmp_path / "all.pcap"):
        faults.impair(delay=0.002, reliable=True)
        run("rc_carries_every_size")
        run("atomics_return_the_old_value")
        assert (tmp_path / "all.pcap").stat().st_size > faults.counters()["tx_bytes"] > 2**21
    assert [bool(trace.frames and trace.qps) for trace in read_traces(tmp_path)] == [True, True]


@pytest.mark.parametrize("prefix", [[], ["unshare", "--user", "--map-root-user", "--net"]], ids=str)
def test_the_default_fabric_needs_no_root(run, prefix):
    user = {} if os.geteuid() else {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    if subprocess.run([*prefix, "true"], **user).returncode:
        pytest.skip("user namespaces are forbidden here")
    run("one_sided_requests_need_nothing_from_the_target", prefix=prefix, env={}, cwd="/", **user)
