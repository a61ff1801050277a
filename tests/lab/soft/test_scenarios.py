"""Runs the C scenarios against the device, built with sanitizers.

IBPY_SANITIZE=thread chooses ThreadSanitizer instead.
"""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from ibpy.lab.faults import Faults
from tests.lab.soft.support import need

HERE = Path(__file__).parent
SOURCES = [*HERE.glob("scenarios/*.c"), *HERE.parents[2].glob("native/soft/**/*.c")]
SCENARIOS = sorted(
    name for file in SOURCES for name in re.findall(r"^SCENARIO\((\w+)\)", file.read_text(), re.M)
)
SANITIZERS = os.environ.get("IBPY_SANITIZE", "address,undefined")
NOBODY = 65534


@pytest.fixture(scope="module")
def run():
    # Not under pytest's own folder, which other users cannot enter.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        program = Path(folder, "scenarios")
        flags = ["-std=gnu11", "-Og", "-g", f"-fsanitize={SANITIZERS}", "-fno-sanitize-recover=all"]
        subprocess.run([need("gcc"), *flags, *SOURCES, "-pthread", "-o", program], check=True)
        program.chmod(0o755)
        # Sanitizers older than the kernel cannot cope with its address randomisation.
        steady = [setarch, "-R"] if (setarch := shutil.which("setarch")) else []
        if steady and subprocess.run([*steady, "true"], capture_output=True).returncode:
            steady = []

        def run(scenario, *, prefix=(), env=os.environ, **options):
            env = {**env, "IBPY_DEVICE": "soft0", "TSAN_OPTIONS": "die_after_fork=0"}
            command = [*prefix, *steady, program, scenario]
            result = subprocess.run(
                command, env=env, capture_output=True, text=True, timeout=120, **options
            )
            assert result.returncode == 0, result.stderr

        yield run


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(run, fabric, scenario):
    run(scenario)
    assert [file.name for file in fabric.directory.iterdir() if file.is_file()] == ["fabric"]


@pytest.mark.parametrize("between", ["threads", "processes"])
def test_rc_delivers_exactly_once_and_in_order_on_a_bad_network(run, fabric, between):
    with Faults("soft0") as faults:
        faults.impair(drop=0.005, duplicate=0.01, reorder=0.002, seed=4, reliable=True)
        run(f"mixed_traffic_between_{between}")
        counts = faults.counters()
    for suffered in "dropped_by_fault", "duplicated_by_fault", "sequence_naks":
        assert counts[suffered] > 100


def test_a_capture_and_a_delay_under_the_sanitizers(run, fabric, tmp_path):
    with Faults("soft0") as faults, fabric.capture(tmp_path / "all.pcap"):
        faults.impair(delay=0.002, reliable=True)
        run("rc_carries_every_size")
        run("atomics_return_the_old_value")
        assert (tmp_path / "all.pcap").stat().st_size > faults.counters()["tx_bytes"] > 2**21


@pytest.mark.parametrize("prefix", [[], ["unshare", "--user", "--map-root-user", "--net"]], ids=str)
def test_the_default_fabric_needs_no_root(run, prefix):
    user = {} if os.geteuid() else {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    if subprocess.run([*prefix, "true"], **user).returncode:
        pytest.skip("user namespaces are forbidden here")
    run("one_sided_requests_need_nothing_from_the_target", prefix=prefix, env={}, cwd="/", **user)
