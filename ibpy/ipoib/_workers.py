"""Threads for calls that block.

ThreadPoolExecutor will not do: it refuses work once the main thread has ended, and makes the
process wait at exit for a peer that does not answer.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Workers:
    """Starts up to `most` threads as they are needed. With one, work is done in order."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = name, most
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)
        self._closed = False

    def submit(self, work: Callable[[], T]) -> Future[T]:
        outcome: Future[T] = Future()
        self._queue.put((work, outcome))
        if not self._idle.acquire(blocking=False) and len(self._threads) < self._most:
            thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        return outcome

    def close(self, *, wait: bool = True) -> None:
        """Work that has not begun never will, and has no outcome."""
        self._closed = True
        for _ in self._threads:
            self._queue.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def _run(self) -> None:
        while self._do_next():
            self._idle.release()

    def _do_next(self) -> bool:
        if (job := self._queue.get()) is None or self._closed:
            return False
        work, outcome = job
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        return True
