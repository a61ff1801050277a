"""Running the programs of iproute2."""

from __future__ import annotations

import json
import subprocess
from typing import Any

from ibpy.lab._errors import LabError
from ibpy.lab._process import find_program


def batch(program: str, *commands: str, check: bool = True) -> None:
    """Stops at the first command that fails. Without `check`, it tries them all."""
    script = "".join(f"{command}\n" for command in commands)
    _run(program, *([] if check else ["-force"]), "-b", "-", input=script, check=check)


def query(program: str, command: str) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = json.loads(_run(program, "-j", *command.split()) or "[]")
    return found


def _run(program: str, *arguments: str, input: str = "", check: bool = True) -> str:
    command = [find_program(program, "iproute2"), *arguments]
    done = subprocess.run(command, input=input, capture_output=True, text=True, errors="replace")
    if check and done.returncode:
        raise LabError(f"{program} failed: {'; '.join(done.stderr.splitlines())}")
    return done.stdout.strip()
