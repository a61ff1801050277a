"""What holds for a command on any fabric of this machine, and the command line."""

import io
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import ibpy.lab
from ibpy._errors import InvalidArgument, Timeout
from ibpy.lab import _process
from ibpy.lab._fabric import lab_environment
from tests.lab.commands import LAB_RUN, is_running, lab_run, write_program
from tests.waiting import eventually


class Toy(ibpy.lab.LocalFabric):
    taken_down = False

    @contextmanager
    def up(self):
        try:
            yield lab_environment("toy", ["toy0", "toy1"])
        finally:
            self.taken_down = True


def on_toy(script):
    """A process that runs a shell script on the toy fabric, and says when that was taken down."""
    program = f"""if True:
        import sys
        from {__name__} import Toy
        toy = Toy()
        status = toy.run(["sh", "-c", sys.argv[1]])
        print("down" * toy.taken_down)
        sys.exit(status)"""
    return [sys.executable, "-c", program, script]


def test_the_command_knows_its_lab(capfd, tmp_path):
    program = (
        "import os, ibpy.lab; print(ibpy.lab.current(), os.environ['IBPY_DEVICE'], os.getcwd())"
    )
    assert Toy().run([sys.executable, "-c", program], cwd=tmp_path) == 0
    lab = "Lab(name='toy', devices=('toy0', 'toy1'), emulated=False)"
    assert capfd.readouterr().out == f"{lab} toy0 {tmp_path}\n"


def test_the_callers_variables_win(capfd):
    Toy().run(["printenv", "IBPY_DEVICE"], env={"IBPY_DEVICE": "toy1"})
    assert capfd.readouterr().out == "toy1\n"


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        (["sh", "-c", "exit 3"], 3, ""),
        (["sh", "-c", "kill -SEGV $$"], 139, ""),
        (["no-such\x1b"], 127, "ibpy: no-such\\x1b: command not found\n"),
        ([os.devnull], 126, "ibpy: /dev/null: Permission denied\n"),
    ],
)
def test_statuses_are_a_shells(command, status, message, capfd):
    assert Toy().run(command) == status
    assert capfd.readouterr().err == message


def test_the_time_limit_ends_children_that_ignore_it(tmp_path, monkeypatch):
    monkeypatch.setattr(_process, "_STOP_TIMEOUT", 0.1)
    toy = Toy()
    script = "trap '' TERM; sleep 100 & echo $! > pid; wait"
    with pytest.raises(Timeout), (tmp_path / "empty").open("w+") as stdin:
        toy.run(["sh", "-c", script], cwd=tmp_path, timeout=1, stdin=stdin)
    assert toy.taken_down
    eventually(lambda: not is_running(int((tmp_path / "pid").read_text())))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_the_command_before_the_fabric_goes(number, pytestconfig):
    script = "trap 'echo caught; exit 5' INT TERM HUP; echo up; while :; do sleep 0.1; done"
    with subprocess.Popen(
        on_toy(script),
        cwd=pytestconfig.rootpath,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    ) as lab:
        assert lab.stdout.readline() == b"up\n"
        lab.send_signal(number)
        assert lab.stdout.read() == b"caught\ndown\n"
    assert lab.returncode == 5


def test_under_nohup_a_hangup_is_ignored(pytestconfig):
    command = "nohup", *on_toy("kill -HUP $PPID $$; sleep 0.3; echo alive")
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
    assert subprocess.check_output(command, cwd=pytestconfig.rootpath, **pipes) == b"alive\ndown\n"


def test_ctrl_c_at_a_terminal_arrives_once(pytestconfig):
    script = """trap 'echo caught; caught=yes' INT; echo up > /dev/tty
        until [ $caught ]; do sleep 0.05; done; sleep 0.3; read status; exit $status"""
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        on_toy(script),
        cwd=pytestconfig.rootpath,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: _take_terminal(theirs),
    ) as lab:
        assert os.read(ours, 2) == b"up"
        os.write(ours, b"\x03")
        assert lab.stdout.readline() == b"caught\n"
        os.write(ours, b"6\n")
        assert lab.stdout.read() == b"down\n"
    os.close(ours)
    os.close(theirs)
    assert lab.returncode == 6


def _take_terminal(terminal):
    output = os.dup(1)
    os.login_tty(terminal)
    os.dup2(output, 1)


