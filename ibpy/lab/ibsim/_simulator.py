"""The ibsim process, and what its console says about ports and clients."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple, Self

from ibpy._runtime import deadline_after, poller_for, time_left
from ibpy.lab._errors import LabError
from ibpy.lab._process import find_program, kill_daemon, spawn_daemon
from ibpy.lab.ibsim._files import TOPOLOGY
from ibpy.lab.soft._environment import without_fabric

DAEMON_TIMEOUT = 30.0
"""Seconds for a daemon to start or to answer."""

_SHIM_PATTERNS = "usr/lib/*/umad2sim", "usr/lib*/umad2sim", "usr/local/lib*/umad2sim"
# An unknown command is echoed, which marks where the answer to our own question starts and ends.
_FRAME = re.compile(rb"[^\n]*ibpy-begin[^\n]*\n(.*?)[^\n]*ibpy-end[^\n]*\n", re.DOTALL)
_CLIENT = re.compile(r"Client (\d+): pid (\d+) ")
_HOST = re.compile(
    r'^(?:Ca|Hca) \d+ "(.*)"\s+nodeguid.*\n([0-9a-f]+)\s+\[\d+\].*'
    r"lid (\d+) lmc \d+ smlid (\d+).* (\w+)/\w+$",
    re.MULTILINE,
)


class HostPort(NamedTuple):
    """A host's first port, to which ibsim attaches its processes."""

    host: str
    guid: int
    lid: int
    sm_lid: int
    active: bool


class Simulator:
    """Users write to the same console. What it prints for them goes to ibsim.log."""

    def __init__(self, folder: Path) -> None:
        program = find_program("ibsim", "ibsim-utils")
        self._shim = _find_shim()
        self.folder = folder
        self.console = folder / "console"
        self._unread = b""
        os.mkfifo(self.console)
        # Open for writing too, so that ibsim sees no end of file between two writers.
        self._console = self.console.open("r+b", buffering=0)
        self._log = (folder / "ibsim.log").open("ab", buffering=0)
        self._process = spawn_daemon(
            [program, "-s", TOPOLOGY],
            cwd=folder,
            env=self.daemon_environment(),
            stdin=self._console,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._console, self._log, self._process:
            kill_daemon(self._process)

    def environment(self, host: str, preloaded: str) -> dict[str, str]:
        """What attaches a process to a host. An empty server name keeps it off the network.

        The shim claims all of /sys/class/infiniband, so it comes after the embedded device.
        """
        others = [name for name in preloaded.replace(":", " ").split() if "libumad2sim" not in name]
        return {
            "LD_PRELOAD": ":".join([*others, str(self._shim)]),
            "IBSIM_SOCKNAME": self.folder.name,
            "IBSIM_SERVER_NAME": "",
            "SIM_HOST": host,
        }

    def daemon_environment(self, host: str | None = None) -> dict[str, str]:
        plain = without_fabric(os.environ)
        attachment = {"IBSIM_SOCKNAME": self.folder.name}
        if host:
            attachment = self.environment(host, plain.get("LD_PRELOAD", ""))
        inherited = ("IBSIM_", "SIM_", "LD_PRELOAD")
        return {k: v for k, v in plain.items() if not k.startswith(inherited)} | attachment

    def ports(self) -> list[HostPort]:
        """Reads every host's PortInfo, also that of a host which no packet can reach."""
        return [
            HostPort(host, int(guid, 16), int(lid), int(sm_lid), state == "Active")
            for host, guid, lid, sm_lid, state in _HOST.findall(self._ask("Dump"))
        ]

    def free_dead_clients(self) -> None:
        """ibsim has ten client slots, and a process that is killed does not give its own back."""
        clients = _CLIENT.findall(self._ask("Attached"))
        sockets = Path("/proc/net/unix").read_text(errors="replace")
        for slot, pid in clients:
            if not re.search(rf"@{re.escape(self.folder.name)}:in{pid}\b", sockets):
                self._free_if_still_held(slot, pid)

    def _free_if_still_held(self, slot: str, pid: str) -> None:
        """Its client may just have left in good order, and another taken its place."""
        if (slot, pid) in _CLIENT.findall(self._ask("Attached")):
            self._ask(f"X {slot}")

    def _ask(self, command: str) -> str:
        self._console.write(f"ibpy-begin\n{command}\nibpy-end\n".encode())
        deadline = deadline_after(DAEMON_TIMEOUT)
        assert self._process.stdout
        poll = poller_for(self._process.stdout.fileno())
        while b"ibpy-end" not in self._unread or not (frame := _FRAME.search(self._unread)):
            if not poll(1000 * time_left(deadline)):
                raise LabError(f"ibsim did not answer within {DAEMON_TIMEOUT:g} s")
            if not (more := self._process.stdout.read(1 << 16)):
                raise LabError(f"ibsim stopped: {self._log_tail()}")
            self._unread += more
        self._log.write(self._unread[: frame.start()])
        self._unread = self._unread[frame.end() :]
        return frame[1].decode(errors="replace").replace("sim> ", "")

    def _log_tail(self) -> str:
        lines = (self.folder / "ibsim.log").read_text(errors="replace").splitlines()
        return "; ".join(line[:200] for line in lines[-3:]) or "check the topology"


def _find_shim() -> Path:
    for pattern in _SHIM_PATTERNS:
        for path in Path("/").glob(f"{pattern}/libumad2sim.so"):
            return path
    raise LabError("this lab needs libumad2sim.so; install libumad2sim0")
