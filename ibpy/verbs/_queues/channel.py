"""Completion channels: the descriptor on which armed CQs announce a completion."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, cast

from ibpy._errors import ClosedError, Timeout
from ibpy._runtime import NO_SOURCE, Source, WaitQueue, checkpoint, deadline_after, weak_method
from ibpy.verbs._failures import make
from ibpy.verbs._resource import Resource
from ibpy.verbs._shim import lib

if TYPE_CHECKING:
    from ibpy.verbs._devices.device import Device
    from ibpy.verbs._queues.cq import CompletionQueue


class CompletionChannel(Resource):
    """Carries the events of one or more CQs. Each event is acknowledged as it is taken."""

    device: Device

    _source = NO_SOURCE

    def __init__(self, device: Device) -> None:
        self.device = device
        library = device._library
        self._get, self._ack = library.ibv_get_cq_event, library.ibv_ack_cq_events
        self._unclaimed: dict[int, None] = {}  # CQs whose event was taken while none waited on them
        self._waiters = WaitQueue()
        with self._creating(device):
            fd = make(self, library, "ibv_create_comp_channel", device, device._native).fd
            self._adopt(f"a completion channel on {device}")
            os.set_blocking(fd, False)
            self._source = Source(fd, weak_method(self._dispatch_events))
            self._waiters.sources = self._source, *device._event_sources

    def fileno(self) -> int:
        """A non-blocking descriptor for your own event loop. When it is readable, call `poll`."""
        self._require_open()
        return self._source.fd

    def poll(self) -> CompletionQueue | None:
        """Takes one event and returns its CQ, or None if there is none."""
        with self._hold():
            while address := self._next_unclaimed() or self._take_event():
                if (cq := self._cq_at(address)) is not None:
                    cq._wake()
                    return cq
        return None

    def get(self, timeout: float | None = None) -> CompletionQueue:
        """Waits for an event and returns its CQ, or raises Timeout."""
        return self._or_timeout(self._waiters.wait(self._attempt, deadline_after(timeout)), timeout)

    async def get_async(self, timeout: float | None = None) -> CompletionQueue:
        """`get` for asyncio. Cancelling it loses nothing."""
        deadline = deadline_after(timeout)
        await checkpoint()
        return self._or_timeout(await self._waiters.wait_async(self._attempt, deadline), timeout)

    def _attempt(self) -> CompletionQueue | None:
        if (cq := self.poll()) is None:
            self.device._require_working()
        return cq

    def _or_timeout(self, cq: CompletionQueue | None, timeout: float | None) -> CompletionQueue:
        if cq is None:
            raise Timeout(f"{self} had no event within {timeout} s; is a CQ on it armed?")
        return cq

    def _cq_at(self, address: int) -> CompletionQueue | None:
        return cast("CompletionQueue | None", self._child_at(address))

    def _take_event(self) -> int:
        address: int = lib.shim_take_cq_event(self._native, self._get, self._ack)
        return address

    def _await_event(self, wakeup: int) -> int:
        """For the one owner of a channel with one CQ. Returns 0 if `wakeup` was set instead."""
        with self._hold():
            address: int = lib.shim_await_cq_event(self._native, self._get, self._ack, wakeup)
        return address

    def _next_unclaimed(self) -> int:
        try:
            return self._unclaimed.popitem()[0] if self._unclaimed else 0
        except KeyError:  # another thread was quicker
            return 0

    def _dispatch_events(self) -> None:
        try:
            with self._hold():
                while address := self._take_event():
                    if (cq := self._cq_at(address)) is not None:
                        self._deliver(cq)
        except ClosedError:
            pass

    def _deliver(self, cq: CompletionQueue) -> None:
        """An event wakes the waiters of its own CQ alone, or else is kept for `poll`."""
        if not cq._waiters.wakers:
            self._unclaimed[cq._key] = None
            self._wake()
        cq._wake()

    def _wake(self) -> None:
        self._waiters.wake_all()

    def _free(self) -> None:
        self._source.close()
        self._destroy_native(self.device._library, "ibv_destroy_comp_channel")
