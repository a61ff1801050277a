"""Threads for calls that block: in the kernel, in a name look-up, or in a user's callback.

`ThreadPoolExecutor` will not do. It refuses work once the main thread has ended, keeps idle threads
for ever, and makes the process wait at exit for a peer that does not answer.
"""

from __future__ import annotations

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from ibpy._runtime.outcome import Outcome
from ibpy._runtime.process import PerProcess, network_namespace
from ibpy._runtime.threads import IDLE_TIME, start_detached

T = TypeVar("T")

_log = logging.getLogger("ibpy")


class Workers:
    """Starts threads as they are needed, up to `limit`. With one, calls run in order.

    A call runs in the network namespace of the thread that made it.
    """

    def __init__(self, name: str, limit: float = math.inf) -> None:
        self._pools = PerProcess(lambda: defaultdict[int, _Pool](partial(_Pool, name, limit)))

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        """Does not wait. An exception is logged."""
        self._pools.value[network_namespace()].put(partial(function, *arguments))

    async def call(
        self, function: Callable[..., T], *arguments: object, deadline: float = math.inf
    ) -> T:
        """Raises Timeout at the deadline. If the call has begun by then, it ends by itself."""
        outcome: Outcome[T] = Outcome()
        self.submit(_deliver, outcome, partial(function, *arguments))
        return await outcome.until(deadline)


def _deliver(outcome: Outcome[T], call: Callable[[], T]) -> None:
    try:
        if not outcome.cancelled():
            outcome.set_result(call())
    except BaseException as error:
        outcome.set_exception(error)


class _Pool:
    def __init__(self, name: str, limit: float) -> None:
        self._name, self._limit = name, limit
        self._calls: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = threading.RLock()  # a finalizer may submit at any point
        self._threads = 0
        self._spare = 0
        """Idle threads, less the calls that are queued."""

    def put(self, call: Callable[[], object]) -> None:
        with self._lock:
            if self._spare <= 0 and self._threads < self._limit:
                start_detached(self._name, self._work)
                self._threads += 1
            else:
                self._spare -= 1
            self._calls.put(call)

    def _work(self) -> None:
        while True:
            try:
                _run(self._calls.get(timeout=IDLE_TIME))
            except Empty:
                with self._lock:
                    if self._calls.empty():
                        self._threads = max(self._threads - 1, 0)
                        self._spare = max(self._spare - 1, 0)
                        return
            else:
                with self._lock:
                    self._spare += 1


def _run(call: Callable[[], object]) -> None:
    try:
        call()
    except SystemExit:
        pass  # as on a thread of its own
    except BaseException:
        _log.exception("a call in the background failed")


workers = Workers("worker")
