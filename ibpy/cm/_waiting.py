"""The one difference between blocking and asyncio callers: how they wait.

Providers are coroutines that await nothing but a `Waiter`. Under `Blocking` they never suspend, so
`Blocking.run` needs no event loop.
"""

from __future__ import annotations

import math
import select
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ibpy._errors import ClosedError, InvalidArgument, Timeout
from ibpy.cm._turns import Turn

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

# If a signal went to another thread, the main one runs its handler only between sleeps.
_MAIN_THREADS_SLEEP = 0.25
_LONGEST_SLEEP = 3600.0


class Source(Protocol):
    def fileno(self) -> int: ...


class Closable(Protocol):
    def close(self) -> None: ...


ClosableT = TypeVar("ClosableT", bound=Closable)


def seconds(timeout: float | None, name: str = "timeout") -> float:
    """None is for ever."""
    if timeout is None:
        return math.inf
    if math.isnan(timeout):
        raise InvalidArgument(f"{name} must be a number of seconds or None, not NaN")
    return max(timeout, 0)


def until(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0), _LONGEST_SLEEP)


def _nap(timeout: float) -> float:
    on_main = threading.current_thread() is threading.main_thread()
    return min(timeout, _MAIN_THREADS_SLEEP) if on_main else timeout


def spawn(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=f"ibpy-{name}", daemon=True)
    thread.start()
    return thread


class Waiter(ABC):
    """Waits until a deadline. `doing` completes the sentence "timed out while"."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self._running: futures.Future[Any] | None = None

    @property
    def remaining(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    @property
    def halfway(self) -> float:
        return time.monotonic() + self.remaining / 2

    def next_step(self) -> None:  # noqa: B027
        """The peer has done its part so far. A client's deadline does not move for that."""

    def step_aside(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls, on this thread, what may take long, and lets other handshakes go on meanwhile."""
        return function(*arguments)

    async def readable(self, source: Source, doing: str) -> None:
        if not await self.ready(source, self.deadline):
            raise self.expired(doing)

    async def ready(self, source: Source, deadline: float, *, write: bool = False) -> bool:
        while not await self._poll(source.fileno(), write, until(deadline)):
            if time.monotonic() >= deadline:
                return False
        return True

    async def call(self, doing: str, function: Callable[..., T], *arguments: object) -> T:
        """Runs what may block in the kernel on a thread, which a timeout leaves behind."""
        future: futures.Future[T] = futures.Future()

        def work() -> None:
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        spawn("connect", work)
        self._running = future
        while not future.done():
            if not self.remaining:
                raise self.expired(doing)
            await self._join(future, until(self.deadline))
        self._running = None
        try:
            return future.result()
        except Timeout:
            raise self.expired(doing) from None

    @contextmanager
    def closing_on_failure(self, resource: ClosableT) -> Iterator[ClosableT]:
        """A call that was left behind may still use the resource, so it closes after that."""
        try:
            yield resource
        except BaseException:
            if self._running:
                self._running.add_done_callback(lambda _: resource.close())
            else:
                resource.close()
            raise

    def expired(self, doing: str) -> Timeout:
        return Timeout(f"timed out after {self.timeout:g} s while {doing}")

    @abstractmethod
    async def _poll(self, fd: int, write: bool, timeout: float) -> bool: ...

    @abstractmethod
    async def _join(self, future: futures.Future[Any], timeout: float) -> None: ...


class Blocking(Waiter):
    _HEAD_START = 0

    def __init__(self, timeout: float) -> None:
        super().__init__(timeout)
        self._turn = Turn(self._HEAD_START)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            with closing(coroutine):
                self._turn.take(until(self.deadline))
                coroutine.send(None)
        except StopIteration as finished:
            result: T = finished.value
            return result
        finally:
            self._turn.give_up()
        raise AssertionError("a provider awaited something other than its waiter")

    def step_aside(self, function: Callable[..., T], *arguments: object) -> T:
        self._turn.give_up()
        result = function(*arguments)
        self._turn.take(until(self.deadline))
        return result

    async def _poll(self, fd: int, write: bool, timeout: float) -> bool:
        return bool(self.step_aside(_poller(fd, write).poll, _nap(timeout) * 1000))

    async def _join(self, future: futures.Future[Any], timeout: float) -> None:
        self.step_aside(futures.wait, [future], _nap(timeout))


class Serving(Blocking):
    """For a listener's handshakes. Each step gets the full time, and closing ends the wait."""

    _HEAD_START = 100  # a client that is waiting for us goes before one that has yet to call

    def __init__(self, timeout: float, stop: Source) -> None:
        super().__init__(timeout)
        self._stop = stop.fileno()

    def next_step(self) -> None:
        self.deadline = time.monotonic() + self.timeout

    async def _poll(self, fd: int, write: bool, timeout: float) -> bool:
        poller = _poller(fd, write)
        poller.register(self._stop, select.POLLIN)
        ready = dict(self.step_aside(poller.poll, timeout * 1000))
        if self._stop in ready:
            raise ClosedError("the listener is closed")
        return bool(ready)


class Asynchronous(Waiter):
    async def _poll(self, fd: int, write: bool, timeout: float) -> bool:
        import asyncio

        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        (loop.add_writer if write else loop.add_reader)(fd, ready.set)
        try:
            await _wait_for(ready, timeout)
        finally:
            (loop.remove_writer if write else loop.remove_reader)(fd)
        return ready.is_set()

    async def _join(self, future: futures.Future[Any], timeout: float) -> None:
        wake, done = _event_for_threads()
        future.add_done_callback(lambda _: wake())
        await _wait_for(done, timeout)


class Monitor:
    """Lets threads and tasks wait for the same state, which `lock` guards.

    It has no `threading.Condition`: that is written in Python, so Ctrl-C can leave it locked.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._waiters: set[Callable[[], None]] = set()

    def notify(self) -> None:
        for wake in self._waiters.copy():
            wake()

    def wait(self, take: Callable[[], T | None], timeout: float | None) -> T | None:
        """Returns the first result of `take` that is not None, or None after the timeout."""
        deadline = time.monotonic() + seconds(timeout)
        changes: SimpleQueue[None] = SimpleQueue()
        wake = partial(changes.put, None)
        try:
            while True:
                with self.lock:
                    if (taken := take()) is not None or time.monotonic() >= deadline:
                        return taken
                    self._waiters.add(wake)
                with suppress(Empty):
                    changes.get(timeout=_nap(until(deadline)))
        finally:
            self._waiters.discard(wake)

    async def wait_async(self, take: Callable[[], T | None], timeout: float | None) -> T | None:
        """As `wait`. Nothing is awaited after `take`, so a cancelled task loses nothing."""
        deadline = time.monotonic() + seconds(timeout)
        wake, changed = _event_for_threads()
        try:
            while True:
                with self.lock:
                    if (taken := take()) is not None or time.monotonic() >= deadline:
                        return taken
                    changed.clear()
                    self._waiters.add(wake)
                await _wait_for(changed, until(deadline))
        finally:
            self._waiters.discard(wake)


def _poller(fd: int, write: bool) -> select.poll:
    poller = select.poll()
    poller.register(fd, select.POLLOUT if write else select.POLLIN)
    return poller


def _event_for_threads() -> tuple[Callable[[], None], asyncio.Event]:
    """An event of the running loop, and a function that sets it from any thread."""
    import asyncio

    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            loop.call_soon_threadsafe(event.set)

    return wake, event


async def _wait_for(event: asyncio.Event, timeout: float) -> None:
    import asyncio

    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
