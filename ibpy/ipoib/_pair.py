"""Two linked nodes in one process, each in a network namespace of its own."""

from __future__ import annotations

import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from ibpy import verbs
from ibpy._errors import Timeout
from ibpy.ipoib._host.namespace import Namespace
from ibpy.ipoib._interface import Interface
from ibpy.ipoib._transport.port import has_datagram_mode, is_roce
from ibpy.ipoib._wire.ip import IPV6_MIN_MTU
from ibpy.verbs import Device, Feature

_TIMEOUT = 60.0


@dataclass(frozen=True)
class Node:
    """One end of a link. Programs that `namespace` runs reach the other end through `interface`."""

    interface: Interface
    namespace: Namespace
    address: str
    address6: str | None
    """None where the MTU is too small for IPv6."""


@contextmanager
def node(device: Device | str, number: int, **options: Any) -> Iterator[Node]:
    """An interface called ib0 in a new namespace. `number`, from 1 to 254, ends its addresses."""
    address, address6 = f"203.0.113.{number}", f"2001:db8::{number}"
    addresses = [f"{address}/24", f"{address6}/64"]
    with (
        Namespace() as namespace,
        Interface(
            "ib0", device=device, netns=namespace, addresses=addresses, **options
        ) as interface,
    ):
        interface.wait_for_carrier(_TIMEOUT)
        yield Node(
            interface, namespace, address, address6 if interface.mtu >= IPV6_MIN_MTU else None
        )


@contextmanager
def linked_pair(
    first: Device | str, second: Device | str, **options: Any
) -> Iterator[tuple[Node, Node]]:
    """Two nodes that have reached each other. `options` are those of `Interface`."""
    with ExitStack() as stack:
        devices = [
            device if isinstance(device, Device) else stack.enter_context(verbs.open(device))
            for device in (first, second)
        ]
        if is_roce(devices[0]):  # other pairs have the same addresses, and may share the network
            options.setdefault("qkey", secrets.randbits(31))
        if has_datagram_mode(devices[0]):
            one = stack.enter_context(node(devices[0], 1, **options))
        else:
            options["mode"] = "connected"
            host = host_address(devices[0])
            one = stack.enter_context(node(devices[0], 1, listen=(host, 0), **options))
            options["peers"] = [one.interface.status()["listening_on"]]
        two = stack.enter_context(node(devices[1], 2, **options))
        await_reachable(one, two.address)
        yield one, two


def host_address(device: Device) -> str:
    """An IP address of the network interface beneath a device that has only connections."""
    from pyroute2 import IPRoute

    if device.supports(Feature.DIRECT_CONNECT):  # both nodes are here, and a socket will do
        return "127.0.0.1"
    if (entry := device.port.select_gid()).gid.ip.version == 4:
        return str(entry.gid.ip)
    with IPRoute(groups=0) as netlink:
        addresses = netlink.get_addr(index=entry.ifindex)
        return str(next(iter(addresses)).get_attr("IFA_ADDRESS"))


def await_reachable(source: Node, address: str, timeout: float = _TIMEOUT) -> None:
    """Waits for any answer from `address`: a refused connection is one."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    deadline = time.monotonic() + timeout
    probe_timeout = 0.05
    while time.monotonic() < deadline:
        with source.namespace.call(socket.socket, family) as probe:
            probe.settimeout(probe_timeout)
            try:
                probe.connect((address, 9))
            except ConnectionRefusedError:
                return
            except OSError:
                time.sleep(0.01)
                probe_timeout = min(2 * probe_timeout, 1.0)
            else:
                return
    raise Timeout(f"{address} does not answer {source.address} after {timeout:g} s")
