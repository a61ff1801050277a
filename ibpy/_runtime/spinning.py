"""Polling for a moment before a sleep, since falling asleep and waking take longer than that."""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Generator
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

SPIN_SECONDS = 50e-6
RECENT_SECONDS = 1e-3
MAX_FAILURES, REST_SECONDS = 8, 0.02


class Spinner:
    """One waiter at a time may spin, and only soon after `last_traffic`, which its owner sets.

    Spins keep failing if the peer is slow, or needs this very CPU. Then it rests for a while.
    """

    last_traffic = -math.inf
    _busy_until = -math.inf
    _failures = 0

    def spin(self, attempt: Callable[[float], T | None], deadline: float) -> T | None:
        """`attempt` may itself poll for the seconds that it is given."""
        until, result = self._begin(deadline), None
        while result is None and (left := until - monotonic()) > 0:
            result = attempt(left)
        self._end(until, result is not None)
        return result

    @types.coroutine
    def spin_async(
        self, attempt: Callable[[], T | None], deadline: float
    ) -> Generator[None, None, T | None]:
        """The asyncio loop runs before each attempt."""
        until, result = self._begin(deadline), None
        while result is None and monotonic() < until:
            yield
            result = attempt()
        self._end(until, result is not None)
        return result

    def _begin(self, deadline: float) -> float:
        now = monotonic()
        if now < self._busy_until or now > self.last_traffic + RECENT_SECONDS:
            return -math.inf
        self._busy_until = until = min(now + SPIN_SECONDS, deadline)
        return until

    def _end(self, until: float, succeeded: bool) -> None:
        if until == -math.inf:
            return
        self._failures = 0 if succeeded else (self._failures + 1) % MAX_FAILURES
        rests = not (succeeded or self._failures)
        # A rest ends by the clock, so that both ends of a conversation try again together.
        self._busy_until = (until // REST_SECONDS + 1) * REST_SECONDS if rests else -math.inf
