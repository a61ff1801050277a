"""Notices changes of a port: from verbs events where there is a verbs device, and by looking."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from ibpy import verbs
from ibpy._errors import ClosedError, Error
from ibpy.mad import MadPort
from ibpy.mad._internal import settle, settled

INTERVAL = 0.5
"""Seconds between looks at the port."""
INTERVAL_WITH_EVENTS = 10.0
"""A look reads the whole P_Key table, which can cost a real adapter a command per entry."""
_SHORTEST_INTERVAL = 0.02

_log = logging.getLogger("ibpy.sa")


class Watcher:
    """Calls `on_change` on a thread of its own, with `status` already up to date."""

    def __init__(self, port: MadPort, on_change: Callable[[], object]) -> None:
        self.status = port.status()
        self.grh_required = False
        self._port = port
        self._on_change = on_change
        self._lock = threading.Lock()
        self._next_look: Future[None] | None = None
        self._closed = False
        self._resources = contextlib.ExitStack()
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._resources.callback(os.close, self._wake)
        self._poller = select.poll()
        self._poller.register(self._wake, select.POLLIN)
        self._events = self._open_events()
        self.thread = threading.Thread(target=self._run, name=f"ibpy-sa-{port.name}", daemon=True)

    def look(self) -> Future[None]:
        """Asks for a look at the port now. The future is done after it."""
        with self._lock:
            if self._closed:
                return settled(None)
            if not self._next_look:
                self._next_look = Future()
                os.eventfd_write(self._wake, 1)
            return self._next_look

    def close(self) -> None:
        """Tells `thread` to end."""
        with self._lock:
            if not self._closed:
                self._closed = True
                os.eventfd_write(self._wake, 1)

    def _open_events(self) -> tuple[verbs.EventStream, int, int] | None:
        guids = self.status.node_guid, self.status.gid.guid
        number = self._port.name.rpartition(":")[2]
        with contextlib.suppress(Error):
            for info in verbs.devices():
                if info.guid in guids:
                    device = self._resources.enter_context(verbs.open(f"{info.name}:{number}"))
                    events = self._resources.enter_context(device.events())
                    self.grh_required = device.port.query().grh_required
                    self._poller.register(events.fileno(), select.POLLIN)
                    return events, int(number), events.fileno()
        return None

    def _run(self) -> None:
        with self._resources:
            self._resources.callback(self._stop_rings)
            while not self._closed:
                self._poller.poll(1000 * (INTERVAL_WITH_EVENTS if self._events else INTERVAL))
                with self._lock, contextlib.suppress(BlockingIOError):
                    if self._closed:
                        break
                    look, self._next_look = self._next_look, None
                    os.eventfd_read(self._wake)
                self._check()
                if look:
                    settle(look, None)
                    time.sleep(_SHORTEST_INTERVAL)
        if self._next_look:
            settle(self._next_look, None)

    def _stop_rings(self) -> None:
        """Waits for a ring that is under way, which must not meet a closed descriptor."""
        with self._lock:
            self._closed = True

    def _check(self) -> None:
        had_event = self._take_port_events()
        before = self.status
        try:
            self.status = self._port.status()
        except ClosedError:
            self._stop_rings()
            return
        except Error as error:
            _log.debug("cannot read the state of %s: %s", self._port.name, error)
        if had_event or self.status != before:
            self._on_change()

    def _take_port_events(self) -> bool:
        """Some change nothing that a look would show: an SM that restarted asks to re-register."""
        if not self._events:
            return False
        events, number, descriptor = self._events
        try:
            return number in [event.port for event in iter(events.poll, None)]
        except Error:  # the device is gone
            self._poller.unregister(descriptor)
            self._events = None
            return True
