"""Which device an address stands for, and one open handle of it for all connections."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path as File
from weakref import WeakKeyDictionary, WeakValueDictionary

from ibpy import verbs
from ibpy._errors import NoDevice, VerbsError
from ibpy._rdmacm import IpAddress, interface_of
from ibpy._runtime import PerProcess, WaitQueue
from ibpy.verbs import Device, DeviceInfo, Gid, GidEntry, Port
from ibpy.verbs._internal import SYSFS, Resource

_IPOIB_ADDRESS_SIZE = 20


class _Pool:
    """It holds nothing open itself, so a device that Ctrl-C leaves without a user closes."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # the garbage collector may close a connection at any point
        self.users: WeakKeyDictionary[Device, set[int]] = WeakKeyDictionary()
        self._by_name: WeakValueDictionary[str, Device] = WeakValueDictionary()

    def open(self, wanted: str | None) -> Device:
        name = wanted or os.environ.get("IBPY_DEVICE") or ""
        device = self._by_name[name] = self.find(name) or verbs.open(wanted)
        self.users.setdefault(device, set())
        return device

    def find(self, name: str) -> Device | None:
        """On a device with one port, "rxe0" and "rxe0:1" are the same."""
        for asked, device in self._by_name.copy().items():
            alias = len(device.ports) == 1 and name in (device.name, port_name(device.port))
            if (name == asked or alias) and not (device.closed or device._events.device_failed):
                return device
        return None


_pool = PerProcess(_Pool)


class SharedDevice(Resource):
    """One user's claim on a device, which closes with the last. The caller's own never does."""

    def __init__(self, wanted: Device | str | None) -> None:
        pool = _pool.value
        self.waiters = WaitQueue()
        """Woken when the device fails, and by `close`."""
        with pool.lock:
            self.device = wanted if isinstance(wanted, Device) else pool.open(wanted)
            with self._creating(self.device):
                self._adopt(f"a claim on {self.device}")
                pool.users.get(self.device, set()).add(id(self))
                self.waiters.sources = self.device._event_sources

    def _wake(self) -> None:
        self.waiters.wake_all()

    def _free(self) -> None:
        pool = _pool.value
        with pool.lock:
            if (users := pool.users.get(self.device)) is not None:
                users.discard(id(self))
                if not users:
                    self.device.close()


def exists(name: str) -> bool:
    try:
        verbs.open(name).close()
    except VerbsError as error:
        return not isinstance(error, NoDevice)
    return True


def port_name(port: Port) -> str:
    return f"{port.device.name}:{port.number}"


def port_with(address: IpAddress) -> str | None:
    """The port, as DEVICE:PORT, whose network interface holds this local address."""
    if address.ip.is_loopback or not (interface := interface_of(address)):
        return None
    ifindex, guid, gid = socket.if_nametoindex(interface), _ipoib_guid(interface), Gid(address.ip)
    on_interface = None
    # RoCE lists the address itself, iWARP only the interface, and InfiniBand neither.
    open_first = sorted(verbs.devices(), key=lambda info: not _pool.value.find(info.name))
    for name, entry in _gids_of(open_first):
        if entry.gid == gid and entry.ifindex in (0, ifindex):
            return name
        if entry.ifindex == ifindex or entry.gid.guid == guid:
            on_interface = on_interface or name
    return on_interface


def iwarp_interfaces() -> set[str]:
    """From sysfs, since rdma_cm also uses the devices that this process cannot open."""
    names = set()
    for device in File(SYSFS).glob("*"):
        with suppress(OSError):
            if (device / "node_type").read_text().endswith("RNIC\n"):
                names |= {
                    file.read_text().strip() for file in device.glob("ports/*/gid_attrs/ndevs/0")
                }
    return names


def _gids_of(devices: list[DeviceInfo]) -> Iterator[tuple[str, GidEntry]]:
    for info in devices:
        found = []
        with suppress(VerbsError), SharedDevice(info.name) as shared:
            ports = shared.device.ports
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
