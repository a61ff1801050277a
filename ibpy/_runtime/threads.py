"""Starting threads. All of ibpy's are daemons, so none holds up the exit."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable

from ibpy._errors import system_errors

IDLE_TIME = 0.1
"""Seconds after which a thread of the runtime's that has nothing to do ends."""


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    """For a thread with one job, whose owner joins it."""
    thread = threading.Thread(target=target, args=arguments, name=f"ibpy-{name}", daemon=True)
    with system_errors("cannot start a thread"):
        thread.start()
    return thread


def start_detached(name: str, target: Callable[..., object], *arguments: object) -> None:
    """Ctrl-C inside `Thread.start` can leave the new thread stuck, so the main one delegates it."""
    if threading.current_thread() is not threading.main_thread():
        start_thread(name, target, *arguments)
        return
    thread = threading.Thread(target=target, args=arguments, name=f"ibpy-{name}", daemon=True)

    def start() -> None:
        try:
            thread.start()
        except RuntimeError:  # there is room for no further thread, so this one does the work
            thread.run()

    with system_errors("cannot start a thread"):
        _thread.start_new_thread(start, ())
