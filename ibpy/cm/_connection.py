"""A connected queue pair, and what happens when either end leaves."""

from __future__ import annotations

import logging
import os
import sys
import threading
from typing import Any, Literal, Self

from ibpy._errors import ClosedError, Error, Timeout
from ibpy._runtime import WaitQueue, checkpoint, deadline_after, workers
from ibpy.cm._addresses import join
from ibpy.cm._monitor import CLOSED_HERE, Monitor
from ibpy.cm._private_data import MAX_REPLY, BytesLike, checked
from ibpy.cm._provider import Link
from ibpy.cm._settings import Callback, check_callback
from ibpy.verbs import CompletionQueue, Device, Path, ProtectionDomain, QueuePair
from ibpy.verbs._internal import Resource

log = logging.getLogger("ibpy.cm")

_with_callbacks: set[Connection] = set()
"""These stay open even if the caller keeps no reference."""


class Connection:
    """One end of a reliable connection. Made by `connect` and `Listener.accept`. Thread safe.

    It stays up until either end closes it, its queue pair fails, or nothing refers to it or to
    what was made for it.

    Attributes:
        qp: the queue pair; `pd`, `send_cq`, `recv_cq` and `device` are its own.
        peer: the other end's host and port.
        private_data: what the other end sent. A client has it only after its `setup`.
        provider: "rdmacm" or "socket".
        fallback_reason: why "auto" did without rdma_cm, or None.
        context: yours, to carry what `setup` made to whoever gets the connection.
    """

    def __init__(self, qp: QueuePair, owned: list[Resource]) -> None:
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
        self._lock = threading.RLock()
        self._waiters = WaitQueue()
        self._monitor: Monitor | None = None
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
        with self._lock:
            self._callbacks.append(callback)
            if self._ending is not None:
                self._run_callbacks()
            elif self._monitor:
                _with_callbacks.add(self)

    def wait_disconnect(self, timeout: float | None = None) -> str:
        """Waits for the connection to end, and returns `disconnect_reason`.

        Raises:
            Timeout: it is still up.
        """
        self._require_own_process()
        ending = self._waiters.wait(lambda: self._ending, deadline_after(timeout))
        return ending or self._time_out(timeout)

    async def wait_disconnect_async(self, timeout: float | None = None) -> str:
        """As `wait_disconnect`, without blocking the event loop."""
        self._require_own_process()
        deadline = deadline_after(timeout)
        await checkpoint()
        ending = await self._waiters.wait_async(lambda: self._ending, deadline)
        return ending or self._time_out(timeout)

    def close(self) -> None:
        """Disconnects, and closes the queue pair and whatever else was made for it.

        Sends that have not completed may never arrive, so wait for their completions first.
        """
        if self._pid != os.getpid():
            return
        with self._lock:
            self._closed = True
            if self._monitor:
                self._monitor.close()
            self._end(CLOSED_HERE)
            for resource in reversed(self._owned):
                resource.close()
                vars(resource).pop("_connection", None)
            self._monitor = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if vars(self).get("_monitor") and not sys.is_finalizing():
            self.close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else self._ending or self.provider
        return f"<Connection from {self.device.name} to {self._peer_name}, {state}>"

    @property
    def _peer_name(self) -> str:
        return join(*self.peer)

    def _require_own_process(self) -> None:
        if self._pid != os.getpid():
            raise ClosedError(f"the connection to {self._peer_name} belongs to the parent process")

    def _time_out(self, timeout: float | None) -> str:
        raise Timeout(f"the connection to {self._peer_name} is still up after {timeout:g} s")

    def _start(self, link: Link) -> None:
        with self._lock:
            if self._closed:
                raise ClosedError("the connection was closed while it was being made")
            self._monitor = Monitor(self.qp, link, self._peer_name, self._end)
            for resource in self._owned:  # whoever still uses one of these uses the connection
                vars(resource)["_connection"] = self
            if self._callbacks and self._ending is None:
                _with_callbacks.add(self)

    def _abandon(self) -> None:
        """Callbacks run for this too, so that they can undo what `setup` did."""
        if self._pid == os.getpid():
            self._closed = True
            self._end("the handshake failed")
            self.close()

    def _end(self, reason: str) -> None:
        with self._lock:
            self._ending = self._ending or reason
            _with_callbacks.discard(self)
            self._waiters.wake_all()
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        try:
            while self._callbacks:
                workers.submit(self._call, self._callbacks[0])
                del self._callbacks[0]
        except Error as error:
            log.warning("on_disconnect for %s must wait for close(): %s", self._peer_name, error)

    def _call(self, callback: Callback) -> None:
        try:
            callback(self)
        except Exception:
            log.exception("the on_disconnect callback for %s failed", self._peer_name)
