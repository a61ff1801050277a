"""Completion queues. Polling is the ring's; waiting and the control path are here."""

from __future__ import annotations

import errno
import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from ibpy._errors import InvalidArgument, NotSupported, Timeout, VerbsError
from ibpy._runtime import Spinner, WaitQueue, checkpoint, deadline_after
from ibpy._text import in_range
from ibpy.verbs import _ring
from ibpy.verbs._enums import Feature
from ibpy.verbs._failures import call, check_completions, make
from ibpy.verbs._queues.channel import CompletionChannel
from ibpy.verbs._resource import Resource, expect
from ibpy.verbs._ring import Completion
from ibpy.verbs._shim import ffi, lib

if TYPE_CHECKING:
    from ibpy.verbs._devices.device import Device

_ENTRY_SIZE = 64
_SPIN_WITHOUT_GIL = 0.0002  # seconds
_SPINS_PER_EVENT_CHECK = 64
_POLL_INTERVAL = 0.0005  # of a wait on a device that has no completion events
_numbers = itertools.count(1)


@_ring.own_hot_methods
class CompletionQueue(Resource, _ring.CompletionQueue):
    """Where the outcome of each request arrives. It cannot overrun: such a post is refused."""

    device: Device
    channel: CompletionChannel

    _has_events = True

    def __init__(
        self,
        device: Device,
        size: int,
        channel: CompletionChannel | None,
        vector: int,
        timestamps: bool,
    ) -> None:
        size = device._within_limit("size", size, 1, device.limits.max_cqe)
        vector = device._within_limit("vector", vector, 0, max(device.comp_vectors - 1, 0))
        if timestamps:
            device.require(Feature.TIMESTAMPS)
        if channel is not None:
            expect("channel", channel, CompletionChannel)
            if channel.device is not device:
                raise InvalidArgument(f"{channel} was not made from this handle of {device}")
        self.device = device
        self.channel = channel or device.create_channel()
        self._owns_channel = channel is None
        self._timestamps = timestamps
        self._waiters = WaitQueue(*self.channel._waiters.sources)
        self._spinner = Spinner()
        self._resizing = threading.Lock()
        try:
            with self._creating(device, self.channel):
                self._set_size(size)
                self._make(size, vector)
                self._adopt(f"CQ {next(_numbers)} on {device}")
        except BaseException:
            self._close_own_channel()
            raise

    def wait(
        self, n: int = 1, timeout: float | None = None, check: bool = True, *, spin: bool = False
    ) -> list[Completion]:
        """Returns `n` completions, sleeping or, with `spin`, polling until they have arrived.

        Raises:
            Timeout: fewer arrived in `timeout` seconds. Those stay for the next call.
            CompletionError: with `check`, as soon as one has failed.
            ClosedError: the CQ is closed, by another thread too.
        """
        deadline = deadline_after(timeout)
        taken = self._take_now(n, check)
        if taken is None and spin:
            taken = self._spin_until(n, check, deadline)
        elif taken is None:
            for until in self._sleeps(deadline):
                taken = self._waiters.wait(partial(self._attempt, n, check), until)
                if taken is not None:
                    break
        return self._outcome(taken, n, timeout, check)

    async def wait_async(
        self, n: int = 1, timeout: float | None = None, check: bool = True
    ) -> list[Completion]:
        """`wait` for asyncio. Cancelling it loses nothing."""
        deadline = deadline_after(timeout)
        await checkpoint()
        taken = self._take_now(n, check)
        if taken is None:
            taken = await self._spinner.spin_async(partial(self._take_all, n, check), deadline)
        if taken is None:
            for until in self._sleeps(deadline):
                taken = await self._waiters.wait_async(partial(self._attempt, n, check), until)
                if taken is not None:
                    break
        if taken:
            self._spinner.last_traffic = time.monotonic()
        return self._outcome(taken, n, timeout, check)

    def resize(self, size: int) -> None:
        """Changes how many completions it holds, keeping those that it has."""
        size = self.device._within_limit("size", size, 1, self.device.limits.max_cqe)
        with self._hold(), self._resizing:
            old_size = self.size
            self._set_size(min(size, old_size))  # posts go on meanwhile
            try:
                call(self.device._library, "ibv_resize_cq", self, self._native, size)
            except VerbsError as error:
                self._set_size(old_size)
                if isinstance(error, NotSupported):
                    raise self.device._lacks(Feature.CQ_RESIZE.value) from None
                raise
            self._set_size(size)

    def moderate(self, count: int, microseconds: int) -> None:
        """Holds an event back until `count` completions have arrived or that time has passed."""
        self.device.require(Feature.CQ_MODERATION)
        count = in_range("count", count, 0, 0xFFFF)
        microseconds = in_range("microseconds", microseconds, 0, 0xFFFF)
        with self._hold():
            call(lib, "shim_moderate_cq", self, self._native, count, microseconds)

    def _make(self, size: int, vector: int) -> None:
        device, context, pins = self.device, self.device._native, size * _ENTRY_SIZE
        channel, hides_sender = self.channel._native, False
        if self._timestamps:
            create = partial(make, self, lib, "shim_create_timestamped_cq", device, pins=pins)
            with suppress(NotSupported):
                create(context, size, channel, vector, True)
            if hides_sender := not self._native:  # mlx4 puts the time where the SLID and SL go
                create(context, size, channel, vector, False)
        else:
            create = partial(make, self, device._library, "ibv_create_cq", device, pins=pins)
            try:
                create(context, size, ffi.NULL, channel, vector)
            except NotSupported:
                if not self._owns_channel:
                    raise device._lacks(Feature.CQ_EVENTS.value) from None
                create(context, size, ffi.NULL, ffi.NULL, vector)
                self._has_events = False
        self._describe(self._timestamps, hides_sender, self._has_events)

    def _refuse_arming(self) -> None:
        raise self.device._lacks(Feature.CQ_EVENTS.value)

    def _sleeps(self, deadline: float) -> Iterator[float]:
        """When each sleep of a wait must end."""
        while not self._has_events and (soon := time.monotonic() + _POLL_INTERVAL) < deadline:
            yield soon
        yield deadline

    def _take_now(self, n: int, check: bool) -> list[Completion] | None:
        if type(n) is not int or not 0 <= n <= self.size:
            in_range(f"n, for a wait on {self},", n, 0, self.size)
        return self._take_all(n, check)

    def _attempt(self, n: int, check: bool) -> list[Completion] | None:
        """Arming promises an event only for later completions, so a look always follows it."""
        if (taken := self._take_all(n, check)) is None:
            if self._has_events:
                self.arm()
            if (taken := self._take_all(n, check)) is None:
                self._require_working()
        return taken

    def _spin_until(self, n: int, check: bool, deadline: float) -> list[Completion] | None:
        for spins in itertools.count(1):
            self._spin(_SPIN_WITHOUT_GIL)
            if (taken := self._take_all(n, check)) is not None or time.monotonic() >= deadline:
                break
            if spins % _SPINS_PER_EVENT_CHECK == 0:
                self.device._read_events()
                self._require_working()
        return taken

    def _require_working(self) -> None:
        self.device._require_working()
        if self in self.device._events.overrun:
            raise VerbsError(errno.EOVERFLOW, f"{self} has overrun and is unusable; make a new one")

    def _outcome(
        self, taken: list[Completion] | None, n: int, timeout: float | None, check: bool
    ) -> list[Completion]:
        if taken is None:
            raise Timeout(f"{self} had {self._ready} of {n} completions after {timeout} s")
        if check:
            check_completions(taken, self.device._key)
        return taken

    def _close_own_channel(self) -> None:
        if self._owns_channel:
            self.channel.close()

    def _wake(self) -> None:
        self._waiters.wake_all()

    def _free(self) -> None:
        self._destroy_native(self.device._library, "ibv_destroy_cq")
        self.channel._unclaimed.pop(self._key, None)
        self._close_own_channel()
