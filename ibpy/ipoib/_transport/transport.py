"""Chooses between a datagram and a connection for each link address."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ibpy.ipoib._datapath import Datapath, Hop
from ibpy.ipoib._errors import Drop
from ibpy.ipoib._transport.datagram import DatagramMode
from ibpy.ipoib._wire.addresses import LinkAddress
from ibpy.ipoib._wire.frames import Offer

if TYPE_CHECKING:
    from ibpy.ipoib._transport.connected import ConnectedMode


class Transport:
    """Datagrams alone, connections alone (iWARP), or connections with datagrams to fall back on."""

    def __init__(
        self,
        address: LinkAddress,
        datagram: DatagramMode | None,
        connected: ConnectedMode | None,
        datapath: Datapath,
    ) -> None:
        self.address, self.datagram, self.connected = address, datagram, connected
        self._datapath = datapath

    async def hops(self, link: LinkAddress, length: int) -> list[Hop]:
        """The hop for a packet of the host's; on iWARP, one for each copy. Raises `Drop`."""
        datagram, connected = self.datagram, self.connected
        if not datagram:
            if hops := self._connected_hops(link):
                return hops
            raise Drop("no_connection")
        if not connected or link.is_group:
            return [await datagram.hop(link)]
        if hop := connected.hop(link):
            return [hop]
        connected.request(link)
        hop = await datagram.hop(link)
        if length > hop.mtu:  # what fits a datagram never waits for a connection
            await connected.wait_for(link)
        return [connected.hop(link) or hop]

    def send_frame(self, frame: bytes, to: LinkAddress) -> None:
        """Sends a frame of the driver's own, as a datagram wherever there are any."""
        if self.datagram:
            self.datagram.send_frame(frame, to)
        else:
            for hop in self._connected_hops(to):
                self._datapath.send_frame(hop, frame)

    def receive(self, offer: Offer) -> None:
        if self.connected and self.datagram:
            self.connected.receive(offer)
        elif offer.asking:
            self.send_frame(Offer.declining(self.address).frame(), offer.sender)

    def packets_to(self, link: LinkAddress) -> int:
        hop = self.connected.hop(link) if self.connected else None
        datagrams = self.datagram.paths.packets_to(link) if self.datagram else 0
        return datagrams + (hop.packets if hop else 0)

    def neighbour_idle(self, link: LinkAddress) -> None:
        """Makes the next packet for `link` take the slow path."""
        if self.datagram:
            self.datagram.paths.remove(link)
        if self.connected:
            self.connected.flush_flows(link)

    def neighbour_gone(self, link: LinkAddress) -> None:
        self.neighbour_idle(link)
        self.refresh_path(link)
        if self.connected and self.datagram:  # elsewhere connections are the user's choice
            self.connected.disconnect(link)

    def refresh_path(self, link: LinkAddress) -> None:
        if self.datagram:
            self.datagram.paths.refresh(link)

    def set_memberships(self, groups: Iterable[LinkAddress]) -> None:
        if self.datagram:
            self.datagram.multicast.set_memberships(groups)

    def tick(self, now: float) -> None:
        if self.datagram:
            self.datagram.multicast.tick(now)
        if self.connected:
            self.connected.tick(now)

    def link_of(self, hop: Hop) -> LinkAddress:
        """Where a hop leads. This is slow, and safe on any thread."""
        tables: list[dict[LinkAddress, Any]] = []
        if self.datagram:
            tables += self.datagram.paths.routes, self.datagram.multicast.routes
        if self.connected:
            tables.append(self.connected.connections)
        entries = (entry for table in tables for entry in list(table.items()))
        return next((link for link, entry in entries if entry.hop is hop), self.address)

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = {"link_address": str(self.address)}
        for mode in self.datagram, self.connected:
            status |= mode.status() if mode else {}
        return status

    def _connected_hops(self, link: LinkAddress) -> list[Hop]:
        """Without multicast, a group is everyone to whom there is a connection."""
        assert self.connected
        links = self.connected.connections if link.is_group else [link]
        return [hop for each in links if (hop := self.connected.hop(each))]
