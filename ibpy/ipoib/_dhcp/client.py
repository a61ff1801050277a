"""The states of a DHCP client (RFC 2131, section 4.4). No I/O and no clock.

    INIT --time--> SELECTING --offer--> REQUESTING --ack--> BOUND --T1--> RENEWING --T2--> REBINDING
      ^                                     |                 ^--------------'----ack----------'|
      '------------nak, silence-------------'-----------------------nak, expiry-----------------'

Nothing is stored between runs: the server knows the client by its identifier.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from ipaddress import IPv4Address
from random import Random
from typing import TypeAlias

from ibpy.ipoib._dhcp.messages import Lease, MessageType, Reply, Request
from ibpy.ipoib._errors import Drop
from ibpy.ipoib._wire.addresses import BROADCAST

MAX_RETRY_SECONDS = 64.0
REQUEST_TRIES = 4


class State(StrEnum):
    INIT = auto()
    SELECTING = auto()
    REQUESTING = auto()
    BOUND = auto()
    RENEWING = auto()
    REBINDING = auto()


@dataclass(frozen=True, slots=True)
class Send:
    request: Request
    to: IPv4Address = BROADCAST


@dataclass(frozen=True, slots=True)
class Bound:
    """The lease is new, or renewed. Any part of it may have changed."""

    lease: Lease


@dataclass(frozen=True, slots=True)
class Lost:
    lease: Lease
    cause: str


Action: TypeAlias = Send | Bound | Lost


class Client:
    """Idle until `link_up`."""

    def __init__(self, client_id: bytes, random: Random) -> None:
        self.client_id, self._random = client_id, random
        self.state = State.INIT
        self.lease: Lease | None = None
        self._offer: Lease | None = None
        self._xid = self._tries = self._restarts = 0
        self._began_at = self._asked_at = self._leased_at = 0.0
        self._send_at = math.inf

    @property
    def expires_at(self) -> float:
        return self._leased_at + self.lease.duration if self.lease else math.inf

    def link_up(self, *, now: float) -> list[Action]:
        """The network may be another now, so any server is asked. Silence keeps the lease."""
        self._restarts = 0
        self._begin(State.REBINDING if self.lease else State.SELECTING, now)
        return self.expire(now=now)

    def receive(self, reply: Reply, *, now: float) -> list[Action]:
        """Raises `Drop`."""
        if not self._expects(reply):
            raise Drop("unexpected_dhcp")
        if reply.lease is None:
            return self._restart(f"{reply.server} has refused it", now)
        if reply.type is MessageType.OFFER:
            self.state, self._offer, self._tries = State.REQUESTING, reply.lease, 0
            return [self._send(now)]
        self.state, self.lease, self._leased_at = State.BOUND, reply.lease, self._asked_at
        self._send_at, self._restarts = self._leased_at + reply.lease.renew_after, 0
        return [Bound(reply.lease)]

    def expire(self, *, now: float) -> list[Action]:
        if now >= self.expires_at:
            return self._restart("it has expired", now)
        if now < self._send_at:
            return []
        if self.state is State.REQUESTING and self._tries == REQUEST_TRIES:
            return self._restart("the server is silent", now)
        if self.state is State.INIT:
            self._begin(State.SELECTING, now)
        if self.state is State.BOUND:
            self._begin(State.RENEWING, now)
        if self.state is State.RENEWING and now >= self._rebind_at:
            self.state, self._tries = State.REBINDING, 0
        return [self._send(now)]

    def release(self) -> list[Action]:
        """Gives the lease back, and is idle again."""
        lease, self.lease = self.lease, None
        self.state, self._send_at = State.INIT, math.inf
        if not lease:
            return []
        request = Request(MessageType.RELEASE, self._random.getrandbits(32), self.client_id)
        return [Send(replace(request, address=lease.address.ip, server=lease.server), lease.server)]

    @property
    def _rebind_at(self) -> float:
        return self._leased_at + self.lease.rebind_after if self.lease else math.inf

    def _expects(self, reply: Reply) -> bool:
        if reply.xid != self._xid or reply.client_id not in (None, self.client_id):
            return False
        if self.state is State.SELECTING:
            return reply.type is MessageType.OFFER
        if self.state in (State.INIT, State.BOUND) or reply.type is MessageType.OFFER:
            return False
        asked = self.lease or self._offer
        assert asked
        if self.state is not State.REBINDING and reply.server != asked.server:
            return False
        return not reply.lease or reply.lease.address.ip == asked.address.ip

    def _begin(self, state: State, now: float) -> None:
        self.state, self._xid = state, self._random.getrandbits(32)
        self._tries, self._began_at, self._send_at = 0, now, now

    def _restart(self, cause: str, now: float) -> list[Action]:
        """Waits longer each time, or a server that offers and then refuses would cause a storm."""
        lease, self.lease = self.lease, None
        self.state, self._send_at = State.INIT, now + self._backoff(self._restarts)
        self._restarts += 1
        return [Lost(lease, cause)] if lease else []

    def _send(self, now: float) -> Send:
        if not self._tries:
            self._asked_at = now
        self._send_at = now + self._backoff(self._tries)
        self._tries += 1
        request = Request(MessageType.REQUEST, self._xid, self.client_id, int(now - self._began_at))
        if self.state is State.SELECTING:
            return Send(replace(request, type=MessageType.DISCOVER))
        if not self.lease:
            assert self._offer
            offer = self._offer
            return Send(replace(request, requested=offer.address.ip, server=offer.server))
        # The ACK may answer any copy, but an outage of hours must not count against the new lease.
        self._asked_at = max(self._asked_at, now - MAX_RETRY_SECONDS)
        request = replace(request, address=self.lease.address.ip)
        if self.state is State.REBINDING:
            return Send(request)
        self._send_at = min(self._send_at, self._rebind_at)
        return Send(request, self.lease.server)

    def _backoff(self, tries: int) -> float:
        """1, 2, 4 seconds and so on, with jitter, since a cluster's nodes all start at once."""
        return min(2.0 ** min(tries, 16), MAX_RETRY_SECONDS) * self._random.uniform(0.75, 1.25)
