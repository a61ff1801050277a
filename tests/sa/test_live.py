"""Runs the tests of the folder `live` against a real OpenSM, and the command without verbs."""

import json
import subprocess
import sys

import pytest

from tests.lab.ibsim.support import lab_run, needs_ibsim

pytestmark = needs_ibsim


def test_the_live_tests_pass_in_the_lab(pytestconfig, tmp_path):
    folder = pytestconfig.rootpath / "tests/sa/live"
    command = sys.executable, "-m", "pytest", "-qx", "--timeout=200", "-pno:cacheprovider", folder
    result = lab_run("--standby", "--", *command, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_command_needs_no_verbs_device(shared_file, tmp_path):
    command = [shared_file("sa-lab/lab.sh"), "--", sys.executable, "-m", "ibpy", "path"]
    shown = subprocess.check_output([*command, "storage", "--json"], cwd=tmp_path)
    assert json.loads(shown).items() >= {"sl": 5, "vl": 1, "sl_source": "sa", "dlid": 15}.items()


@pytest.mark.parametrize("ending", ["", "sa.close()", "raise SystemExit(0)"])
def test_a_process_can_end_with_replies_on_their_way(ending, tmp_path):
    script = f"""if True:
        from ibpy.sa import SAClient
        for round in range(3):
            sa = SAClient()
            futures = [sa.submit_path(14, service_id=n) for n in range(2000)]
            futures[0].result()
            {ending}
    """
    result = lab_run("--", sys.executable, "-c", script, cwd=tmp_path)
    assert (result.returncode, result.stderr, list(tmp_path.iterdir())) == (0, "", [])


def test_a_process_ends_even_if_the_replies_come_while_it_hangs_up(tmp_path):
    script = """if True:
        import ctypes, os, signal, time
        from ibpy.sa import SAClient
        sa, sm, libc = SAClient(), int(os.environ["IBPY_IBSIM_SM_PID"]), ctypes.CDLL(None)
        os.kill(sm, signal.SIGSTOP)
        futures = [sa.submit_path(14, service_id=n) for n in range(100)]
        libc.strdup.restype = ctypes.c_void_p
        wake = ctypes.c_void_p(libc.strdup(b"kill -CONT %d" % sm))
        libc["__cxa_atexit"](libc.system, wake, None)  # runs just before libumad2sim's handler
    """
    ten_times = 'for _ in $(seq 10); do timeout -s KILL 20 "$0" -c "$1" || exit; done'
    result = lab_run("--", "sh", "-c", ten_times, sys.executable, script, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
