"""Fork and exit. A forked child has none of its parent's threads, and may find any lock held."""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import MethodType
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")

_fork_handlers: weakref.WeakKeyDictionary[Any, Callable[[Any], object]]
_fork_handlers = weakref.WeakKeyDictionary()


def on_fork(method: Callable[[], object]) -> None:
    """Calls a bound method in each forked child, for as long as its object lives."""
    bound = cast("MethodType", method)
    _fork_handlers[bound.__self__] = bound.__func__


def _after_fork_in_child() -> None:
    for owner, handler in list(_fork_handlers.items()):
        handler(owner)


os.register_at_fork(after_in_child=_after_fork_in_child)


def at_exit(callback: Callable[[], T]) -> Callable[[], T]:
    """Calls it at exit, when only daemon threads are left. Higher layers go first."""
    return atexit.register(callback)


class PerProcess(Generic[T]):
    """A module's shared state, which a forked child makes afresh."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._inherited: list[T] = []
        self.value = make()
        on_fork(self._renew)

    def _renew(self) -> None:
        self._inherited.append(self.value)  # kept, as its finalizers would undo the parent's work
        self.value = self._make()


def weak_method(method: Callable[[], object]) -> Callable[[], object]:
    """A callback that does not keep its object alive, and does nothing once that is gone."""
    bound = cast("MethodType", method)
    owner, function = weakref.ref(bound.__self__), bound.__func__
    return lambda: (alive := owner()) is not None and function(alive)


def network_namespace() -> int:
    """The calling thread's. A new thread inherits it, and sockets and routes depend on it."""
    with suppress(OSError):
        return os.stat("/proc/thread-self/ns/net").st_ino  # noqa: PTH116
    return 0
