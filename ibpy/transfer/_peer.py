"""`connect`, and the peer that it and `Server.accept` give."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeAlias, Unpack, overload

from ibpy import cm
from ibpy._runtime import WaitQueue, deadline_after, workers
from ibpy.transfer import _arrays, _options
from ibpy.transfer._calls import Call, outlast, outlast_async, run, run_async, waiters_of
from ibpy.transfer._errors import PeerGone
from ibpy.transfer._frames import check_name, why_incompatible
from ibpy.transfer._inbox import Receive
from ibpy.transfer._leases import RemoteAccess
from ibpy.transfer._options import Limits, Options
from ibpy.transfer._outbox import Send
from ibpy.transfer._session import Session, set_up

if TYPE_CHECKING:
    from ibpy.verbs._internal import Buffer

Address: TypeAlias = tuple[str, int] | str
Rows: TypeAlias = Iterable[SupportsIndex] | None

_NO_BUFFER = nullcontext()


def connect(
    address: Address,
    *,
    timeout: float | None = 10.0,
    source: str | None = None,
    traffic_class: int | None = None,
    **options: Unpack[Options],
) -> Peer:
    """Connects to a server. The arguments and errors are those of `ibpy.cm.connect`."""
    deadline = deadline_after(timeout)
    limits, rest = _options.split(options)
    conn = cm.connect(
        address, setup=set_up, timeout=timeout, source=source, traffic_class=traffic_class, **rest
    )
    with _greeting(conn, limits) as hello:
        return Peer(run(hello, deadline))


async def connect_async(
    address: Address,
    *,
    timeout: float | None = 10.0,
    source: str | None = None,
    traffic_class: int | None = None,
    **options: Unpack[Options],
) -> Peer:
    """As `connect`, without blocking the event loop."""
    deadline = deadline_after(timeout)
    limits, rest = _options.split(options)
    conn = await cm.connect_async(
        address, setup=set_up, timeout=timeout, source=source, traffic_class=traffic_class, **rest
    )
    with _greeting(conn, limits) as hello:
        return Peer(await run_async(hello, deadline))


class Peer:
    """The other end of a connection. Any number of threads and tasks may use it at once.

    A buffer is yours again when its call ends, however it ends. Each call that waits raises
    `ibpy.Timeout` after `timeout` seconds, `PeerGone` once the connection is over, and
    `ibpy.ClosedError` after `close`.

    Attributes:
        address: the other end's host and port.
    """

    def __init__(self, session: Session, server: object = None) -> None:
        self.address: tuple[str, int] = session.conn.peer
        self._session, self._server = session, server
        if server is None:  # a server goes on serving the peers that its user drops
            weakref.finalize(self, _close_dropped, session).atexit = False

    @property
    def closed(self) -> bool:
        return self._session.closed

    def send(self, data: Buffer, timeout: float | None = None) -> None:
        """Sends the bytes of `data` as one message, and waits while the peer has no room.

        After a timeout none of it is delivered.
        """
        with _arrays.bytes_of(data) as view:
            run(Send(self._session, view), deadline_after(timeout))

    async def send_async(self, data: Buffer, timeout: float | None = None) -> None:
        """As `send`. If it is cancelled, the message arrives whole or not at all."""
        with _arrays.bytes_of(data) as view:
            await run_async(Send(self._session, view), deadline_after(timeout))

    @overload
    def recv(self, timeout: float | None = None, *, into: None = None) -> bytes: ...

    @overload
    def recv(self, timeout: float | None = None, *, into: Buffer) -> int: ...

    def recv(self, timeout: float | None = None, *, into: Buffer | None = None) -> Any:
        """Returns the next message, or puts it at the start of `into` and returns its length.

        Messages that arrived before the peer left are still returned.

        Raises:
            InvalidArgument: it is larger than `into`, or than `max_alloc`. It stays the next.
        """
        with _inbound(into) as view:
            return run(Receive(self._session, view), deadline_after(timeout))

    @overload
    async def recv_async(self, timeout: float | None = None, *, into: None = None) -> bytes: ...

    @overload
    async def recv_async(self, timeout: float | None = None, *, into: Buffer) -> int: ...

    async def recv_async(self, timeout: float | None = None, *, into: Buffer | None = None) -> Any:
        """As `recv`. Cancelling it loses no message."""
        with _inbound(into) as view:
            return await run_async(Receive(self._session, view), deadline_after(timeout))

    def get(
        self,
        name: str,
        *,
        out: Buffer | None = None,
        rows: Rows = None,
        timeout: float | None = None,
    ) -> Any:
        """Reads the array that the peer exposes as `name`, or those `rows` of its first axis.

        Returns `out`, or else a new NumPy array, or without NumPy a memoryview.

        Raises:
            NoSuchName: the peer has no such array, or withdrew it meanwhile.
            InvalidArgument: a row does not exist, or `out` has another size, dtype or shape.
        """
        call = self._access(name, rows, out, True)
        with call.view or _NO_BUFFER:
            made = run(call, deadline_after(timeout))
        return made if out is None else out

    async def get_async(
        self,
        name: str,
        *,
        out: Buffer | None = None,
        rows: Rows = None,
        timeout: float | None = None,
    ) -> Any:
        """As `get`."""
        call = self._access(name, rows, out, True)
        with call.view or _NO_BUFFER:
            made = await run_async(call, deadline_after(timeout))
        return made if out is None else out

    def put(
        self,
        name: str,
        data: Buffer,
        *,
        rows: Rows = None,
        notify: Buffer | None = None,
        timeout: float | None = None,
    ) -> None:
        """Writes `data` over the peer's array, or over those `rows`, and returns once it is there.

        `notify` is a message to send after that. A put that fails may be partly written, and sends
        no notice.

        Raises:
            NoSuchName: the peer has no such array, or withdrew it meanwhile.
            ProtectionError: the array is not writable.
            InvalidArgument: a row does not exist, or `data` has another size, dtype or shape.
        """
        deadline = deadline_after(timeout)
        with _outbound(notify) as notice:
            call = self._access(name, rows, data, False)
            with call.view or _NO_BUFFER:
                run(call, deadline)
            if notice is not None:
                run(Send(self._session, notice), deadline)

    async def put_async(
        self,
        name: str,
        data: Buffer,
        *,
        rows: Rows = None,
        notify: Buffer | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `put`."""
        deadline = deadline_after(timeout)
        with _outbound(notify) as notice:
            call = self._access(name, rows, data, False)
            with call.view or _NO_BUFFER:
                await run_async(call, deadline)
            if notice is not None:
                await run_async(Send(self._session, notice), deadline)

    def close(self, timeout: float | None = None) -> None:
        """Disconnects once all that was sent has arrived, or after `timeout` or else `grace`."""
        outlast(*_closing(self._session, timeout))

    async def close_async(self, timeout: float | None = None) -> None:
        """As `close`."""
        await outlast_async(*_closing(self._session, timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    def __repr__(self) -> str:
        session = self._session
        state = "closed" if session.closed else session.ending or session.conn.provider
        return f"<Peer at {session.name}, {state}>"

    def _access(self, name: str, rows: Rows, local: Buffer | None, is_read: bool) -> RemoteAccess:
        if type(name) is not str:
            check_name(name)
        numbers = None if rows is None else _arrays.row_numbers(rows)
        if local is None and is_read:
            return RemoteAccess(self._session, name, numbers, True, None, None)
        view, layout = _arrays.describe(local)
        if is_read:
            _arrays.require_writable(view, "out")
        return RemoteAccess(self._session, name, numbers, is_read, view, layout)


def _inbound(into: Buffer | None) -> memoryview | nullcontext[None]:
    if into is None:
        return _NO_BUFFER
    _arrays.require_writable(view := _arrays.bytes_of(into), "into")
    return view


def _outbound(data: Buffer | None) -> memoryview | nullcontext[None]:
    return _NO_BUFFER if data is None else _arrays.bytes_of(data)


class _AwaitHello(Call):
    def __init__(self, session: Session) -> None:
        self.session = session

    def advance(self) -> None:
        if self.session.protocol.peer:
            self.succeed(self.session)
        elif self.session.released:
            self.finish(self.session.failure())
        elif self.abandoned:
            self.finish()

    def awaited(self) -> str:
        return f"the first packet from {self.session.name}"


@contextmanager
def _greeting(conn: cm.Connection, limits: Limits) -> Iterator[Call]:
    failure, session = f"cannot connect to {conn._peer_name}", None
    try:
        if why := why_incompatible(conn.private_data):
            raise cm.HandshakeError(f"{failure}: {why}")
        session = Session(conn, limits, None)
        session.start()
        yield _AwaitHello(session)
    except BaseException as error:
        conn.close()
        if session and isinstance(error, PeerGone):
            raise cm.HandshakeError(f"{failure}: {session.ending}") from None
        raise


class _AwaitRelease(Call):
    def __init__(self, session: Session) -> None:
        self.session = session

    def advance(self) -> None:
        if self.session.released:
            self.session.sleepers.discard(self)
            self.finish()


def _closing(
    session: Session, timeout: float | None
) -> tuple[WaitQueue, Callable[[], bool | None], float, Callable[[], object]]:
    deadline = deadline_after(session.limits.grace if timeout is None else timeout)
    session.apply(session.say_bye)
    call = _AwaitRelease(session)
    return waiters_of(call), call.attempt, deadline, partial(session.end, "closed at this end")


def _close_dropped(session: Session) -> None:
    """A finalizer may run at any point, so it leaves the work to another thread."""
    if not session.released:
        workers.submit(lambda: outlast(*_closing(session, None)))
