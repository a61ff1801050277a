"""For tests that run a command in the ibsim lab, or that run inside it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ibpy.lab._process import which

needs_ibsim = pytest.mark.skipif(
    not (which("ibsim") and which("opensm")), reason="ibsim or opensm is not installed"
)


def lab_run(*arguments, cwd):
    command = [sys.executable, "-m", "ibpy", "lab", "run", "--on", "ibsim", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=280)


def console(line):
    Path(os.environ["IBPY_IBSIM_CONSOLE"]).write_text(line + "\n")


def on(host):
    """The environment of a process on another simulated host."""
    return os.environ | {"SIM_HOST": host}
