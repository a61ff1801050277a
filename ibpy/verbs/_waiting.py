"""Sleeping until a descriptor is readable or another thread says so, blocking or in asyncio."""

from __future__ import annotations

import errno
import math
import os
import select
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeVar

from ibpy._errors import InvalidArgument
from ibpy._text import quoted
from ibpy.verbs._failures import verb_error
from ibpy.verbs._resource import Resource

T = TypeVar("T")

# Python runs signal handlers only between sleeps, if the signal went to another thread.
_LONGEST_SLEEP = 0.25


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    try:
        if not math.isnan(timeout):
            return time.monotonic() + timeout
    except TypeError:
        raise TypeError(f"timeout must be seconds or None, not {quoted(timeout)}") from None
    raise InvalidArgument("timeout must be seconds or None, not NaN")


class Sleeper:
    """One descriptor that is readable when any of `fds` is, or after `ring`.

    Its own descriptors close only when it is dropped, so a late `ring` never hits a stranger's.
    """

    _bell = -1

    def __init__(self, *fds: int) -> None:
        try:
            self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._epoll = select.epoll()
        except OSError as error:
            raise verb_error("waiting", "a descriptor", error.errno or errno.EIO) from None
        for fd in (self._bell, *fds):
            self._epoll.register(fd, select.EPOLLIN)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._bell >= 0:
            close(self._bell)

    def fileno(self) -> int:
        return self._epoll.fileno()

    def ring(self) -> None:
        os.eventfd_write(self._bell, 1)

    def silence(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._bell)

    def sleep(self, deadline: float) -> list[int]:
        """Returns the readable descriptors; none once the deadline has passed."""
        while True:
            left = deadline - time.monotonic()
            ready = [fd for fd, _ in self._epoll.poll(min(max(left, 0), _LONGEST_SLEEP), 4)]
            if self._bell in ready:
                self.silence()
            if ready or left <= 0:
                return ready

    async def sleep_async(self, deadline: float) -> list[int]:
        import asyncio

        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        left = deadline - time.monotonic()
        timer = loop.call_later(left, woken.set) if left < math.inf else None
        loop.add_reader(self, woken.set)
        try:
            await woken.wait()
        finally:
            loop.remove_reader(self)
            if timer:
                timer.cancel()
        return self.sleep(0)


# A sleeper costs two descriptors, so of all rooms only the latest keep one for their next wait.
_MOST_SPARE = 32
_spare: dict[object, Sleeper] = {}


class WaitingRoom:
    """Any number of threads and tasks that wait on the descriptors of one resource.

    Each calls `attempt` with the descriptors that woke it, until that gives a result. Whoever
    reads something that concerns the others calls `wake`.
    """

    def __init__(self, *fds: int) -> None:
        self._fds = fds
        self._key = object()
        self._waiting: set[Sleeper] = set()

    def wait(
        self, owner: Resource, attempt: Callable[[Collection[int]], T | None], deadline: float
    ) -> T | None:
        sleeper, ready = self._enter(owner), list[int]()
        try:
            while (result := attempt(ready)) is None and time.monotonic() < deadline:
                ready = sleeper.sleep(deadline)
            return result
        finally:
            self._leave(owner, sleeper)

    async def wait_async(
        self, owner: Resource, attempt: Callable[[Collection[int]], T | None], deadline: float
    ) -> T | None:
        sleeper, ready = self._enter(owner), list[int]()
        try:
            while (result := attempt(ready)) is None and time.monotonic() < deadline:
                ready = await sleeper.sleep_async(deadline)
            return result
        finally:
            self._leave(owner, sleeper)

    def wake(self, *, unless_alone: bool = False) -> None:
        """A waiter passes `unless_alone`, to save itself a needless round."""
        if len(self._waiting) > unless_alone:
            for sleeper in self._waiting.copy():
                sleeper.ring()

    def close(self) -> None:
        _spare.pop(self._key, None)

    def _enter(self, owner: Resource) -> Sleeper:
        with owner._hold():  # keeps the descriptors open
            sleeper = _spare.pop(self._key, None) or Sleeper(*self._fds)
        self._waiting.add(sleeper)
        return sleeper

    def _leave(self, owner: Resource, sleeper: Sleeper) -> None:
        self._waiting.discard(sleeper)
        _spare[self._key] = sleeper
        if owner.closed:
            self.close()
        elif len(_spare) > _MOST_SPARE:
            _spare.pop(next(iter(_spare.copy()), None), None)
