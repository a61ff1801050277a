"""The one way for a test to wait for what happens in its own time."""

import time


def eventually(condition, timeout=90):
    """Returns the first true value of `condition()`. Only a failing test meets the timeout."""
    __tracebackhide__ = True
    deadline, pause = time.monotonic() + timeout, 0.001
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    return value
