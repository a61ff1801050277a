"""When to dial, and whom. No I/O and no clock.

Where there are datagrams, a node with traffic for a neighbour asks it for an offer, and dials the
address in that. So the connection takes the path, and the SL, of the traffic that caused it. If
both ask at once, the greater link address dials. One that declines or stays silent, as Linux does,
gets datagrams.

Peers that the user named are dialled until they answer. Two of those may dial each other at once.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from ibpy.ipoib._addresses import LinkAddress
from ibpy.ipoib._frames import Offer
from ibpy.ipoib._settings import HostPort

MOST_ATTEMPTS = 1024
SILENCE_SECONDS = 2.0
CONNECT_SECONDS = 10.0
REST_SECONDS = 15.0
LONGEST_REDIAL_SECONDS = 4.0


@dataclass(frozen=True, slots=True)
class SendOffer:
    to: LinkAddress
    asking: bool


@dataclass(frozen=True, slots=True)
class Dial:
    """Connect, and then call `dialled`. `link` is None for a peer that the user named."""

    address: HostPort
    link: LinkAddress | None


@dataclass(frozen=True, slots=True)
class Reconsider:
    """Whether packets for `link` should wait for a connection has changed."""

    link: LinkAddress


Action: TypeAlias = SendOffer | Dial | Reconsider


class _Stage(Enum):
    ASKING = auto()
    DIALLING = auto()
    BEING_DIALLED = auto()
    RESTING = auto()


@dataclass(slots=True)
class _Attempt:
    stage: _Stage
    deadline: float


@dataclass(slots=True)
class _Peer:
    dial_at: float = 0.0
    failures: int = 0
    dialling: bool = False
    link: LinkAddress | None = None


class Dialler:
    def __init__(self, ours: LinkAddress, peers: Iterable[HostPort]) -> None:
        self._ours = ours
        self._attempts: dict[LinkAddress, _Attempt] = {}
        self._peers = {address: _Peer() for address in peers}

    def is_connecting(self, link: LinkAddress) -> bool:
        return link in self._attempts and self._attempts[link].stage is not _Stage.RESTING

    def want(self, link: LinkAddress, *, now: float) -> list[Action]:
        """There is traffic for a neighbour that has no connection."""
        if link in self._attempts or len(self._attempts) >= MOST_ATTEMPTS:
            return []
        self._attempts[link] = _Attempt(_Stage.ASKING, now + SILENCE_SECONDS)
        return [SendOffer(link, asking=True)]

    def receive(self, offer: Offer, *, now: float) -> list[Action]:
        link = offer.sender
        if not offer.port:
            return self._rest(link, now)
        attempt = self._attempts.get(link)
        if attempt and attempt.stage is _Stage.DIALLING:
            return []
        if attempt and attempt.stage is _Stage.ASKING and not (offer.asking and self._ours < link):
            self._attempts[link] = _Attempt(_Stage.DIALLING, now + CONNECT_SECONDS)
            return [Dial(HostPort(str(offer.host), offer.port), link)]
        if not offer.asking or (not attempt and len(self._attempts) >= MOST_ATTEMPTS):
            return []
        self._attempts[link] = _Attempt(_Stage.BEING_DIALLED, now + CONNECT_SECONDS)
        return [SendOffer(link, asking=False)]

    def dialled(self, dial: Dial, reached: LinkAddress | None, *, now: float) -> list[Action]:
        """`reached` is who answered, if anyone did."""
        if dial.link:
            return [] if reached == dial.link else self._rest(dial.link, now)
        peer = self._peers[dial.address]
        peer.dialling, peer.link = False, reached
        peer.failures = 0 if reached else peer.failures + 1
        peer.dial_at = now + min(peer.failures / 2 or 1, LONGEST_REDIAL_SECONDS)
        return []

    def failures(self, address: HostPort) -> int:
        return self._peers[address].failures if address in self._peers else 1

    def forget(self, link: LinkAddress) -> None:
        """It is connected now, or gone."""
        self._attempts.pop(link, None)

    def expire(self, connected: Container[LinkAddress], *, now: float) -> list[Action]:
        """Call it about twice a second: each call repeats the questions that are unanswered."""
        actions: list[Action] = []
        for link, attempt in list(self._attempts.items()):
            if now >= attempt.deadline and attempt.stage is _Stage.RESTING:
                self.forget(link)
                actions.append(Reconsider(link))
            elif now >= attempt.deadline:
                actions += self._rest(link, now)
            elif attempt.stage is _Stage.ASKING:
                actions.append(SendOffer(link, asking=True))
        for address, peer in self._peers.items():
            settled = peer.link == self._ours or peer.link in connected
            if now >= peer.dial_at and not (peer.dialling or settled):
                peer.dialling = True
                actions.append(Dial(address, None))
        return actions

    def _rest(self, link: LinkAddress, now: float) -> list[Action]:
        if not self.is_connecting(link):
            return []
        self._attempts[link] = _Attempt(_Stage.RESTING, now + REST_SECONDS)
        return [Reconsider(link)]
