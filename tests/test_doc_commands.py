"""The manual's commands run as they are printed, in a folder that has the files which they name."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ibpy.lab._process import which
from tests.lab.commands import write_program
from tests.manual import PAGES, ROOT, blocks, commands

COMMANDS = sorted({command for page in PAGES for command in commands(page)})
TERMINALS = [block for page in PAGES for block in blocks(page, "console")]

INSTALLS = (
    "sudo apt-get ",
    "pip install ",
)  # scripts/check-fresh-machine and check-packages do these
SLOW = re.compile(r"--on vm|bench |conformance")
SHORTER = "bench cq --layout shared --strategy napi --sender each --repeats 1 --seconds 0.1"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a command as one who has no RDMA device would, after `export IBPY_DEVICE=soft0`."""
    shutil.copy(ROOT / "examples/test_hello.py", tmp_path)
    (tmp_path / "my_program.py").write_text("import ibpy; ibpy.open()")
    (tmp_path / "test_any.py").write_text("def test_any(rdma_device): assert rdma_device.ports")
    write_program(tmp_path / "my-program", "#!/bin/sh\nexec ibv_devinfo")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("IBPY_DEVICE", "soft0")
    for name in "ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe":
        monkeypatch.setenv(f"OMPI_{name}", "1")

    def run(command):
        result = subprocess.run(["sh", "-ec", command], capture_output=True, text=True, input="")
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def case(command):
    return pytest.param(command, marks=[pytest.mark.soak] if SLOW.search(command) else [])


@pytest.mark.parametrize(
    "command", [case(c) for c in COMMANDS if not c.startswith((*INSTALLS, "make "))]
)
def test_a_command_succeeds(shell, command):
    if command.startswith("srun") and not which("srun"):
        pytest.skip("Slurm is not installed")
    if command.startswith("ibpy soft "):
        on_the_fabric = "rping -s -a 192.0.2.2 & sleep 2; " * ("4711" in command)
        script = on_the_fabric + command.replace("4711", "$!")
        command = f"ibpy lab run --on soft -- sh -c {shlex.quote(script)}"
    if command.startswith("ibpy bench report"):
        shell(f"ibpy {SHORTER} --output before.json; cp before.json after.json")
    shell(command)


@pytest.mark.parametrize("command", [c for c in COMMANDS if c.startswith("make ")])
def test_a_make_target_exists(shell, command):
    assert shell(f"{command} --dry-run --directory {shlex.quote(str(ROOT))}")


@pytest.mark.parametrize("terminal", [t for t in TERMINALS if t.startswith("$ ")])
def test_a_command_prints_what_is_shown(shell, terminal):
    command, _, output = terminal.removeprefix("$ ").partition("\n")
    assert shell(command) == output


@pytest.mark.soak
@pytest.mark.parametrize("terminal", [t for t in TERMINALS if not t.startswith("$ ")])
def test_the_commands_of_two_hosts_work_in_two_guests(shell, terminal):
    """The last command is tried until the others, which keep running, are ready for it."""
    *servers, (side, client) = re.findall(r"^(left|right)[#$] +(.*)", terminal, re.MULTILINE)
    here = {"left": "[ $IBPY_LAB_GUEST = 0 ]", "right": "[ $IBPY_LAB_GUEST = 1 ]"}
    script = "".join(f"{here[host]} && {command} &\n" for host, command in servers)
    script += f"""
        if {here[side]}; then
            for _ in $(seq 30); do {client} && touch passed && break; sleep 2; done; touch ended
        fi
        until [ -e ended ]; do sleep 1; done"""
    output = shell(f"ibpy lab run --on vm --guests 2 --timeout 30m -- sh -c {shlex.quote(script)}")
    assert Path("passed").exists(), output
