"""Runs ARP and neighbour discovery on a transport, and holds packets until they have an answer."""

from __future__ import annotations

import time
from collections.abc import Iterable
from ipaddress import IPv6Address
from typing import Any

from ibpy.ipoib._errors import Drop
from ibpy.ipoib._log import Log
from ibpy.ipoib._neighbours.discovery import Action, Announced, Conflict, Discovery, Send
from ibpy.ipoib._neighbours.table import Found, Gone, Idle, NotFound, State, TableFull
from ibpy.ipoib._pending import Pending
from ibpy.ipoib._transport.transport import Transport
from ibpy.ipoib._wire.addresses import BROADCAST, IP, IPInterface, LinkAddress, group_address
from ibpy.ipoib._wire.frames import Arp, Nd

_MAX_CONFLICTS_LOGGED = 16


class Resolver:
    def __init__(self, transport: Transport, pkey: int, pending: Pending, log: Log) -> None:
        self._transport, self._pkey, self._pending, self._log = transport, pkey, pending, log
        self._discovery = Discovery(transport.address, pkey)
        self._conflicts: set[IP] = set()

    async def resolve(self, ip: IP) -> LinkAddress:
        """The link address of a next hop or a group. Raises `Drop`."""
        if ip.is_multicast or ip == BROADCAST:
            return group_address(ip, self._pkey)
        while True:
            try:
                self._perform(self._discovery.want(ip, now=time.monotonic()))
            except TableFull:
                raise Drop("neighbour_table_full") from None
            if link := self._discovery.table.link_of(ip):
                return link
            await self._pending.wait(ip)

    def is_current(self, ip: IP, link: LinkAddress) -> bool:
        """Whether an earlier answer of `resolve` still holds, with no need for a probe."""
        entry = self._discovery.table.entries.get(ip)
        return link.is_group or bool(entry and entry.link == link and entry.state != State.STALE)

    def receive(self, message: Arp | Nd) -> None:
        """Raises `Drop`."""
        try:
            actions = self._discovery.receive(message, now=time.monotonic())
        except TableFull:
            raise Drop("neighbour_table_full") from None
        self._perform(actions)
        if any(isinstance(action, Conflict) for action in actions):
            raise Drop("address_conflict")

    def configure(
        self, addresses: Iterable[IPInterface], *, is_router: bool, probe_ipv4: bool
    ) -> None:
        discovery, now = self._discovery, time.monotonic()
        discovery.is_router = is_router
        self._perform(discovery.set_addresses(addresses, now=now, probe_ipv4=probe_ipv4))

    def announce(self) -> None:
        self._perform(self._discovery.introduce(now=time.monotonic()))

    def probe(self, ip: IPv6Address) -> None:
        """Starts duplicate address detection. `is_duplicate` has the outcome."""
        self._perform(self._discovery.probe(ip))

    def is_duplicate(self, ip: IPv6Address) -> bool:
        return ip == self._discovery.contested

    def tick(self, now: float) -> None:
        self._perform(self._discovery.expire(self._transport.packets_to, now=now))

    def status(self) -> dict[str, Any]:
        neighbours = [
            {
                "ip": str(ip),
                "link_address": entry.link and str(entry.link),
                "state": entry.state.value,
            }
            for ip, entry in self._discovery.table.entries.items()
        ]
        duplicates = sorted(map(str, self._discovery.detection.duplicates))
        return {"neighbours": neighbours, "duplicates": duplicates}

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case Send(message, to):
                    self._transport.send_frame(message.frame(), to)
                case Found(ip):
                    self._pending.wake(ip)
                case NotFound(ip):
                    self._pending.drop(ip, "no_neighbour")
                case Idle(link):
                    self._transport.neighbour_idle(link)
                case Gone(link):
                    self._transport.neighbour_gone(link)
                case Announced(link):
                    self._transport.refresh_path(link)
                case Conflict(ip, link):
                    self._log_conflict(ip, link)

    def _log_conflict(self, ip: IP, link: LinkAddress) -> None:
        if ip not in self._conflicts and len(self._conflicts) < _MAX_CONFLICTS_LOGGED:
            self._conflicts.add(ip)
            self._log.warning("%s also uses %s; give one of the two another", link, ip)
