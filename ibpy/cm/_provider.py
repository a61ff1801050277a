"""What a provider implements: one way for two hosts to exchange what their queue pairs need.

A handshake is a coroutine of the runtime's. It waits only through its builder's timer, so the same
code serves `connect`, `connect_async` and a listener's background task. It picks the device with
`builder.use_device`, gets the queue pair from `builder.prepare`, takes that to RTS, and ends with
`builder.finish`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

from ibpy._rdmacm import IpAddress
from ibpy._runtime import WaitQueue
from ibpy.verbs import Device

if TYPE_CHECKING:
    from ibpy.cm._builder import ConnectionBuilder
    from ibpy.cm._connection import Connection

PEER_CLOSED = "the peer closed the connection"
SILENCE_WHEN_FULL = 1.0
"""Seconds after which a client that has made no request gives up its place to one that waits."""

Probe: TypeAlias = Callable[[], Awaitable[bool]]


class Link(Protocol):
    """What carries the handshake, and then stays open to tell when the peer has gone."""

    @property
    def waiters(self) -> WaitQueue:
        """Woken by news from the peer, and by `close`."""

    def ended(self) -> str | None:
        """Why the connection is over, or None. Never blocks."""

    def close(self) -> None:
        """Disconnects. Any thread may call it, and a handshake then gets ClosedError."""


class ConnectRequest(Protocol):
    """A client that has reached a listener."""

    @property
    def peer(self) -> IpAddress: ...

    @property
    def link(self) -> Link: ...

    async def accept(self, builder: ConnectionBuilder) -> Connection:
        """Runs the listener's side of the handshake. If that fails, it tells the client why."""


class Acceptor(Protocol):
    """A listening socket or identifier."""

    provider: str
    address: IpAddress
    holds_tcp_port: bool
    """No other provider can listen on TCP beside it."""

    @property
    def waiters(self) -> WaitQueue:
        """Woken by a client, and by `close`."""

    def fileno(self) -> int:
        """Readable while a client waits."""

    def take(self) -> ConnectRequest | None:
        """Never blocks. Raises NoDevice if its device has gone."""

    def close(self) -> None: ...


class Provider(ABC):
    """`connect` and `listen` raise `Unavailable` where the provider cannot work."""

    name: str
    checks_secret = False

    @property
    def title(self) -> str:
        """What messages call it."""
        return self.name

    def supports(self, device: Device) -> bool:
        return True

    @abstractmethod
    async def connect(
        self,
        builder: ConnectionBuilder,
        address: IpAddress,
        source: IpAddress | None,
        fallback_answers: Probe | None,
    ) -> Connection:
        """Runs the client's side of the handshake.

        A provider that cannot tell a missing listener from a slow one asks `fallback_answers`.

        Raises:
            Unavailable, Unreachable, Refused: another provider may still succeed.
        """

    async def probe(self, address: IpAddress, source: IpAddress | None, deadline: float) -> bool:
        """Whether a listener is there, if that can be learned without a handshake."""
        return False

    @abstractmethod
    def listen(
        self, builder: ConnectionBuilder, address: IpAddress, beside: Sequence[Acceptor]
    ) -> Iterator[Acceptor]:
        """`beside` are those of earlier providers on this address. `builder` gives the device."""
