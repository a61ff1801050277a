"""`ibpy lab run --on ibsim`: what a command finds, and what is left when it has ended."""

import json
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

import ibpy
import ibpy.lab
from ibpy.lab.ibsim._files import MAX_FILE_SIZE, Files
from tests.lab.commands import LAB_RUN, signal_another_thread
from tests.lab.ibsim.support import lab_run, needs_ibsim
from tests.waiting import eventually

pytestmark = needs_ibsim

DESCRIBE = """if True:
    import json, os, sys, ibpy, ibpy.sa
    with ibpy.open() as device, ibpy.sa.SAClient() as sa:
        info, path = device.port.query(), sa.path(sys.argv[1])
        print(json.dumps({
            "gid": str(device.port.gids()[0].gid), "lid": info.lid, "sm_lid": info.sm_lid,
            "pkeys": [pkey for pkey in device.port.pkeys() if pkey], "sl": path.sl,
            "slid": path.slid, "folder": os.environ["IBPY_IBSIM_DIR"],
            "sm": os.environ["IBPY_IBSIM_SM_PID"],
        }), flush=True)
        os.kill(os.getpid(), 9)
"""
TOPOLOGY = """\
Switch 4 "leaf"
[1] "first host"[1]
[2] "second"[1]

Hca 1 "first host"
[1] "leaf"[1]

Hca 1 "second"
[1] "leaf"[2]
"""
POLICY = "qos-levels\nqos-level\nname: DEFAULT\nsl: 4\nend-qos-level\nend-qos-levels"


def test_a_process_gets_its_hosts_port_and_nothing_is_left(tmp_path):
    result = lab_run("--host", "node2", "--", sys.executable, "-c", DESCRIBE, 15, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (128 + 9, "")
    found = json.loads(result.stdout)
    assert not Path(found.pop("folder")).exists()
    assert not Path("/proc", found.pop("sm")).exists()
    assert list(tmp_path.iterdir()) == []
    assert found == {
        "gid": "fe80::2:c903:0:31", "lid": 13, "slid": 13, "sm_lid": 11,
        "pkeys": [0xFFFF, 0x8010, 0x0020], "sl": 5,
    }  # fmt: skip


def test_sysfs_has_the_hosts_port_while_umad_stays_with_ibsim(tmp_path):
    script = "cat /sys/class/infiniband/soft0/ports/1/pkeys/1; PATH=$PATH:/usr/sbin ibstat -l"
    result = lab_run("--", "sh", "-c", script, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("0x8010\nibsim0\n", "")


def test_a_signal_that_reaches_another_thread_is_passed_on_too(tmp_path):
    command = [*LAB_RUN, "--on", "ibsim", "--", "sh", "-c", "echo running; exec sleep 100"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as lab:
        try:
            lab.stdout.readline()
            signal_another_thread(lab.pid, signal.SIGHUP)
            assert lab.wait(20) == 128 + signal.SIGHUP
        finally:
            lab.terminate()


def test_a_users_own_files_as_a_windows_editor_saves_them(tmp_path):
    for name, text in {"my fabric.net": TOPOLOGY, "my policy": POLICY}.items():
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    options = "--topology", "my fabric.net", "--qos-policy", "my policy"
    result = lab_run(*options, "--", sys.executable, "-c", DESCRIBE, "first host", cwd=tmp_path)
    assert result.stderr == ""
    found = json.loads(result.stdout)
    assert (found["sl"], found["pkeys"], found["lid"]) == (4, [0xFFFF], found["slid"])


@pytest.mark.parametrize(
    ("option", "text", "words"),
    [
        ("topology", "nonsense", "ibsim stopped|must have 1 to"),
        ("topology", 'Switch 4 "lonely"', "must have 1 to 256 hosts, not 0"),
        ("qos_policy", "qos-levels nonsense", "OpenSM reported"),
        ("partitions", "Default=0x7fff ipoib nonsense", "OpenSM reported"),
    ],
)
def test_a_mistake_in_a_file_stops_the_lab(tmp_path, option, text, words):
    (file := tmp_path / "file").write_text(text)
    with pytest.raises(ibpy.lab.LabError, match=words) as error:
        ibpy.lab.fabric("ibsim", **{option: file}).run(["true"])
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"host": "node9"}, "host must be one of mgmt, node1, .* not 'node9'"),
        ({"topology": "absent.net"}, "cannot read 'absent.net': No such file"),
        ({"topology": "/dev/null"}, "the topology '/dev/null' is empty"),
        ({"partitions": "/dev/zero"}, f"larger than {MAX_FILE_SIZE >> 20} MiB"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(ibpy.InvalidArgument, match=words):
        ibpy.lab.fabric("ibsim", **options).run(["true"])


def test_an_edit_of_the_users_policy_is_noticed_once_it_is_stable(tmp_path):
    (original := tmp_path / "original").write_text("before")
    files = Files(tmp_path, None, None, original, None)
    assert not files.changed()
    original.write_text("after")
    assert [files.changed() for _ in range(3)] == [False, True, False]
    assert (tmp_path / "qos-policy.conf").read_text() == "after\n"


def test_the_master_meets_the_standby_once_that_is_ready_and_then_follows_traps(tmp_path):
    (options := tmp_path / "options").write_text("sweep_interval 0")
    with ibpy.lab.fabric("ibsim", standby=True, opensm_config=options).up() as variables:
        master, standby = (
            Path(variables["IBPY_IBSIM_DIR"], f"opensm-{priority}/opensm.log")
            for priority in (10, 1)
        )
        (ready,) = times_of("Entering STANDBY state", standby)
        first, second = times_of("tables configured", master)
        assert first < ready < second
        Path(variables["IBPY_IBSIM_CONSOLE"]).write_text('Unlink "slow"\n')
        eventually(lambda: times_of("Removed port", master))


def times_of(words, log):
    stamps = [line[:22] for line in log.read_text().splitlines() if words in line]
    return [datetime.strptime(f"2000 {stamp}", "%Y %b %d %H:%M:%S %f") for stamp in stamps]
