"""The one way to wait: for a thread, an asyncio task, or a coroutine of ibpy's own."""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Generator
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from ibpy._runtime.asyncio_bridge import TaskWaiter
from ibpy._runtime.blocking import thread_waiter
from ibpy._runtime.poller import Source

T = TypeVar("T")


class Wait(NamedTuple):
    """What a coroutine yields. Whoever runs it answers with the result of `WaitQueue.wait`."""

    queue: WaitQueue
    attempt: Callable[[], Any]
    deadline: float


class WaitQueue:
    """Any number of waiters, none of which costs a descriptor of its own.

    Each calls its `attempt`, at first and after every `wake_all`, until that returns something
    other than None or the deadline has passed. Nothing is awaited after a successful attempt, so a
    cancelled task loses nothing. The `sources` are watched while anybody waits.
    """

    def __init__(self, *sources: Source) -> None:
        self.sources = sources
        self.wakers: set[Callable[[], object]] = set()

    def watch(self, fd: int, *, writable: bool = False) -> Source:
        """Has a descriptor wake every later waiter, until the source is closed."""
        source = Source(fd, self.wake_all, writable=writable)
        self.sources += (source,)
        return source

    def wake_all(self) -> None:
        """Any thread may call this, a finalizer too."""
        for wake in self.wakers.copy():
            wake()

    def wait(self, attempt: Callable[[], T | None], deadline: float = math.inf) -> T | None:
        if (result := attempt()) is not None or monotonic() >= deadline:
            return result
        waiter = thread_waiter(self.sources)
        wake = waiter.wake
        try:
            self.wakers.add(wake)
            while (result := attempt()) is None and monotonic() < deadline:
                waiter.sleep(deadline)
            return result
        finally:
            self.wakers.discard(wake)
            waiter.close()

    async def wait_async(
        self, attempt: Callable[[], T | None], deadline: float = math.inf
    ) -> T | None:
        """A public call awaits `checkpoint` first, since this may return without a pause."""
        waiter = TaskWaiter(self.sources)
        wake = waiter.wake
        try:
            self.wakers.add(wake)
            while (result := attempt()) is None and monotonic() < deadline:
                await waiter.sleep(deadline)
            return result
        finally:
            self.wakers.discard(wake)
            waiter.close()

    @types.coroutine
    def until(
        self, attempt: Callable[[], T | None], deadline: float = math.inf
    ) -> Generator[Wait, T | None, T | None]:
        """`wait` for a coroutine of ibpy's own, wherever that runs."""
        return (yield Wait(self, attempt, deadline))
