"""A connected queue pair, and what happens when either end leaves."""

from __future__ import annotations

import logging
import os
import sys
import time
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Literal, Protocol, Self

from ibpy._errors import ClosedError, Error, Timeout
from ibpy.cm._addresses import join
from ibpy.cm._private_data import MAX_REPLY, BytesLike, checked
from ibpy.cm._settings import Callback, check_callback
from ibpy.cm._waiting import Monitor, spawn
from ibpy.cm._watcher import watcher
from ibpy.verbs import CompletionQueue, Device, Path, ProtectionDomain, QPState, QueuePair
from ibpy.verbs._internal import Resource

log = logging.getLogger("ibpy.cm")

_CLOSED_HERE = "closed at this end"
_GRACE_FOR_ACKS = 0.1
_awaited: set[Connection] = set()
"""Connections with a callback to run. They stay open even if the caller keeps no reference."""


class Link(Protocol):
    """What a provider keeps open beside the queue pair, to learn that the peer has gone."""

    def fileno(self) -> int: ...

    def ended(self) -> str | None:
        """Why the connection is over, or None. Never blocks."""

    def close(self) -> None: ...


class _Tether(Resource):
    """A child of the queue pair, so that closing that, its PD or its device also disconnects."""

    def __init__(self, conn: Connection) -> None:
        self._conn = conn
        with self._creating(conn.qp):
            self._adopt(None, f"the connection of {conn.qp}")

    def _wake(self) -> None:
        self._conn._disconnect()


class Connection:
    """One end of a reliable connection. Made by `connect` and `Listener.accept`. Thread safe.

    It stays up until either end closes it, or nothing refers to it or to what was made for it.

    Attributes:
        qp: the queue pair; `pd`, `send_cq`, `recv_cq` and `device` are its own.
        peer: the other end's host and port.
        private_data: what the other end sent. A client has it only after its `setup`.
        provider: "rdmacm" or "socket".
        fallback_reason: why "auto" did without rdma_cm, or None.
        context: yours, to carry what `setup` made to whoever gets the connection.
    """

    def __init__(self, qp: QueuePair, owned: ExitStack) -> None:
        self.qp: QueuePair = qp
        self.pd: ProtectionDomain = qp.pd
        self.send_cq: CompletionQueue = qp.send_cq
        self.recv_cq: CompletionQueue = qp.recv_cq
        self.device: Device = qp.pd.device
        self.peer: tuple[str, int] = ("", 0)
        self.private_data: bytes = b""
        self.provider: Literal["rdmacm", "socket"] = "rdmacm"
        self.fallback_reason: str | None = None
        self.context: Any = None
        self._reply = b""
        self._owned = owned
        self._pid = os.getpid()
        self._monitor = Monitor()
        self._link: Link | None = None
        self._started = False
        self._closed = False
        self._ending: str | None = None
        self._callbacks: list[Callback] = []

    @property
    def path(self) -> Path | None:
        """The route that the queue pair takes. None during `setup`."""
        return self.qp.path

    @property
    def reply(self) -> bytes:
        """The private data for this client. A listener's `setup` may set it, up to 188 bytes."""
        return self._reply

    @reply.setter
    def reply(self, data: BytesLike) -> None:
        self._reply = checked(data, MAX_REPLY, "reply")

    @property
    def closed(self) -> bool:
        return self._closed or self._pid != os.getpid()

    @property
    def disconnect_reason(self) -> str | None:
        """Why the connection is over, or None while it lasts."""
        return self._ending

    def on_disconnect(self, callback: Callback) -> None:
        """Has `callback(conn)` run once when the connection ends, whichever end ends it.

        It runs on a thread of its own, so it may block or close things. If the connection is over
        already it runs straight away. One that is set in `setup` also runs if the handshake fails.
        """
        check_callback("the callback", callback)
        with self._monitor.lock:
            self._callbacks.append(callback)
            if self._ending is not None:
                self._run_callbacks()
            elif self._started:
                _awaited.add(self)

    def wait_disconnect(self, timeout: float | None = None) -> str:
        """Waits for the connection to end, and returns `disconnect_reason`.

        Raises:
            Timeout: it is still up.
        """
        return self._watched().wait(lambda: self._ending, timeout) or self._time_out(timeout)

    async def wait_disconnect_async(self, timeout: float | None = None) -> str:
        """As `wait_disconnect`, without blocking the event loop."""
        ending = await self._watched().wait_async(lambda: self._ending, timeout)
        return ending or self._time_out(timeout)

    def close(self) -> None:
        """Disconnects, and closes the queue pair and whatever else was made for it.

        Sends that have not completed may never arrive, so wait for their completions first.
        """
        if self._pid != os.getpid():
            return
        with self._monitor.lock:
            self._closed = True
            self._disconnect()
            self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._started and not sys.is_finalizing():
            self.close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else self._ending or self.provider
        return f"<Connection from {self.device.name} to {self._peer_name}, {state}>"

    @property
    def _peer_name(self) -> str:
        return join(*self.peer)

    def _watched(self) -> Monitor:
        if self._pid != os.getpid():
            raise ClosedError(f"the connection to {self._peer_name} belongs to the parent process")
        return self._monitor

    def _time_out(self, timeout: float | None) -> str:
        raise Timeout(f"the connection to {self._peer_name} is still up after {timeout:g} s")

    def _start(self, link: Link) -> None:
        with self._monitor.lock:
            if self._closed:
                raise ClosedError("the connection was closed while it was being made")
            self._tether = _Tether(self)
            watcher.watch(link, partial(_check, weakref.ref(self)))
            self._link, self._started = link, True
            if self._callbacks:
                _awaited.add(self)
        self._check_link()  # the provider may have seen the end already

    def _abandon(self) -> None:
        """Callbacks run for this too, so that they can undo what `setup` did."""
        with self._monitor.lock:
            self._closed = True
            self._end("the handshake failed")
            self.close()

    def _check_link(self) -> None:
        with self._monitor.lock:
            if self._link and (reason := self._link.ended()):
                self._drop_link()
                spawn("disconnect", self._peer_left, reason)

    def _peer_left(self, reason: str) -> None:
        """Flushes the queues, so that nobody waits for a message that cannot come."""
        with suppress(Error):
            if self.qp.send_room < self.qp.max_send_wr:
                # The goodbye takes another way than the acknowledgement of our last send, and may
                # be first. Flushing now would report a delivered message as lost.
                time.sleep(_GRACE_FOR_ACKS)
        with self._monitor.lock:
            with suppress(Error):
                self.qp.modify(QPState.ERR)
            self._end(reason)

    def _disconnect(self) -> None:
        with self._monitor.lock:
            self._drop_link()
            self._end(_CLOSED_HERE)

    def _drop_link(self) -> None:
        if link := self._link:
            self._link = None
            watcher.forget(link)
            link.close()

    def _end(self, reason: str) -> None:
        if self._ending is None:
            self._ending = reason
            self._monitor.notify()
            self._run_callbacks()
            _awaited.discard(self)

    def _run_callbacks(self) -> None:
        while self._callbacks:
            spawn("on-disconnect", self._call, self._callbacks.pop(0))

    def _call(self, callback: Callback) -> None:
        try:
            callback(self)
        except Exception:
            log.exception("the on_disconnect callback for %s failed", self._peer_name)


def _check(reference: weakref.ref[Connection]) -> None:
    """An error must not end the thread that watches every other connection."""
    try:
        if conn := reference():
            conn._check_link()
    except Exception:
        log.exception("cannot handle a disconnect")
