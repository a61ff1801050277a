"""All that is built on one state of the port: a link address, its transport and its neighbours.

When the port changes or the queue pair fails, the driver replaces the whole link. So a restart
forgets every neighbour, path, group and connection.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from ipaddress import IPv6Address
from typing import Any

from ibpy import _rdmacm
from ibpy._runtime import Loop
from ibpy.ipoib._datapath import Datapath
from ibpy.ipoib._forwarder import Forwarder
from ibpy.ipoib._host.netdev import NetDevice
from ibpy.ipoib._log import Log
from ibpy.ipoib._neighbours.resolver import Resolver
from ibpy.ipoib._pending import Pending
from ibpy.ipoib._settings import CONNECTED_MTU, Settings
from ibpy.ipoib._transport.connection import Hello
from ibpy.ipoib._transport.datagram import DatagramMode
from ibpy.ipoib._transport.port import PortAttributes, has_datagram_mode
from ibpy.ipoib._transport.transport import Transport
from ibpy.ipoib._wire.addresses import (
    ALL_NODES,
    ALL_ROUTERS,
    IP,
    MULTICAST_QPN,
    IPInterface,
    LinkAddress,
    group_address,
    solicited_node,
)
from ibpy.verbs import Device

_LOOPBACK = "127.0.0.1"


class Link:
    """Making one blocks. `on_failure` is called with the cause when it must be replaced."""

    def __init__(
        self,
        port: PortAttributes,
        settings: Settings,
        netdev: NetDevice,
        datapath: Datapath,
        loop: Loop,
        log: Log,
        *,
        on_failure: Callable[[str], None],
    ) -> None:
        self.port, self._datapath = port, datapath
        self.pending = pending = Pending()
        device, datagram, connected = datapath.pd.device, None, None
        with ExitStack() as stack:
            stack.callback(pending.drop_all, "no_carrier")
            if has_datagram_mode(device):
                datagram = DatagramMode(
                    port, settings, datapath, loop, pending, log, on_failure=on_failure
                )
                stack.enter_context(closing(datagram))
                address, self.mtu = datagram.address, datagram.mtu
            else:  # with no queue pair to name, a random number tells one run from the next
                address = LinkAddress(2 + secrets.randbelow(MULTICAST_QPN - 2), port.source.gid)
            if settings.mode == "connected":
                from ibpy.ipoib._transport.connected import ConnectedMode  # cm is slow to import

                host = _host_address(device, port)
                if host == _LOOPBACK and not settings.listen:
                    log.info("only this host can connect; for others, give an address to --listen")
                connected = ConnectedMode(
                    Hello(address, port.pkey),
                    host,
                    settings,
                    datagram,
                    datapath,
                    loop,
                    pending,
                    log,
                    on_connected=self._on_connected,
                    on_failure=on_failure,
                )
                stack.enter_context(closing(connected))
                self.mtu = CONNECTED_MTU
            self.transport = Transport(address, datagram, connected, datapath)
            self.neighbours = Resolver(self.transport, port.pkey, pending, log)
            self.forwarder = Forwarder(
                netdev.routes, self.neighbours, self.transport, datapath, netdev.tun, pending
            )
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def configure(
        self, addresses: tuple[IPInterface, ...], groups: list[IP], *, probe_ipv4: bool
    ) -> None:
        """Answers for the host's addresses, and receives its groups."""
        ipv6 = [address.ip for address in addresses if isinstance(address.ip, IPv6Address)]
        # On TUN the kernel joins no solicited-node groups. They go first, as there is a limit.
        groups = [*([ALL_NODES] if ipv6 else []), *map(solicited_node, ipv6), *groups]
        self.transport.set_memberships(group_address(ip, self.port.pkey) for ip in groups)
        self.neighbours.configure(addresses, is_router=ALL_ROUTERS in groups, probe_ipv4=probe_ipv4)

    def tick(self, now: float) -> None:
        self.neighbours.tick(now)
        self.transport.tick(now)

    def status(self) -> dict[str, Any]:
        return self.transport.status() | self.neighbours.status() | {"pkey": self.port.pkey}

    def _on_connected(self) -> None:
        if not self.transport.datagram:  # broadcasts are copies, and the new peer has had none
            self._datapath.flush_flows()
            self.neighbours.announce()


def _host_address(device: Device, port: PortAttributes) -> str:
    """Where peers can reach this host: only on RoCE does the GID tell."""
    if not has_datagram_mode(device):
        return "0.0.0.0"
    if not port.infiniband and not port.source.gid.ip.is_link_local:
        with suppress(_rdmacm.Unavailable):
            _rdmacm.require(device.name)
            return str(port.source.gid.ip)
    return _LOOPBACK
