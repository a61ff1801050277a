"""Many path look-ups behind one future. Each that ends starts the next, so few exist at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from time import monotonic
from typing import Any, TypeAlias

from ibpy._errors import Error, InvalidArgument, Timeout
from ibpy._runtime.futures import Sink, settle
from ibpy._text import quoted
from ibpy.sa._destination import DestinationLike
from ibpy.sa._path_query import PathOptions
from ibpy.verbs import Path

Wanted: TypeAlias = DestinationLike | tuple[DestinationLike, PathOptions]
_Start: TypeAlias = Callable[[float, DestinationLike, Mapping[str, Any], Sink], Path | None]


def look_up_all(
    wanted: Iterable[Wanted], start: _Start, at_once: int, deadline: float
) -> Future[list[Path | Error]]:
    """`start` returns a path that it has at hand, and otherwise settles the sink later."""
    if isinstance(wanted, str | bytes):
        raise InvalidArgument(f"paths takes a list of destinations, not {quoted(wanted)}")
    batch = _Batch(list(wanted), start, deadline, at_once)
    for _ in range(at_once):
        _Slot(batch).advance()
    return batch.future


class _Batch:
    def __init__(self, wanted: list[Wanted], start: _Start, deadline: float, slots: int) -> None:
        self.future: Future[list[Path | Error]] = Future()
        self.results: list[Any] = [None] * len(wanted)
        self.remaining = enumerate(wanted)
        self.start = start
        self.deadline = deadline
        self.over = False
        self._running = itertools.count(slots - 1, -1)
        self.future.add_done_callback(lambda _: setattr(self, "over", True))

    def slot_ended(self) -> None:
        if not next(self._running):
            settle(self.future, self.results)


class _Slot:
    """Takes one item after another. It is the sink of the look-up that it is waiting for."""

    def __init__(self, batch: _Batch) -> None:
        self._batch = batch
        self._index = 0

    def advance(self) -> None:
        batch = self._batch
        for self._index, item in batch.remaining:
            try:
                if batch.over or monotonic() >= batch.deadline:
                    raise Timeout("time was up before this look-up's turn came")
                dest, options = item if isinstance(item, tuple) else (item, {})
                if not (path := batch.start(batch.deadline, dest, options, self)):
                    return
                batch.results[self._index] = path
            except Error as error:
                batch.results[self._index] = error
            except (TypeError, ValueError, AttributeError) as error:  # not an item at all
                settle(batch.future, error)
        batch.slot_ended()

    def cancelled(self) -> bool:
        return self._batch.over

    def set_result(self, outcome: object) -> None:
        self._batch.results[self._index] = outcome
        self.advance()

    set_exception = set_result
