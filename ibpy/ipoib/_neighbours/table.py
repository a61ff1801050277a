"""Which link address each IP neighbour has, and how sure we are. No I/O and no clock.

    (wanted) -> INCOMPLETE --answer--> REACHABLE --time, no traffic--> STALE --time--> (removed)
                    |                   ^     |                          |
                 silence             answer  time, traffic             wanted
                    v                   |     v                          |
                (removed) <--silence--- PROBING <------------------------+

Packets flow in every state but INCOMPLETE. Probes are unicast, so they test the path as well.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import TypeAlias

from ibpy.ipoib._wire.addresses import IP, LinkAddress

MAX_NEIGHBOURS = 8192
MAX_INCOMPLETE = 1024
TRIES = 3
RETRY_SECONDS = 1.0
REACHABLE_SECONDS = 20.0
STALE_SECONDS = 60.0


class State(StrEnum):
    INCOMPLETE = auto()
    REACHABLE = auto()
    STALE = auto()
    PROBING = auto()


@dataclass(slots=True)
class Neighbour:
    state: State
    deadline: float
    link: LinkAddress | None = None
    tries: int = 0
    traffic: int = 0


@dataclass(frozen=True, slots=True)
class Solicit:
    """Ask who has `ip`: ask `link` if it is given, and otherwise everyone."""

    ip: IP
    link: LinkAddress | None


@dataclass(frozen=True, slots=True)
class Found:
    ip: IP


@dataclass(frozen=True, slots=True)
class NotFound:
    ip: IP


@dataclass(frozen=True, slots=True)
class Idle:
    """Call `want` again before the next packet goes to this link address."""

    link: LinkAddress


@dataclass(frozen=True, slots=True)
class Gone:
    """A neighbour is no longer at this link address."""

    link: LinkAddress


Action: TypeAlias = Solicit | Found | NotFound | Idle | Gone


class TableFull(Exception):
    """There is no room for another neighbour."""


class NeighbourTable:
    def __init__(self) -> None:
        self.entries: dict[IP, Neighbour] = {}
        self._incomplete = 0

    def link_of(self, ip: IP) -> LinkAddress | None:
        entry = self.entries.get(ip)
        return entry.link if entry else None

    def want(self, ip: IP, *, now: float) -> list[Action]:
        """There is a packet for `ip`. Raises `TableFull`."""
        entry = self.entries.get(ip)
        if entry is None:
            if self._incomplete >= MAX_INCOMPLETE:
                raise TableFull
            entry = self._add(ip, now)
        elif entry.state is State.STALE:
            entry.state, entry.tries = State.PROBING, 0
        else:
            return []
        return [self._solicit(ip, entry, now)]

    def heard(
        self, ip: IP, link: LinkAddress, *, now: float, create: bool = False, answer: bool = False
    ) -> list[Action]:
        """`ip` says that it is at `link`. Only an `answer` proves that it hears us too.

        A stranger is ignored unless `create` is set, which may raise `TableFull`.
        """
        entry = self.entries.get(ip) or (self._add(ip, now) if create else None)
        if entry is None or (entry.link == link and not answer and entry.state is not State.STALE):
            return []
        before, entry.link = entry.link, link
        entry.state, entry.deadline = State.REACHABLE, now + REACHABLE_SECONDS
        if before is None:
            self._incomplete -= 1
            return [Found(ip)]
        return [] if before == link else [Gone(before)]

    def expire(self, traffic: Callable[[LinkAddress], int], *, now: float) -> list[Action]:
        """`traffic` gives a number that changes whenever packets go to a link address."""
        due = [(ip, entry) for ip, entry in self.entries.items() if entry.deadline <= now]
        return [action for ip, entry in due if (action := self._expire(ip, entry, traffic, now))]

    def _expire(
        self, ip: IP, entry: Neighbour, traffic: Callable[[LinkAddress], int], now: float
    ) -> Action | None:
        if entry.state is State.STALE:
            self._remove(ip)
            return None
        if entry.link and entry.state is State.REACHABLE:
            before, entry.traffic = entry.traffic, traffic(entry.link)
            if entry.traffic == before:
                entry.state, entry.deadline = State.STALE, now + STALE_SECONDS
                return Idle(entry.link)
            entry.state, entry.tries = State.PROBING, 0
        if entry.tries < TRIES:
            return self._solicit(ip, entry, now)
        self._remove(ip)
        return Gone(entry.link) if entry.link else NotFound(ip)

    def _solicit(self, ip: IP, entry: Neighbour, now: float) -> Solicit:
        entry.tries += 1
        entry.deadline = now + RETRY_SECONDS
        return Solicit(ip, entry.link)

    def _add(self, ip: IP, now: float) -> Neighbour:
        if len(self.entries) >= MAX_NEIGHBOURS:
            raise TableFull
        self._incomplete += 1
        entry = self.entries[ip] = Neighbour(State.INCOMPLETE, now)
        return entry

    def _remove(self, ip: IP) -> None:
        if self.entries.pop(ip).link is None:
            self._incomplete -= 1
