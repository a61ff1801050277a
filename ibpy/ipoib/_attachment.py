"""The link as it is for one state of the port: a link address, and the ways to reach others.

When the port changes or the queue pair fails, the whole attachment is replaced.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

from ibpy._rdmacm import Unavailable, require
from ibpy.ipoib._addresses import MULTICAST_QPN, LinkAddress
from ibpy.ipoib._connection import Hello
from ibpy.ipoib._context import Context, Listener
from ibpy.ipoib._datagram import Datagram
from ibpy.ipoib._datapath import Hop
from ibpy.ipoib._frames import Message, Offer
from ibpy.ipoib._settings import CONNECTED_MTU
from ibpy.verbs import Device, Feature, GidEntry, LinkLayer, Path

if TYPE_CHECKING:
    from ibpy.ipoib._connected import Connected

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, slots=True)
class PortView:
    """All that an attachment relies on in its port."""

    infiniband: bool
    source: GidEntry
    lid: int
    mtu: int
    pkey: int
    pkey_index: int

    @classmethod
    def read(cls, device: Device, pkey: int | None) -> Self:
        """Raises if the port is not active, has no GID, or is not in the partition."""
        port = device.port
        info = port.require_active()
        index = port.pkey_index(pkey) if pkey else 0
        infiniband = info.link_layer is LinkLayer.INFINIBAND
        pkey = port._pkey_at(index)
        return cls(infiniband, port.select_gid(), info.lid, info.active_mtu, pkey, index)


class Sender(Listener, Protocol):
    def send_message(self, message: Message, to: LinkAddress) -> None: ...


class Attachment:
    def __init__(self, context: Context, port: PortView, sender: Sender) -> None:
        self.port = port
        self._sender = sender
        self.datagram: Datagram | None = None
        self.connected: Connected | None = None
        with ExitStack() as stack:
            if context.device.supports(Feature.UD):
                self.datagram = Datagram(context, port.source, port.pkey, sender)
                stack.enter_context(closing(self.datagram))
                self.address, self.mtu = self.datagram.address, self.datagram.mtu
            else:  # with no queue pair to name, a random number tells one run from the next
                self.address = LinkAddress(
                    2 + secrets.randbelow(MULTICAST_QPN - 2), port.source.gid
                )
            if context.settings.mode == "connected":
                self.connected = stack.enter_context(closing(self._connect(context)))
                self.mtu = CONNECTED_MTU
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def hops(self, link: LinkAddress) -> list[Hop] | None:
        """The hops for a frame of the driver's own. None means that the sender will hear later."""
        if self.datagram:
            return [hop] if (hop := self.datagram.hop(link)) else None
        assert self.connected
        links = self.connected.connections if link.is_group else [link]
        return [hop for each in links if (hop := self.connected.hop(each))]

    def data_hops(self, link: LinkAddress, length: int) -> list[Hop] | None:
        """The same for a packet of the host's. One that fits a datagram never waits to connect."""
        if not (self.connected and self.datagram) or link.is_group:
            return self.hops(link)
        if hop := self.connected.hop(link):
            return [hop]
        connecting = self.connected.connect(link)
        hops = self.hops(link)
        return None if hops and connecting and length > hops[0].mtu else hops

    def receive(self, offer: Offer) -> None:
        if self.connected and self.datagram:
            self.connected.receive(offer)
        elif offer.asking:
            self._sender.send_message(Offer.declining(self.address), offer.sender)

    def traffic(self, link: LinkAddress) -> int:
        hop = self.connected.hop(link) if self.connected else None
        return (hop.packets if hop else 0) + (self.datagram.traffic(link) if self.datagram else 0)

    def idle(self, link: LinkAddress) -> None:
        if self.datagram:
            self.datagram.forget(link)
        if self.connected:
            self.connected.renew(link)

    def gone(self, link: LinkAddress) -> None:
        self.idle(link)
        self.suspect(link)
        if self.connected and self.datagram:  # elsewhere connections are the user's choice
            self.connected.disconnect(link)

    def suspect(self, link: LinkAddress) -> None:
        if self.datagram:
            self.datagram.suspect(link)

    def set_memberships(self, groups: Iterable[LinkAddress]) -> None:
        if self.datagram:
            self.datagram.set_memberships(groups)

    def tick(self, now: float) -> None:
        for part in (self.datagram, self.connected):
            if part:
                part.tick(now)

    def link_of(self, hop: Hop) -> LinkAddress:
        """Where a hop leads. This is slow, and safe on any thread."""
        routes = list(self.datagram.routes.items()) if self.datagram else []
        connections = list(self.connected.connections.items()) if self.connected else []
        return next((link for link, way in routes + connections if way.hop is hop), self.address)

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = {"link_address": str(self.address), "pkey": self.port.pkey}
        if datagram := self.datagram:
            status["qkey"] = datagram.qkey
            status["paths"] = [
                {"link_address": str(link), **_describe(route.path)}
                for link, route in datagram.routes.items()
                if not link.is_group
            ]
            status["groups"] = [
                _describe_group(datagram, link)
                for link in {**datagram.routes, **datagram.groups.entries}
                if link.is_group
            ]
        if connected := self.connected:
            status["listening_on"] = str(connected.listening_on)
            status["connections"] = [
                {
                    "link_address": str(link),
                    "provider": c.managed.provider,
                    **_describe(c.managed.path),
                }
                for link, c in connected.connections.items()
            ]
        return status

    def _connect(self, context: Context) -> Connected:
        from ibpy.ipoib._connected import Connected

        return Connected(
            context,
            Hello(self.address, self.port.pkey),
            self._host_address(context),
            self._sender,
            send_offer=self._sender.send_message,
            reconsider=self._reconsider,
        )

    def _host_address(self, context: Context) -> str:
        """Where peers can reach this host: only on RoCE does the GID tell."""
        if not self.datagram:
            return "0.0.0.0"
        if not self.port.infiniband and not self.port.source.gid.ip.is_link_local:
            with suppress(Unavailable):
                require(context.device.name)
                return str(self.port.source.gid.ip)
        if not context.settings.listen:
            context.log.info("only this host can connect; for others, give an address to --listen")
        return _LOOPBACK

    def _reconsider(self, link: LinkAddress) -> None:
        if self.datagram:
            self.datagram.renew(link)
        self._sender.hop_ready(link)


def _describe(path: Path | None) -> dict[str, Any]:
    return {name: getattr(path, name, None) for name in ("sl", "sl_source", "mtu", "dlid")}


def _describe_group(datagram: Datagram, link: LinkAddress) -> dict[str, Any]:
    route, entry = datagram.routes.get(link), datagram.groups.entries.get(link)
    return {
        "mgid": str(link.gid),
        "membership": "full" if datagram.is_member(link) else "send-only",
        "state": "joined" if route else "joining" if entry and entry.joining else "refused",
        "sent_to": str(route.path.dgid) if route else None,
        "mlid": route.path.dlid if route else None,
        "sl": route.path.sl if route else None,
    }
