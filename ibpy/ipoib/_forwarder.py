"""The slow path: finds the hop for a packet that the datapath could not place.

    destination --route--> next hop --ARP or ND--> link address --path, group, connection--> hop

A packet waits at the first step that has no answer yet, and starts over when the answer comes.
Then its hop goes into the datapath's table, and later packets never come here.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from ipaddress import IPv6Address
from typing import Any

from ibpy.ipoib._addresses import (
    ALL_NODES,
    BROADCAST,
    IP,
    IPInterface,
    LinkAddress,
    group_address,
    solicited_node,
)
from ibpy.ipoib._attachment import Attachment, PortView
from ibpy.ipoib._context import Context
from ibpy.ipoib._discovery import Action, Announced, Conflict, Discovery, Send
from ibpy.ipoib._frames import BadFrame, Message, Offer, parse_frame
from ibpy.ipoib._host import Host
from ibpy.ipoib._ip import Outgoing, fragments, too_big, unreachable
from ibpy.ipoib._neighbours import Found, Gone, Idle, NotFound, TableFull
from ibpy.ipoib._pending import Pending

_MOST_CONFLICTS_LOGGED = 16


class Forwarder:
    """Lives as long as its attachment, so a restart forgets every neighbour."""

    def __init__(
        self, context: Context, host: Host, port: PortView, restart: Callable[[str], None]
    ) -> None:
        self._context, self._host, self.restart = context, host, restart
        self._datapath, self._drops = context.datapath, context.datapath.drops
        self._pending: Pending[Outgoing | bytes] = Pending()
        self._conflicts: set[IP] = set()
        self.attachment = Attachment(context, port, self)
        self._discovery = Discovery(self.attachment.address, port.pkey)

    def close(self) -> None:
        self.attachment.close()
        if self._pending:
            self._drops["no_carrier"] += len(self._pending)
        self._pending = Pending()

    def follow_host(self, addresses: tuple[IPInterface, ...], groups: list[IP]) -> None:
        ipv6 = [address.ip for address in addresses if isinstance(address.ip, IPv6Address)]
        # On TUN the kernel joins no solicited-node groups. They go first, as there is a limit.
        groups = [*([ALL_NODES] if ipv6 else []), *map(solicited_node, ipv6), *groups]
        self.attachment.set_memberships(map(self._group, groups))
        self._perform(self._discovery.set_addresses(addresses, now=time.monotonic()))

    def probe(self, ip: IPv6Address) -> None:
        self._perform(self._discovery.probe(ip))

    def is_contested(self, ip: IPv6Address) -> bool:
        return ip == self._discovery.contested

    def tick(self, now: float) -> None:
        self._perform(self._discovery.expire(self.attachment.traffic, now=now))
        self.attachment.tick(now)

    def status(self) -> dict[str, Any]:
        neighbours = [
            {
                "ip": str(ip),
                "link_address": entry.link and str(entry.link),
                "state": entry.state.value,
            }
            for ip, entry in self._discovery.table.entries.items()
        ]
        return self.attachment.status() | {"neighbours": neighbours}

    # From the host

    def forward(self, packet: Outgoing) -> None:
        destination = packet.destination
        is_group = packet.is_for_group
        next_hop = (
            destination if is_group else self._host.routes.next_hop(packet.source, destination)
        )
        if is_group or next_hop == BROADCAST:
            self._send_packet(packet, self._group(next_hop))
            return
        try:
            self._perform(self._discovery.want(next_hop, now=time.monotonic()))
        except TableFull:
            self._drops["neighbour_table_full"] += 1
            return
        if link := self._discovery.table.link_of(next_hop):
            self._send_packet(packet, link)
        else:
            self._hold(next_hop, packet)

    def _send_packet(self, packet: Outgoing, link: LinkAddress) -> None:
        hops = self.attachment.data_hops(link, packet.longest)
        if hops is None:
            self._hold(link, packet)
        elif not hops:
            self._drops["no_connection"] += 1
        elif packet.longest > hops[0].mtu and packet.is_ipv4 and packet.is_for_group:
            for fragment in fragments(packet, hops[0].mtu):  # ICMP may not tell the sender
                for hop in hops:
                    self._datapath.send(hop, fragment)
        elif packet.longest > hops[0].mtu:
            self._drops["too_long"] += 1
            self._tell_host(too_big(packet, hops[0].mtu))
        else:
            for hop in hops:
                self._datapath.send(hop, packet.read)
            if len(hops) == 1:  # copies for several connections are made here, every time
                self._datapath.route(packet.addresses, hops[0])

    def _tell_host(self, error: bytes | None) -> None:
        if error:
            self._host.tun.write(error)

    def _group(self, ip: IP) -> LinkAddress:
        return group_address(ip, self.attachment.port.pkey)

    # From the wire

    def receive(self, frame: bytes) -> None:
        try:
            message = parse_frame(frame)
            if isinstance(message, Offer):
                self.attachment.receive(message)
            else:
                self._perform(self._discovery.receive(message, now=time.monotonic()))
        except BadFrame as bad:
            self._drops[bad.reason] += 1
        except TableFull:
            self._drops["neighbour_table_full"] += 1

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case Send(message, to):
                    self.send_message(message, to)
                case Found(ip):
                    self._release(ip)
                case NotFound(ip):
                    self._discard(ip, "no_neighbour")
                case Idle(link):
                    self.attachment.idle(link)
                case Gone(link):
                    self.attachment.gone(link)
                case Announced(link):
                    self.attachment.suspect(link)
                case Conflict(ip, link):
                    self._report_conflict(ip, link)

    def _report_conflict(self, ip: IP, link: LinkAddress) -> None:
        self._drops["address_conflict"] += 1
        if ip not in self._conflicts and len(self._conflicts) < _MOST_CONFLICTS_LOGGED:
            self._conflicts.add(ip)
            self._context.log.warning("%s also uses %s; give one of the two another", link, ip)

    # What the attachment calls

    def send_message(self, message: Message, to: LinkAddress) -> None:
        self._send_frame(message.frame(), to)

    def hop_ready(self, link: LinkAddress) -> None:
        self._release(link)

    def hop_failed(self, link: LinkAddress, reason: str) -> None:
        self._discard(link, reason)

    def connected(self) -> None:
        if not self.attachment.datagram:  # the new peer has heard none of our broadcasts
            self._datapath.forget_routes()
            self._perform(self._discovery.introduce(now=time.monotonic()))

    def _send_frame(self, frame: bytes, to: LinkAddress) -> None:
        hops = self.attachment.hops(to)
        if hops is None:
            self._hold(to, frame)
        for hop in hops or ():
            self._datapath.send_frame(hop, frame)

    # Waiting

    def _hold(self, key: Hashable, item: Outgoing | bytes) -> None:
        if not self._pending.hold(key, item, len(item if isinstance(item, bytes) else item.read)):
            self._drops["pending_queue_full"] += 1

    def _release(self, key: IP | LinkAddress) -> None:
        for item in self._pending.take(key):
            if isinstance(item, Outgoing):
                self.forward(item)
            elif isinstance(key, LinkAddress):
                self._send_frame(item, key)

    def _discard(self, key: Hashable, reason: str) -> None:
        for item in self._pending.take(key):
            self._drops[reason] += 1
            if isinstance(item, Outgoing):
                self._tell_host(unreachable(item))
