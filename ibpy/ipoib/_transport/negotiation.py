"""When to connect, and to whom. No I/O and no clock.

Where there are datagrams, a node with traffic for a neighbour asks it for an offer, and connects to
the address in that. So the connection takes the path, and the SL, of the traffic that caused it. If
both ask at once, the greater link address connects. A neighbour that declines or does not answer,
like Linux, gets datagrams.

Peers that the user named are tried until they answer. Two of those may connect to each other.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from ibpy.ipoib._settings import HostPort
from ibpy.ipoib._wire.addresses import LinkAddress
from ibpy.ipoib._wire.frames import Offer

MAX_ATTEMPTS = 1024
OFFER_SECONDS = 2.0
CONNECT_SECONDS = 10.0
BACKOFF_SECONDS = 15.0
MAX_RETRY_SECONDS = 4.0


@dataclass(frozen=True, slots=True)
class SendOffer:
    to: LinkAddress
    asking: bool


@dataclass(frozen=True, slots=True)
class Connect:
    """Connect, and then call `finished`. `link` is None for a peer that the user named."""

    address: HostPort
    link: LinkAddress | None


@dataclass(frozen=True, slots=True)
class Changed:
    """Whether packets for `link` should wait for a connection has changed."""

    link: LinkAddress


Action: TypeAlias = SendOffer | Connect | Changed


class _State(Enum):
    REQUESTED = auto()
    CONNECTING = auto()
    ACCEPTING = auto()
    BACKOFF = auto()


@dataclass(slots=True)
class _Attempt:
    state: _State
    deadline: float


@dataclass(slots=True)
class _Peer:
    retry_at: float = 0.0
    failures: int = 0
    connecting: bool = False
    link: LinkAddress | None = None


class Negotiator:
    def __init__(self, ours: LinkAddress, peers: Iterable[HostPort]) -> None:
        self._ours = ours
        self._attempts: dict[LinkAddress, _Attempt] = {}
        self._peers = {address: _Peer() for address in peers}

    def is_connecting(self, link: LinkAddress) -> bool:
        return link in self._attempts and self._attempts[link].state is not _State.BACKOFF

    def want(self, link: LinkAddress, *, now: float) -> list[Action]:
        """There is traffic for a neighbour that has no connection."""
        if link in self._attempts or len(self._attempts) >= MAX_ATTEMPTS:
            return []
        self._attempts[link] = _Attempt(_State.REQUESTED, now + OFFER_SECONDS)
        return [SendOffer(link, asking=True)]

    def receive(self, offer: Offer, *, now: float) -> list[Action]:
        link = offer.sender
        if not offer.port:
            return self._back_off(link, now)
        attempt = self._attempts.get(link)
        if attempt and attempt.state is _State.CONNECTING:
            return []
        if (
            attempt
            and attempt.state is _State.REQUESTED
            and not (offer.asking and self._ours < link)
        ):
            self._attempts[link] = _Attempt(_State.CONNECTING, now + CONNECT_SECONDS)
            return [Connect(HostPort(str(offer.host), offer.port), link)]
        if not offer.asking or (not attempt and len(self._attempts) >= MAX_ATTEMPTS):
            return []
        self._attempts[link] = _Attempt(_State.ACCEPTING, now + CONNECT_SECONDS)
        return [SendOffer(link, asking=False)]

    def finished(
        self, connect: Connect, reached: LinkAddress | None, *, now: float
    ) -> list[Action]:
        """`reached` is who answered, if anyone did."""
        if connect.link:
            return [] if reached == connect.link else self._back_off(connect.link, now)
        peer = self._peers[connect.address]
        peer.connecting, peer.link = False, reached
        peer.failures = 0 if reached else peer.failures + 1
        peer.retry_at = now + min(peer.failures / 2 or 1, MAX_RETRY_SECONDS)
        return []

    def failures(self, address: HostPort) -> int:
        return self._peers[address].failures if address in self._peers else 1

    def forget(self, link: LinkAddress) -> None:
        """It is connected now, or gone."""
        self._attempts.pop(link, None)

    def expire(self, connected: Container[LinkAddress], *, now: float) -> list[Action]:
        """Call it about twice a second: each call repeats the unanswered requests for an offer."""
        actions: list[Action] = []
        for link, attempt in list(self._attempts.items()):
            if now >= attempt.deadline and attempt.state is _State.BACKOFF:
                self.forget(link)
                actions.append(Changed(link))
            elif now >= attempt.deadline:
                actions += self._back_off(link, now)
            elif attempt.state is _State.REQUESTED:
                actions.append(SendOffer(link, asking=True))
        for address, peer in self._peers.items():
            reached = peer.link == self._ours or peer.link in connected
            if now >= peer.retry_at and not (peer.connecting or reached):
                peer.connecting = True
                actions.append(Connect(address, None))
        return actions

    def _back_off(self, link: LinkAddress, now: float) -> list[Action]:
        if not self.is_connecting(link):
            return []
        self._attempts[link] = _Attempt(_State.BACKOFF, now + BACKOFF_SECONDS)
        return [Changed(link)]
