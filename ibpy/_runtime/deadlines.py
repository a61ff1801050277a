"""From a caller's timeout to a deadline, and from a deadline to the length of one sleep."""

from __future__ import annotations

import math
import threading
from time import monotonic

from ibpy._errors import InvalidArgument
from ibpy._text import quoted

# If a signal went to another thread, the main one runs its handler only between sleeps.
_MAX_MAIN_THREAD_SLEEP = 0.25
_MAX_SLEEP = 3600.0


def deadline_after(timeout: float | None, name: str = "timeout") -> float:
    """None is never."""
    if timeout is None:
        return math.inf
    try:
        if not math.isnan(timeout):
            return monotonic() + timeout
    except TypeError:
        raise TypeError(f"{name} must be seconds or None, not {quoted(timeout)}") from None
    raise InvalidArgument(f"{name} must be seconds or None, not NaN")


def time_left(deadline: float) -> float:
    return max(deadline - monotonic(), 0)


def next_sleep(deadline: float) -> float:
    """Seconds for which this thread may block before it looks again."""
    on_main = threading.current_thread() is threading.main_thread()
    return min(time_left(deadline), _MAX_MAIN_THREAD_SLEEP if on_main else _MAX_SLEEP)
