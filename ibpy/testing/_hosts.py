"""Two ends for programs in any language, placed so that faults reach the traffic between them."""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

import ibpy
from ibpy.testing._selection import is_embedded, peer_of

if TYPE_CHECKING:
    from ibpy.testing._testbed import Testbed
    from ibpy.verbs import Device


class Host(NamedTuple):
    """One of `rdma_hosts`: what a program needs to be that end, or to reach it."""

    device: str
    """The name of its device."""
    address: str
    """The IPv4 address of that device."""


@contextmanager
def hosts_on(device: Device, testbed: Testbed) -> Iterator[tuple[Host, Host]]:
    place = _embedded_hosts if is_embedded(device.name) else _real_hosts
    with ExitStack() as stack:
        yield place(device, testbed, stack)


def _embedded_hosts(device: Device, testbed: Testbed, stack: ExitStack) -> tuple[Host, Host]:
    from ibpy.lab import current

    names = device.name, peer_of(device.name) or device.name
    ports = [testbed.fabric.port(name) for name in names]
    if not all(port._address for port in ports):
        pytest.skip(f"{' or '.join(names)} has no IPv4 address")
    a, b = (Host(name, str(port._address)) for name, port in zip(names, ports, strict=True))
    patch = stack.enter_context(pytest.MonkeyPatch.context())
    patch.setenv("IBPY_SOFT_ROUTES", f"{b.address}={a.address} {a.address}={b.address}")
    lab = current()
    if not (lab and device.name in lab.devices):
        _redirect_sockets(patch, {port._address: port._loopback_address for port in ports})
    return a, b


def _redirect_sockets(patch: pytest.MonkeyPatch, table: Mapping[Any, Any]) -> None:
    """Does for this process what the preloaded library does for its children."""

    def redirected(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: socket.socket, *arguments: Any) -> Any:
            if self.family == socket.AF_INET and arguments and isinstance(arguments[-1], tuple):
                *others, (host, port) = arguments
                arguments = (*others, (table.get(host, host), port))
            return method(self, *arguments)

        return call

    for name in "bind", "connect", "connect_ex", "sendto", "sendmsg":
        patch.setattr(socket.socket, name, redirected(getattr(socket.socket, name)))


def _real_hosts(device: Device, testbed: Testbed, stack: ExitStack) -> tuple[Host, Host]:
    from ibpy.lab._internal import RxeWire, wire_of

    a = _host(device)
    if not (peer := peer_of(device.name)):
        return a, a
    with ibpy.open(peer) as other:
        b = _host(other)
    for host in a, b:
        if isinstance(wire := wire_of(host.device), RxeWire):
            testbed.lock.acquire(exclusive=True)  # the routes are the whole machine's
            stack.enter_context(wire.as_source())
    return a, b


def _host(device: Device) -> Host:
    from ibpy.lab._internal import address_of

    try:
        return Host(device.name, address_of(device))
    except ibpy.StateError as error:
        pytest.skip(error.strerror or str(error))
