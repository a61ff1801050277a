"""How a blocked thread sleeps.

The first few poll their sources themselves, which is quickest but takes an eventfd. Any further
thread sleeps on a lock, and the background loop watches for it. A process that is out of
descriptors must still serve the connections that it has, so there a waiter looks by itself.
"""

from __future__ import annotations

import select
import weakref
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic

from ibpy._errors import Error
from ibpy._runtime import loop
from ibpy._runtime.deadlines import next_sleep
from ibpy._runtime.eventfd import EventFd
from ibpy._runtime.poller import SHORT_SLEEP, Source, dispatch_ready

MAX_POLLING_THREADS = 8

_polling: weakref.WeakSet[PollingWaiter] = weakref.WeakSet()


class PollingWaiter:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._wakeup: EventFd | None = EventFd()
        self._sources = {source.fd: source for source in sources if source.handler}
        self._poll = select.poll()
        self._poll.register(self._wakeup, select.POLLIN)
        for fd, source in self._sources.items():
            self._poll.register(fd, source.events)
        self._dispatching = self._woken = False
        _polling.add(self)

    def wake(self) -> None:
        self._woken = True
        if not self._dispatching and (wakeup := self._wakeup):
            wakeup.set()

    def sleep(self, deadline: float) -> None:
        while not self._woken and monotonic() < deadline:
            ready = self._poll.poll(next_sleep(deadline) * 1000)
            self._dispatching = True
            for fd, events in ready:
                self._dispatch(fd, events)
            self._dispatching = False
        self._woken = False

    def close(self) -> None:
        self._wakeup = None  # now, since a traceback may keep this waiter
        _polling.discard(self)

    def _dispatch(self, fd: int, events: int) -> None:
        if source := self._sources.get(fd):
            source.dispatch()
            if not source.handler or events & ~source.events:  # closed or broken: ready for ever
                self._poll.unregister(fd)
        elif self._wakeup:
            self._wakeup.clear()


class LockWaiter:
    """It has no `threading.Condition`: that is written in Python, so Ctrl-C can leave it locked."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._sources = sources
        self._loop: loop.Loop | None = None

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def sleep(self, deadline: float) -> None:
        if self._sources and not self._loop:
            try:
                loop.with_background_loop(self._watch)
            except Error:
                self.close()
                dispatch_ready(self._sources)
                deadline = min(deadline, monotonic() + SHORT_SLEEP)
        with suppress(Empty):
            self._wakeups.get(timeout=next_sleep(deadline))

    def close(self) -> None:
        if self._loop:
            self._loop.unwatch(self._sources, self)
            self._loop = None

    def _watch(self, background: loop.Loop) -> None:
        self._loop = background
        background.watch(self._sources, self)


def thread_waiter(sources: Sequence[Source]) -> PollingWaiter | LockWaiter:
    if sources and len(_polling) < MAX_POLLING_THREADS:
        try:
            return PollingWaiter(sources)
        except Error:
            pass
    return LockWaiter(sources)
