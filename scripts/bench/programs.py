"""Runs the programs that ibpy is measured with and against."""

from __future__ import annotations

import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ibpy.lab

# Columns of perftest's line of results.
MEBIBYTES_A_SECOND, MILLIONS_A_SECOND, MEDIAN_MICROSECONDS = 3, 4, 4


def lab_devices() -> tuple[str, str]:
    lab = ibpy.lab.current() or sys.exit("run this under `ibpy lab run --on FABRIC --`")
    first, second, *_ = lab.devices * 2
    return first, second


@contextmanager
def compiled(source: str, *libraries: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, source).with_suffix("")
        command = ["cc", "-O2", str(Path(__file__).with_name(source)), "-o", str(program)]
        subprocess.run([*command, *libraries], check=True)
        yield program


@contextmanager
def running(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def perftest(command: str, column: int) -> float:
    """perftest prints 0 if it was preempted while it calibrated its clock. Then it runs again."""
    for _ in range(5):
        if figure := perftest_once(command, column):
            return figure
    sys.exit(f"{command} printed 0 five times; try again when the machine is idle")


def perftest_once(command: str, column: int) -> float:
    """Runs a client on the lab's first device against a server on its second."""
    client_device, server_device = lab_devices()
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    words = [*command.split(), "-x", "1", "--CPU-freq", "-p", str(port), "-d"]
    with running([*words, server_device], stdout=subprocess.DEVNULL) as server:
        while server.poll() is None and not is_listening(port):
            time.sleep(0.05)
        text = subprocess.check_output([*words, client_device, "127.0.0.1"], text=True, timeout=300)
    return float(re.findall(r"^ \d+ .*", text, re.MULTILINE)[-1].split()[column])


def is_listening(port: int) -> bool:
    """A trial connection would use up the server's only client."""
    return bool(re.search(rf":{port:04X} 0+:0000 0A", Path("/proc/net/tcp").read_text()))
