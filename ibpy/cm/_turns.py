"""Lets only a few threads work on handshakes at once, the one furthest along first.

A thread that wants the GIL wakes every 5 ms to ask for it. With hundreds of clients at once, on a
slow machine, that asking leaves no time for the work, and every handshake times out together. A
thread that waits for a turn sleeps instead. Turns guard nothing, so a thread may go on without one.
"""

from __future__ import annotations

import heapq
import itertools
import os
import threading

AT_ONCE = 4


class _Queue:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._working: set[Turn] = set()
        self._waiting: list[tuple[int, int, Turn]] = []
        self._arrivals = itertools.count()

    def join(self, turn: Turn) -> None:
        place = -turn.progress, next(self._arrivals), turn
        with self._lock:
            heapq.heappush(self._waiting, place)
            self._call_next()

    def leave(self, turn: Turn) -> None:
        with self._lock:
            if turn in self._working:
                self._working.remove(turn)
            else:
                self._waiting = sorted(place for place in self._waiting if place[2] is not turn)
            self._call_next()

    def _call_next(self) -> None:
        while self._waiting and len(self._working) < AT_ONCE:
            *_, turn = heapq.heappop(self._waiting)
            self._working.add(turn)
            turn.called.set()


_queue = _Queue()
os.register_at_fork(after_in_child=_queue.reset)


class Turn:
    """One handshake's place in the queue."""

    def __init__(self, progress: int) -> None:
        self.progress = progress
        self.called = threading.Event()

    def take(self, patience: float) -> None:
        self.progress += 1
        self.called.clear()
        _queue.join(self)
        self.called.wait(patience)

    def give_up(self) -> None:
        _queue.leave(self)
