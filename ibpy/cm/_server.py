"""A listener's work in the background: a task for each acceptor, and one for each handshake."""

from __future__ import annotations

import errno
import os
import threading
from collections import deque
from time import monotonic
from typing import NamedTuple

from ibpy._errors import ClosedError, Error, NoDevice, Timeout
from ibpy._rdmacm import Unavailable
from ibpy._runtime import WaitQueue, deadline_after, is_readable, run_in_background, sleep, workers
from ibpy._text import printable
from ibpy.cm._acceptors import Acceptors
from ibpy.cm._builder import ConnectionBuilder
from ibpy.cm._connection import Connection, log
from ibpy.cm._devices import SharedDevice, exists
from ibpy.cm._errors import ConnectError, Reject, closing_on_failure, message_of
from ibpy.cm._provider import SILENCE_WHEN_FULL, Acceptor, ConnectRequest
from ibpy.cm._settings import Settings
from ibpy.cm._timer import HandshakeTimer

_PAUSE_AFTER_ERROR = 0.1
_CLOSE_TIMEOUT = 2.0


class _Handshake(NamedTuple):
    builder: ConnectionBuilder
    started: float


class Server:
    """The part of a listener that its tasks hold, so that a dropped `Listener` can be closed."""

    def __init__(
        self, acceptors: Acceptors, settings: Settings, backlog: int, timeout: float | None
    ) -> None:
        self.address = acceptors.all[0].address
        self.waiters = WaitQueue()
        """The callers of `accept`."""
        self.last_failure: str | None = None
        self.acceptors = acceptors
        self._settings = settings
        self._backlog = backlog
        self._timeout = timeout
        self._pid = os.getpid()
        self._lock = threading.RLock()  # a finalizer may stop it at any point
        self._stopped = False
        self._last_loss = ""
        self._handshakes: dict[ConnectRequest, _Handshake] = {}
        self._established: deque[Connection] = deque()
        self._room = WaitQueue()

    @property
    def closed(self) -> bool:
        return self._stopped or self._pid != os.getpid()

    def start(self) -> None:
        for acceptor in self.acceptors.all.copy():
            run_in_background(self._serve(acceptor))
        for acceptor, claim in self.acceptors.devices.copy().items():
            run_in_background(self._watch_device(acceptor, claim))

    def take(self) -> Connection | None:
        self._require_open()  # before the lock, which a forked child may find held
        with self._lock:
            self._require_open()
            if not self._established:
                if self.acceptors.all:
                    return None
                why = f"{self._last_loss}, so the listener on {self.address} can serve nobody"
                raise NoDevice(errno.ENODEV, f"{why}; listen again")
            self._room.wake_all()
            return self._established.popleft()

    def stop(self) -> None:
        if self._pid != os.getpid():
            return
        with self._lock:
            self._stopped = True
            self.acceptors.close()
            for request in list(self._handshakes):
                request.link.close()
            while self._established:
                self._established.pop().close()
        self.waiters.wake_all()
        self._room.wake_all()

    async def drain(self) -> None:
        """A `setup` that is stuck, or that is itself the caller, is left to finish by itself."""
        in_setup = [each.builder.setup_thread for each in self._handshakes.copy().values()]
        if self._pid == os.getpid() and threading.current_thread() not in in_setup:
            deadline = deadline_after(_CLOSE_TIMEOUT)
            await self._room.until(lambda: not self._handshakes or None, deadline)

    def _require_open(self) -> None:
        if self.closed:
            raise ClosedError(f"the listener on {self.address} is closed")

    def _has_room(self) -> bool:
        return len(self._handshakes) + len(self._established) < self._backlog

    async def _serve(self, acceptor: Acceptor) -> None:
        """While the backlog is full, clients wait in the kernel's queue."""
        while not self._stopped:
            try:
                await acceptor.waiters.until(lambda: is_readable(acceptor.fileno()) or None)
                if self._has_room():
                    self._take_request(acceptor)
                elif not await self._room.until(
                    lambda: self._stopped or self._has_room() or None,
                    deadline_after(SILENCE_WHEN_FULL / 4),
                ):
                    self._drop_longest_silent()
            except ClosedError:
                return
            except NoDevice as error:
                self._lose(acceptor, message_of(error))
            except OSError as error:  # out of descriptors or memory
                log.warning("cannot take a client on %s: %s", self.address, message_of(error))
                await sleep(_PAUSE_AFTER_ERROR)

    async def _watch_device(self, acceptor: Acceptor, claim: SharedDevice) -> None:
        """A device that has only failed may be opened afresh for a later client."""
        device = claim.device
        await claim.waiters.until(lambda: claim.closed or device._events.device_failed or None)
        if claim.closed:
            return
        claim.close()  # the kernel finishes a removal only once everybody has closed the device
        if device is self._settings.device or not await workers.call(exists, device.name):
            self._lose(acceptor, device._events.failure)

    def _lose(self, acceptor: Acceptor, why: str) -> None:
        with self._lock:
            if acceptor in self.acceptors.all:
                self._last_loss = why
                self.acceptors.remove(acceptor)
        self.waiters.wake_all()

    def _take_request(self, acceptor: Acceptor) -> None:
        with self._lock:
            if self._stopped or not (request := acceptor.take()):
                return
            timer = HandshakeTimer(self._timeout, per_step=True)
            builder = ConnectionBuilder(self._settings, timer)
            self._handshakes[request] = _Handshake(builder, monotonic())
        run_in_background(self._accept(request, builder))

    def _drop_longest_silent(self) -> None:
        """Silent is whoever has not yet made a valid request."""
        for request, (builder, started) in self._handshakes.copy().items():
            if not builder.has_request and monotonic() - started >= SILENCE_WHEN_FULL:
                self._report(request, Timeout("it was silent while other clients waited"))
                del self._handshakes[request]
                request.link.close()
                return

    async def _accept(self, request: ConnectRequest, builder: ConnectionBuilder) -> None:
        try:
            with closing_on_failure(builder), closing_on_failure(request.link):
                conn = await request.accept(builder)
                with self._lock:
                    self._require_open()
                    self._established.append(conn)
            self.waiters.wake_all()
        except (Error, OSError) as error:
            if request in self._handshakes:
                self._report(request, error)
        finally:
            self._handshakes.pop(request, None)
            self._room.wake_all()

    def _report(self, request: ConnectRequest, error: Exception) -> None:
        """What a client did wrong is no news for the operator. What went wrong here is."""
        if self._stopped:
            return
        reason = printable(message_of(error))
        self.last_failure = f"setup rejected it: {reason}" if isinstance(error, Reject) else reason
        theirs = isinstance(error, ConnectError | Timeout | Reject | Unavailable)
        (log.info if theirs else log.warning)("dropped %s: %s", request.peer, self.last_failure)
