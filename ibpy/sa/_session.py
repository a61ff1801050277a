"""A port's conversation with its subnet administrator, shared by all its clients in a process."""

from __future__ import annotations

import dataclasses
import errno
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from ibpy._errors import ClosedError, Error, StateError, Timeout
from ibpy._runtime.futures import Sink, Steps, settle
from ibpy.mad import Address, MadPort, Method, PortStatus, TransferError
from ibpy.mad._internal import SA_CLASS, Request, Status
from ibpy.sa import _messages
from ibpy.sa._errors import REDIRECT, SAError
from ibpy.sa._records import ClassPortInfo, PathRecord
from ibpy.sa._scheduler import Query, Scheduler, Waiter
from ibpy.sa._watcher import Watcher
from ibpy.verbs import Gid
from ibpy.verbs._internal import DEFAULT_PKEY, FULL_MEMBER

T = TypeVar("T")
_Outcomes = list[tuple[Sink, object]]

MAX_REDIRECTS = 4
_CLOSED = "the SA client was closed"
_SA_GUID = 0x0200_0000_0000_0002


def pkey_index(status: PortStatus, pkey: int) -> int | None:
    """Where a partition is in the port's table. Full membership wins over limited."""
    for wanted in (pkey | FULL_MEMBER, pkey & ~FULL_MEMBER):
        if wanted & ~FULL_MEMBER and wanted in status.pkeys:
            return status.pkeys.index(wanted)
    return None


def is_usable(status: PortStatus) -> bool:
    return status.state == "ACTIVE" and status.sm_lid != 0


