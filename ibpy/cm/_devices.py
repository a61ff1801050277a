"""Which device an address stands for, and one open handle of it for all connections."""

from __future__ import annotations

import os
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path as File

from ibpy import verbs
from ibpy._errors import VerbsError
from ibpy._rdmacm import IpAddress, interface_of
from ibpy.verbs import Device, DeviceInfo, Gid, GidEntry, Port, Transport

_IPOIB_ADDRESS_SIZE = 20


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # Reentrant, because the garbage collector may close a connection at any point.
        self._lock = threading.RLock()
        self._by_name: dict[str, Device] = {}
        self._users: Counter[Device] = Counter()

    def take(self, wanted: Device | str | None) -> Device:
        with self._lock:
            if isinstance(wanted, Device):
                if wanted in self._users:
                    self._users[wanted] += 1
                return wanted
            name = wanted or os.environ.get("IBPY_DEVICE") or ""
            device = self._find(name) or verbs.open(wanted)
            self._by_name[name] = device
            self._users[device] += 1
            return device

    def has(self, name: str) -> bool:
        with self._lock:
            return self._find(name) is not None

    def give_back(self, device: Device) -> None:
        with self._lock:
            if self._users[device] > 1:
                self._users[device] -= 1
            elif self._users.pop(device, None):
                self._by_name = {k: v for k, v in self._by_name.items() if v is not device}
                device.close()

    def _find(self, name: str) -> Device | None:
        """On a device with one port, "rxe0" and "rxe0:1" are the same."""
        for asked, device in list(self._by_name.items()):
            alias = len(device.ports) == 1 and name in (device.name, port_name(device.port))
            if (name == asked or alias) and not device.closed:
                return device
        return None


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)


class Lease:
    """A device for as long as it is needed. One that the caller opened is never closed."""

    def __init__(self, wanted: Device | str | None) -> None:
        self.device = _pool.take(wanted)
        self._held = [self.device]

    def close(self) -> None:
        with suppress(IndexError):
            _pool.give_back(self._held.pop())


def port_name(port: Port) -> str:
    return f"{port.device.name}:{port.number}"


def port_with(address: IpAddress) -> str | None:
    """The port, as DEVICE:PORT, whose network interface holds this local address."""
    if address.ip.is_loopback or not (interface := interface_of(address)):
        return None
    ifindex, guid, gid = socket.if_nametoindex(interface), _ipoib_guid(interface), Gid(address.ip)
    on_interface = None
    # RoCE lists the address itself, iWARP only the interface, and InfiniBand neither.
    for name, entry in _gids_of(sorted(verbs.devices(), key=lambda info: not _pool.has(info.name))):
        if entry.gid == gid:
            return name
        if entry.ifindex == ifindex or entry.gid.guid == guid:
            on_interface = on_interface or name
    return on_interface


def iwarp_interfaces() -> set[int]:
    iwarp = [info for info in verbs.devices() if info.transport is Transport.IWARP]
    return {entry.ifindex for _, entry in _gids_of(iwarp)}


def _gids_of(devices: list[DeviceInfo]) -> Iterator[tuple[str, GidEntry]]:
    for info in devices:
        found = []
        with suppress(VerbsError), closing(Lease(info.name)) as lease:
            ports = lease.device.ports
            found = [(port_name(port), entry) for port in ports for entry in port.gids()]
        yield from found


def _ipoib_guid(interface: str) -> int | None:
    """An IPoIB interface's link address ends with its port's GUID."""
    with suppress(OSError, ValueError):
        link = bytes.fromhex(
            File("/sys/class/net", interface, "address").read_text().replace(":", "")
        )
        if len(link) == _IPOIB_ADDRESS_SIZE:
            return int.from_bytes(link[-8:])
    return None
