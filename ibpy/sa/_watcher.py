"""Notices changes of a port: from verbs events where there is a verbs device, and by polling."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from ibpy import verbs
from ibpy._errors import ClosedError, Error
from ibpy._runtime import WaitQueue, deadline_after, run_in_background, sleep, workers
from ibpy._runtime.futures import settle
from ibpy.mad import MadPort

INTERVAL = 0.5
"""Seconds between checks of the port."""
INTERVAL_WITH_EVENTS = 10.0
"""A check reads the whole P_Key table, which can cost a real adapter a command per entry."""
_MIN_INTERVAL = 0.02

_log = logging.getLogger("ibpy.sa")


class Watcher:
    """A task in the background. It calls `on_change` on a worker, with `status` up to date."""

    def __init__(self, port: MadPort, on_change: Callable[[], object]) -> None:
        self.status = port.status()
        self.grh_required = False
        self.checking_on: threading.Thread | None = None
        self._port = port
        self._on_change = on_change
        self._number = int(port.name.rpartition(":")[2])
        self._requests: list[Future[None]] = []
        self._closed = self._had_event = False
        self._waiters = WaitQueue()
        self._resources = contextlib.ExitStack()
        self._events = self._open_events()

    def start(self) -> None:
        run_in_background(self._run())

    def refresh(self) -> Future[None]:
        """Asks for a check now. The future is done after it."""
        done: Future[None] = Future()
        self._requests.append(done)
        self._waiters.wake_all()
        if self._closed:
            settle(done, None)
        return done

    def close(self) -> None:
        self._closed = True
        self._resources.close()
        self._waiters.wake_all()

    def _open_events(self) -> verbs.EventStream | None:
        guids = self.status.node_guid, self.status.gid.guid
        with contextlib.suppress(Error):
            for info in verbs.devices():
                if info.guid in guids:
                    name = f"{info.name}:{self._number}"
                    device = self._resources.enter_context(verbs.open(name))
                    self.grh_required = device.port.query().grh_required
                    events = device.events()
                    self._resources.callback(self._waiters.watch(events.fileno()).close)
                    return events
        return None

    async def _run(self) -> None:
        while not self._closed:
            interval = INTERVAL_WITH_EVENTS if self._events else INTERVAL
            await self._waiters.until(self._has_news, deadline_after(interval))
            try:
                if await workers.call(self._check):
                    await sleep(_MIN_INTERVAL)
            except Error as error:  # no thread is to be had
                _log.warning("cannot check %s just now: %s", self._port.name, error)
                await sleep(INTERVAL)
        await workers.call(self._check)

    def _has_news(self) -> bool | None:
        """Some events change nothing in the status: an SM that restarted asks to re-register."""
        try:
            if self._events:
                ports = [event.port for event in iter(self._events.poll, None)]
                self._had_event |= self._number in ports
        except Error:  # the device is gone
            self._events, self._had_event = None, True
        return self._closed or self._had_event or bool(self._requests) or None

    def _check(self) -> bool:
        """Returns whether anybody had asked for it."""
        requests = [self._requests.pop(0) for _ in range(len(self._requests))]
        self.checking_on = threading.current_thread()
        try:
            if not self._closed:
                self._read_status()
        finally:
            for request in requests:
                settle(request, None)
            self.checking_on = None
        return bool(requests)

    def _read_status(self) -> None:
        before, had_event, self._had_event = self.status, self._had_event, False
        try:
            self.status = self._port.status()
        except ClosedError:
            self.close()
            return
        except Error as error:
            _log.debug("cannot read the state of %s: %s", self._port.name, error)
        if had_event or self.status != before:
            self._on_change()
