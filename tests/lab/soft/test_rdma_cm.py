"""The device's rdma_cm under the sanitizers: the conformance cases, and those in rdma_cm/."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import ibpy.lab
from ibpy._conformance.rdma_cm import runner
from ibpy.lab.faults import Faults
from tests.lab.ibsim.support import needs_ibsim
from tests.lab.soft.support import need
from tests.lab.soft.test_capture import decode
from tests.waiting import eventually

SOURCES = [*runner.SOURCES, *sorted(Path(__file__).parent.glob("rdma_cm/*.c"))]
CASES = runner.cases_in(SOURCES)
OPTIONS = {
    "LD_PRELOAD": "",  # the device is in the program
    "ASAN_OPTIONS": "detect_leaks=0",  # the cases destroy only what they must
    "TSAN_OPTIONS": "die_after_fork=0",
}


def needing(*needs):
    return [case for case, need in CASES.items() if need in needs]


@pytest.fixture(scope="module")
def program(sanitized):
    return sanitized("cases", SOURCES, "-rdynamic", "-lrdmacm")


def run(program, fabric, case):
    with Faults("soft0", fabric) as faults:
        command = *program, case, "192.0.2.1", "192.0.2.2"
        runner.run(command, os.environ | OPTIONS, client=faults, server=faults.on("soft1"))


@pytest.mark.parametrize(
    "case", [*needing("roce"), *(pytest.param(c, marks=pytest.mark.soak) for c in needing("soak"))]
)
def test_on_roce(program, fabric, case):
    run(program, fabric, case)


@pytest.mark.parametrize(
    "case", needing("any", "infiniband_cm", "infiniband", "two_devices", "lab_wire", "removable")
)
def test_on_infiniband(program, subnet, case):
    run(program, subnet, case)


@pytest.fixture(scope="module")
def ibsim():
    with ibpy.lab.fabric("ibsim").up() as variables:
        yield os.environ | variables


@needs_ibsim
@pytest.mark.parametrize("case", needing("opensm"))
def test_with_opensm(program, ibsim, case, tmp_path):
    def expect_group(wanted):
        command = need("saquery"), "-g"
        eventually(
            lambda: (
                (
                    b"ff12:4001:ffff::f01:209"
                    in subprocess.check_output(command, env=ibsim, cwd=tmp_path)
                )
                == wanted
            )
        )

    command = *program, case, "192.0.2.2", "192.0.2.2"
    runner.run(command, ibsim | OPTIONS, expect_group=expect_group)


@pytest.mark.parametrize("link", ["fabric", "subnet"])
def test_a_capture_shows_the_handshake(program, link, request, tmp_path):
    fabric, file = request.getfixturevalue(link), tmp_path / "cm.pcap"
    with fabric.capture(file):
        run(program, fabric, "a_disconnect_waits_for_the_other_end_and_then_for_timewait")
        run(program, fabric, "a_port_without_a_listener_refuses")
    fields = "req.ip_cm.sip4", "req.ip_cm.dip4", "req.rnrretrcount", "rej.reason"
    request = ["0x0010", "192.0.2.1", "192.0.2.2", "0x07"]
    assert decode(file, "infiniband.mad.attributeid", *(f"infiniband.cm.{f}" for f in fields)) == [
        request, ["0x0013"], ["0x0014"], ["0x0015"], ["0x0016"], request, ["0x0012", "0x0008"],
    ]  # fmt: skip


def test_the_command_injects_connection_faults(fabric):
    def fault(*options):
        command = sys.executable, "-m", "ibpy", "soft", "fault", "soft1", *options
        return subprocess.run(command, capture_output=True, text=True)

    assert (
        fault("--fail-connect", "no-route", "--delay-connect", "0.01", "--disconnect").returncode
        == 0
    )
    rping = need("rping"), "-c", "-a", "192.0.2.2"
    said = subprocess.run(rping, env=os.environ | fabric.environment(), capture_output=True)
    assert b"RDMA_CM_EVENT_ROUTE_ERROR" in said.stderr
    assert "be one of no-address, no-route, rejected" in fault("--fail-connect", "badly").stderr
    assert "must be from 0 to 60" in fault("--delay-connect", "2m").stderr
