"""The control thread's loop. Everything but the datapath runs here, so nothing needs a lock."""

from __future__ import annotations

import os
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Protocol, TypeVar

from ibpy.ipoib._workers import Workers

T = TypeVar("T")

TICK_SECONDS = 0.5


class _Readable(Protocol):
    def fileno(self) -> int: ...


class Loop:
    """`post`, `ask` and `stop` may be called from any thread, at any time."""

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], object]] = deque()
        self._selector = selectors.DefaultSelector()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._bell_lock = threading.Lock()
        self._selector.register(self._bell, selectors.EVENT_READ, self._run_jobs)
        self._running = True

    def watch(self, source: _Readable, callback: Callable[[], object]) -> None:
        self._selector.register(source.fileno(), selectors.EVENT_READ, callback)

    def post(self, job: Callable[..., object], *args: object) -> None:
        """Jobs run in order. One posted after the loop has stopped never does."""
        with self._bell_lock:
            if self._bell >= 0:
                self._jobs.append(partial(job, *args))
                os.eventfd_write(self._bell, 1)

    def ask(self, question: Callable[[], T]) -> Future[T]:
        answer: Future[T] = Future()
        self.post(lambda: answer.set_result(question()))
        return answer

    def delegate(
        self, workers: Workers, work: Callable[[], T], then: Callable[[Future[T]], object]
    ) -> None:
        """Does blocking work elsewhere, and hands its outcome to `then` on the loop."""
        workers.submit(work).add_done_callback(partial(self.post, then))

    def stop(self, error: BaseException | None = None) -> None:
        """Makes `run` return, or raise `error`."""

        def stop() -> None:
            self._running = False
            if error:
                raise error

        self.post(stop)

    def run(self, tick: Callable[[float], object]) -> None:
        """Calls `tick` with the time, every `TICK_SECONDS`."""
        next_tick = time.monotonic() + TICK_SECONDS
        while self._running:
            for key, _ in self._selector.select(max(0, next_tick - time.monotonic())):
                key.data()
            if (now := time.monotonic()) >= next_tick:
                tick(now)
                next_tick = time.monotonic() + TICK_SECONDS

    def close(self) -> None:
        with self._bell_lock:
            os.close(self._bell)
            self._bell = -1
            self._jobs.clear()
        self._selector.close()

    def _run_jobs(self) -> None:
        os.eventfd_read(self._bell)
        for _ in range(len(self._jobs)):  # later ones ring again, so a flood cannot starve a tick
            self._jobs.popleft()()


class Inbox:
    """Carries calls from the packet threads to the loop, but only so many at a time."""

    def __init__(self, loop: Loop, handler: Callable[..., object], limit: int) -> None:
        self._loop = loop
        self._handler = handler
        self._limit = limit
        self._waiting: deque[tuple[object, ...]] = deque()

    def put(self, *args: object) -> bool:
        """Returns False if the inbox is full."""
        if len(self._waiting) >= self._limit:
            return False
        self._waiting.append(args)
        self._loop.post(self._deliver)
        return True

    def _deliver(self) -> None:
        self._handler(*self._waiting.popleft())
