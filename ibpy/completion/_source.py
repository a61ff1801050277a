"""The sending side: a thread that calls `transmit` when there is work for it and room."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum

from ibpy._runtime import EventFd, poller_for
from ibpy.completion._queue import Queue
from ibpy.completion._thread import Stopped

# The timer that reaps a lazy send CQ starts at the first delay and slows down to the last.
FIRST_REAP_MS, LAST_REAP_MS, REAP_BACKOFF = 10, 1000, 8
# A lazy send CQ raises no event, so a full send queue is looked at again after growing pauses.
FIRST_PAUSE_MS, LAST_PAUSE_MS = 0.05, 16


class Transmit(IntEnum):
    """What a source's `transmit` returns: when to call it next."""

    IDLE = 0  #: when its descriptor is readable, or after `Source.wake`
    MORE = 1  #: at once
    FULL = 2  #: when completions have been handled, or after `Source.wake`
    PARTLY_FULL = 3  #: as for both IDLE and FULL: one of its queues has no room, but others may


Transmitter = Callable[[int], int]


class Stalls(set["Source"]):
    """The sources that wait for room. Whoever handles a batch releases them."""

    def release(self) -> None:
        with suppress(KeyError):
            while True:
                self.pop().wake()


class Reaper:
    """Empties a lazy send CQ on the thread of whoever sends."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._lock = threading.Lock()

    def reap(self) -> bool:
        """Returns whether it found any. A handler that sends in turn does not recurse."""
        if not self._lock.acquire(False):
            return False
        try:
            count = first = self._queue.poll()
            while count == self._queue.budget:
                count = self._queue.poll()
            return first > 0
        finally:
            self._lock.release()


class Source:
    """Something to send from. `Engine.add_source` makes it."""

    def __init__(
        self,
        transmit: Transmitter,
        fd: int | None,
        chain: int,
        stalls: Stalls,
        reaper: Reaper | None,
    ) -> None:
        self._transmit = transmit
        self._chain = chain
        self._stalls = stalls
        self._reaper = reaper
        self._times_stalled = 0
        self._reap_after_ms = FIRST_REAP_MS
        self._stopped = False
        self._wakeup = EventFd()
        self._await_wakeup = poller_for(self._wakeup.fileno())
        self._await_work = (
            self._await_wakeup if fd is None else poller_for(self._wakeup.fileno(), fd)
        )

    def wake(self) -> None:
        """Has `transmit` called soon, whatever it last returned. Any thread may call this."""
        self._wakeup.set()

    def _run(self) -> None:
        transmit, chain, reaper = self._transmit, self._chain, self._reaper
        await_work = self._await_work if reaper is None else self._await_work_reaping
        wakeup, full = self._wakeup.fileno(), int(Transmit.FULL)
        state = transmit(chain)
        while not self._stopped:
            if state >= full:
                state = self._await_room(state)
                continue
            if reaper:
                reaper.reap()
            if not state:
                for descriptor, _ in await_work():
                    if descriptor == wakeup:
                        self._clear_wakeup()
            state = transmit(chain)

    def _await_work_reaping(self) -> list[tuple[int, int]]:
        assert self._reaper
        self._reap_after_ms = FIRST_REAP_MS
        while not (ready := self._await_work(self._reap_after_ms)):
            # Slow down first: a sender that posts from here on sees it, and wakes this thread.
            self._reap_after_ms = min(self._reap_after_ms * REAP_BACKOFF, LAST_REAP_MS)
            if self._reaper.reap():
                self._reap_after_ms = FIRST_REAP_MS
        return ready

    def _await_room(self, full: int) -> int:
        """Returns the first answer of `transmit` that is not `full`."""
        wait = self._await_wakeup if full == Transmit.FULL else self._await_work
        self._times_stalled += 1
        pause_ms = FIRST_PAUSE_MS
        while True:
            if self._reaper:
                self._reaper.reap()
            # Register, then look again: a batch handled in between has made room, or wakes us.
            self._stalls.add(self)
            state = self._transmit(self._chain)
            if state != full:
                self._stalls.discard(self)
                return state
            if self._reaper and pause_ms < 1:  # poll(2) cannot sleep this briefly
                time.sleep(pause_ms / 1000)
            elif self._wakeup.fileno() in dict(wait(pause_ms if self._reaper else None)):
                self._clear_wakeup()
                if full == Transmit.FULL:  # else these sleeps would delay its other queues
                    pause_ms = FIRST_PAUSE_MS
            pause_ms = min(2 * pause_ms, LAST_PAUSE_MS)

    def _clear_wakeup(self) -> None:
        self._wakeup.clear()
        if self._stopped:
            raise Stopped

    def _restart_timer(self) -> None:
        if self._reap_after_ms > FIRST_REAP_MS:
            self._reap_after_ms = FIRST_REAP_MS
            self.wake()

    def _stop(self) -> None:
        self._stopped = True
        self.wake()

    def _close(self) -> None:
        self._wakeup.close()
