"""Keeps this process alive under libumad2sim, which ends or hangs it over ordinary things."""

from __future__ import annotations

import atexit
import errno
import os
import struct
from pathlib import Path

from ibpy._errors import ClosedError, VerbsError
from ibpy.mad._transports.base import PortStatus

SIMULATED_DEVICE = "ibsim0"

_SO_ATTACH_FILTER = 26
_DROP_EVERY_PACKET = struct.pack("HBBI", 0x06, 0, 0, 0)  # in classic BPF, "return 0"


class _Simulator:
    """What this process has of libumad2sim.

    A reply to an agent that was closed crashes it, so a port and its agents stay open for good.
    Its stand-in for sysfs is a folder made in the working directory on first use, so the ports are
    read just once.
    """

    def __init__(self) -> None:
        self.ports: list[PortStatus] = []
        self.fd = -1
        self.agents: dict[int, int] = {}
        self._pid = 0

    def check(self) -> None:
        if self._pid not in (0, os.getpid()):
            raise ClosedError(
                "ibsim cannot serve a forked child of a process that has used it; "
                "start the child with the spawn method"
            )
        if not self.ports and "libumad2sim" in os.environ.get("LD_PRELOAD", ""):
            if not os.access(".", os.W_OK):
                raise VerbsError(
                    errno.EACCES, "ibsim needs a working directory that it can write to"
                )
            _require_simulator_in_reach()
            self._pid = os.getpid()

    def after_fork_in_child(self) -> None:
        """Its exit handler would hang, and hang up on the parent's behalf. This one comes first."""
        if self._pid:
            import ctypes

            libc = ctypes.CDLL(None)
            libc.on_exit(libc._exit, None)
            libc["__cxa_atexit"](libc.fflush, None, None)

    def before_exit(self) -> None:
        """Its exit handler deadlocks with its receiving thread if a late reply comes meanwhile."""
        if self._pid == os.getpid():
            _drop_packets_for(_socket_name(f"in{self._pid}"))


def _socket_name(role: str) -> bytes:
    return os.fsencode(f"{os.environ.get('IBSIM_SOCKNAME', 'sim')}:{role}")


def _require_simulator_in_reach() -> None:
    """libumad2sim would wait for ever, deaf to signals."""
    if os.environ.get("IBSIM_SERVER_NAME"):
        return
    if b"@" + _socket_name("ctl") not in Path("/proc/thread-self/net/unix").read_bytes():
        raise VerbsError(
            errno.ECONNREFUSED,
            "ibsim is not running in this network namespace; stay in the lab's, and give an "
            "interface another with --netns",
        )


def _drop_packets_for(name: bytes) -> None:
    """By a filter, because ibsim gives away the slot of a client whose socket is closed."""
    import ctypes
    import socket

    libc = ctypes.CDLL(None)
    instruction = ctypes.create_string_buffer(_DROP_EVERY_PACKET)
    program = struct.pack("HP", 1, ctypes.addressof(instruction))
    wanted = struct.pack("H", socket.AF_UNIX) + b"\0" + name + b"\0"
    for fd in (int(entry.name) for entry in Path("/proc/self/fd").iterdir()):
        address = ctypes.create_string_buffer(len(wanted))
        libc.getsockname(fd, address, ctypes.byref(ctypes.c_uint(len(wanted))))
        if address.raw == wanted:
            libc.setsockopt(fd, socket.SOL_SOCKET, _SO_ATTACH_FILTER, program, len(program))


simulator = _Simulator()
os.register_at_fork(after_in_child=simulator.after_fork_in_child)
atexit.register(simulator.before_exit)
