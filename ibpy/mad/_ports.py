"""Finds the umad port that a device name means, and opens each just once in a process."""

from __future__ import annotations

import contextlib
import errno
import os
import threading

from ibpy import verbs
from ibpy._errors import ClosedError, InvalidArgument, NoDevice, VerbsError
from ibpy._runtime import PerProcess, at_exit
from ibpy._text import quoted
from ibpy._values import respell
from ibpy.mad._driver import Driver
from ibpy.mad._port import MadPort
from ibpy.mad._transports import ibsim, umad
from ibpy.mad._transports.base import PortStatus

_drivers = PerProcess(dict[str, Driver])
_lock = PerProcess(threading.Lock)


def open(device: str | verbs.Device | verbs.Port | None = None) -> MadPort:
    """Opens the management side of a port: "mlx5_0", "mlx5_0:1", or an open device or port.

    None means $IBPY_DEVICE, else the first active InfiniBand port.

    Raises:
        NoDevice: there is no such port.
        VerbsError: its umad device may not be opened; the message gives the udev rule.
    """
    name, drivers = find(device).name, _drivers.value
    with _lock.value:
        if name in drivers:
            with contextlib.suppress(ClosedError):
                return MadPort(drivers[name])
        transport = ibsim.IbsimTransport if _is_simulated(name) else umad.UmadTransport
        drivers[name] = Driver(transport(name))
        return MadPort(drivers[name])


def list_ports() -> list[PortStatus]:
    return ibsim.simulator.ports() or umad.list_ports()


def _is_simulated(port: str) -> bool:
    return port.startswith(f"{ibsim.DEVICE}:")


def device_name(device: str | verbs.Device | verbs.Port | None) -> str | None:
    if device is None:
        return os.environ.get("IBPY_DEVICE", "").strip() or None
    if isinstance(device, str):
        return device.strip()
    if not isinstance(device, verbs.Device | verbs.Port):
        raise InvalidArgument(f"device must be a name, a Device or a Port, not {quoted(device)}")
    port = device.port if isinstance(device, verbs.Device) else device
    return f"{port.device.name}:{port.number}"


def find(device: str | verbs.Device | verbs.Port | None) -> PortStatus:
    name = device_name(device)
    ports = list_ports()
    simulated = bool(ports) and _is_simulated(ports[0].name)
    if name is None or (simulated and device is None):
        matches = ports
    else:
        names = [(port.name, port.name.partition(":")[0]) for port in ports]
        name = respell(name, [spelling for both in names for spelling in both])
        matches = [port for port, both in zip(ports, names, strict=True) if name in both]
        if simulated and not matches:
            matches = [port for port in ports if port.gid.guid == _port_guid(name)]
    if not matches:
        wanted = "no InfiniBand port" if name is None else f"no umad port {quoted(name)}"
        if ports:
            raise NoDevice(errno.ENODEV, f"{wanted}; there is {', '.join(p.name for p in ports)}")
        raise NoDevice(errno.ENODEV, f"{wanted}; `ibpy lab run --on ibsim` simulates a subnet")
    return max(matches, key=lambda port: (port.is_infiniband, port.state == "ACTIVE"))


def _port_guid(name: str) -> int | None:
    """In the ibsim lab a port has one name for verbs and another for umad."""
    try:
        with verbs.open(name) as device:
            return device.port.gids()[0].gid.guid
    except VerbsError:
        return None


def check_access() -> list[tuple[str, str | None]]:
    """Each InfiniBand port, with the cause and the fix if its umad device cannot be opened."""
    findings: list[tuple[str, str | None]] = []
    for port in list_ports():
        if port.is_infiniband:
            try:
                open(port.name).close()
            except VerbsError as error:
                findings.append((port.name, error.strerror))
            else:
                findings.append((port.name, None))
    return findings


@at_exit
def _stop_threads() -> None:
    """ibsim frees its port at exit, under any thread that still waits on it."""
    for driver in _drivers.value.values():
        driver.close()
