"""Opens a listener's acceptors: on each of its addresses, one for each provider that works."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from contextlib import closing

from ibpy._rdmacm import IpAddress, Unavailable
from ibpy.cm._builder import ConnectionBuilder
from ibpy.cm._connection import log
from ibpy.cm._devices import SharedDevice
from ibpy.cm._errors import message_of
from ibpy.cm._provider import Acceptor, Provider
from ibpy.cm._settings import Settings

_TRIES_FOR_A_FREE_PORT = 16
_NOT_OURS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


class Acceptors:
    """They share a port number."""

    def __init__(
        self, addresses: list[IpAddress], providers: Sequence[Provider], settings: Settings
    ) -> None:
        self.all: list[Acceptor] = []
        self.devices: dict[Acceptor, SharedDevice] = {}
        """For those that can serve on one device alone."""
        self.fallback_reason: str | None = None
        self._providers = providers
        self._settings = settings
        # The port that the kernel picks for one may be taken for the next.
        for tries_left in reversed(range(1 if addresses[0].port else _TRIES_FOR_A_FREE_PORT)):
            try:
                self._open_all(addresses)
            except BaseException as error:
                self.close()
                if not tries_left or getattr(error, "errno", None) != errno.EADDRINUSE:
                    raise
            else:
                break

    def close(self) -> None:
        while self.all:
            self.remove(self.all[-1])

    def remove(self, acceptor: Acceptor) -> None:
        acceptor.close()
        if claim := self.devices.pop(acceptor, None):
            claim.close()
        self.all.remove(acceptor)

    def _open_all(self, addresses: list[IpAddress]) -> None:
        """A name may stand for addresses that this host lacks; one that works is enough."""
        for address in addresses:
            try:
                with closing(ConnectionBuilder(self._settings)) as builder:
                    self._open(address, builder)
            except OSError as error:
                if error.errno not in _NOT_OURS or not (self.all or address != addresses[-1]):
                    raise

    def _open(self, address: IpAddress, builder: ConnectionBuilder) -> None:
        first = len(self.all)
        for provider in self._providers:
            if self.all:
                address = address._replace(port=self.all[0].address.port)
            try:
                builder.require_usable(provider)
                for acceptor in provider.listen(builder, address, self.all[first:]):
                    self.all.append(acceptor)
                    if builder.device and (self._settings.device or not address.ip.is_unspecified):
                        self.devices[acceptor] = SharedDevice(builder.device)
            except Unavailable as error:
                if provider is self._providers[-1] and len(self.all) == first:
                    raise
                log.info(
                    "listening on %s without %s: %s", address, provider.name, message_of(error)
                )
                self.fallback_reason = builder.fallback_reason = message_of(error)
