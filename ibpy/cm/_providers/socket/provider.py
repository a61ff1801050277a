"""The socket provider: how it connects and listens."""

from __future__ import annotations

import dataclasses
import errno
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from time import monotonic

from ibpy import verbs
from ibpy._errors import Timeout, VerbsError
from ibpy._rdmacm import IpAddress
from ibpy.cm import _addresses
from ibpy.cm._builder import ConnectionBuilder
from ibpy.cm._connection import Connection
from ibpy.cm._devices import iwarp_interfaces
from ibpy.cm._errors import (
    ConnectError,
    HandshakeError,
    closing_on_failure,
)
from ibpy.cm._provider import SILENCE_WHEN_FULL, Acceptor, Probe, Provider
from ibpy.cm._providers.socket.exchange import Exchange, choose_device, run_client, run_listener
from ibpy.cm._providers.socket.tcp import Socket, SocketLink, open_link
from ibpy.verbs import Device, Transport


class SocketProvider(Provider):
    name = "socket"
    checks_secret = True

    def supports(self, device: Device) -> bool:
        return device.transport is not Transport.IWARP

    async def connect(
        self,
        builder: ConnectionBuilder,
        address: IpAddress,
        source: IpAddress | None,
        fallback_answers: Probe | None,
    ) -> Connection:
        local = source or _addresses.source_for(address)
        choose_device(builder, local).port.require_active()
        while True:
            started = monotonic()
            with builder.timer.step("waiting for TCP to connect"):
                link = await open_link(address, source, builder.timer.deadline)
            exchange = Exchange("client", link, builder)
            try:
                with closing_on_failure(link), exchange.aborting_on_failure():
                    return await run_client(exchange, builder, address, local)
            except HandshakeError as error:
                # If this process was too busy to speak, a full listener has dropped it as silent.
                was_slow = (exchange.requested_at or monotonic()) - started >= SILENCE_WHEN_FULL
                if error.errno != errno.ECONNRESET or exchange.was_accepted or not was_slow:
                    raise

    async def probe(self, address: IpAddress, source: IpAddress | None, deadline: float) -> bool:
        try:
            (await open_link(address, source, deadline)).close()
        except (ConnectError, Timeout):
            return False
        return True

    def listen(
        self, builder: ConnectionBuilder, address: IpAddress, beside: Sequence[Acceptor]
    ) -> Iterator[Acceptor]:
        device = builder.device
        if not beside:
            # Fail now, and not at each client, if there is no device that a socket can serve.
            if device or not address.ip.is_unspecified or _all_iwarp():
                choose_device(builder, address)
            yield SocketAcceptor(address, builder.fallback_reason)
        elif device is None or self.supports(device):
            yield from _listen_beside(address, beside)


class SocketAcceptor(Socket):
    provider = SocketProvider.name
    holds_tcp_port = True

    def __init__(
        self, address: IpAddress, fallback_reason: str | None, interface: str | None = None
    ) -> None:
        super().__init__(sock := _addresses.new_socket(address))
        self._fallback_reason = fallback_reason
        with closing_on_failure(self):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if address.ip.version == 6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            if interface:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
            sock.bind(_addresses.for_socket(address))
            sock.listen(socket.SOMAXCONN)
        self.address = _addresses.from_socket(sock.getsockname())

    def take(self) -> SocketRequest | None:
        try:
            sock, peer = self.socket.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return None
        return SocketRequest(SocketLink(sock), _addresses.from_socket(peer), self._fallback_reason)


@dataclasses.dataclass(eq=False)
class SocketRequest:
    link: SocketLink
    peer: IpAddress
    fallback_reason: str | None

    async def accept(self, builder: ConnectionBuilder) -> Connection:
        builder.fallback_reason = self.fallback_reason
        exchange = Exchange("listener", self.link, builder)
        with exchange.aborting_on_failure():
            return await run_listener(exchange, builder, self.peer)


def _listen_beside(address: IpAddress, others: Sequence[Acceptor]) -> Iterator[Acceptor]:
    """iWARP runs over TCP, so on its interfaces rdma_cm holds the TCP port itself."""
    if any(other.holds_tcp_port for other in others):
        return
    reason = "the client came through a socket"
    try:
        yield SocketAcceptor(address, reason)
    except OSError as error:
        wildcard_in_use = error.errno == errno.EADDRINUSE and address.ip.is_unspecified
        if not wildcard_in_use or not (taken_by_iwarp := iwarp_interfaces()):
            raise
        for _, name in socket.if_nameindex():
            if name not in taken_by_iwarp:
                yield SocketAcceptor(address, reason, name)


def _all_iwarp() -> bool:
    """True too if libibverbs is missing or lists nothing, which leaves only the default device."""
    with suppress(VerbsError):
        return all(info.transport is Transport.IWARP for info in verbs.devices())
    return True
