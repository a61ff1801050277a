"""The transport under libumad2sim, which ends or hangs a process over ordinary things."""

from __future__ import annotations

import ctypes
import dataclasses
import errno
import fcntl
import os
import socket
import struct
import termios
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from ibpy._errors import ClosedError, VerbsError
from ibpy._runtime import at_exit, on_fork
from ibpy.mad import _smp
from ibpy.mad._transports import umad
from ibpy.mad._transports.base import AgentFactory, Incoming, Outgoing, PortStatus, Registration
from ibpy.verbs import Gid

DEVICE = "ibsim0"
MAX_BACKLOG = 4096

_SO_ATTACH_FILTER = 26
_DROP_EVERY_PACKET = struct.pack("HBBI", 0x06, 0, 0, 0)  # in classic BPF, "return 0"
_PACKET_COST = 2048  # at least what the kernel charges a socket for one MAD
_ONE_SECOND = struct.pack("ll", 1, 0)

_libc = ctypes.CDLL(None)


class _Simulator:
    """What this process has of libumad2sim.

    A reply to an agent that was closed crashes it, so a port and its agents stay open for good.
    Its stand-in for sysfs is a folder made in the working directory on first use, so the ports are
    read just once.
    """

    def __init__(self) -> None:
        self.fd = -1
        self.agents: dict[int, int] = {}
        self._ports: list[PortStatus] = []
        self._pid = 0
        on_fork(self._skip_exit_handler)
        at_exit(self._prepare_exit)

    def ports(self) -> list[PortStatus]:
        """Empty if this process is not on a simulated subnet."""
        if self._pid not in (0, os.getpid()):
            raise ClosedError(
                "ibsim cannot serve a forked child of a process that has used it; "
                "start the child with the spawn method"
            )
        if not self._ports and "libumad2sim" in os.environ.get("LD_PRELOAD", ""):
            if not os.access(".", os.W_OK):
                raise VerbsError(
                    errno.EACCES, "ibsim needs a working directory that it can write to"
                )
            _require_simulator_in_reach()
            self._pid = os.getpid()
            self._ports = umad.list_ports()
        return self._ports

    def _skip_exit_handler(self) -> None:
        """In a child it would hang, and disconnect the parent. This one comes first."""
        if self._pid:
            _libc.on_exit(_libc._exit, None)
            _libc["__cxa_atexit"](_libc.fflush, None, None)

    def _prepare_exit(self) -> None:
        """Its exit handler deadlocks if a late reply comes meanwhile, or if ibsim is stalled."""
        if self._pid != os.getpid():
            return
        # By a filter, because ibsim gives away the slot of a client whose socket is closed.
        instruction = ctypes.create_string_buffer(_DROP_EVERY_PACKET)
        _set_option("in", _SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(instruction)))
        _set_option("ctl", socket.SO_RCVTIMEO, _ONE_SECOND)


simulator = _Simulator()


class IbsimTransport(umad.UmadTransport):
    """ibsim stalls while the receiver of a MAD does, and a send to it would then block."""

    has_rmpp = False

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._backlog: deque[Outgoing] = deque(maxlen=MAX_BACKLOG)
        self._sending = threading.Lock()
        self._socket = _find_socket("in")
        self._room = 0

    def status(self, open_agent: AgentFactory) -> PortStatus:
        """The simulated sysfs never changes, so the port itself is asked."""
        status = next(port for port in simulator.ports() if port.name == self.name)
        with open_agent(*_smp.DIRECTED_ROUTE) as agent:
            info, pkeys = _smp.port_info(agent, _smp.LOCAL), _smp.pkeys(agent, _smp.LOCAL)
        return dataclasses.replace(
            status, gid=Gid.from_guid(status.gid.guid, info.gid_prefix or status.gid.prefix),
            state=info.state, lid=info.lid, lmc=info.lmc, sm_lid=info.sm_lid, sm_sl=info.sm_sl,
            pkeys=pkeys,
        )  # fmt: skip

    def register(self, registration: Registration) -> int:
        if registration.mgmt_class not in simulator.agents:
            simulator.agents[registration.mgmt_class] = super().register(registration)
        return simulator.agents[registration.mgmt_class]

    def unregister(self, handle: int) -> None:
        """The agent stays, for the next user of its class."""

    def send(self, packets: Sequence[Outgoing]) -> list[tuple[bytes, OSError]]:
        with self._sending:
            self._backlog += packets
            if self._room < len(self._backlog):
                self._room = self._room_in_socket()
            count = min(self._room, len(self._backlog))
            self._room -= count
            return super().send([self._backlog.popleft() for _ in range(count)])

    def receive(self, timeout: float) -> list[Incoming]:
        if self._backlog:
            self.send([])
        return super().receive(0 if self._backlog else timeout)

    def close(self) -> None:
        """The port stays open, for the next user."""

    def _open(self) -> int:
        if simulator.fd < 0:
            try:
                simulator.fd = super()._open()
            except VerbsError as error:
                raise VerbsError(
                    error.errno,
                    f"cannot open the umad device of {self.name}; "
                    "open it before changing the working directory",
                ) from None
        return simulator.fd

    def _room_in_socket(self) -> int:
        if self._socket is None:  # a remote simulator is reached by UDP, which never blocks
            return MAX_BACKLOG
        size, length = ctypes.c_int(), ctypes.c_uint(4)
        option = socket.SOL_SOCKET, socket.SO_SNDBUF
        _libc.getsockopt(self._socket, *option, ctypes.byref(size), ctypes.byref(length))
        (used,) = struct.unpack("i", fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))
        return max(size.value - int(used), 0) // _PACKET_COST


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


def _find_socket(role: str) -> int | None:
    """One of libumad2sim's own: "in" carries MADs both ways, and "ctl" its requests."""
    wanted = struct.pack("H", socket.AF_UNIX) + b"\0" + _socket_name(f"{role}{os.getpid()}") + b"\0"
    for fd in (int(entry.name) for entry in Path("/proc/self/fd").iterdir()):
        address = ctypes.create_string_buffer(len(wanted))
        _libc.getsockname(fd, address, ctypes.byref(ctypes.c_uint(len(wanted))))
        if address.raw == wanted:
            return fd
    return None


def _set_option(role: str, option: int, value: bytes) -> None:
    if (fd := _find_socket(role)) is not None:
        _libc.setsockopt(fd, socket.SOL_SOCKET, option, value, len(value))
