"""Paths that were found a short while ago, under the very arguments that they were asked with."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import Any

from ibpy.verbs._path import Path

MAX_PATHS = 65_536

Key = tuple[Any, ...]
"""Best kept flat, to spare the garbage collector."""


class PathCache:
    """Thread safe. An argument that cannot be hashed, such as a bytearray, is never cached."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._lock = threading.Lock()
        self._entries: OrderedDict[Key, tuple[Path, float]] = OrderedDict()

    def get(self, key: Key) -> Path | None:
        try:
            entry = self._entries.get(key)
        except (TypeError, ValueError):
            return None
        return entry[0] if entry and monotonic() < entry[1] else None

    def put(self, key: Key, path: Path) -> None:
        if not self._seconds:
            return
        with self._lock:
            try:
                self._entries[key] = path, monotonic() + self._seconds
            except (TypeError, ValueError):
                return
            if len(self._entries) > MAX_PATHS:
                self._entries.popitem(last=False)

    def without(self, is_gone: Callable[[Key, Path], bool] | None) -> PathCache:
        """A new cache, so that a look-up that is under way cannot put an old answer into it."""
        cache = PathCache(self._seconds)
        if is_gone is not None:
            with self._lock:
                cache._entries.update(
                    (key, entry)
                    for key, entry in self._entries.items()
                    if not is_gone(key, entry[0])
                )
        return cache
