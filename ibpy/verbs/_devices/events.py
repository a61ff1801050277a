"""Asynchronous events. The kernel gives each to one reader; whoever reads it tells the rest."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

from ibpy._errors import Timeout
from ibpy.verbs._enums import EventType
from ibpy.verbs._resource import Resource
from ibpy.verbs._shim import lib
from ibpy.verbs._waiting import Sleeper, WaitingRoom, deadline_after

if TYPE_CHECKING:
    from ibpy.verbs._devices.device import Device
    from ibpy.verbs._queues.cq import CompletionQueue
    from ibpy.verbs._queues.qp import QueuePair
    from ibpy.verbs._queues.srq import SharedReceiveQueue

MOST_UNREAD = 1024

_TYPES = {event_type.value: event_type for event_type in EventType}
_ABOUT_A_PORT = {
    EventType.PORT_ACTIVE,
    EventType.PORT_ERR,
    EventType.LID_CHANGE,
    EventType.PKEY_CHANGE,
    EventType.SM_CHANGE,
    EventType.CLIENT_REREGISTER,
    EventType.GID_CHANGE,
}


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to a device, a port or a queue. It needs no acknowledgement."""

    type: EventType
    port: int | None = None
    subject: CompletionQueue | QueuePair | SharedReceiveQueue | None = None
    """The queue concerned, if there is one and it is still open."""


class _Unread(NamedTuple):
    type: EventType
    port: int | None
    subject: Callable[[], Resource | None] | None  # weak, so that an unread event pins nothing


class EventSource:
    """A device's events, and the failures that they have reported."""

    def __init__(self) -> None:
        self.device_failed = False
        self.overrun: weakref.WeakSet[Resource] = weakref.WeakSet()
        self._unclaimed: deque[_Unread] = deque(maxlen=MOST_UNREAD)
        self._lock = threading.RLock()

    def read(self, device: Device) -> None:
        get, ack = device._library.ibv_get_async_event, device._library.ibv_ack_async_event
        with device._hold(), self._lock:
            while (taken := lib.shim_take_event(device._native, get, ack)).type >= 0:
                if (event_type := _TYPES.get(taken.type)) in _ABOUT_A_PORT:
                    self._spread(device, _Unread(_TYPES[taken.type], taken.port, None))
                elif event_type is not None:
                    subject = device._children.get(taken.subject)
                    self._spread(device, _Unread(event_type, None, subject))

    def hand_over_unclaimed(self, stream: EventStream) -> None:
        with self._lock:
            while self._unclaimed:
                stream._deliver(self._unclaimed.popleft())

    def _spread(self, device: Device, event: _Unread) -> None:
        children = device._living_children()
        if event.type == EventType.DEVICE_FATAL:
            self.device_failed = True
            for child in children:
                child._wake()
        elif event.type == EventType.CQ_ERR and (cq := event.subject and event.subject()):
            self.overrun.add(cq)
            cq._wake()
        streams = [child for child in children if isinstance(child, EventStream)]
        for stream in streams:
            stream._deliver(event)
        if not streams:
            self._unclaimed.append(event)


class EventStream(Resource):
    """A subscription to a device's events. It keeps the newest 1,024 that are unread.

    The first stream also gets the events that came before it.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._unread: deque[_Unread] = deque(maxlen=MOST_UNREAD)
        with self._creating(device):
            self._signals = [Sleeper(device._async_fd)]  # emptied to close its descriptors
            self._room = WaitingRoom(self._signals[0].fileno())
            self._adopt(None, f"an event stream of {device}")
        device._events.hand_over_unclaimed(self)

    def fileno(self) -> int:
        """A descriptor that is readable whenever `poll` has an event."""
        with self._hold():
            return self._signals[0].fileno()

    def poll(self) -> Event | None:
        """The next event, or None if there is none yet."""
        with self._hold(), self._device._events._lock:
            self._device._events.read(self._device)
            event = self._unread.popleft() if self._unread else None
            if not self._unread:
                self._signals[0].silence()
        if event is None:
            return None
        subject = event.subject and event.subject()
        return Event(event.type, event.port, cast("QueuePair | None", subject))

    def get(self, timeout: float | None = None) -> Event:
        """Waits for the next event, or raises Timeout."""
        event = self._room.wait(self, lambda _: self.poll(), deadline_after(timeout))
        return self._or_timeout(event, timeout)

    async def get_async(self, timeout: float | None = None) -> Event:
        """`get` for asyncio. Cancelling it loses nothing."""
        event = await self._room.wait_async(self, lambda _: self.poll(), deadline_after(timeout))
        return self._or_timeout(event, timeout)

    def _or_timeout(self, event: Event | None, timeout: float | None) -> Event:
        if event is None:
            raise Timeout(f"{self._device} had no event within {timeout} s")
        return event

    def _deliver(self, event: _Unread) -> None:
        self._unread.append(event)
        for signal in self._signals.copy():
            signal.ring()

    def _wake(self) -> None:
        self._room.wake()

    def _free(self) -> None:
        self._room.close()
        self._signals.clear()
