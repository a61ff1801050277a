"""The bridge to the caller's asyncio loop. asyncio is imported only by programs that use it."""

from __future__ import annotations

import math
import os
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Generator, Sequence
from time import monotonic
from typing import TYPE_CHECKING

from ibpy._errors import Error
from ibpy._runtime.deadlines import time_left
from ibpy._runtime.poller import SHORT_SLEEP, Poller, Source, dispatch_ready

if TYPE_CHECKING:
    import asyncio

TIME_SLICE = 0.0005
"""Seconds for which calls that need not wait may keep the loop from running."""


class _LoopPoller(Poller):
    """The one reader that an asyncio loop has for the sources of all its waiting tasks."""

    def __init__(self) -> None:
        super().__init__()
        self._tasks: dict[asyncio.AbstractEventLoop, int] = {}

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop not in self._tasks:
            loop.add_reader(self.fileno(), self._dispatch, loop)
        self._tasks[loop] = self._tasks.get(loop, 0) + 1

    def detach(self, loop: asyncio.AbstractEventLoop) -> None:
        self._tasks[loop] -= 1
        if not self._tasks[loop]:
            del self._tasks[loop]
            if self.pid == os.getpid():
                loop.remove_reader(self.fileno())

    def _dispatch(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            _thread.dispatching_for = loop
            for source in self.ready(0):
                source.dispatch()
        finally:
            _thread.dispatching_for = None


class _Wakeups:
    """Other threads' wake-ups for one loop. Those that come together cost one system call."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._due: deque[Callable[[], None]] = deque()
        self._scheduled = False

    def add(self, resume: Callable[[], None]) -> None:
        self._due.append(resume)
        if self._scheduled:
            return
        try:
            self._scheduled = True
            self.loop.call_soon_threadsafe(self._run)
        except RuntimeError:  # the loop has closed
            self._due.clear()
            self._scheduled = False
        except BaseException:
            self._scheduled = False
            raise

    def _run(self) -> None:
        self._scheduled = False
        while self._due:
            self._due.popleft()()


class _ThreadState(threading.local):
    slice_ends = 0.0
    dispatching_for: asyncio.AbstractEventLoop | None = None
    _poller: weakref.ref[_LoopPoller] | None = None
    _wakeups: weakref.ref[_Wakeups] | None = None

    def wakeups(self, loop: asyncio.AbstractEventLoop) -> _Wakeups:
        """Its waiters own it."""
        wakeups = self._wakeups() if self._wakeups else None
        if wakeups is None or wakeups.loop is not loop:
            wakeups = _Wakeups(loop)
            self._wakeups = weakref.ref(wakeups)
        return wakeups

    def poller(self) -> _LoopPoller:
        """Its sources own it, so it closes with the last of them."""
        poller = self._poller() if self._poller else None
        if poller is None or poller.pid != os.getpid():
            poller = _LoopPoller()
            self._poller = weakref.ref(poller)
        return poller


_thread = _ThreadState()


@types.coroutine
def checkpoint() -> Generator[None, None, None]:
    """Lets the loop run if the time slice is over. Await it before taking anything."""
    ends = _thread.slice_ends
    if monotonic() >= ends:
        yield
        if _thread.slice_ends == ends:  # tasks that paused together share the next slice
            _thread.slice_ends = monotonic() + TIME_SLICE


class TaskWaiter:
    """How an asyncio task sleeps."""

    def __init__(self, sources: Sequence[Source]) -> None:
        import asyncio

        self._loop = asyncio.get_running_loop()
        self._wakeups = _thread.wakeups(self._loop)
        self._sources = sources
        self._poller: _LoopPoller | None = None
        self._future: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if _thread.dispatching_for is self._loop:
            self._resume()
        else:
            self._wakeups.add(self._resume)

    async def sleep(self, deadline: float) -> None:
        loop = self._loop
        if self._sources and self._poller is None:
            try:
                self._watch(_thread.poller())
            except Error:  # out of descriptors
                self.close()
                dispatch_ready(self._sources)
                deadline = min(deadline, monotonic() + SHORT_SLEEP)
        timer = loop.call_later(time_left(deadline), self._resume) if deadline < math.inf else None
        self._future = loop.create_future()
        try:
            await self._future
        finally:
            if timer:
                timer.cancel()

    def close(self) -> None:
        if self._poller is not None:
            for source in self._sources:
                self._poller.discard(source, self)
            self._poller.detach(self._loop)
            self._poller = None

    def _watch(self, poller: _LoopPoller) -> None:
        poller.attach(self._loop)
        self._poller = poller
        for source in self._sources:
            poller.add(source, self)

    def _resume(self) -> None:
        if self._future and not self._future.done():
            self._future.set_result(None)
