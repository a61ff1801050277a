"""A result that another thread delivers, to one waiter."""

from __future__ import annotations

import math
from typing import Generic, TypeVar

from ibpy._errors import Timeout
from ibpy._runtime.wait_queue import WaitQueue

T = TypeVar("T")


class Outcome(Generic[T]):
    """Cheaper than a future, and it has no lock for Ctrl-C to leave held.

    Once its waiter has left, by an exception too, it counts as cancelled and keeps nothing. As on a
    `WaitQueue`, a thread calls `wait`, an asyncio task `wait_async`, and our own coroutine `until`.
    """

    def __init__(self) -> None:
        self._waiters = WaitQueue()
        self._cancelled = False
        self._settled: tuple[T] | BaseException | None = None

    def cancelled(self) -> bool:
        return self._cancelled

    def done(self) -> bool:
        return self._settled is not None

    def set_result(self, result: T) -> None:
        self._settle((result,))

    def set_exception(self, error: BaseException) -> None:
        self._settle(error)

    def wait(self) -> T:
        try:
            return _unwrap(self._waiters.wait(self._peek))
        finally:
            self._cancelled, self._settled = True, None

    async def wait_async(self) -> T:
        try:
            return _unwrap(await self._waiters.wait_async(self._peek))
        finally:
            self._cancelled, self._settled = True, None

    async def until(self, deadline: float = math.inf) -> T:
        try:
            return _unwrap(await self._waiters.until(self._peek, deadline))
        finally:
            self._cancelled, self._settled = True, None

    def _settle(self, outcome: tuple[T] | BaseException) -> None:
        if not self._cancelled and self._settled is None:
            self._settled = outcome
            self._waiters.wake_all()

    def _peek(self) -> tuple[T] | BaseException | None:
        return self._settled


def _unwrap(outcome: tuple[T] | BaseException | None) -> T:
    if isinstance(outcome, tuple):
        return outcome[0]
    try:
        raise outcome or Timeout("a call into the system did not return in time")
    finally:
        del outcome  # or its traceback would refer to it
