"""`listen`: one thread answers the doors, and each handshake runs on a thread of its own."""

from __future__ import annotations

import io
import os
import select
import threading
import time
import weakref
from collections import deque
from contextlib import closing
from typing import Self, Unpack

from ibpy._errors import ClosedError, Error, Timeout, VerbsError
from ibpy._rdmacm import Unavailable
from ibpy._text import in_range, printable
from ibpy.cm import _addresses
from ibpy.cm._addresses import Address
from ibpy.cm._connection import Connection, log
from ibpy.cm._doors import Caller, Door, Doors, SocketCaller
from ibpy.cm._draft import Draft, words
from ibpy.cm._errors import ConnectError, Reject
from ibpy.cm._private_data import MAX_REPLY, BytesLike, checked
from ibpy.cm._settings import Callback, Provider, QueueOptions, Settings, known
from ibpy.cm._waiting import Monitor, Serving, seconds, spawn
from ibpy.verbs import Device

MAX_BACKLOG = 4096

_SILENCE_WHEN_FULL = 1.0
"""Seconds after which a client that has made no request gives up its place to one that waits."""
_PAUSE_AFTER_ERROR = 0.1
_PATIENCE_AT_CLOSE = 2.0


def listen(
    address: Address,
    *,
    provider: Provider = "auto",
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
    settings = Settings(provider, setup, own, device, secret, **known(queues))
    backlog = in_range("backlog", backlog, 1, MAX_BACKLOG)
    handshake_timeout = seconds(handshake_timeout, "handshake_timeout")
    if settings.device is not None:
        with closing(Draft(settings)) as trial:  # what no client could get fails now
            trial.make_qp(settings.partition)
    addresses = _addresses.look_up(host, port)
    try:
        doors = Doors(addresses, settings)
    except OSError as error:
        if type(error) not in (OSError, PermissionError, VerbsError) or not error.errno:
            raise
        cause = os.strerror(error.errno)
        raise VerbsError(error.errno, f"cannot listen on {addresses[0]}: {cause}") from None
    return Listener(_Reception(doors, settings, backlog, handshake_timeout))


class Listener:
    """Takes connections until it is closed. Made by `listen`. Thread safe.

    Attributes:
        address: the host and port, as bound.
        providers: which of "rdmacm" and "socket" it answers.
        fallback_reason: why an "auto" listener does without rdma_cm, or None.
    """

    def __init__(self, reception: _Reception) -> None:
        doors = reception.doors
        self.address: tuple[str, int] = doors.address.host, doors.address.port
        self.providers: tuple[str, ...] = tuple(sorted({door.PROVIDER for door in doors.all}))
        self.fallback_reason: str | None = doors.fallback_reason
        self._reception = reception
        self._when_dropped = weakref.finalize(self, reception.stop)
        self._when_dropped.atexit = False

    @property
    def closed(self) -> bool:
        return self._reception.closed

    def accept(self, timeout: float | None = None) -> Connection:
        """Returns the next connection, ready to send.

        Raises:
            Timeout: no client connected in time.
            ClosedError: the listener is closed, or was closed meanwhile.
        """
        reception = self._reception
        return reception.monitor.wait(reception.take, timeout) or self._time_out(timeout)

    async def accept_async(self, timeout: float | None = None) -> Connection:
        """As `accept`. Cancelling it loses no connection."""
        reception = self._reception
        return await reception.monitor.wait_async(reception.take, timeout) or self._time_out(
            timeout
        )

    def close(self) -> None:
        """Frees the port and drops the clients not yet accepted. Accepted ones stay connected."""
        self._when_dropped.detach()  # or it would keep `setup`, and all that refers to, for ever
        self._reception.stop()
        self._reception.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        return f"<Listener on {self._reception.address}, {state}>"

    def _time_out(self, timeout: float | None) -> Connection:
        failure = self._reception.last_failure
        detail = f"; the last to try was dropped: {failure}" if failure else ""
        raise Timeout(f"no client connected to {self._reception.address} in {timeout:g} s{detail}")


class _Bell:
    """A descriptor that is readable from `ring` until `silence`."""

    def __init__(self) -> None:
        self._file = io.FileIO(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
        self.fileno, self.close = self._file.fileno, self._file.close

    def ring(self) -> None:
        os.eventfd_write(self.fileno(), 1)

    def silence(self) -> None:
        self._file.read(8)


class _Reception:
    """The part of a listener that its threads hold, so that a dropped `Listener` can be closed."""

    def __init__(self, doors: Doors, settings: Settings, backlog: int, timeout: float) -> None:
        self.doors = doors
        self.address = doors.address
        self.monitor = Monitor()
        self.last_failure: str | None = None
        self._settings = settings
        self._backlog = backlog
        self._timeout = timeout
        self._pid = os.getpid()
        self._stopped = False
        self._handshakes: dict[Caller, threading.Thread] = {}
        self._ready: deque[Connection] = deque()
        self._doors_shut = threading.Event()
        self._stop, self._room = _Bell(), _Bell()
        self._thread = spawn("listen", self._run)

    @property
    def closed(self) -> bool:
        return self._stopped or self._pid != os.getpid()

    def take(self) -> Connection | None:
        if self.closed:
            raise ClosedError(f"the listener on {self.address} is closed")
        if not self._ready:
            return None
        self._room.ring()
        return self._ready.popleft()

    def stop(self) -> None:
        if not self.closed:
            with self.monitor.lock:
                if not self._stopped:
                    self._stopped = True
                    self._stop.ring()
                    self.monitor.notify()

    def join(self) -> None:
        """A `setup` that is stuck, or that is itself the caller, is left to finish by itself."""
        if self._pid == os.getpid():
            self._doors_shut.wait()
            if threading.current_thread() not in list(self._handshakes.values()):
                self._thread.join(_PATIENCE_AT_CLOSE)

    def _run(self) -> None:
        try:
            while not self._stopped:
                self._answer_doors()
        finally:
            self.stop()
            self.doors.close()
            self._doors_shut.set()
            with self.monitor.lock:
                unclaimed, self._ready = self._ready, deque()
                threads = list(self._handshakes.values())
            for conn in unclaimed:
                conn.close()
            for thread in threads:
                thread.join()
            self._stop.close()
            self._room.close()

    def _answer_doors(self) -> None:
        """When the backlog is full, clients wait in the kernel's queue."""
        if not self._has_room():
            self._wait([], _SILENCE_WHEN_FULL / 4)
        for door in self._wait(self.doors.all, None if self._has_room() else 0):
            if not self._has_room():
                self._drop_longest_silent()
                break
            try:
                if caller := door.take():
                    self._start_handshake(caller)
            except (OSError, RuntimeError) as error:  # out of descriptors, memory or threads
                log.warning("cannot take a client on %s: %s", self.address, words(error))
                self._wait([], _PAUSE_AFTER_ERROR)

    def _wait(self, doors: list[Door], timeout: float | None) -> list[Door]:
        """Returns the doors with a client, early if the listener stops or a place comes free."""
        poller = select.poll()
        for source in (self._stop, self._room, *doors):
            poller.register(source, select.POLLIN)
        ready = dict(poller.poll(None if timeout is None else timeout * 1000))
        self._room.silence()
        return [door for door in doors if door.fileno() in ready]

    def _has_room(self) -> bool:
        with self.monitor.lock:
            return len(self._handshakes) + len(self._ready) < self._backlog

    def _drop_longest_silent(self) -> None:
        too_early = time.monotonic() - _SILENCE_WHEN_FULL
        with self.monitor.lock:
            for caller in self._handshakes:
                if isinstance(caller, SocketCaller) and caller.hang_up_if_silent_since(too_early):
                    return

    def _start_handshake(self, caller: Caller) -> None:
        with self.monitor.lock:
            try:
                self._handshakes[caller] = spawn("handshake", self._shake_hands, caller)
            except RuntimeError:
                caller.link.close()
                raise

    def _shake_hands(self, caller: Caller) -> None:
        waiter, conn = Serving(self._timeout, self._stop), None
        try:
            with (
                waiter.closing_on_failure(Draft(self._settings)) as draft,
                waiter.closing_on_failure(caller.link),
            ):
                conn = waiter.run(caller.admit(draft, waiter))
        except (Error, OSError) as error:
            self._report(caller, error)
        finally:
            with self.monitor.lock:
                if not self._stopped:  # or else `_run` has the list, and waits for this thread
                    del self._handshakes[caller]
                    self._room.ring()
                    if conn:
                        self._ready.append(conn)
                        self.monitor.notify()
                        conn = None
            if conn:
                conn.close()

    def _report(self, caller: Caller, error: Exception) -> None:
        """What a client did wrong is no news for the operator. What went wrong here is."""
        if self._stopped:
            return
        reason = printable(words(error))
        self.last_failure = f"setup rejected it: {reason}" if isinstance(error, Reject) else reason
        theirs = isinstance(error, ConnectError | Timeout | Reject | Unavailable)
        (log.info if theirs else log.warning)("dropped %s: %s", caller.peer, self.last_failure)
