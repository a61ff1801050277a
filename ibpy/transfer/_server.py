"""`listen`, and the server that serves arrays to its peers and hands those to `accept`."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Self, Unpack

from ibpy import cm
from ibpy._errors import ClosedError, Error, InvalidArgument
from ibpy._runtime import WaitQueue, checkpoint, deadline_after, on_fork, run_in_background, workers
from ibpy.transfer import _arrays, _options
from ibpy.transfer._calls import outlast, outlast_async
from ibpy.transfer._errors import NoSuchName
from ibpy.transfer._exposures import Catalog, Exposure
from ibpy.transfer._frames import check_name, why_incompatible
from ibpy.transfer._options import Limits, Options
from ibpy.transfer._peer import Address, Peer
from ibpy.transfer._protocol import MAX_BODY
from ibpy.transfer._session import Session, log, set_up

if TYPE_CHECKING:
    from ibpy.verbs._internal import Buffer

_MAX_DTYPE = MAX_BODY // 2


def listen(
    address: Address,
    *,
    backlog: int = 256,
    handshake_timeout: float = 10.0,
    **options: Unpack[Options],
) -> Server:
    """Starts to serve peers, in the background. The arguments are those of `ibpy.cm.listen`.

    Of the peers that have left before they were accepted, the last `backlog` are kept.
    """
    limits, rest = _options.split(options)
    listener = cm.listen(
        address, setup=_admit, backlog=backlog, handshake_timeout=handshake_timeout, **rest
    )
    return Server(_Sessions(listener, limits, backlog))


def _admit(conn: cm.Connection) -> None:
    if why := why_incompatible(conn.private_data):
        raise cm.Reject(why)
    set_up(conn)


class Server:
    """Made by `listen`. A peer can get and put as soon as it has connected. Thread safe.

    Attributes:
        address: the host and port, as bound.
    """

    def __init__(self, sessions: _Sessions) -> None:
        self.address: tuple[str, int] = sessions.listener.address
        self._sessions = sessions
        self._when_dropped = weakref.finalize(self, workers.submit, sessions.close, None)
        self._when_dropped.atexit = False
        run_in_background(sessions.serve())

    @property
    def closed(self) -> bool:
        return self._sessions.listener.closed

    def expose(self, name: str, array: Buffer, *, writable: bool = False) -> None:
        """Lets every peer read `array`, in place, and with `writable` write to it.

        Raises:
            InvalidArgument: the name is taken, or the array is not contiguous.
            ProtectionError: `writable` is set, and the array is read-only.
        """
        check_name(name)
        self._sessions.require_open()
        view, layout = _arrays.describe(array)
        try:
            if writable:
                _arrays.require_writable(view, f"the array for {name!r}")
            if len(layout.dtype) > _MAX_DTYPE:
                raise InvalidArgument(f"the dtype of {name!r} is too long; expose its bytes")
            self._sessions.catalog.add(Exposure(name, view, layout, bool(writable)))
        except BaseException:
            view.release()
            raise

    def withdraw(self, name: str, timeout: float | None = None) -> None:
        """Returns once no peer can touch the array. Gets and puts under way raise `NoSuchName`.

        A peer that has not let go after `timeout`, by default `grace`, is disconnected.
        """
        exposure, deadline = self._begin_withdrawal(name, timeout)
        try:
            outlast(exposure.waiters, exposure.is_free, deadline, exposure.cut_off_holders)
        finally:
            self._sessions.catalog.end_withdrawal(exposure)

    async def withdraw_async(self, name: str, timeout: float | None = None) -> None:
        """As `withdraw`. Once begun, it finishes even if it is cancelled."""
        exposure, deadline = self._begin_withdrawal(name, timeout)
        try:
            await outlast_async(
                exposure.waiters, exposure.is_free, deadline, exposure.cut_off_holders
            )
        finally:
            self._sessions.catalog.end_withdrawal(exposure)

    def accept(self, timeout: float | None = None) -> Peer:
        """Returns the next peer, to exchange messages with.

        Raises:
            Timeout: none connected in time.
            ClosedError: the server is closed, or was closed meanwhile.
        """
        sessions = self._sessions
        return self._peer(sessions.waiters.wait(sessions.take, deadline_after(timeout)), timeout)

    async def accept_async(self, timeout: float | None = None) -> Peer:
        """As `accept`. Cancelling it loses no peer."""
        sessions, deadline = self._sessions, deadline_after(timeout)
        await checkpoint()
        return self._peer(await sessions.waiters.wait_async(sessions.take, deadline), timeout)

    def close(self, timeout: float | None = None) -> None:
        """Frees the port, closes every peer as `Peer.close` does, and withdraws every array."""
        self._when_dropped.detach()
        self._sessions.close(timeout)

    async def close_async(self, timeout: float | None = None) -> None:
        """As `close`."""
        self._when_dropped.detach()
        sessions = self._sessions
        try:
            await outlast_async(*sessions.begin_closing(timeout))
        finally:
            sessions.withdraw_all()
        await sessions.listener.__aexit__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Peer:
        """`async for peer in server` accepts until the server is closed."""
        try:
            return await self.accept_async()
        except ClosedError:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{len(self._sessions.live)} peers"
        return f"<Server on {self._sessions.name}, {state}>"

    def _begin_withdrawal(self, name: str, timeout: float | None) -> tuple[Exposure, float]:
        check_name(name)
        sessions = self._sessions
        deadline = deadline_after(sessions.limits.grace if timeout is None else timeout)
        sessions.require_open()
        return sessions.catalog.begin_withdrawal(name), deadline

    def _peer(self, session: Session | None, timeout: float | None) -> Peer:
        if session is None:
            self._sessions.listener._time_out(timeout)
        assert session
        return Peer(session, self)


class _Sessions:
    """The part of a server that its task holds, so that a dropped `Server` can be closed."""

    def __init__(self, listener: cm.Listener, limits: Limits, backlog: int) -> None:
        self.listener, self.limits, self._backlog = listener, limits, backlog
        self.name = str(listener._server.address)
        self.catalog = Catalog()
        self.live: set[Session] = set()
        self.waiters = WaitQueue()
        self._lock = threading.RLock()
        self._unaccepted: OrderedDict[Session, None] = OrderedDict()
        self._left_unaccepted: dict[Session, None] = {}
        self._failure: Error | None = None
        on_fork(self._disown)

    async def serve(self) -> None:
        while True:
            try:
                conn = await self.listener._next()
            except Error as error:  # closed, or its device has gone
                self._failure = error
                self.waiters.wake_all()
                return
            with suppress(ClosedError):
                self._add(conn)
            del conn

    def require_open(self) -> None:
        if self.listener.closed:
            raise ClosedError(f"the server on {self.name} is closed")

    def take(self) -> Session | None:
        self.require_open()
        with self._lock:
            if self._unaccepted:
                session = self._unaccepted.popitem(last=False)[0]
                self._left_unaccepted.pop(session, None)
                return session
        if self._failure:
            self.require_open()
            raise type(self._failure)(*self._failure.args)
        return None

    def close(self, timeout: float | None) -> None:
        try:
            outlast(*self.begin_closing(timeout))
        finally:
            self.withdraw_all()
        self.listener.close()

    def begin_closing(
        self, timeout: float | None
    ) -> tuple[WaitQueue, Callable[[], bool | None], float, Callable[[], object]]:
        deadline = deadline_after(self.limits.grace if timeout is None else timeout)
        self.listener._stop()
        with self._lock:
            self._unaccepted.clear()
            self._left_unaccepted.clear()
            live = list(self.live)
        for session in live:
            session.apply(session.say_bye)
        self.waiters.wake_all()
        return self.waiters, lambda: not self.live or None, deadline, self._cut_off

    def withdraw_all(self) -> None:
        """No peer is left, so at most a registration that was under way has yet to be undone."""
        for name in self.catalog.names():
            with suppress(NoSuchName):
                exposure = self.catalog.begin_withdrawal(name)
                exposure.waiters.wait(exposure.is_free)
                self.catalog.end_withdrawal(exposure)

    def _add(self, conn: cm.Connection) -> None:
        with self._lock:
            if self.listener.closed:
                conn.close()
                return
            session = Session(conn, self.limits, self.catalog)
            session.on_released = self._released
            self.live.add(session)
            self._unaccepted[session] = None
        session.start()
        self.waiters.wake_all()

    def _cut_off(self) -> None:
        for session in self.live.copy():
            session.end("closed at this end")

    def _released(self, session: Session) -> None:
        """A server that only exposes arrays never accepts, and must not collect its past peers."""
        with self._lock:
            self.live.discard(session)
            if session in self._unaccepted:
                self._left_unaccepted[session] = None
            if len(self._left_unaccepted) > self._backlog:
                oldest = next(iter(self._left_unaccepted))
                del self._left_unaccepted[oldest], self._unaccepted[oldest]
                if unread := len(oldest.inbox.messages):
                    log.warning("%s was never accepted; dropped %d messages", oldest.name, unread)
                    oldest.inbox.clear()
        self.waiters.wake_all()

    def _disown(self) -> None:
        """In a forked child, which may have found a lock held."""
        self._lock, self.catalog, self.live = threading.RLock(), Catalog(), set()
