"""A loop for coroutines and timers, and the background thread that runs one while it is needed.

It is not asyncio's, which a blocking program would have to import, and which a forked child
cannot drop without disturbing its parent.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from ibpy._runtime.deadlines import time_left
from ibpy._runtime.eventfd import EventFd
from ibpy._runtime.poller import Poller, Source
from ibpy._runtime.process import PerProcess, network_namespace
from ibpy._runtime.threads import IDLE_TIME, start_detached

if TYPE_CHECKING:
    from ibpy._runtime.wait_queue import Wait

_MAX_SLEEP = 1.0  # in case Ctrl-C cut a wake-up short
_MIN_TIMERS_TO_PRUNE = 32

_log = logging.getLogger("ibpy")


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """One thread calls `run_once`, `call_at` and `close`. Any thread may call the rest."""

    def __init__(self) -> None:
        self._ready: deque[Callable[[], object]] = deque()
        self._timers: list[tuple[float, int, Timer]] = []
        self._timer_numbers = itertools.count()
        self._prune_at = _MIN_TIMERS_TO_PRUNE
        self._tasks: dict[_Task, None] = {}
        self._sleeping = False
        self._poller, self._wakeup = Poller(), EventFd()
        self._wakeup_source = Source(self._wakeup.fileno(), self._wakeup.clear)
        self._poller.add(self._wakeup_source, self)

    @property
    def is_idle(self) -> bool:
        return not self._ready and not self._tasks and len(self._poller) == 1

    def start(self, coroutine: Coroutine[Any, Any, object]) -> None:
        task = _Task(self, coroutine)
        self._tasks[task] = None  # no call, so Ctrl-C cannot come before it is queued too
        self._ready.append(task.begin)
        self._wake()

    def call_soon(self, callback: Callable[..., object], *arguments: object) -> None:
        """Callbacks run in order."""
        self._ready.append(partial(callback, *arguments))
        self._wake()

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        if len(self._timers) >= self._prune_at:
            self._timers = sorted(entry for entry in self._timers if entry[2].callback)
            self._prune_at = max(2 * len(self._timers), _MIN_TIMERS_TO_PRUNE)
        timer = Timer(callback)
        heapq.heappush(self._timers, (when, next(self._timer_numbers), timer))
        return timer

    def watch(self, sources: Iterable[Source], waiter: object) -> None:
        for source in sources:
            self._poller.add(source, waiter)

    def unwatch(self, sources: Iterable[Source], waiter: object) -> None:
        for source in sources:
            self._poller.discard(source, waiter)

    def run_once(self, max_sleep: float = _MAX_SLEEP) -> None:
        """Sleeps until something is due, and runs all that is. An exception leaves the rest."""
        timers, ready = self._timers, self._ready
        if timers:
            max_sleep = min(max_sleep, time_left(timers[0][0]))
        self._sleeping = True
        sources = self._poller.ready(0 if ready else max_sleep)
        self._sleeping = False
        ready.extend([source.dispatch for source in sources])
        now = monotonic()
        while timers and timers[0][0] <= now:
            ready.append(partial(_fire, heapq.heappop(timers)[2]))
        for _ in range(len(ready)):  # what these add waits, so that a flood cannot starve the rest
            ready.popleft()()

    def close(self) -> None:
        """Closes the coroutines that have not ended. Callbacks that are due never run."""
        while self._tasks:
            self._tasks.popitem()[0].close()
        self._ready.clear()
        self._timers.clear()
        self._wakeup_source.close()
        self._wakeup.close()
        self._poller.close()

    def _wake(self) -> None:
        if self._sleeping:
            self._wakeup.set()


def _fire(timer: Timer) -> None:
    if timer.callback:
        timer.callback()


class _Task:
    """A coroutine on a loop. Each step makes one attempt, and resumes it if that was the last."""

    def __init__(self, loop: Loop, coroutine: Coroutine[Any, Any, object]) -> None:
        self._loop, self._coroutine = loop, coroutine
        self._wait: Wait | None = None
        self._watched: tuple[Source, ...] | None = None
        self._timer: Timer | None = None
        self._scheduled = False

    def begin(self) -> None:
        self._resume(self._coroutine.send, None)

    def wake(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self.step)

    def step(self) -> None:
        self._scheduled = False
        if self._wait is None:
            return  # it has ended
        try:
            result = self._wait.attempt()
            if result is None and monotonic() < self._wait.deadline:
                self._sleep(self._wait)
                return
        except Exception as error:
            self._resume(self._coroutine.throw, error)
        else:
            self._resume(self._coroutine.send, result)

    def close(self) -> None:
        self._stop_waiting()
        self._coroutine.close()

    def _sleep(self, wait: Wait) -> None:
        if self._watched is None:
            self._watched = wait.queue.sources
            self._loop.watch(self._watched, self)
            if wait.deadline < math.inf:
                self._timer = self._loop.call_at(wait.deadline, self.wake)

    def _resume(self, resume: Callable[[Any], Wait], outcome: object) -> None:
        self._stop_waiting()
        self._loop._tasks.pop(self, None)
        try:
            self._wait = wait = resume(outcome)
        except StopIteration:
            return
        self._loop._tasks[self] = None
        wait.queue.wakers.add(self.wake)
        self.wake()

    def _stop_waiting(self) -> None:
        if self._wait:
            self._wait.queue.wakers.discard(self.wake)
        if self._timer:
            self._timer.cancel()
        self._loop.unwatch(self._watched or (), self)
        self._wait = self._watched = self._timer = None


class _Background:
    """One loop for each network namespace that has work for one."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer may need the loop at any point
        self._loops: dict[int, Loop] = {}

    def use(self, give_work: Callable[[Loop], object]) -> None:
        namespace = network_namespace()
        with self._lock:
            if not (loop := self._loops.get(namespace)):
                start_detached("loop", self._run, namespace, loop := Loop())
                self._loops[namespace] = loop
            give_work(loop)

    def _run(self, namespace: int, loop: Loop) -> None:
        while True:
            was_idle = loop.is_idle
            try:
                loop.run_once(_MAX_SLEEP if loop._tasks else IDLE_TIME)
            except BaseException:  # SystemExit too: everybody else needs this thread
                _log.exception("a task in the background failed")
            with self._lock:
                if was_idle and loop.is_idle:
                    if self._loops.get(namespace) is loop:
                        del self._loops[namespace]
                    break
        loop.close()


_background = PerProcess(_Background)


def with_background_loop(give_work: Callable[[Loop], object]) -> None:
    """The loop then runs until it has no task and watches no source."""
    _background.value.use(give_work)


def run_in_background(coroutine: Coroutine[Any, Any, object]) -> None:
    """The coroutine must not block, since all share one thread. An exception is logged.

    Hold no lock that a finalizer takes: one may run inside this call on another thread.
    """
    with_background_loop(lambda loop: loop.start(coroutine))
