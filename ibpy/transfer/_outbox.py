"""Sending messages. A small one is copied out. A large one is offered, for the peer to read."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from typing import TYPE_CHECKING

from ibpy._errors import Error
from ibpy.transfer._calls import Call
from ibpy.transfer._frames import Recall
from ibpy.transfer._protocol import MAX_BODY
from ibpy.transfer._queues import lend
from ibpy.verbs import Access
from ibpy.verbs._internal import Loan

if TYPE_CHECKING:
    from ibpy.transfer._session import Session

_READABLE = int(Access.REMOTE_READ)


class Outbox:
    """Messages leave in the order of their calls."""

    def __init__(self) -> None:
        self.waiting: OrderedDict[Send, None] = OrderedDict()
        self.offered: dict[int, Send] = {}
        self.numbers = itertools.count()

    def post(self) -> None:
        while self.waiting and (send := next(iter(self.waiting))).post():
            self.waiting.pop(send, None)

    def answered(self, number: int, taken: bool) -> None:
        if send := self.offered.pop(number, None):
            send.let_go(taken)


class Send(Call):
    _queued = _working = _stopped = False
    _loan: Loan | None = None
    _number: int | None = None

    def __init__(self, session: Session, message: memoryview) -> None:
        self.session, self._message = session, message

    def advance(self) -> None:
        session = self.session
        if session.released:
            self.let_go(False, session.failure())
        elif not (self._queued or self.abandoned):
            self._queued = True
            if session.outbox.waiting or session.ending is not None or not self.post():
                session.outbox.waiting[self] = None

    def abandon(self) -> None:
        self.abandoned = True
        if self._number is None:
            self.let_go(False)
        elif self._number in self.session.outbox.offered:
            self.session.protocol.queue(Recall(self._number))

    def awaited(self) -> str:
        wanted = "have room for" if self._number is None else "receive"
        return f"{self.session.name} to {wanted} the message; none of it was delivered"

    def post(self) -> bool:
        """Returns whether the next message may have its turn."""
        session, size = self.session, len(self._message)
        if size > MAX_BODY and not (self._loan or self._working):
            self._working = True
            session.offload(size, self._register, self._registered)
        if self._stopped:
            return True
        if self._working or not session.queues.has_room():
            return False
        protocol = session.protocol
        if self._loan is None:
            if packet := protocol.message(self._message):
                session.queues.post_packet(packet, protocol.peer)
                self._stopped = True
                self.succeed()
                self.wake()
        elif packet := protocol.offer(number := next(session.outbox.numbers), self._loan.remote):
            self._number, session.outbox.offered[number] = number, self
            session.queues.post_packet(packet, protocol.peer)
        return packet is not None

    def let_go(self, delivered: bool, error: Error | None = None) -> None:
        if not self._stopped:
            self._stopped, self.succeeded, self.error = True, delivered, error
            self.session.outbox.waiting.pop(self, None)
        if not self._working:
            self._deregister()

    def _register(self) -> Loan | Error:
        return lend(self.session.conn.pd, self._message, _READABLE)

    def _registered(self, loan: Loan | Error) -> None:
        self._working = False
        if isinstance(loan, Error):
            self.let_go(False, self.session.failure() if self.session.conn.closed else loan)
            return
        self._loan = loan
        if self._stopped:
            self._deregister()

    def _deregister(self) -> None:
        if loan := self._loan:
            self._loan, self._working = None, True
            self.session.offload(len(loan), loan.close, self._deregistered)
        else:
            self._deregistered(None)

    def _deregistered(self, _: None) -> None:
        self.over = True
        self.wake()
