"""`listen`, and the listener that hands over the connections which its server has made."""

from __future__ import annotations

import errno
import os
import weakref
from contextlib import closing
from typing import Self, Unpack

from ibpy._errors import ClosedError, Timeout, VerbsError, system_errors
from ibpy._runtime import checkpoint, deadline_after, run_async, run_blocking
from ibpy._text import in_range
from ibpy.cm import _addresses
from ibpy.cm._acceptors import Acceptors
from ibpy.cm._addresses import Address
from ibpy.cm._builder import ConnectionBuilder
from ibpy.cm._connection import Connection
from ibpy.cm._errors import closing_on_failure
from ibpy.cm._private_data import MAX_REPLY, BytesLike, checked
from ibpy.cm._providers import providers_for
from ibpy.cm._server import Server
from ibpy.cm._settings import Callback, ProviderName, QueueOptions, Settings, known
from ibpy.verbs import Device

MAX_BACKLOG = 4096


def listen(
    address: Address,
    *,
    provider: ProviderName = "auto",
    setup: Callback | None = None,
    private_data: BytesLike = b"",
    device: Device | str | None = None,
    secret: BytesLike | str | None = None,
    backlog: int = 256,
    handshake_timeout: float = 10.0,
    **queues: Unpack[QueueOptions],
) -> Listener:
    """Starts to take connections, in the background. `Listener.accept` hands them over.

    Args:
        address: `(host, port)` or "host:port". An empty host is every address, port 0 a free port.
        provider: "rdmacm", "socket", or "auto" for both where both work.
        setup: called with each connection before its client can send, on a thread of that
            connection's own. Post receives there. It may set `conn.reply`, or raise `Reject`.
        private_data: up to 188 bytes for each client.
        device: a name or an open device. By default the address that a client calls picks it.
        secret: only clients that know it are served, and only through the socket provider.
        backlog: how many connections may be in their handshake or waiting for `accept`.
        handshake_timeout: seconds that a client may take over each of its steps.
        **queues: see `QueueOptions`.

    Raises:
        VerbsError: the address is in use, or is not this host's; `errno` says which.
        NotSupported: the provider cannot work here, and no other may.
    """
    host, port = _addresses.split(address, lowest_port=0)
    own = checked(private_data, MAX_REPLY, "a listener's private_data")
    settings = Settings(setup, own, device, secret, **known(queues))
    backlog = in_range("backlog", backlog, 1, MAX_BACKLOG)
    providers = providers_for(provider, has_secret=settings.key is not None)
    deadline_after(handshake_timeout, "handshake_timeout")
    if settings.device is not None:
        with closing(ConnectionBuilder(settings)) as trial:  # what no client could get fails now
            trial.make_qp(settings.partition(trial.use_device(settings.device)))
    addresses = _addresses.look_up(host, port)
    failure = f"cannot listen on {addresses[0]}"
    if why := _addresses.lacks_scope(addresses[0]):
        raise VerbsError(errno.EINVAL, f"{failure}: {why}")
    with system_errors(failure):
        try:
            acceptors = Acceptors(addresses, providers, settings)
        except VerbsError as error:
            if type(error) is not VerbsError or not error.errno:
                raise
            raise VerbsError(error.errno, f"{failure}: {os.strerror(error.errno)}") from None
    with closing_on_failure(acceptors):
        return Listener(Server(acceptors, settings, backlog, handshake_timeout))


class Listener:
    """Takes connections until it is closed. Made by `listen`. Thread safe.

    Attributes:
        address: the host and port, as bound.
        providers: which of "rdmacm" and "socket" it answers.
        fallback_reason: why an "auto" listener does without rdma_cm, or None.
    """

    def __init__(self, server: Server) -> None:
        acceptors = server.acceptors
        self.address: tuple[str, int] = server.address.host, server.address.port
        self.providers: tuple[str, ...] = tuple(sorted({each.provider for each in acceptors.all}))
        self.fallback_reason: str | None = acceptors.fallback_reason
        self._server = server
        self._when_dropped = weakref.finalize(self, server.stop)
        self._when_dropped.atexit = False
        server.start()

    @property
    def closed(self) -> bool:
        return self._server.closed

    def accept(self, timeout: float | None = None) -> Connection:
        """Returns the next connection, ready to send.

        Raises:
            Timeout: no client connected in time.
            ClosedError: the listener is closed, or was closed meanwhile.
            NoDevice: the one device that it serves on was removed.
        """
        server = self._server
        conn = server.waiters.wait(server.take, deadline_after(timeout))
        return conn or self._time_out(timeout)

    async def accept_async(self, timeout: float | None = None) -> Connection:
        """As `accept`. Cancelling it loses no connection."""
        server, deadline = self._server, deadline_after(timeout)
        await checkpoint()
        return await server.waiters.wait_async(server.take, deadline) or self._time_out(timeout)

    def close(self) -> None:
        """Frees the port and drops the clients not yet accepted. Accepted ones stay connected."""
        self._stop()
        run_blocking(self._server.drain())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stop()
        await run_async(self._server.drain())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Connection:
        """`async for conn in listener` accepts until the listener is closed."""
        try:
            return await self.accept_async()
        except ClosedError:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        state = "closed" if self.closed else " and ".join(self.providers)
        return f"<Listener on {self._server.address}, {state}>"

    async def _next(self) -> Connection:
        """`accept` for a coroutine of ibpy's own."""
        conn = await self._server.waiters.until(self._server.take)
        assert conn is not None
        return conn

    def _stop(self) -> None:
        self._server.stop()
        self._when_dropped.detach()  # or it would keep `setup`, and all that refers to, for ever

    def _time_out(self, timeout: float | None) -> Connection:
        failure = self._server.last_failure
        detail = f"; the last to try was dropped: {failure}" if failure else ""
        raise Timeout(f"no client connected to {self._server.address} in {timeout:g} s{detail}")
