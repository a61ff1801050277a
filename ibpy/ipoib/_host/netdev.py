"""The network interface, and what the kernel knows about it."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_interface
from pathlib import Path
from typing import Any, TypeVar

from ibpy.ipoib._errors import LinkError
from ibpy.ipoib._host.namespace import NamespaceLike, open_namespace
from ibpy.ipoib._host.routes import Monitor, Routes
from ibpy.ipoib._host.tun import Tun
from ibpy.ipoib._wire.addresses import IP, IPInterface, Ipv4Route

T = TypeVar("T")

_IFF_UP = 1
_IFA_F_NODAD = 2
_NO_GENERATED_ADDRESS = "1"
_ROUTE_METRIC = 2000  # above those of the usual network managers, whose routes so stay in use


@dataclass(frozen=True, slots=True)
class NetDeviceState:
    up: bool = False
    mtu: int = 0
    addresses: tuple[IPInterface, ...] = ()


class NetDevice:
    def __init__(self, name: str, netns: NamespaceLike, *, offload: bool, queues: int = 1) -> None:
        self._name = name
        with contextlib.ExitStack() as stack:
            self.namespace = stack.enter_context(open_namespace(netns))
            self.namespace.call(self._open, stack, offload, queues)
            self._resources = stack.pop_all()

    def _open(self, stack: contextlib.ExitStack, offload: bool, queues: int) -> None:
        closing = contextlib.closing
        self.tun = stack.enter_context(closing(Tun(self._name, offload=offload, queues=queues)))
        self.routes = stack.enter_context(closing(Routes(self.tun.index)))
        self.monitor = stack.enter_context(closing(Monitor(self.tun.index)))

    def close(self) -> None:
        self._resources.close()

    def configure(
        self, *, mtu: int | None = None, add: Iterable[IPInterface] = (), up: bool = False
    ) -> None:
        def change(netlink: Any) -> None:
            index = self.tun.index
            if mtu:
                netlink.link("set", index=index, mtu=mtu)
            for address in add:
                with _netlink_errors(f"cannot give {self._name} the address {address}"):
                    netlink.addr(
                        "replace",
                        index=index,
                        address=str(address.ip),
                        prefixlen=address.network.prefixlen,
                        flags=_IFA_F_NODAD if address.version == 6 else 0,
                    )
            if up:
                netlink.link("set", index=index, state="up")

        self._with_netlink(change)

    def remove_address(self, address: IPInterface) -> None:
        def remove(netlink: Any) -> None:
            with _netlink_errors(f"cannot remove {address}", ignore=errno.EADDRNOTAVAIL):
                netlink.addr(
                    "del",
                    index=self.tun.index,
                    address=str(address.ip),
                    prefixlen=address.network.prefixlen,
                )

        self._with_netlink(remove)

    def add_routes(self, routes: Iterable[Ipv4Route], source: IPv4Address) -> None:
        self._change_routes("replace", routes, prefsrc=str(source))

    def remove_routes(self, routes: Iterable[Ipv4Route]) -> None:
        self._change_routes("del", routes)

    def _change_routes(self, command: str, routes: Iterable[Ipv4Route], **fields: Any) -> None:
        index = self.tun.index
        # A metric of our own, so that no other interface's route is replaced.
        fields |= {"oif": index, "priority": _ROUTE_METRIC + index, "proto": "dhcp"}

        def change(netlink: Any) -> None:
            for destination, gateway in routes:
                way = (
                    {"gateway": str(gateway), "flags": ["onlink"]} if gateway else {"scope": "link"}
                )
                with _netlink_errors(f"cannot set the route to {destination}", ignore=errno.ESRCH):
                    netlink.route(command, dst=str(destination), **way, **fields)

        self._with_netlink(change)

    def forbid_generated_address(self) -> None:
        """Keeps the kernel from making up an IPv6 link-local address."""
        setting = Path("/proc/sys/net/ipv6/conf", self._name, "addr_gen_mode")
        with contextlib.suppress(OSError):  # no IPv6, or a container's read-only /proc/sys
            self.namespace.call(setting.write_text, _NO_GENERATED_ADDRESS)

    def state(self) -> NetDeviceState:
        def read(netlink: Any) -> NetDeviceState:
            (link,) = netlink.link("get", index=self.tun.index)
            addresses = tuple(
                ip_interface((a.get_attr("IFA_LOCAL") or a.get_attr("IFA_ADDRESS"), a["prefixlen"]))
                for a in netlink.get_addr(index=self.tun.index)
            )
            return NetDeviceState(
                bool(link["flags"] & _IFF_UP), link.get_attr("IFLA_MTU"), addresses
            )

        return self._with_netlink(read)

    def groups(self) -> list[IP]:
        """The IP multicast groups that the host has joined on this interface."""
        igmp, igmp6 = self.namespace.call(lambda: (_read_table("igmp"), _read_table("igmp6")))
        return parse_groups(igmp, igmp6, self.tun.index)

    def _with_netlink(self, function: Callable[[Any], T]) -> T:
        from pyroute2 import IPRoute

        def inside() -> T:
            with _netlink_errors(f"cannot configure {self._name}"), IPRoute(groups=0) as netlink:
                return function(netlink)

        try:
            return self.namespace.call(inside)
        except LinkError:
            self.tun.check()
            raise


@contextlib.contextmanager
def _netlink_errors(attempt: str, *, ignore: int = 0) -> Iterator[None]:
    from pyroute2 import NetlinkError

    try:
        yield
    except NetlinkError as error:
        if error.code != ignore:
            raise LinkError(f"{attempt}: {os.strerror(error.code)}") from None


def _read_table(name: str) -> str:
    try:
        return Path("/proc/thread-self/net", name).read_text(errors="replace")
    except FileNotFoundError:  # a kernel without multicast, or without IPv6
        return ""


def parse_groups(igmp: str, igmp6: str, index: int) -> list[IP]:
    groups: list[IP] = []
    interface = None
    for line in igmp.splitlines()[1:]:  # a line for each interface, then its groups, indented
        first = line.split()[0]
        if not line.startswith("\t"):
            interface = int(first)
        elif interface == index:
            groups.append(IPv4Address(int(first, 16).to_bytes(4, sys.byteorder)))
    for fields in map(str.split, igmp6.splitlines()):
        group = IPv6Address(bytes.fromhex(fields[2]))
        if int(fields[0]) == index and group.packed[1] & 0x0F > 1:  # scope 1 never leaves the host
            groups.append(group)
    return groups
