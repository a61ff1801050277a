"""The time limit of one handshake."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TypeVar

from ibpy._errors import Timeout
from ibpy._runtime import WaitQueue, deadline_after, time_left, workers

T = TypeVar("T")


class HandshakeTimer:
    """A client has one timeout for everything. A listener gives it afresh to each of its waits.

    `doing` completes the sentence "timed out while".
    """

    def __init__(self, timeout: float | None, *, per_step: bool = False) -> None:
        self._deadline = deadline_after(timeout)
        self._timeout = math.inf if timeout is None else max(timeout, 0)
        self._per_step = per_step

    @property
    def deadline(self) -> float:
        """For a step that begins now."""
        return monotonic() + self._timeout if self._per_step else self._deadline

    @property
    def half_the_rest(self) -> float:
        """Seconds for a step that has a fallback, which then needs time too."""
        return time_left(self.deadline) / 2

    async def wait(self, doing: str, waiters: WaitQueue, attempt: Callable[[], T | None]) -> T:
        if (result := await waiters.until(attempt, self.deadline)) is None:
            raise self._expired(doing)
        return result

    async def call(self, doing: str, function: Callable[..., T], *arguments: object) -> T:
        """Runs what may block in the kernel on a worker, which a timeout leaves behind."""
        deadline = math.inf if self._per_step else self._deadline  # not the client's delay
        with self.step(doing):
            return await workers.call(function, *arguments, deadline=deadline)

    @contextmanager
    def step(self, doing: str) -> Iterator[None]:
        """Has a Timeout in the block name the step."""
        try:
            yield
        except Timeout:
            raise self._expired(doing) from None

    def _expired(self, doing: str) -> Timeout:
        return Timeout(f"timed out after {self._timeout:g} s while {doing}")
