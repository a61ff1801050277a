"""One thread that notices when the peer of any connection goes away. It runs only while needed."""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Callable

from ibpy.cm._waiting import Source, spawn


class _Watcher:
    def __init__(self) -> None:
        # Reentrant, because the garbage collector may close a connection at any point.
        self._lock = threading.RLock()
        self._handlers: dict[int, tuple[Source, Callable[[], None]]] = {}
        self._running: tuple[select.epoll, int] | None = None

    def watch(self, source: Source, handler: Callable[[], None]) -> None:
        """Calls `handler`, which must not block, whenever `source` may be readable.

        Holding `source` keeps the garbage collector from closing it before `forget`.
        """
        fd = source.fileno()
        with self._lock:
            poller, _ = self._running or self._start()
            poller.register(fd, select.EPOLLIN)
            self._handlers[fd] = source, handler

    def forget(self, source: Source) -> None:
        """Call this before closing `source`."""
        fd = source.fileno()
        with self._lock:
            if self._running and self._handlers.pop(fd, None):
                poller, wake = self._running
                poller.unregister(fd)
                if not self._handlers:
                    os.eventfd_write(wake, 1)

    def leave_to_parent(self) -> None:
        """A forked child must not keep its parent's connections open, or the peers would not
        notice when the parent dies. The numbers stay taken, for the objects that own them."""
        if self._running:
            _, wake = self._running
            for fd in self._handlers:
                os.dup2(wake, fd, inheritable=False)
        self._lock, self._handlers, self._running = threading.RLock(), {}, None

    def _start(self) -> tuple[select.epoll, int]:
        poller, wake = select.epoll(), os.eventfd(0, os.EFD_CLOEXEC)
        poller.register(wake, select.EPOLLIN)
        spawn("disconnects", self._run, poller, wake)
        self._running = poller, wake
        return self._running

    def _run(self, poller: select.epoll, wake: int) -> None:
        while True:
            for fd, _ in poller.poll():
                if fd == wake:
                    os.eventfd_read(wake)
                elif watched := self._handlers.get(fd):
                    watched[1]()
            with self._lock:
                if not self._handlers:
                    self._running = None
                    poller.close()
                    os.close(wake)
                    return


watcher = _Watcher()
os.register_at_fork(after_in_child=watcher.leave_to_parent)
