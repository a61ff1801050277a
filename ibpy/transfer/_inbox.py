"""Receiving messages. One counts as delivered only when it is in its caller's hands, or in ours."""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from ibpy._errors import InvalidArgument
from ibpy._text import format_size
from ibpy.transfer._arrays import new_message
from ibpy.transfer._calls import Call
from ibpy.transfer._frames import Dropped, Offer, Taken
from ibpy.transfer._queues import Move

if TYPE_CHECKING:
    from ibpy.transfer._session import Session

_BUFFER_AFTER = 0.005
"""Seconds for which an offer waits for a `recv`, which could spare it a copy."""


class _Offered:
    """A large message. It is read into a caller's buffer, for `reader`, or into `data`."""

    move: Move | None = None
    reader: Receive | None = None
    data = b""
    error: Exception | None = None
    recalled = taken = False

    def __init__(self, offer: Offer) -> None:
        self.number, self.remote = offer.number, offer.data

    def __len__(self) -> int:
        return len(self.remote)


class Inbox:
    """Attributes:
    messages: in order of arrival.
    receivers: the calls that wait. A change wakes the first, which wakes the next as it leaves.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.messages: deque[bytes | _Offered] = deque()
        self.receivers: OrderedDict[Receive, None] = OrderedDict()
        self._offers: dict[int, _Offered] = {}
        self._to_buffer: dict[_Offered, float] = {}

    def add(self, message: bytes | _Offered) -> None:
        if not self._session.closed:
            self.messages.append(message)
            if self.receivers:
                self.wake_receiver()

    def clear(self) -> None:
        self.messages.clear()
        self._to_buffer.clear()

    def wake_receiver(self) -> None:
        for call in self.receivers:
            call.wake()
            break

    def offered(self, offer: Offer) -> None:
        message = self._offers[offer.number] = _Offered(offer)
        self.add(message)
        if self._session.protocol.may_buffer(offer.data.length):
            self._to_buffer[message] = monotonic() + _BUFFER_AFTER

    def recalled(self, number: int) -> None:
        message = self._offers.pop(number)
        message.recalled = True
        self._to_buffer.pop(message, None)
        if message in self.messages:
            self.messages.remove(message)
        self._session.protocol.consumed(len(message))
        if message.move and message.move.busy:
            self._session.queues.halt(message.move)
        else:
            self._read_ended(message)

    def next_buffering(self) -> float:
        return min(self._to_buffer.copy().values(), default=math.inf)

    def buffer_offers(self, now: float) -> None:
        """Frees the senders of messages that fit the window, if nobody is receiving."""
        for message, due in list(self._to_buffer.items()):
            if due <= now and self.receivers:
                self._to_buffer[message] = now + _BUFFER_AFTER
            elif due <= now:
                self.buffer(message)

    def buffer(self, message: _Offered) -> None:
        self._to_buffer.pop(message, None)
        try:
            message.data, view = new_message(len(message))
        except (MemoryError, OverflowError):
            message.error = MemoryError(f"no memory for a message of {format_size(len(message))}")
        else:
            self.read(message, view)

    def read(self, message: _Offered, into: memoryview) -> None:
        message.move = Move(into, message.remote, None, True, partial(self._read_ended, message))
        self._session.queues.start(message.move)

    def take(self, message: _Offered) -> None:
        message.taken = True
        del self._offers[message.number]
        self._to_buffer.pop(message, None)
        self._session.protocol.queue(Taken(message.number))

    def _read_ended(self, message: _Offered) -> None:
        move, message.move = message.move, None
        if message.recalled:
            self._session.protocol.queue(Dropped(message.number))
        elif move and not message.reader:
            if move.done == move.size:
                self.take(message)
            else:
                message.data, message.error = b"", move.error
        if message.reader:
            message.reader.wake()
        self.wake_receiver()


class Receive(Call):
    _reading: tuple[_Offered, Move] | None = None

    def __init__(self, session: Session, into: memoryview | None) -> None:
        self.session, self._into = session, into

    def advance(self) -> None:
        session = self.session
        if self._reading and not self._reading_ended(*self._reading):
            return
        messages = session.inbox.messages
        while session.released and messages and _is_lost(messages[0]):
            messages.popleft()
        if messages and not self.abandoned:
            self._take(messages[0])
        elif session.released:
            self.finish(session.failure())
        elif self.abandoned:
            self.finish()
        if not self.over:
            session.inbox.receivers[self] = None

    def abandon(self) -> None:
        self.abandoned = True
        if self._reading and not self.session.released:
            self.session.queues.halt(self._reading[1])

    def deserves_overtime(self) -> bool:
        """Or a loop of short timeouts would start on a large message again and again."""
        return self._reading is not None

    def awaited(self) -> str:
        return f"a message from {self.session.name}"

    def finish(self, error: Exception | None = None) -> None:
        self.over, self.error = True, error
        inbox = self.session.inbox
        if inbox.receivers:
            inbox.receivers.pop(self, None)
            if inbox.messages or self.session.released:
                inbox.wake_receiver()

    def _take(self, message: bytes | _Offered) -> None:
        session, into, size = self.session, self._into, len(message)
        if size > (session.limits.max_alloc if into is None else len(into)):
            self.finish(self._too_large(size))
        elif isinstance(message, bytes):
            self._deliver(message)
        elif message.taken:
            self._deliver(message.data)
        elif message.move or message.reader or session.ending is not None:
            return
        elif into is not None:
            message.reader = self
            session.inbox.read(message, into[:size])
            assert message.move
            self._reading = message, message.move
        else:
            if not message.error:
                session.inbox.buffer(message)
            if error := message.error:
                message.error = None
                self.finish(error)

    def _deliver(self, data: bytes) -> None:
        self.session.inbox.messages.popleft()
        self.session.protocol.consumed(len(data))
        if self._into is None:
            self.succeed(data)
        else:
            self._into[: len(data)] = data
            self.succeed(len(data))

    def _reading_ended(self, message: _Offered, move: Move) -> bool:
        """Returns whether to look at the inbox afresh."""
        session = self.session
        if move.busy and not session.released:
            return False
        self._reading = message.reader = None
        move.local.release()
        if message.recalled or self.abandoned or session.closed:
            return True
        if move.done == move.size:
            session.inbox.take(message)
            session.inbox.messages.popleft()
            session.protocol.consumed(move.size)
            self.succeed(move.size)
        elif move.error:
            self.finish(move.error)
        return not self.over

    def _too_large(self, size: int) -> InvalidArgument:
        limit = f"max_alloc is {format_size(self.session.limits.max_alloc)}"
        room = limit if self._into is None else f"into has only {len(self._into)}"
        return InvalidArgument(
            f"the next message from {self.session.name} has {size} bytes, but {room}; it is "
            "still there, so receive it into= a buffer of that size, or close the peer"
        )


def _is_lost(message: bytes | _Offered) -> bool:
    """After the connection has ended. A reader settles its own message."""
    return isinstance(message, _Offered) and not (message.taken or message.reader)
