"""`ibpy soft`."""

import json
import signal
import subprocess
import sys

import pytest

import ibpy.cli
from ibpy.lab.faults import Faults
from tests.lab.soft.support import PATIENCE, event_types, python, running
from tests.waiting import eventually

WATCHER = """
import ibpy
events = ibpy.open("soft1").events()
print("ready")
while True:
    print(events.get().type.name)
"""


@pytest.fixture
def soft(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            ibpy.cli.main(["soft", *map(str, arguments)])
        return exit.value.code or 0, *capsys.readouterr()

    return run


def test_a_running_program_is_found_by_its_pid(fabric, soft, monkeypatch):
    with python(WATCHER) as watcher:
        assert watcher.stdout.readline() == "ready\n"
        monkeypatch.setenv("IBPY_SOFT_FABRIC", "/nowhere")
        arguments = "soft1", "--down", "--gid", "192.0.2.9", "--seconds", 0, "--pid", watcher.pid
        assert soft("fault", *arguments) == (0, "", "")
        seen = [watcher.stdout.readline().strip() for _ in range(4)]
    assert seen == ["PORT_ERR", "GID_CHANGE", "GID_CHANGE", "PORT_ACTIVE"]


def test_a_fault_stays_until_it_is_healed(ud, soft):
    a, b = ud
    b.expect()
    assert soft("fault", "--drop", 1, "--fail-registrations", 5)[0] == 0
    a.send(1)
    assert soft("heal")[0] == 0
    a.send(2)
    assert (b.received(), len(a.pd.alloc(8))) == ([2], 8)
    assert json.loads(soft("counters", "--json")[1])["dropped_by_fault"] == 1
    assert "rx_packets  1" in soft("counters", "soft1", "--sl", 0)[1]


def test_a_device_stays_removed_until_it_is_healed(fabric, soft):
    assert soft("fault", "soft1", "--remove-device")[0] == 0
    with pytest.raises(ibpy.NoDevice):
        ibpy.open("soft1")
    assert soft("heal", "soft1")[0] == 0
    ibpy.open("soft1").close()


def test_a_signal_ends_a_timed_fault_and_a_capture(fabric, ud, tmp_path):
    a, _ = ud
    command = sys.executable, "-m", "ibpy", "soft"
    with (
        running(*command, "fault", "soft1", "--down", "--seconds", "600") as fault,
        running(*command, "capture", tmp_path / "a.pcap", stderr=subprocess.PIPE) as capture,
    ):
        eventually(lambda: not fabric.port("soft1").settings().active)
        assert capture.stderr.readline().startswith("Capturing")
        a.send(0x0BADCAFE)
        fault.send_signal(signal.SIGTERM)
        capture.send_signal(signal.SIGINT)
        assert (fault.wait(PATIENCE), capture.wait(PATIENCE)) == (0, 0)
    a.send(0x0BADCAFE)
    assert fabric.port("soft1").settings().active
    assert (tmp_path / "a.pcap").read_bytes().count(bytes.fromhex("0badcafe")) == 1


def test_under_nohup_a_hangup_does_not_end_a_capture(fabric, tmp_path):
    command = "nohup", sys.executable, "-m", "ibpy", "soft", "capture", tmp_path / "a.pcap"
    with running(*command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as capture:
        assert capture.stderr.readline().startswith("Capturing")
        capture.send_signal(signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            capture.wait(1)
        capture.terminate()
        assert capture.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["fault"], 2, "name at least one fault"),
        (["fault", "--seed", 1], 2, "name at least one fault"),
        (["fault", "--down", "--gid", "nonsense"], 2, "not a GID"),
        (["fault", "--down", "--fail-send", "OOPS"], 2, "not a failure"),
        (["fault", "--down", "--seconds", "nan"], 2, "a time such as"),
        (["fault", "mlx5_0", "--down"], 2, "choose from soft0, soft1"),
        (["counters", "--sl", 16], 2, "sl must be"),
        (["heal", "--pid", 2**31 - 1], 1, "no process"),
    ],
)
def test_wrong_usage_gets_one_line_and_disturbs_nobody(ud, soft, arguments, status, message):
    events = ud[0].device.events()
    code, out, err = soft(*arguments)
    assert (code, out, err.count("\n")) == (status, "", 1)
    assert message in err
    assert event_types(events) == []


def test_a_timed_fault_leaves_the_others_in_place(ud, soft):
    a, b = ud
    b.expect()
    soft("fault", "--drop", 1)
    soft("fault", "--delay", 0.01, "--seconds", 0)
    a.send(1)
    assert json.loads(soft("counters", "--json")[1])["dropped_by_fault"] == 1


def test_overlapping_outages_leave_the_port_up(fabric):
    with Faults("soft1", fabric) as second, Faults("soft1", fabric) as first:
        first.port_down()
        second.port_down()
    assert fabric.port("soft1").settings().active
