"""A completion queue as a strategy sees it: arm, wait, poll, with each call counted."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ibpy._runtime import EventFd
from ibpy.completion._thread import Stopped
from ibpy.verbs import CompletionQueue, Completions

if TYPE_CHECKING:
    from ibpy.completion._source import Stalls

Handler = Callable[[Completions], object]


class Queue:
    """Any number of threads may arm and poll it; one at a time may wait.

    When the engine stops, `wait` and `poll` raise an exception that ends the thread quietly.
    """

    def __init__(self, cq: CompletionQueue, handler: Handler, budget: int, stalls: Stalls) -> None:
        #: The most completions that one `poll` takes. A poll that took fewer emptied the CQ.
        self.budget = budget
        # The GIL never changes hands inside `+=` on an int, so these need no lock.
        self._interrupts = self._arms = self._polls = self._empty_polls = self._completions = 0
        self._handler = handler
        self._stalls = stalls
        self._spare_batches: list[Completions] = []
        self._armed = self._stopped = False
        self._wakeup = EventFd()
        self._await_event = partial(cq.channel._await_event, self._wakeup.fileno())
        self._poll_into = cq.poll_into
        self._arm = cq.arm

    def arm(self) -> None:
        """Asks for one event. Completions that are already queued raise none, so poll next.

        Does nothing while an earlier request stands, so events cannot pile up unread.
        """
        if not self._armed:
            self._armed = True
            self._arms += 1
            self._arm()

    def wait(self) -> None:
        """Sleeps until the event that `arm` asked for, and takes it."""
        while not self._stopped:
            if self._await_event():
                self._interrupts += 1
                self._armed = False
                return
        raise Stopped

    def poll(self) -> int:
        """Takes up to `budget` completions, gives them to the handler, and returns how many."""
        if self._stopped:
            raise Stopped
        spare = self._spare_batches
        done = spare.pop() if spare else Completions(self.budget)
        count = self._poll_into(done)
        self._polls += 1
        if count:
            self._completions += count
            self._handler(done)
            if self._stalls:
                self._stalls.release()
        else:
            self._empty_polls += 1
        spare.append(done)
        return count

    def _stop(self) -> None:
        self._stopped = True
        self._wakeup.set()

    def _close(self) -> None:
        self._wakeup.close()
