"""Decides when each SA query is sent, and sent again. It takes replies and the time, and no more.

Identical queries are one query with several waiters. At most `cap` are active, and the others wait
their turn. An active one is either on the wire or backing off before its next attempt. Each waiter
has a deadline of its own, and a query is tried for as long as somebody waits for it.
"""

from __future__ import annotations

import itertools
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ibpy._errors import QueueFull
from ibpy._runtime.futures import Sink
from ibpy.mad import Method
from ibpy.sa._errors import BUSY

DEFAULT_CAP = 128
MAX_QUERIES = 100_000

MIN_WAIT, MAX_WAIT = 0.05, 1.0
"""Seconds. An attempt waits four usual round trips, and half as long again with each retry."""
TABLE_WAIT = 1.0
"""More for a table where the kernel does RMPP, and so shows nothing until it is whole."""
MIN_BACKOFF, MAX_BACKOFF = 0.02, 1.0
"""Seconds between a BUSY, or a send that failed, and the next attempt. It doubles each time."""
_SWEEP_GAP = 0.02
_GET_TABLE = int(Method.GET_TABLE)


@dataclass(eq=False, slots=True)
class Waiter:
    sink: Sink
    decode: Callable[[bytes, bool], object]
    """Turns the reply, and whether it came by RMPP, into the result."""
    deadline: float
    owner: object = None
    redirects: int = 0


@dataclass(eq=False, slots=True)
class Query:
    message: bytes
    tid: int
    waiters: list[Waiter]
    is_table: bool
    attempts: int = 0
    backoffs: int = 0
    cause: str = "did not answer"
    outdated: bool = False
    """The subnet has changed since the attempt that is on the wire was sent."""


class Scheduler:
    """The driver sends what `take` gives it, and reports each attempt's end exactly once."""

    def __init__(self, *, hides_segments: bool, jitter: random.Random | None = None) -> None:
        self._table_wait = TABLE_WAIT if hides_segments else 0
        self.cap = DEFAULT_CAP
        self.deadline = math.inf
        """`expire` has nothing to do before this time."""
        self._jitter = jitter or random.Random()
        self._tids = itertools.count(1)
        self._round_trip = MIN_WAIT / 2
        self._queries: dict[bytes, Query] = {}
        self._waiting: deque[Query] = deque()
        self._on_wire: set[Query] = set()
        self._backing_off: dict[Query, float] = {}

    def submit(self, message: bytes, waiter: Waiter) -> None:
        if query := self._queries.get(message):
            query.waiters.append(waiter)
        elif len(self._queries) >= MAX_QUERIES:
            raise QueueFull(f"{MAX_QUERIES} SA queries are waiting on this port, the limit")
        else:
            self._queries[message] = query = Query(
                message, next(self._tids), [waiter], message[3] == _GET_TABLE
            )
            self._waiting.append(query)
        if waiter.deadline < self.deadline:
            self.deadline = waiter.deadline

    def take(self) -> list[tuple[Query, float]]:
        """The queries to send now, each with how long to wait for its reply."""
        attempts = []
        room = self.cap - len(self._on_wire) - len(self._backing_off)
        usual = min(max(4 * self._round_trip, MIN_WAIT), MAX_WAIT)
        while room > 0 and self._waiting:
            query = self._waiting.popleft()
            while query.waiters and query.waiters[-1].sink.cancelled():
                query.waiters.pop()
            if not query.waiters:
                del self._queries[query.message]
                continue
            if query.outdated:  # A new ID, so that no earlier attempt's reply counts.
                query.outdated, query.tid = False, next(self._tids)
            wait = self._longer(usual, query) if query.attempts or query.is_table else usual
            query.attempts += 1
            room -= 1
            self._on_wire.add(query)
            attempts.append((query, wait * (0.75 + self._jitter.random() / 2)))
        return attempts

    def answered(self, query: Query, status: int, round_trip: float, now: float) -> list[Waiter]:
        """Returns the waiters for whom the reply is final."""
        self._on_wire.remove(query)
        if not query.is_table:
            self._round_trip += (round_trip - self._round_trip) / 8
        if status & BUSY:
            self._back_off(query, "stayed busy", now)
        elif query.outdated:
            self._waiting.appendleft(query)
        else:
            del self._queries[query.message]
            return query.waiters
        return []

    def lost(self, query: Query) -> None:
        self._on_wire.remove(query)
        self._waiting.appendleft(query)

    def failed(self, query: Query, cause: str, now: float) -> None:
        """The attempt ended before its time, so sending the next one at once would spin."""
        self._on_wire.remove(query)
        self._back_off(query, cause, now)

    def abandon(self, query: Query) -> list[Waiter]:
        """The attempt ended in a way that trying again cannot mend."""
        self._on_wire.remove(query)
        del self._queries[query.message]
        return query.waiters

    def subnet_changed(self) -> None:
        for query in self._on_wire:
            query.outdated = True
        self._waiting.extendleft(self._backing_off)
        self._backing_off.clear()

    def withdraw(self, is_gone: Callable[[Waiter], bool]) -> list[tuple[Waiter, str]]:
        """Takes waiters off their queries. Each comes with what held its query up."""
        gone = []
        for query in self._queries.values():
            if leaving := [waiter for waiter in query.waiters if is_gone(waiter)]:
                query.waiters = [waiter for waiter in query.waiters if not is_gone(waiter)]
                cause = query.cause if query.attempts else "had too many queries to answer"
                gone += [(waiter, cause) for waiter in leaving]
        return gone

    def expire(self, now: float) -> list[tuple[Waiter, str]]:
        """Ends the backoffs that are over, and withdraws the waiters whose time is up."""
        for query in [query for query, until in self._backing_off.items() if now >= until]:
            del self._backing_off[query]
            self._waiting.appendleft(query)
        late = self.withdraw(lambda waiter: now >= waiter.deadline)
        deadlines = (w.deadline for query in self._queries.values() for w in query.waiters)
        soonest = min(itertools.chain(deadlines, self._backing_off.values()), default=math.inf)
        self.deadline = max(soonest, now + _SWEEP_GAP)
        return late

    def _back_off(self, query: Query, cause: str, now: float) -> None:
        longest = min(MIN_BACKOFF * 2 ** min(query.backoffs, 10), MAX_BACKOFF)
        query.backoffs += 1
        query.cause = cause
        self._backing_off[query] = until = now + self._jitter.uniform(longest / 2, longest)
        self.deadline = min(self.deadline, until)

    def _longer(self, usual: float, query: Query) -> float:
        wait = min(usual * 1.5 ** min(query.attempts, 10), MAX_WAIT)
        return wait + self._table_wait * min(query.attempts + 1, 4) if query.is_table else wait
