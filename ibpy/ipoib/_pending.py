"""Work that waits for a neighbour, a path, a group or a connection, within limits."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

MOST_PER_KEY = 80  # enough for the fragments of a 64 KiB datagram at an MTU of 1020
MOST_ITEMS = 4096
MOST_BYTES = 4 << 20

Item = TypeVar("Item")


class Pending(Generic[Item]):
    def __init__(self) -> None:
        self._queues: dict[Hashable, list[tuple[Item, int]]] = {}
        self._items = 0
        self._bytes = 0

    def __len__(self) -> int:
        return self._items

    def hold(self, key: Hashable, item: Item, size: int) -> bool:
        """Returns False if there is no room."""
        waiting = len(self._queues.get(key, ()))
        # Half of the room is kept for first items, so that a few floods cannot shut others out.
        share = 2 if waiting else 1
        if (
            waiting >= MOST_PER_KEY
            or self._items >= MOST_ITEMS // share
            or self._bytes + size > MOST_BYTES // share
        ):
            return False
        self._queues.setdefault(key, []).append((item, size))
        self._items += 1
        self._bytes += size
        return True

    def take(self, key: Hashable) -> list[Item]:
        """Removes the items that wait for `key`, oldest first."""
        queue = self._queues.pop(key, [])
        self._items -= len(queue)
        self._bytes -= sum(size for _, size in queue)
        return [item for item, _ in queue]