class Session:
    """Drives a scheduler over a MAD agent. Futures are settled with `lock` released."""

    def __init__(self, port: MadPort, on_change: Callable[[], object]) -> None:
        """Takes `port` over. After `watcher.start`, `on_change` follows each change."""
        self.lock = threading.RLock()
        self.scheduler = Scheduler(hides_segments=port._driver.transport.has_rmpp)
        self.driver = port._driver
        self._port = port
        self._on_change = on_change
        self.closed = False
        self._timer = math.inf
        self._ended: deque[Request] = deque()
        self._will_send = False
        try:
            self._route = port.agent(SA_CLASS, _messages.CLASS_VERSION)._route
            self.watcher = Watcher(port, self._port_changed)
        except BaseException:
            port.close()
            raise
        self._address = self._sm_address()
        self.driver.after_callbacks.append(self._take_answers)

    @property
    def status(self) -> PortStatus:
        return self.watcher.status

    def close(self) -> None:
        self.closed = True
        self.watcher.close()
        self.driver.after_callbacks.remove(self._take_answers)
        self._port.close()
        self.fail_waiters(lambda _: True, ClosedError(_CLOSED))

    def require_other_thread(self) -> None:
        """Guards a blocking call, which the threads that it would wait for cannot make."""
        if threading.current_thread() in (self.driver.thread, self.watcher.checking_on):
            raise RuntimeError("a callback cannot wait for the SA; use a submit_ method instead")

    def ready(
        self, deadline: float, is_ready: Callable[[PortStatus], bool] = bool
    ) -> Steps[PortStatus]:
        """The status of a port that can be used. One that seems unfit is read afresh first."""
        if not is_usable(self.status) or not is_ready(self.status):
            refreshed = self.watcher.refresh()
            late = Timeout(f"time is up: the state of {self._port.name} could not be read")
            self.driver.call_at(deadline, partial(settle, refreshed, late))
            yield refreshed
        status = self.status
        if status.state != "ACTIVE":
            hint = "check its link" if status.state == "DOWN" else "is a subnet manager running?"
            raise StateError(errno.ENETDOWN, f"port {status.name} is {status.state}; {hint}")
        if not status.sm_lid:
            raise Timeout(
                f"port {status.name} knows no subnet manager (its SM LID is 0), so there is no SA "
                "to ask; start one, such as opensm"
            )
        return status

    def submit(
        self, message: bytes, decode: Callable[[bytes, bool], T], deadline: float, owner: object
    ) -> Future[T]:
        future: Future[T] = Future()
        self.enqueue(message, Waiter(future, decode, deadline, owner))
        return future

    def enqueue(self, message: bytes, waiter: Waiter) -> None:
        """The waiter's `decode` runs with `lock` held, before an identical query can be started."""
        with self.lock:
            if self.closed:
                raise ClosedError(_CLOSED)
            self.scheduler.submit(message, waiter)
            if self._will_send:
                return
        self._send()

    def fail_waiters(self, is_gone: Callable[[Waiter], bool], error: Error) -> None:
        with self.lock:
            gone = self.scheduler.withdraw(is_gone)
        for waiter, _ in gone:
            settle(waiter.sink, error)

    def _send(self) -> None:
        """Sends what may be sent, and sets the timer."""
        try:
            with self.lock:
                route, to, done = self._route, self._address, self._ended.append
                attempts = [
                    Request(route, query.message, to, done, query.tid, wait, 0, query)
                    for query, wait in self.scheduler.take()
                ]
                for attempt, refusal in self.driver.request(attempts):
                    self.scheduler.failed(attempt.context, _unreachable(refusal), time.monotonic())
                if self.scheduler.deadline < self._timer:
                    self._timer = self.scheduler.deadline
                    self.driver.call_at(self._timer, partial(self._expire, self._timer))
        except ClosedError as error:  # The port has failed, and took the timer with it.
            self.closed = True
            self.fail_waiters(lambda _: True, error)

    def _take_answers(self) -> None:
        """Runs after each round of the driver. What callbacks ask meanwhile goes out together."""
        try:
            with self.lock:
                self._will_send = True
                outcomes = self._outcomes(time.monotonic())
            for sink, outcome in outcomes:
                settle(sink, outcome)
        finally:
            self._will_send = False
            self._send()

    def _outcomes(self, now: float) -> _Outcomes:
        outcomes: _Outcomes = []
        while self._ended:
            attempt = self._ended.popleft()
            query, reply = attempt.context, attempt.response
            if attempt.error:
                outcomes += self._attempt_failed(query, attempt, attempt.error, now)
                continue
            status = _messages.status_of(reply)
            for waiter in self.scheduler.answered(query, status, attempt.round_trip, now):
                try:
                    if status & REDIRECT:
                        self._redirect(query.message, waiter, reply)
                    else:
                        outcomes.append((waiter.sink, waiter.decode(reply, attempt.by_rmpp)))
                except Error as error:
                    outcomes.append((waiter.sink, error))
        return outcomes

    def _attempt_failed(
        self, query: Query, attempt: Request, error: Exception, now: float
    ) -> _Outcomes:
        if isinstance(error, TransferError) and error.status == Status.OUT_OF_RESOURCES:
            return [(waiter.sink, error) for waiter in self.scheduler.abandon(query)]
        if isinstance(error, Timeout) and now >= attempt.deadline:
            self.scheduler.lost(query)
        else:
            self.scheduler.failed(query, _unreachable(error), now)
        if query.attempts % 3 == 0:  # Perhaps the SA has moved.
            self._address = self._sm_address()
            self.watcher.refresh()
        return []

    def _expire(self, timer: float) -> None:
        with self.lock:
            if timer != self._timer:
                return
            self._timer = math.inf
            late = self.scheduler.expire(time.monotonic())
        self._send()
        where = f"the SA at {self._address}, asked from {self._port.name},"
        for waiter, cause in late:
            settle(waiter.sink, Timeout(f"time is up: {where} {cause}"))

    def _redirect(self, message: bytes, waiter: Waiter, reply: bytes) -> None:
        """Later queries go to the new place too, until it falls silent or the port changes."""
        waiter.redirects += 1
        if waiter.redirects > MAX_REDIRECTS or len(reply) < _messages.DATA + ClassPortInfo.SIZE:
            raise SAError("the SA's redirects lead nowhere", REDIRECT)
        target = ClassPortInfo.unpack(reply[_messages.DATA :])
        pkey = target.redirect_pkey or DEFAULT_PKEY
        if (index := pkey_index(self.status, pkey)) is None:
            raise SAError(
                f"the SA redirects to partition {pkey:#06x}, which {self._port.name} is not in",
                REDIRECT,
            )

        def ask_at(lid: int) -> None:
            self._address = Address(
                lid, target.redirect_qpn, target.redirect_qkey, target.redirect_sl, index
            )
            self.enqueue(message, waiter)

        def found(lookup: Future[PathRecord]) -> None:
            try:
                ask_at(lookup.result().dlid)
            except Error as error:
                settle(waiter.sink, error)

        if target.redirect_lid:
            ask_at(target.redirect_lid)
            return
        lookup: Future[PathRecord] = Future()
        lookup.add_done_callback(found)
        components = {"sgid": self.status.gid, "dgid": target.redirect_gid, "pkey": pkey}
        self.enqueue(
            _messages.request(Method.GET, PathRecord, components),
            dataclasses.replace(waiter, sink=lookup, decode=_decode_redirect_path),
        )

    def _sm_address(self) -> Address:
        status = self.status
        gid = Gid.from_guid(_SA_GUID, status.gid.prefix) if self.watcher.grh_required else None
        index = pkey_index(status, DEFAULT_PKEY) or 0
        return Address(status.sm_lid, sl=status.sm_sl, pkey_index=index, gid=gid, hop_limit=1)

    def _port_changed(self) -> None:
        with self.lock:
            self._address = self._sm_address()
            self.scheduler.subnet_changed()
        self._on_change()
        self._send()


def _unreachable(error: Exception) -> str:
    return f"could not be reached ({error})"


def _decode_redirect_path(reply: bytes, _by_rmpp: bool) -> PathRecord:
    return _messages.one(reply, PathRecord, "the path to where it redirects")
