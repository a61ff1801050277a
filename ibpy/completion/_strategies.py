"""Strategies: which threads poll the completion queues, and when they ask for events.

All that sleep obey one rule, which is why none loses a wake-up: between arming a queue and
waiting on it lies a poll that came up short.
"""

import os
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from queue import SimpleQueue

from ibpy._errors import InvalidArgument
from ibpy._text import in_range, quoted
from ibpy.completion._queue import Queue
from ibpy.completion._thread import Task

MAX_WORKERS = 4096


class Strategy:
    """Subclass it and write `run`; or `tasks`, if a thread per queue is not what you want.

    Keep the state of a run in local variables: one instance may serve several engines.
    """

    name = "custom"

    def tasks(self, queues: Sequence[Queue]) -> list[Task]:
        """The functions to run, each on a thread of its own, until a queue's call ends them."""
        return [partial(self.run, queue) for queue in queues]

    def run(self, queue: Queue) -> None:
        """Serves one queue for ever."""
        raise NotImplementedError(f"{type(self).__name__} must define run() or tasks()")


class Interrupt(Strategy):
    """The thread that takes the event re-arms at once, then handles the completions itself."""

    name = "interrupt"

    def run(self, queue: Queue) -> None:
        while True:
            queue.arm()
            while queue.poll() == queue.budget:
                pass
            queue.wait()


class Softirq(Strategy):
    """Event threads only schedule. A worker per CPU re-arms and handles, on one CQ too."""

    name = "softirq"

    def __init__(self, workers: int | None = None) -> None:
        self._workers = None if workers is None else in_range("workers", workers, 1, MAX_WORKERS)

    def tasks(self, queues: Sequence[Queue]) -> list[Task]:
        workers = self._workers or len(os.sched_getaffinity(0))
        backlog: SimpleQueue[Queue] = SimpleQueue()
        scheduled: set[Queue] = set()

        def schedule(queue: Queue) -> None:
            if queue not in scheduled:
                scheduled.add(queue)
                backlog.put(queue)

        def take_events(queue: Queue) -> None:
            try:
                while True:
                    schedule(queue)
                    queue.wait()
            finally:
                for _ in range(workers):
                    backlog.put(queue)  # polling a stopped queue ends a worker

        def work() -> None:
            while True:
                queue = backlog.get()
                scheduled.discard(queue)
                queue.arm()
                if queue.poll() == queue.budget:
                    schedule(queue)  # behind the other queue, which is thus never starved

        return [partial(take_events, queue) for queue in queues] + [work] * workers


class Tasklet(Softirq):
    """Event threads only schedule. One worker handles, so never two batches at once."""

    name = "tasklet"

    def __init__(self) -> None:
        super().__init__(workers=1)


class Napi(Strategy):
    """One owner per CQ polls with events off. After a short round it arms and polls once more."""

    name = "napi"

    def run(self, queue: Queue) -> None:
        poll, budget = queue.poll, queue.budget
        while True:
            if poll() < budget:
                queue.arm()
                if poll() < budget:
                    queue.wait()


class Busy(Strategy):
    """One thread polls every CQ in turn and never arms. It uses a whole CPU, even when idle."""

    name = "busy"

    def tasks(self, queues: Sequence[Queue]) -> list[Task]:
        sched_yield = _sched_yield()

        def spin() -> None:
            while True:
                for queue in queues:
                    queue.poll()
                sched_yield()

        return [spin]


class Adaptive(Strategy):
    """NAPI that spins before it arms, for as long as recent traffic justifies.

    A sleep that `max_spin` seconds of spinning would have saved doubles the time spent spinning;
    a longer one halves it. So a busy queue is never armed, and a quiet one costs what NAPI does.
    """

    name = "adaptive"
    _STEPS = 8  # the shortest spin is this fraction of the longest

    def __init__(self, max_spin: float = 200e-6) -> None:
        if not 0 < max_spin <= 1:
            raise InvalidArgument(
                f"max_spin must be above 0 and at most 1 second, not {quoted(max_spin)}"
            )
        self._max_spin = max_spin

    def run(self, queue: Queue) -> None:
        poll, budget, now, sched_yield = queue.poll, queue.budget, time.perf_counter, _sched_yield()
        spin = 0.0
        while True:
            if poll() == budget:
                continue
            quiet_since = now()
            while now() - quiet_since < spin:
                sched_yield()
                if poll():
                    quiet_since = now()
            queue.arm()
            if poll() < budget:
                queue.wait()
                spin = self._next_spin(spin, quiet_for=now() - quiet_since)

    def _next_spin(self, spin: float, quiet_for: float) -> float:
        shortest = self._max_spin / self._STEPS
        if quiet_for < self._max_spin:
            return min(max(2 * spin, shortest), self._max_spin)
        return spin / 2 if spin > shortest else 0.0


@cache
def _sched_yield() -> Callable[[], object]:
    """Gives up the CPU and the GIL. Before Python 3.13, os.sched_yield may keep the GIL."""
    import ctypes

    return ctypes.CDLL(None).sched_yield


STRATEGIES: dict[str, type[Strategy]] = {
    kind.name: kind for kind in (Interrupt, Tasklet, Softirq, Napi, Busy, Adaptive)
}
