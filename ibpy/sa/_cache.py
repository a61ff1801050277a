"""Paths that were found a short while ago, under the very arguments that they were asked with."""

from __future__ import annotations

import threading
from collections import OrderedDict
from time import monotonic
from typing import Any

from ibpy.sa._destination import Destination, parse_destination
from ibpy.verbs import Path

SIZE = 65_536

Key = tuple[Any, ...]
"""The destination, the options' names, then their values: flat, to spare the garbage collector."""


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
            if len(self._entries) > SIZE:
                self._entries.popitem(last=False)

    def without(self, gone: Destination | None) -> PathCache:
        """A new cache, so that a look-up that is under way cannot put an old answer into it."""
        cache = PathCache(self._seconds)
        if gone is not None:
            with self._lock:
                cache._entries.update(
                    (key, entry)
                    for key, entry in self._entries.items()
                    if not _leads_to(gone, key, entry[0])
                )
        return cache


def _leads_to(destination: Destination, key: Key, path: Path) -> bool:
    if destination.name:
        return parse_destination(key[0]) == destination
    if destination.gid:
        return destination.gid == path.dgid
    return destination.guid == path.dgid.guid if destination.guid else destination.lid == path.dlid
