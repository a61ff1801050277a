"""How all of ibpy waits, wakes, works in the background, forks and exits.

Whatever can be waited for has a `WaitQueue`. A waiter calls a function that does not block, and
sleeps on the queue until that gives a result. An operation of several steps is a coroutine that
awaits only `WaitQueue.until`, `sleep` and `Workers.call`, so the same code runs in three places:

    run_blocking(coroutine)       on the calling thread
    await run_async(coroutine)    on the caller's asyncio loop
    run_in_background(coroutine)  on the background loop

A deadline is a time of `time.monotonic`, and `math.inf` is never.
"""

from ibpy._runtime.asyncio_bridge import checkpoint
from ibpy._runtime.coroutines import run_async, run_blocking, sleep
from ibpy._runtime.deadlines import deadline_after, next_sleep, time_left
from ibpy._runtime.eventfd import EventFd
from ibpy._runtime.loop import Loop, run_in_background
from ibpy._runtime.outcome import Outcome
from ibpy._runtime.poller import NO_SOURCE, Source, is_readable, poller_for
from ibpy._runtime.pool import Workers, workers
from ibpy._runtime.process import PerProcess, at_exit, on_fork, weak_method
from ibpy._runtime.spinning import Spinner
from ibpy._runtime.threads import start_detached, start_thread
from ibpy._runtime.wait_queue import WaitQueue

__all__ = [
    "NO_SOURCE",
    "EventFd",
    "Loop",
    "Outcome",
    "PerProcess",
    "Source",
    "Spinner",
    "WaitQueue",
    "Workers",
    "at_exit",
    "checkpoint",
    "deadline_after",
    "is_readable",
    "next_sleep",
    "on_fork",
    "poller_for",
    "run_async",
    "run_blocking",
    "run_in_background",
    "sleep",
    "start_detached",
    "start_thread",
    "time_left",
    "weak_method",
    "workers",
]
