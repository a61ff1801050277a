"""ARP and IPv6 neighbour discovery for one link address. No I/O and no clock."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from typing import TypeAlias

from ibpy.ipoib._neighbours.duplicates import DuplicateDetection
from ibpy.ipoib._neighbours.table import Action as TableAction
from ibpy.ipoib._neighbours.table import Found, Gone, Idle, NeighbourTable, NotFound, Solicit
from ibpy.ipoib._wire.addresses import (
    ALL_NODES,
    BROADCAST,
    IP,
    IPInterface,
    LinkAddress,
    group_address,
    solicited_node,
)
from ibpy.ipoib._wire.frames import Arp, ArpOperation, Nd, NdFlags, NdType

ANNOUNCEMENTS = 3
ANNOUNCE_SECONDS = 1.0

_NOBODY = LinkAddress.unpack(bytes(20))
_UNSPECIFIED = IPv6Address("::")


@dataclass(frozen=True, slots=True)
class Send:
    message: Arp | Nd
    to: LinkAddress


@dataclass(frozen=True, slots=True)
class Announced:
    """A neighbour has just come up, so the path to it may have changed."""

    link: LinkAddress


@dataclass(frozen=True, slots=True)
class Conflict:
    """Another node claims an address of ours."""

    ip: IP
    link: LinkAddress


Action: TypeAlias = Send | Announced | Conflict | Found | NotFound | Idle | Gone


class Discovery:
    """`want` and `receive` raise `TableFull`."""

    def __init__(self, link: LinkAddress, pkey: int) -> None:
        self.table = NeighbourTable()
        self._link = link
        self._pkey = pkey
        self._configured: dict[IP, IPInterface] = {}
        self._addresses: dict[IP, IPInterface] = {}  # those that are no duplicates
        self.detection = DuplicateDetection()
        self.is_router = False
        self._announcements: dict[IP, int] = {}
        self._announce_at = 0.0
        self._wished_for: IPv6Address | None = None
        self.contested: IPv6Address | None = None
        """The address of an earlier `probe`, if another node has it or wants it too."""

    def set_addresses(
        self, addresses: Iterable[IPInterface], *, now: float, probe_ipv4: bool = True
    ) -> list[Action]:
        """Answers for these from now on, and announces and checks the new ones."""
        before, self._configured = self._configured, {address.ip: address for address in addresses}
        for ip in before.keys() - self._configured.keys():
            self.detection.forget(ip)
        new = [ip for ip in self._configured if ip not in before]
        checked = [ip for ip in new if probe_ipv4 or ip.version == 6]
        for ip in checked:
            self.detection.start(ip, now=now)
        # In this order, an owner's answer to the probe corrects the announcement.
        return [*self._use_addresses(now), *map(self._probe, checked)]

    def introduce(self, *, now: float) -> list[Action]:
        """Announces every address again, for a node that cannot have heard it before."""
        return self._announce(list(self._addresses), now)

    def probe(self, ip: IPv6Address) -> list[Action]:
        """Asks whether an address is free, before we take it (RFC 4862, section 5.4)."""
        self._wished_for = ip
        return [self._probe(ip)]

    def want(self, ip: IP, *, now: float) -> list[Action]:
        return self._spell_out(self.table.want(ip, now=now))

    def receive(self, message: Arp | Nd, *, now: float) -> list[Action]:
        if isinstance(message, Arp):
            return self._receive_arp(message, now)
        is_claim = message.type is NdType.ADVERTISEMENT or message.source.is_unspecified
        if is_claim and message.target == self._wished_for:
            self.contested = message.target
        if message.type is NdType.SOLICITATION:
            return self._receive_solicitation(message, now)
        return self._receive_advertisement(message, now)

    def expire(self, traffic: Callable[[LinkAddress], int], *, now: float) -> list[Action]:
        actions = self._spell_out(self.table.expire(traffic, now=now))
        if self._announcements and now >= self._announce_at:
            due = {ip: left for ip, left in self._announcements.items() if ip in self._addresses}
            actions += map(self._announcement, due)
            self._announcements = {ip: left - 1 for ip, left in due.items() if left > 1}
            self._announce_at = now + ANNOUNCE_SECONDS
        probes, freed = self.detection.expire(now=now)
        return [*actions, *map(self._probe, probes), *(self._use_addresses(now) if freed else ())]

    def _use_addresses(self, now: float) -> list[Action]:
        before, duplicates = self._addresses, self.detection.duplicates
        self._addresses = {ip: a for ip, a in self._configured.items() if ip not in duplicates}
        return self._announce([ip for ip in self._addresses if ip not in before], now)

    def _announce(self, ips: list[IP], now: float) -> list[Action]:
        """Corrects those who knew these addresses under another link address."""
        if not self._announcements:
            self._announce_at = now + ANNOUNCE_SECONDS
        self._announcements |= dict.fromkeys(ips, ANNOUNCEMENTS - 1)
        return [self._announcement(ip) for ip in ips]

    def _receive_arp(self, arp: Arp, now: float) -> list[Action]:
        if arp.sender_ip in self._configured:
            return self._conflict(arp.sender_ip, arp.sender, now)
        for_us = arp.target_ip in self._addresses
        asked = for_us and arp.operation is ArpOperation.REQUEST
        actions: list[Action] = []
        if arp.sender_ip == arp.target_ip:
            actions += self._announced(arp.sender_ip, arp.sender)
        if not arp.sender_ip.is_unspecified:
            actions += self._heard(
                arp.sender_ip, arp.sender, now, create=asked, answer=for_us and not asked
            )
        if asked:
            reply = Arp(ArpOperation.REPLY, self._link, arp.target_ip, arp.sender, arp.sender_ip)
            # One who checks whether an address is free has none yet, so has no table entry.
            to = self._group(BROADCAST) if arp.sender_ip.is_unspecified else arp.sender
            actions.append(Send(reply, to))
        return actions

    def _receive_solicitation(self, nd: Nd, now: float) -> list[Action]:
        if nd.target not in self._addresses:
            return []
        if nd.link and nd.source in self._addresses:
            return self._conflict(nd.source, nd.link, now)
        actions = self._heard(nd.source, nd.link, now, create=True) if nd.link else []
        asker = self.table.link_of(nd.source)
        if asker is None:
            return [self._announcement(nd.target)]
        flags = NdFlags.SOLICITED | self._flags()
        reply = Nd(NdType.ADVERTISEMENT, nd.target, nd.source, nd.target, self._link, flags)
        return [*actions, Send(reply, asker)]

    def _receive_advertisement(self, nd: Nd, now: float) -> list[Action]:
        known = self.table.link_of(nd.target)
        link = nd.link or known  # Linux leaves the address out when it was asked by unicast
        if link is None or (known not in (None, link) and NdFlags.OVERRIDE not in nd.flags):
            return []
        if nd.target in self._configured:
            return self._conflict(nd.target, link, now)
        if NdFlags.SOLICITED in nd.flags:
            return self._heard(nd.target, link, now, answer=True)
        return self._announced(nd.target, link) + self._heard(nd.target, link, now)

    def _heard(
        self, ip: IP, link: LinkAddress, now: float, *, create: bool = False, answer: bool = False
    ) -> list[Action]:
        return self._spell_out(self.table.heard(ip, link, now=now, create=create, answer=answer))

    def _announced(self, ip: IP, link: LinkAddress) -> list[Action]:
        return [Announced(link)] if ip in self.table.entries else []

    def _conflict(self, ip: IP, link: LinkAddress, now: float) -> list[Action]:
        if link == self._link:
            return []
        actions: list[Action] = [Conflict(ip, link)]
        if self.detection.claimed(ip):
            actions += self._use_addresses(now)
            if isinstance(ip, IPv4Address):  # Linux answers only us, but all heard our announcement
                actions.append(self._gratuitous_arp(ip, link))
        return actions

    def _spell_out(self, actions: list[TableAction]) -> list[Action]:
        return [self._solicitation(a.ip, a.link) if isinstance(a, Solicit) else a for a in actions]

    def _solicitation(self, ip: IP, link: LinkAddress | None) -> Send:
        if isinstance(ip, IPv4Address):
            arp = Arp(ArpOperation.REQUEST, self._link, IPv4Address(self._source(ip)), _NOBODY, ip)
            return Send(arp, link or self._group(BROADCAST))
        source = IPv6Address(self._source(ip))
        if source.is_unspecified:
            link = None
        destination = ip if link else solicited_node(ip)
        ours = None if source.is_unspecified else self._link
        nd = Nd(NdType.SOLICITATION, source, destination, ip, ours)
        return Send(nd, link or self._group(destination))

    def _probe(self, ip: IP) -> Send:
        if isinstance(ip, IPv4Address):
            arp = Arp(ArpOperation.REQUEST, self._link, IPv4Address(0), _NOBODY, ip)
            return Send(arp, self._group(BROADCAST))
        group = solicited_node(ip)
        return Send(Nd(NdType.SOLICITATION, _UNSPECIFIED, group, ip, None), self._group(group))

    def _announcement(self, ip: IP) -> Send:
        if isinstance(ip, IPv4Address):
            return self._gratuitous_arp(ip, self._link)
        nd = Nd(NdType.ADVERTISEMENT, ip, ALL_NODES, ip, self._link, self._flags())
        return Send(nd, self._group(ALL_NODES))

    def _gratuitous_arp(self, ip: IPv4Address, owner: LinkAddress) -> Send:
        return Send(Arp(ArpOperation.REQUEST, owner, ip, _NOBODY, ip), self._group(BROADCAST))

    def _flags(self) -> NdFlags:
        """Without the Router flag, a host that hears us deletes its routes through us."""
        return NdFlags.OVERRIDE | (NdFlags.ROUTER if self.is_router else NdFlags.NONE)

    def _source(self, target: IP) -> int:
        """An address of ours to ask from: in the target's subnet if we can, and 0 if need be."""
        ours = [
            address for address in self._addresses.values() if address.version == target.version
        ]
        best = [address for address in ours if target in address.network] or ours
        return int(best[0].ip) if best else 0

    def _group(self, ip: IP) -> LinkAddress:
        return group_address(ip, self._pkey)
