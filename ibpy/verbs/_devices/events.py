"""Asynchronous events. The kernel gives each to one reader; whoever reads it tells the rest."""

from __future__ import annotations

import errno
import select
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

from ibpy._errors import Timeout, system_errors
from ibpy._runtime import EventFd, WaitQueue, checkpoint, deadline_after
from ibpy.verbs._enums import EventType
from ibpy.verbs._failures import qp_observers
from ibpy.verbs._resource import Resource
from ibpy.verbs._shim import lib

if TYPE_CHECKING:
    from ibpy.verbs._devices.device import Device
    from ibpy.verbs._queues.cq import CompletionQueue
    from ibpy.verbs._queues.qp import QueuePair
    from ibpy.verbs._queues.srq import SharedReceiveQueue

MAX_UNREAD = 1024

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
_QP_FAILURES = {
    EventType.QP_FATAL: "the device cannot go on with it, perhaps because its CQ has failed",
    EventType.QP_REQ_ERR: "the peer sent a request that it cannot carry out",
    EventType.QP_ACCESS_ERR: "the peer used a key that is stale, or does not allow that access",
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


class EventDispatcher:
    """A device's events, and the failures that they have reported."""

    def __init__(self) -> None:
        self.device_failed = False
        self.failure = ""
        self.overrun: weakref.WeakSet[Resource] = weakref.WeakSet()
        self.drained: set[int] = set()  # the keys of QPs that have had LAST_WQE_REACHED
        self._streams: weakref.WeakSet[EventStream] = weakref.WeakSet()
        self._unclaimed: deque[_Unread] = deque(maxlen=MAX_UNREAD)
        self._lock = threading.RLock()

    def read(self, device: Device) -> None:
        get, ack = device._library.ibv_get_async_event, device._library.ibv_ack_async_event
        with device._hold(), self._lock:
            while (taken := lib.shim_take_event(device._native, get, ack)).type >= 0:
                if (event_type := _TYPES.get(taken.type)) in _ABOUT_A_PORT:
                    self._dispatch(device, _Unread(_TYPES[taken.type], taken.port, None))
                elif event_type is not None:
                    if event_type == EventType.QP_LAST_WQE_REACHED:
                        self.drained.add(taken.subject)
                    subject = device._children.get(taken.subject)
                    self._dispatch(device, _Unread(event_type, None, subject))
            is_gone = taken.type not in (-errno.EAGAIN, -errno.EINTR)
            if (device._hotplug.device_is_gone() or is_gone) and not self.device_failed:
                self.failure = f"{device} was removed"
                self._dispatch(device, _Unread(EventType.DEVICE_FATAL, None, None))

    def subscribe(self, stream: EventStream) -> None:
        with self._lock:
            self._streams.add(stream)
            while self._unclaimed:
                stream._deliver(self._unclaimed.popleft())

    def _dispatch(self, device: Device, event: _Unread) -> None:
        subject = event.subject() if event.subject else None
        if event.type == EventType.DEVICE_FATAL:
            self.failure = self.failure or f"{device} has failed"
            self.device_failed = True
            for child in device._living_children():
                child._wake()
            for (device_key, _), each in qp_observers.copy().items():
                if device_key == device._key:
                    each.qp_failed(event.type, self.failure)
        elif event.type == EventType.CQ_ERR and subject is not None:
            self.overrun.add(subject)
            subject._wake()
        elif event.type in _QP_FAILURES and subject is not None:
            description = f"{event.type}: {_QP_FAILURES[event.type]}"
            cast("QueuePair", subject)._report_failure(event.type, description)
        streams = [stream for stream in list(self._streams) if not stream.closed]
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
        self._unread: deque[_Unread] = deque(maxlen=MAX_UNREAD)
        self._waiters = WaitQueue(*device._event_sources)
        self._descriptors: tuple[select.epoll, EventFd] | None = None  # made by `fileno`
        with self._creating(device):
            self._adopt(f"an event stream of {device}")
        device._events.subscribe(self)

    def fileno(self) -> int:
        """A descriptor that is readable whenever `poll` has an event."""
        with self._hold(), self._device._events._lock, system_errors("cannot make a descriptor"):
            if not self._descriptors:
                either, has_unread = select.epoll(), EventFd()
                for fd in has_unread.fileno(), *(each.fd for each in self._device._event_sources):
                    either.register(fd, select.EPOLLIN)
                if self._unread:
                    has_unread.set()
                self._descriptors = either, has_unread
            return self._descriptors[0].fileno()

    def poll(self) -> Event | None:
        """The next event, or None if there is none yet."""
        with self._hold(), self._device._events._lock:
            self._device._events.read(self._device)
            event = self._unread.popleft() if self._unread else None
            if self._descriptors and not self._unread:
                self._descriptors[1].clear()
        if event is None:
            return None
        subject = event.subject and event.subject()
        return Event(event.type, event.port, cast("QueuePair | None", subject))

    def get(self, timeout: float | None = None) -> Event:
        """Waits for the next event, or raises Timeout."""
        return self._or_timeout(self._waiters.wait(self.poll, deadline_after(timeout)), timeout)

    async def get_async(self, timeout: float | None = None) -> Event:
        """`get` for asyncio. Cancelling it loses nothing."""
        deadline = deadline_after(timeout)
        await checkpoint()
        return self._or_timeout(await self._waiters.wait_async(self.poll, deadline), timeout)

    def _or_timeout(self, event: Event | None, timeout: float | None) -> Event:
        if event is None:
            raise Timeout(f"{self._device} had no event within {timeout} s")
        return event

    def _deliver(self, event: _Unread) -> None:
        self._unread.append(event)
        if descriptors := self._descriptors:
            descriptors[1].set()
        self._wake()

    def _wake(self) -> None:
        self._waiters.wake_all()

    def _free(self) -> None:
        self._descriptors = None
