"""Shows on standard error what a slow set-up is doing."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ibpy._runtime import start_thread
from ibpy._text import printable


def note(text: str) -> None:
    print(f"ibpy: {printable(text)}", file=sys.stderr, flush=True)


@contextmanager
def step(text: str) -> Iterator[None]:
    """Names a step: once in a log, and with a running clock on a terminal."""
    if not sys.stderr.isatty():
        note(f"  {text}")
        yield
        return

    start, done = time.monotonic(), threading.Event()

    def draw(end: str = "") -> None:
        line = f"\ribpy:   {printable(text)} ({time.monotonic() - start:.0f} s)"
        print(line, end=end, file=sys.stderr, flush=True)

    def tick() -> None:
        while not done.wait(1):
            draw()

    draw()
    clock = start_thread("lab-progress", tick)
    try:
        yield
    finally:
        done.set()
        clock.join()
        draw("\n")
