"""Real guests. A boot is slow, so each one answers several questions."""

import json
import os
import random
import re
import signal
import subprocess
from types import SimpleNamespace

import pytest

from tests.lab.commands import LAB_RUN, RPING_PATIENTLY, children, is_running, lab_run

pytestmark = pytest.mark.usefixtures("real_image")

INPUT = random.Random(1).randbytes(1 << 20) + b"\r\n\0\x03\x04"
AWKWARD = ["", "two words", "it's", '"$HOME"', "line\nbreak", "é\udcff", "--help"]
SURVEY = r"""
cat
printf 'to stderr\r\n' > /dev/stderr
printf '%s\0' "$@" > arguments
printf %s "$AWKWARD" > variable
echo "$IBPY_LAB $IBPY_DEVICE $IBPY_LAB_DEVICES" > lab
rdma -j link > links.json
grep -m1 ^flags /proc/cpuinfo > flags
echo kept > ../shared/file
echo lost > ../other/file
sleep 1000 &
exit 7
"""


@pytest.fixture(scope="module")
def survey(real_image, tmp_path_factory):
    top = tmp_path_factory.mktemp("survey")
    folder = top / "it's a, b é"
    for each in folder, top / "shared", top / "other":
        each.mkdir()
    result = lab_run(
        *("--on", "vm", "--share", "../shared", "--", "sh", "-c", SURVEY, "sh", *AWKWARD),
        cwd=folder,
        input=INPUT,
        env=os.environ | {"AWKWARD": "".join(AWKWARD)},
    )
    return SimpleNamespace(result=result, folder=folder, top=top)


def test_status_passes_through_although_a_daemon_holds_the_output_open(survey):
    assert survey.result.returncode == 7, survey.result.stderr


def test_streams_are_separate_and_exact(survey):
    assert survey.result.stdout == INPUT
    lines = survey.result.stderr.splitlines(keepends=True)
    assert [line for line in lines if not line.startswith(b"ibpy: ")] == [b"to stderr\r\n"]


def test_arguments_and_environment_arrive_unchanged(survey):
    assert (survey.folder / "arguments").read_bytes() == os.fsencode("\0".join([*AWKWARD, ""]))
    assert (survey.folder / "variable").read_bytes() == os.fsencode("".join(AWKWARD))


def test_the_devices_are_up_and_named(survey):
    links = json.loads((survey.folder / "links.json").read_text())
    states = {link["ifname"]: link["state"] for link in links}
    assert states == {"rxe0": "ACTIVE", "rxe1": "ACTIVE", "siw0": "ACTIVE"}
    assert (survey.folder / "lab").read_text() == "vm rxe0 rxe0 rxe1 siw0\n"


def test_programs_that_count_on_avx2_can_run(survey):
    banner = subprocess.check_output(["qemu-system-x86_64", "--version"], text=True)
    if tuple(map(int, re.search(r"(\d+)\.(\d+)", banner).groups())) < (7, 2):
        pytest.skip("QEMU emulates AVX from version 7.2 on")
    assert {"avx2", "bmi2", "fma"} <= set((survey.folder / "flags").read_text().split())


def test_only_writes_to_shared_folders_last(survey):
    assert (survey.top / "shared/file").read_text() == "kept\n"
    assert not (survey.top / "other/file").exists()


def test_a_kernel_crash_is_not_a_failure_of_the_command(tmp_path):
    # Only a guest has this kernel parameter, so the panic cannot be the host's.
    panic = "grep -q dummy.numdummies /proc/cmdline && echo c > /proc/sysrq-trigger"
    result = lab_run("--on", "vm", "--", "sh", "-c", panic, cwd=tmp_path)
    assert result.returncode == 125
    assert b"ibpy: the guest crashed" in result.stderr
    assert b"sysrq triggered crash" in result.stderr


def test_a_terminal_stays_one_and_ctrl_c_lets_the_command_clean_up(tmp_path):
    script = "trap 'echo tidied > file; exit 9' INT; stty size <&2; sleep 1000"
    ours, theirs = os.openpty()
    subprocess.run(["stty", "rows", "33", "cols", "111"], stdin=theirs, check=True)
    with subprocess.Popen(
        [*LAB_RUN, "--on", "vm", "--", "sh", "-c", f"{script} & wait"],
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=theirs,
    ) as lab:
        size = lab.stdout.readline()
        (qemu,) = children(lab.pid)
        lab.send_signal(signal.SIGINT)
    os.close(ours)
    os.close(theirs)
    assert (size, lab.returncode) == (b"33 111\n", 9)
    assert (tmp_path / "file").read_text() == "tidied\n"
    assert not is_running(qemu)


def test_two_guests_talk_over_rxe_siw_and_the_current_folder(tmp_path):
    script = """
    if [ $IBPY_LAB_GUEST = 0 ]; then
        rping -s -P -a 198.51.100.1 -C 3 -V &
        ibv_rc_pingpong -d rxe0 -g 1 -n 5 -c &
        until [ $(grep -c ' 0A ' /proc/net/tcp) = 2 ]; do sleep 0.1; done
        touch listening
        wait $!
    else
        until [ -e listening ]; do sleep 0.1; done
        rping_patiently -c -a 198.51.100.1 -C 3 -V &&
            ibv_rc_pingpong -d rxe0 -g 1 -n 5 -c $IBPY_LAB_PEER && exit 42
    fi
    """
    options = "--on", "vm", "--guests", "2", "--timeout", "90"
    result = lab_run(*options, "--", "sh", "-c", RPING_PATIENTLY + script, cwd=tmp_path)
    assert result.returncode == 42, result.stderr
    assert result.stdout.count(b"5 iters in") == 2
