"""An interface's control thread. It makes the parts, runs all but the datapath, and closes them.

So the parts need no locks, and Ctrl-C, which only the main thread sees, cannot leave one half made.
It has a loop of its own because its work blocks, in netlink and in verbs, and a flood of ARP must
not delay the rest of the process.
"""

from __future__ import annotations

import errno
import math
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TypeVar

from ibpy._errors import ClosedError, system_errors
from ibpy._runtime import Loop, PerProcess, WaitQueue, at_exit, on_fork, start_detached
from ibpy.ipoib._errors import SYSTEM_ERRORS, LinkError, describe
from ibpy.ipoib._log import Log

T = TypeVar("T")


class ControlThread:
    """Any thread may call these methods."""

    loop: Loop
    """Exists from `set_up` on."""

    def __init__(self, name: str, log: Log) -> None:
        self._name, self._log = name, log
        self._changed = WaitQueue()
        self._claim = threading.Lock()  # taken by the thread, or by a `start` that gave it up
        self._thread: threading.Thread | None = None  # once `set_up` has succeeded
        self._error: BaseException | None = None
        self._stopping = self._joined = self.ended = False
        on_fork(self._end_in_child)

    def start(self, set_up: Callable[[ExitStack], None]) -> None:
        """Returns once the thread has run `set_up`. If this raises, nothing is left."""
        try:
            start_detached(self._name, self._run, set_up)
            self.wait_until(lambda: bool(self._thread))
        except BaseException:
            if not self._claim.acquire(blocking=False):
                self.stop()
            raise
        if self._error and not self._thread:
            raise self._error

    def stop(self) -> None:
        self._stopping = True
        if self._thread and not self.ended:
            self.loop.call_soon(lambda: None)
        self.wait_until(lambda: False)
        if self._thread:
            self._thread.join()

    def fail(self, error: BaseException) -> None:
        def raise_it() -> None:
            raise error

        self.loop.call_soon(raise_it)

    def call(self, function: Callable[[], T]) -> T:
        """Calls a function on the thread."""
        results: list[T] = []

        def run() -> None:
            results.append(function())
            self.wake()

        self.require_running()
        self.loop.call_soon(run)
        self.wait_until(lambda: bool(results))
        if not results:
            self.require_running()
        return results[0]

    def wait_until(self, condition: Callable[[], bool], deadline: float = math.inf) -> None:
        """Returns at the deadline too, or once the thread has ended. `wake` has it look again."""
        self._changed.wait(lambda: condition() or self.ended or None, deadline)

    def wake(self) -> None:
        self._changed.wake_all()

    def join(self, deadline: float) -> bool:
        """Whether the thread has ended. Raises `LinkError` if that was by a failure."""
        self._joined = True
        self.wait_until(lambda: False, deadline)
        if self.ended and self._error:
            raise self._error
        return self.ended

    def require_running(self) -> None:
        if self.ended:
            raise self._error or ClosedError(f"interface {self._name} is closed")

    def _run(self, set_up: Callable[[ExitStack], None]) -> None:
        if not self._claim.acquire(blocking=False):
            return
        _running.value.add(self)
        failure: BaseException | None = None
        try:
            with ExitStack() as stack:
                try:
                    with system_errors(f"cannot make interface {self._name}"):
                        self.loop = stack.enter_context(closing(Loop()))
                        set_up(stack)
                    self._thread = threading.current_thread()
                    self.wake()
                    while not self._stopping:
                        self.loop.run_once()
                except BaseException as error:
                    failure = error
        except SYSTEM_ERRORS as error:  # closing can fail too, on a device that has failed
            failure = failure or error
        finally:
            self._error = self._report(failure) if failure and self._thread else failure
            self.ended = True
            _running.value.discard(self)
            self.wake()

    def _report(self, failure: BaseException) -> LinkError:
        expected = isinstance(failure, SYSTEM_ERRORS)
        cause = describe(failure) if expected else repr(failure)
        if getattr(failure, "errno", None) == errno.EBADFD:
            cause = "someone has deleted the interface"
        if not self._joined:  # else the caller will hear of it from `join`
            self._log.error("stopped: %s", cause, exc_info=None if expected else failure)
        error = LinkError(f"{self._name} has stopped: {cause}")
        error.__cause__ = failure
        return error

    def _end_in_child(self) -> None:
        self.ended, self._thread, self._changed = True, None, WaitQueue()


_running = PerProcess(set[ControlThread])


@at_exit
def _stop_all() -> None:
    for thread in list(_running.value):
        thread.stop()
