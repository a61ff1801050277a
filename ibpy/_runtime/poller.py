"""Descriptors that wake waiters, and the epoll set through which a loop watches them."""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from ibpy._errors import system_errors
from ibpy._runtime.process import on_fork

SHORT_SLEEP = 0.002
_MAX_EVENTS = 256


class Source:
    """A descriptor, with the handler that runs when it becomes ready while somebody waits.

    The handler runs on whichever thread notices, and must not block. Epoll is edge-triggered here,
    so the handler, or the waiter that it wakes, must read until the descriptor is empty.
    """

    def __init__(
        self, fd: int, handler: Callable[[], object] | None, *, writable: bool = False
    ) -> None:
        self.fd = fd
        self.events = select.POLLOUT if writable else select.POLLIN
        self.handler = handler
        self._pollers: set[Poller] = set()
        self._last_poller: Poller | None = None  # kept open for the next wait

    def dispatch(self) -> None:
        if handler := self.handler:
            handler()

    def close(self) -> None:
        """Call this before closing the descriptor, whose number may be reused at once."""
        self.handler = self._last_poller = None
        for poller in self._pollers.copy():
            poller.remove(self)

    def close_on_fork(self) -> None:
        """For a connection: its peer would not notice our death while a child held it open."""
        on_fork(self._close_in_child)

    def _close_in_child(self) -> None:
        if self.handler:
            self.handler = None
            null = os.open(os.devnull, os.O_RDWR)
            os.dup2(null, self.fd, inheritable=False)  # the number stays taken, for its owner
            os.close(null)


NO_SOURCE = Source(-1, None)
"""A closed one, for an object that has no descriptor yet."""


class Poller:
    """An epoll set that holds each source once, however many wait on it. Thread safe."""

    def __init__(self) -> None:
        with system_errors("cannot make an epoll set"):
            self._epoll = select.epoll()
        self.pid = os.getpid()
        self._lock = threading.RLock()  # a finalizer may close a source at any point
        self._sources: dict[int, Source] = {}
        self._waiters: dict[Source, set[object]] = {}

    def __len__(self) -> int:
        return len(self._sources)

    def fileno(self) -> int:
        return self._epoll.fileno()

    def add(self, source: Source, waiter: object) -> None:
        with self._lock:
            if source in self._waiters:
                self._waiters[source].add(waiter)
                return
            source._pollers.add(self)
            if not source.handler:
                source._pollers.discard(self)
                return
            source._last_poller = self
            with system_errors("cannot watch a descriptor"):
                self._epoll.register(source.fd, source.events | select.EPOLLET)
            self._sources[source.fd], self._waiters[source] = source, {waiter}

    def discard(self, source: Source, waiter: object) -> None:
        if self.pid == os.getpid():
            with self._lock:
                if waiters := self._waiters.get(source):
                    waiters.discard(waiter)
                if not waiters:
                    self.remove(source)

    def remove(self, source: Source) -> None:
        if self.pid != os.getpid():  # the set is shared with the parent
            return
        with self._lock:
            if self in source._pollers:
                with suppress(OSError):
                    self._epoll.unregister(source.fd)
                self._sources.pop(source.fd, None)
                self._waiters.pop(source, None)
                source._pollers.discard(self)

    def ready(self, timeout: float) -> list[Source]:
        ready = (self._sources.get(fd) for fd, _ in self._epoll.poll(timeout, _MAX_EVENTS))
        return [source for source in ready if source]

    def close(self) -> None:
        for source in list(self._sources.values()):
            self.remove(source)
        self._epoll.close()


def poller_for(*fds: int) -> Callable[..., list[tuple[int, int]]]:
    """For a thread that has its descriptors to itself: `poll(milliseconds)` on just those."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return poller.poll


def is_readable(fd: int) -> bool:
    return bool(poller_for(fd)(0))


def dispatch_ready(sources: Iterable[Source]) -> None:
    """For a waiter that can get no descriptor to sleep with, and so looks every `SHORT_SLEEP`."""
    for source in sources:
        if source.handler:
            poller = select.poll()
            poller.register(source.fd, source.events)
            if poller.poll(0):
                source.dispatch()
