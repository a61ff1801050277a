"""Packets that wait for a neighbour, a path, a group or a connection, within limits.

Each packet on the slow path is a coroutine, and waits with `await pending.wait(key)`. It is no
asyncio task: it runs at once, inside `start` and `wake`, so packets keep their order and one that
need not wait costs no turn of the loop.
"""

from __future__ import annotations

import types
from collections.abc import Coroutine, Generator, Hashable
from typing import NamedTuple

from ibpy.ipoib._errors import Drop

MAX_PER_KEY = 80  # enough for the fragments of a 64 KiB datagram at an MTU of 1020
MAX_PACKETS = 4096
MAX_BYTES = 4 << 20


class _Packet(NamedTuple):
    coroutine: Coroutine[Hashable, None, None]
    size: int


class Pending:
    def __init__(self) -> None:
        self._queues: dict[Hashable, list[_Packet]] = {}
        self._packets = 0
        self._bytes = 0

    def __len__(self) -> int:
        return self._packets

    def start(self, coroutine: Coroutine[Hashable, None, None], size: int) -> None:
        """Runs a packet's coroutine until it ends or waits."""
        self._resume(_Packet(coroutine, size))

    @types.coroutine
    def wait(self, key: Hashable) -> Generator[Hashable, None, None]:
        """Returns after `wake(key)`. Raises `Drop` after `drop(key)`, or if there is no room."""
        yield key

    def wake(self, key: Hashable) -> None:
        """Resumes the packets that wait for `key`, oldest first."""
        for packet in self._dequeue(key):
            self._resume(packet)

    def drop(self, key: Hashable, reason: str, *, unreachable: bool = True) -> None:
        for packet in self._dequeue(key):
            self._resume(packet, Drop(reason, unreachable=unreachable))

    def drop_all(self, reason: str) -> None:
        for key in list(self._queues):
            self.drop(key, reason, unreachable=False)

    def _resume(self, packet: _Packet, error: Drop | None = None) -> None:
        try:
            key = packet.coroutine.throw(error) if error else packet.coroutine.send(None)
        except StopIteration:
            return
        if not self._enqueue(key, packet):
            self._resume(packet, Drop("pending_queue_full"))

    def _enqueue(self, key: Hashable, packet: _Packet) -> bool:
        waiting = len(self._queues.get(key, ()))
        # Half of the room is kept for first packets, so that a few floods cannot shut others out.
        share = 2 if waiting else 1
        if (
            waiting >= MAX_PER_KEY
            or self._packets >= MAX_PACKETS // share
            or self._bytes + packet.size > MAX_BYTES // share
        ):
            return False
        self._queues.setdefault(key, []).append(packet)
        self._packets += 1
        self._bytes += packet.size
        return True

    def _dequeue(self, key: Hashable) -> list[_Packet]:
        queue = self._queues.pop(key, [])
        self._packets -= len(queue)
        self._bytes -= sum(packet.size for packet in queue)
        return queue