@pytest.mark.parametrize(
    "arguments",
    [
        {"command": "ls -l"},
        {"command": []},
        {"timeout": float("nan")},
        {"cwd": "/no/such"},
        {"stdin": 999_999},
        {"stdout": subprocess.PIPE},
        {"stderr": io.StringIO()},
    ],
)
def test_bad_arguments_are_refused_before_the_fabric_comes_up(arguments):
    toy = Toy()
    with pytest.raises(InvalidArgument):
        toy.run(**{"command": ["true"]} | arguments)
    assert not toy.taken_down


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--on moon -- true", "'moon' is not one of"),
        ("--on vm", "Missing argument"),
        ("--on host --cpus 4 -- true", "--cpus does not apply to --on host"),
        ("--on vm --guests 3 -- true", "guests must be from 1 to 2"),
        ("--on vm --memory lots -- true", "memory must be a whole number"),
        ("--on vm --memory 4 -- true", "memory must be at least 256 MiB"),
        ("--on vm --timeout 0 -- true", "timeout must be a positive"),
        ("--on vm --modules /lib -- true", "give --kernel as well"),
        ("--on vm --share /proc -- true", "the guest has a /proc of its own"),
    ],
)
def test_wrong_usage_gets_one_line(arguments, message):
    result = lab_run(*arguments.split())
    (line,) = result.stderr.decode().splitlines()
    assert message in line
    assert (result.returncode, result.stdout) == (2, b"")


@pytest.mark.parametrize("at_a_terminal", [False, True])
def test_the_time_limit_ends_a_stubborn_child_of_an_obedient_command(
    tmp_path, monkeypatch, at_a_terminal
):
    monkeypatch.setattr(_process, "_STOP_TIMEOUT", 0.1)
    monkeypatch.setattr(_process, "in_foreground", lambda _: at_a_terminal)
    script = "(trap '' TERM; exec sleep 100) & echo $! > pid; wait"
    with pytest.raises(Timeout):
        Toy().run(["sh", "-c", script], cwd=tmp_path, timeout=1)
    eventually(lambda: not is_running(int((tmp_path / "pid").read_text())), 10)


@pytest.mark.parametrize("at_a_terminal", [False, True])
@pytest.mark.parametrize("launcher", ["", "nohup", "setsid", "env -i setsid"])
def test_a_child_in_the_background_ends_with_the_command(
    tmp_path, monkeypatch, launcher, at_a_terminal
):
    monkeypatch.setattr(_process, "in_foreground", lambda _: at_a_terminal)
    child = "sh -c 'echo $$ > pid; exec sleep 100'"
    script = f"({launcher} {child} &); until [ -s pid ]; do sleep 0.01; done; exit 3"
    assert Toy().run(["sh", "-c", script], cwd=tmp_path) == 3
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()


def test_a_daemon_ends_with_a_lab_that_is_killed(pytestconfig):
    command = on_toy("(setsid sh -c 'echo $$; exec sleep 100' &); sleep 100")
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE) as lab:
        daemon = int(lab.stdout.readline())
        lab.kill()
    eventually(lambda: not is_running(daemon))


def test_the_command_gets_our_signal_mask_and_environment(capfd):
    program = ["sh", "-c", "grep SigBlk /proc/self/status; echo ${LC_CTYPE-unset}"]
    subprocess.run(program, env=os.environ | {"LC_ALL": ""})
    plain = capfd.readouterr().out
    Toy().run(program, env={"LC_ALL": ""})
    assert capfd.readouterr().out == plain


def test_the_command_inherits_what_the_shell_passed_down():
    script = f"{sys.executable} -m ibpy lab run --on soft -- cat <(echo hello)"
    assert subprocess.check_output(["bash", "-c", script]) == b"hello\n"


@pytest.mark.parametrize("closed", [[0], [1], [2], [0, 1, 2]], ids=str)
def test_a_closed_stream_becomes_the_null_device(closed, tmp_path):
    links = " ".join(f"/proc/$$/fd/{number}" for number in closed)
    script = f'seen=$(readlink {links}); echo "$seen" > seen'
    status = subprocess.call(
        [*LAB_RUN, "--on", "soft", "--", "sh", "-c", script],
        cwd=tmp_path,
        preexec_fn=lambda: [os.close(number) for number in closed],
    )
    assert status == 0
    assert (tmp_path / "seen").read_text().split() == [os.devnull] * len(closed)


@pytest.mark.parametrize(
    ("command", "status"),
    [("no-such", 127), ("./no-such", 127), ("./old.pcap", 126), ("./bin", 126), ("old.pcap", 127)],
)
def test_a_command_that_cannot_start_leaves_an_old_capture(command, status, tmp_path):
    (tmp_path / "bin").mkdir()
    (capture := tmp_path / "old.pcap").write_bytes(b"old")
    lab = ibpy.lab.fabric("soft", capture=capture)
    assert lab.run([command], cwd=tmp_path, env={"PATH": "bin"}) == status
    assert capture.read_bytes() == b"old"


@pytest.mark.parametrize("command", ["tool", "bin/tool", "{folder}/bin/tool"])
def test_a_command_that_starts_gets_a_new_capture(command, tmp_path):
    write_program(tmp_path / "bin/tool", "#!/bin/sh\nexit 3\n")
    (capture := tmp_path / "old.pcap").write_bytes(b"old")
    lab = ibpy.lab.fabric("soft", capture=capture)
    assert lab.run([command.format(folder=tmp_path)], cwd=tmp_path, env={"PATH": "bin"}) == 3
    assert len(capture.read_bytes()) == 24  # a pcap header
