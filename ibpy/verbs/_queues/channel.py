"""Completion channels: the descriptor on which armed CQs announce a completion."""

from __future__ import annotations

import errno
import os
from collections.abc import Collection
from typing import TYPE_CHECKING, cast

from ibpy._errors import Timeout, VerbsError
from ibpy.verbs._failures import make
from ibpy.verbs._resource import Resource
from ibpy.verbs._shim import lib
from ibpy.verbs._waiting import WaitingRoom, deadline_after

if TYPE_CHECKING:
    from ibpy.verbs._devices.device import Device
    from ibpy.verbs._queues.cq import CompletionQueue


class CompletionChannel(Resource):
    """Carries the events of one or more CQs. Each event is acknowledged as it is taken."""

    device: Device

    def __init__(self, device: Device) -> None:
        self.device = device
        library = device._library
        self._get, self._ack = library.ibv_get_cq_event, library.ibv_ack_cq_events
        self._passed_on: dict[int, None] = {}  # CQs whose event a waiter on another CQ took
        with self._creating(device):
            native = make(library, "ibv_create_comp_channel", device, device._native)
            self._fd: int = native.fd
            self._room = WaitingRoom(self._fd, device._async_fd)
            self._adopt(native, f"a completion channel on {device}")
            os.set_blocking(self._fd, False)

    def fileno(self) -> int:
        """A non-blocking descriptor for your own event loop. When it is readable, call `poll`."""
        self._require_open()
        return self._fd

    def poll(self) -> CompletionQueue | None:
        """Takes one event and returns its CQ, or None if there is none."""
        with self._hold():
            while address := self._next_passed_on() or self._take_event():
                if (cq := self._child_at(address)) is not None:
                    self._room.wake()
                    return cast("CompletionQueue", cq)
        return None

    def get(self, timeout: float | None = None) -> CompletionQueue:
        """Waits for an event and returns its CQ, or raises Timeout."""
        cq = self._room.wait(self, self._attempt, deadline_after(timeout))
        return self._or_timeout(cq, timeout)

    async def get_async(self, timeout: float | None = None) -> CompletionQueue:
        """`get` for asyncio. Cancelling it loses nothing."""
        cq = await self._room.wait_async(self, self._attempt, deadline_after(timeout))
        return self._or_timeout(cq, timeout)

    def _attempt(self, ready: Collection[int]) -> CompletionQueue | None:
        cq = self.poll()
        if cq is None:
            self._check_device(ready)
        return cq

    def _or_timeout(self, cq: CompletionQueue | None, timeout: float | None) -> CompletionQueue:
        if cq is None:
            raise Timeout(f"{self} had no event within {timeout} s; is a CQ on it armed?")
        return cq

    def _take_event(self) -> int:
        address: int = lib.shim_take_cq_event(self._native, self._get, self._ack)
        return address

    def _await_event(self, bell: int) -> int:
        """For the one owner of a channel with one CQ. Returns 0 if `bell` rang instead."""
        with self._hold():
            address: int = lib.shim_await_cq_event(self._native, self._get, self._ack, bell)
        return address

    def _next_passed_on(self) -> int:
        try:
            return self._passed_on.popitem()[0] if self._passed_on else 0
        except KeyError:  # another thread was quicker
            return 0

    def _absorb_event(self, waited_for: CompletionQueue) -> None:
        """Takes an event on behalf of `cq.wait`, and tells whoever else it may concern."""
        with self._hold():
            address = self._take_event()
        if address:
            if address != waited_for._key:
                self._passed_on[address] = None
            self._room.wake(unless_alone=True)

    def _check_device(self, ready: Collection[int]) -> None:
        device = self.device
        if device._async_fd in ready:
            device._events.read(device)
        if device._events.device_failed:
            raise VerbsError(errno.EIO, f"{device} has failed; close it and open it again")

    def _wake(self) -> None:
        self._room.wake()

    def _free(self) -> None:
        self._room.close()
        self._destroy_native(self.device._library, "ibv_destroy_comp_channel")
