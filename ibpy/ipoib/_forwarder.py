"""The slow path: what the C datapath hands up, in each direction.

    destination --route--> next hop --ARP or ND--> link address --path, group, connection--> hop

`Forwarder._forward` takes a packet through these steps once, waiting at each that has no answer
yet. Its flow then goes into the datapath's table, and later packets never come here.
"""

from __future__ import annotations

from ibpy.ipoib._datapath import Datapath, Hop
from ibpy.ipoib._errors import Drop
from ibpy.ipoib._host.routes import Routes
from ibpy.ipoib._host.tun import Tun
from ibpy.ipoib._neighbours.resolver import Resolver
from ibpy.ipoib._pending import Pending
from ibpy.ipoib._transport.transport import Transport
from ibpy.ipoib._wire.frames import BadFrame, Offer, RouterMessage, parse_frame
from ibpy.ipoib._wire.ip import Outgoing, fragments, too_big, unreachable


class Forwarder:
    def __init__(
        self,
        routes: Routes,
        neighbours: Resolver,
        transport: Transport,
        datapath: Datapath,
        tun: Tun,
        pending: Pending,
    ) -> None:
        self._routes, self._neighbours, self._transport = routes, neighbours, transport
        self._datapath, self._tun, self._pending = datapath, tun, pending

    def transmit(self, packet: Outgoing) -> None:
        """Takes a packet from the host."""
        self._pending.start(self._forward(packet), len(packet.read))

    def receive(self, frame: bytes) -> None:
        """Takes a frame from the wire that cannot go straight to the host."""
        try:
            message = parse_frame(frame)
            if isinstance(message, Offer):
                self._transport.receive(message)
            elif isinstance(message, RouterMessage):
                self._tun.write(message.packet)
                if message.is_redirect:  # the host sends no notification of it
                    self._datapath.flush_flows()
            else:
                self._neighbours.receive(message)
        except (BadFrame, Drop) as drop:
            self._datapath.drops[drop.reason] += 1

    async def _forward(self, packet: Outgoing) -> None:
        generation = self._datapath.flow_generation
        try:
            next_hop = packet.destination
            if not packet.is_for_group:
                next_hop = self._routes.next_hop(packet.source, next_hop)
            link = await self._neighbours.resolve(next_hop)
            hops = await self._transport.hops(link, packet.segment_length)
        except Drop as drop:
            self._drop(drop.reason, unreachable(packet) if drop.unreachable else None)
            return

        mtu = hops[0].mtu
        if packet.segment_length <= mtu:
            self._send(packet.read, hops)
            # C makes no copies. And the route or the neighbour may have changed during a wait.
            if len(hops) == 1 and self._neighbours.is_current(next_hop, link):
                self._datapath.add_flow(packet.addresses, hops[0], generation)
        elif packet.is_ipv4 and packet.is_for_group:  # ICMP may not tell the sender
            for fragment in fragments(packet, mtu):
                self._send(fragment, hops)
        else:
            self._drop("too_long", too_big(packet, mtu))

    def _send(self, read: bytes, hops: list[Hop]) -> None:
        for hop in hops:
            self._datapath.send(hop, read)

    def _drop(self, reason: str, icmp_error: bytes | None) -> None:
        self._datapath.drops[reason] += 1
        if icmp_error:
            self._tun.write(icmp_error)
