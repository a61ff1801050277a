"""One connection at work: it feeds the protocol from the CQ, posts what that gives, and ends.

Callers make progress themselves, so a call costs no hand-over between threads. While none does, a
task on the background loop takes over, and so a peer is answered whatever the program is doing.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TypeVar

from ibpy._errors import ClosedError, Error
from ibpy._runtime import Source, Spinner, WaitQueue, on_fork, run_in_background, workers
from ibpy.cm import Connection
from ibpy.transfer import _frames as frames
from ibpy.transfer._calls import Call
from ibpy.transfer._errors import PeerGone, ProtocolError
from ibpy.transfer._exposures import Catalog, Lender
from ibpy.transfer._inbox import Inbox
from ibpy.transfer._leases import Leases
from ibpy.transfer._options import Limits
from ibpy.transfer._outbox import Outbox
from ibpy.transfer._protocol import Protocol
from ibpy.transfer._queues import CHUNK, Queues
from ibpy.verbs import Completion, QPState, Status
from ibpy.verbs._internal import describe_failure

T = TypeVar("T")

log = logging.getLogger("ibpy.transfer")

_STANDBY = 0.005
"""Seconds for which the background task leaves the CQ to callers that have just polled it."""


def set_up(conn: Connection) -> None:
    conn.context = Queues(conn)


class Session:
    """All of its state, and that of its parts, changes only inside `apply`.

    Attributes:
        closed: by the user, at this end.
        ending: why the connection is over, or None.
        released: the queue pair has been destroyed too, so the device touches no more memory.
        sleepers: the calls to wake at that point.
    """

    def __init__(self, conn: Connection, limits: Limits, catalog: Catalog | None) -> None:
        self.conn, self.limits, self.cq = conn, limits, conn.send_cq
        self.name = conn._peer_name
        self.queues: Queues = conn.context
        hello = frames.Hello(limits.max_unread, self.queues.ring.remote)
        self.protocol = Protocol(hello, catalog is None, limits.peer_timeout, monotonic())
        self.inbox, self.outbox, self.leases = Inbox(self), Outbox(), Leases(self)
        self.lender = Lender(self, catalog or Catalog())
        self.closed = self.released = False
        self.ending: str | None = None
        self.sleepers: set[Call] = set()
        self.on_released: Callable[[Session], object] | None = None
        self.spinner = Spinner()

        self._lock = threading.RLock()
        self._busy = self._polled = self._inherited = False
        self._channel_hold = self.cq.channel._hold()  # so that the descriptor outlives the source
        self.source = Source(self.cq.channel.fileno(), self._on_event)
        self._watching, self._standing_by = WaitQueue(self.source), WaitQueue()
        self._due = 0.0
        on_fork(self._disown)

    def start(self) -> None:
        self.conn.on_disconnect(self._on_disconnect)
        run_in_background(self._serve())

    def failure(self) -> Error:
        if self._inherited:
            return ClosedError(f"the connection to {self.name} belongs to the parent process")
        if self.closed:
            return ClosedError(f"the connection to {self.name} is closed")
        return PeerGone(f"the connection to {self.name} is over: {self.ending}")

    def apply(
        self, step: Callable[[], object] | None, poll: bool = False, arm: bool = False
    ) -> None:
        """Takes completions if asked, runs `step`, and posts whatever can go.

        An exception in here, such as Ctrl-C, may have lost a completion, so it ends the connection.
        """
        with self._lock:
            if self._busy:
                raise Error("a signal handler or finalizer cannot use a peer that it interrupted")
            try:
                self._busy = True
                if poll and self.ending is None:
                    self._polled = True
                    if arm:
                        self.cq.arm()
                    self._poll()
                if step:
                    step()
                if self.ending is None:
                    self._flush()
            except ProtocolError as error:
                self.end(f"it broke the protocol, with {error}")
            except Error as error:
                self.end(self.conn.disconnect_reason or str(error))
            except BaseException as error:
                self.end(f"{type(error).__name__} interrupted a call at a critical point")
                raise
            finally:
                self._busy = False

    def offload(self, size: int, work: Callable[[], T], then: Callable[[T], object]) -> None:
        """Registering or deregistering a large buffer must not block the caller's loop."""
        if size > CHUNK:
            with suppress(Error):  # without a thread it is merely slower
                workers.submit(lambda: self.apply(partial(then, work())))
                return
        then(work())

    def say_bye(self) -> None:
        """The peer answers once it has everything that was sent before."""
        if not self.closed:
            self.closed = True
            self.protocol.queue(frames.Bye())
            self.inbox.clear()

    def end(self, reason: str) -> None:
        """Does not wait. Calls fail once the queue pair has been released."""
        with self._lock:
            if self.released:
                return
            if self.ending is None:
                self.ending = reason
                log.info("the connection to %s is over: %s", self.name, reason)
            try:
                workers.submit(self._release)
            except Error:
                self._release()

    def wake_sleepers(self) -> None:
        for call in self.sleepers.copy():
            call.wake()

    def _poll(self) -> None:
        queues, receive = self.queues, self.protocol.receive
        for done in self.cq.poll(self.cq.size):
            now = self.spinner.last_traffic = monotonic()
            if not done.ok:
                self._failed(done)
            elif not done.is_recv:
                queues.batch_completed()
            else:
                slot = done.wr_id
                packet = queues.slots_view[slot : slot + done.byte_len]
                frame = receive(packet, queues.ring_view, now)
                if self.ending is None:
                    queues.post_slot(slot)
                if type(frame) is bytes:
                    self.inbox.add(frame)
                elif frame is not None:
                    self._dispatch(frame)  # type: ignore[arg-type]

    def _dispatch(self, frame: frames.Frame) -> None:
        match frame:
            case frames.Offer():
                self.inbox.offered(frame)
            case frames.Taken() | frames.Dropped():
                self.outbox.answered(frame.number, type(frame) is frames.Taken)
            case frames.Recall():
                self.inbox.recalled(frame.number)
            case frames.Lookup():
                self.lender.look_up(frame.name)
            case frames.Release():
                self.lender.released(frame.name)
            case frames.Grant() | frames.Refusal():
                self.leases.answered(frame)
            case frames.Revoke():
                self.leases.revoked(frame.name)
            case frames.Hello():
                self.wake_sleepers()
            case frames.Bye() if self.ending is None:
                if not self.closed:
                    self.protocol.queue(frame)
                    self._post_frames()
                self.end("the peer has closed it")

    def _failed(self, done: Completion) -> None:
        """A flush is only an effect, and `ibpy.cm` will name the cause."""
        if done.status is not Status.WR_FLUSH_ERR and self.ending is None:
            self.end(describe_failure(done.opcode, done.status))

    def _flush(self) -> None:
        if self.outbox.waiting and not self.closed:
            self._post_frames()
            self.outbox.post()
        self._post_frames()
        if self.queues.moves:
            self.queues.post_moves()

    def _post_frames(self) -> None:
        protocol, queues = self.protocol, self.queues
        while queues.has_room() and (packet := protocol.next_packet()):
            queues.post_packet(packet, protocol.peer)

    def _on_event(self) -> None:
        self.apply(self._take_events)
        self._watching.wake_all()

    def _take_events(self) -> None:
        """Arming promises an event only for later completions, so a poll follows it."""
        while not self.released and self.cq.channel._take_event():
            pass
        if self.ending is None:
            self.cq.arm()
            self._poll()

    async def _serve(self) -> None:
        while self.ending is None:
            standby = self._polled
            self.apply(self._keep_time, poll=True, arm=not standby)
            self._polled = False
            if standby:
                await self._standing_by.until(lambda: self.ending, monotonic() + _STANDBY)
            else:
                await self._watching.until(self._needs_attention, self._due)

    def _needs_attention(self) -> bool | None:
        sooner = self.inbox.next_buffering() < self._due
        return self._polled or sooner or self.ending is not None or None

    def _keep_time(self) -> None:
        if self.ending is not None:
            return
        now = monotonic()
        if (due := self.protocol.expire(now)) is None:
            self.end(f"the peer was silent for {self.limits.peer_timeout:g} s")
        self.inbox.buffer_offers(now)
        self._due = min(due or math.inf, self.inbox.next_buffering())

    def _on_disconnect(self, conn: Connection) -> None:
        with self._lock:
            self.apply(None, poll=True)  # what arrived before the end is still delivered
            self.ending = self.ending or conn.disconnect_reason
        self._release()

    def _release(self) -> None:
        with self._lock:
            if self.released:
                return
            self.source.close()
            self._destroy_queue_pair()
            self._channel_hold.release()
            self.queues.close()
            self.released = True
            lent = self.lender.take_all()
        for lending in lent:
            lending.close()
        self._watching.wake_all()
        self._standing_by.wake_all()
        self.wake_sleepers()
        if on_released := self.on_released:
            self.on_released = None
            on_released(self)

    def _destroy_queue_pair(self) -> None:
        qp = self.conn.qp
        with suppress(Error):
            qp.modify(QPState.ERR)
        self.conn.close()
        # A close takes effect with the last hold, and the connection's monitor may have one.
        give_up = monotonic() + 1
        while qp._parents and monotonic() < give_up:
            time.sleep(0.001)

    def _disown(self) -> None:
        """In a forked child, which may have found the lock held."""
        self._lock, self._busy = threading.RLock(), False
        self._inherited = self.closed = self.released = True
        self.ending = "it belongs to the parent process"
