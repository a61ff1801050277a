"""One end of the protocol, without I/O or a clock: packets go in, and frames and packets come out.

A packet is one send, into one of the receiver's SLOTS. A body that does not fit a slot is first
written to the receiver's ring, at a place that both ends work out. Three things are spent by
sending, and each packet's header returns what has become free of them:

    slots    free as soon as the packet has been parsed
    ring     likewise
    window   the bytes of messages that may lie unread; free once the user has received them

So a full window holds up messages, and never the frames that keep the connection going.
"""

from __future__ import annotations

import struct
from collections import deque
from typing import TypeAlias

from ibpy.transfer import _frames
from ibpy.transfer._errors import ProtocolError
from ibpy.transfer._frames import (
    CREDIT,
    KIND_OF,
    MESSAGE,
    Blocked,
    Dropped,
    Frame,
    Grant,
    Hello,
    Lookup,
    Offer,
    Ping,
    Recall,
    Refusal,
    Release,
    Revoke,
    Taken,
)
from ibpy.verbs import RemoteRegion

HEADER = struct.Struct("!BBIIQ")  # kind, slots, the body's length, ring, window
SLOTS, SLOT_SIZE = 64, 512
RING_SIZE, MAX_BODY = 256 << 10, 64 << 10
MIN_WINDOW = 2 * MAX_BODY
MESSAGE_OVERHEAD = 256
"""What each message costs of the window besides its bytes, so that empty ones are limited too."""
MAX_ANSWERS = 8192
MAX_IN_SLOT = SLOT_SIZE - HEADER.size

# siw can hold a connection's first packet up until a second follows.
_HELLO_PATIENCE = 0.25

Body: TypeAlias = bytes | memoryview
Packet: TypeAlias = tuple[bytes, Body, int | None]
"""The header, the body, and the body's place in the ring if it does not follow the header."""

# An exchange is about one offer or one array. Its state is the last frame in it, and this table
# has the frames that may follow. An exchange is over after a frame that the table does not list.
_MAY_FOLLOW: dict[type | None, tuple[type, ...]] = {
    None: (Offer, Lookup),
    Offer: (Taken, Recall),
    Recall: (Taken, Dropped),
    Lookup: (Grant, Refusal),
    Grant: (Revoke,),
    Revoke: (Release,),
}
_FROM_INITIATOR = {Offer, Recall, Lookup, Release}
_ANSWERS = {Taken, Dropped, Grant, Refusal, Release}
_Exchanges: TypeAlias = dict[int | str, type]


def cost(size: int, window: int) -> int:
    """A message that could never fit the window stays with its sender until it is asked for."""
    return size + MESSAGE_OVERHEAD if size + MESSAGE_OVERHEAD <= window else MESSAGE_OVERHEAD


def _place(position: int, length: int) -> tuple[int, int]:
    """Where in the ring the next body goes, and what it spends. A body never wraps."""
    if position + length <= RING_SIZE:
        return position, length
    return 0, RING_SIZE - position + length


class Protocol:
    """Attributes:
    peer: the other end's Hello, once that has arrived.
    """

    def __init__(self, hello: Hello, is_client: bool, patience: float, now: float) -> None:
        self.peer: Hello | None = None
        self._window = hello.window
        self._may_speak = is_client  # on iWARP the client must send first
        self._answers: deque[tuple[int, bytes]] = deque([(KIND_OF[Hello], _frames.pack(hello))])
        self._requests: deque[tuple[int, bytes]] = deque()
        self._ours: _Exchanges = {}
        self._theirs: _Exchanges = {}

        # Sending: what may still be spent.
        self._slots, self._ring, self._room = SLOTS, RING_SIZE, 0
        self._write_position = 0
        self._said_blocked = False

        # Receiving: what is free but not yet returned, and what the peer has spent of the window.
        self._slots_owed = self._ring_owed = self._window_owed = self._window_spent = 0
        self._read_position = 0
        self._owes_packet = self._peer_is_blocked = False

        self._patience = patience
        self._quiet_since = now
        self._pinged_at: float | None = None

    # Receiving

    def receive(self, packet: memoryview, ring: memoryview, now: float) -> bytes | Frame | None:
        """Returns a message, a frame to act on, or None. The slot is free afterwards."""
        try:
            kind, slots, length, ring_bytes, window = HEADER.unpack_from(packet)
        except struct.error:
            raise ProtocolError("a packet without a header") from None
        if length <= MAX_IN_SLOT:
            body = packet[HEADER.size :].tobytes()
        else:
            start, spent = _place(self._read_position, length)
            body = ring[start : start + length].tobytes()
            self._read_position = start + length
            self._ring_owed += spent
        if len(body) != length or length > MAX_BODY:
            raise ProtocolError(f"a packet that claims a body of {length} bytes")
        self._quiet_since, self._pinged_at = now, None
        self._slots_owed += 1
        self._slots += slots
        self._ring += ring_bytes
        if self._slots > SLOTS or self._ring > RING_SIZE:
            raise ProtocolError("more credit than was spent")
        if self._slots_owed > SLOTS or self._ring_owed > RING_SIZE:
            raise ProtocolError("a packet without credit")
        if self.peer is None:
            return self._greeted(_frames.unpack(kind, body))
        if window:
            self._room += window
            self._said_blocked = False
            if self._room > self.peer.window:
                raise ProtocolError("more credit than was spent")
        if kind == MESSAGE:
            self._admit(length + MESSAGE_OVERHEAD)
            return body
        return None if kind == CREDIT else self._receive_frame(_frames.unpack(kind, body))

    def consumed(self, size: int) -> None:
        """A message of that size has left the inbox."""
        self._window_owed += cost(size, self._window)
        self._owes_packet |= self._peer_is_blocked

    def may_buffer(self, size: int) -> bool:
        """Whether an offer of that size has paid for its bytes."""
        return cost(size, self._window) > size

    def _greeted(self, frame: Frame) -> Hello:
        if not isinstance(frame, Hello):
            raise ProtocolError(f"a {type(frame).__name__} before its Hello")
        if frame.window < MIN_WINDOW or frame.ring.length != RING_SIZE:
            raise ProtocolError("a Hello with too small a window or a wrong ring")
        self.peer, self._room, self._may_speak = frame, frame.window, True
        return frame

    def _admit(self, spent: int) -> None:
        self._window_spent += spent
        if self._window_spent > self._window:
            raise ProtocolError("a message for which there was no room")

    def _receive_frame(self, frame: Frame) -> Frame | None:
        if len(self._answers) > MAX_ANSWERS:
            raise ProtocolError("requests without taking the answers")
        match frame:
            case Offer():
                if frame.data.length <= MAX_BODY:
                    raise ProtocolError("an Offer of a small message")
                self._admit(cost(frame.data.length, self._window))
            case Recall() if frame.number not in self._theirs:
                return None  # it has crossed our Taken
            case Ping():
                self._owes_packet = True
                return None
            case Blocked():
                self._peer_is_blocked = True
                self._owes_packet |= self._window_owed > 0
                return None
            case Hello():
                raise ProtocolError("a second Hello")
        _advance(self._theirs if type(frame) in _FROM_INITIATOR else self._ours, frame)
        return frame

    # Sending

    def queue(self, frame: Frame) -> None:
        """For all but messages and offers. The frame comes out of a later `next_packet`."""
        frame_class = type(frame)
        _advance(self._ours if frame_class in _FROM_INITIATOR else self._theirs, frame)
        queue = self._answers if frame_class in _ANSWERS else self._requests
        queue.append((KIND_OF[frame_class], _frames.pack(frame)))

    def next_packet(self) -> Packet | None:
        """The next queued frame or else any credit that is due, if it can be sent now."""
        if (queue := self._answers or self._requests) and self._can_send(len(queue[0][1])):
            return self._packet(*queue.popleft())
        # A sender is short of the ring only when over half of it is spent, as a body is a quarter.
        half_spent = self._slots_owed >= SLOTS // 2 or self._ring_owed >= RING_SIZE // 2
        # The last slot is kept for returning one, or both ends could be left without any.
        if (half_spent or self._owes_packet) and self._slots > (0 if self._slots_owed else 1):
            return self._packet(CREDIT, b"")
        return None

    def message(self, body: Body) -> Packet | None:
        """A message of up to MAX_BODY bytes, unless it has to wait. Hello and answers go first."""
        length = len(body)
        if not self._answers and self._can_send(length) and self._spend(length + MESSAGE_OVERHEAD):
            return self._packet(MESSAGE, body)
        return None

    def offer(self, number: int, data: RemoteRegion) -> Packet | None:
        """A larger message, unless it has to wait."""
        if not self.peer or self._answers or not self._can_send(0):
            return None
        if self._spend(cost(data.length, self.peer.window)):
            _advance(self._ours, frame := Offer(number, data))
            return self._packet(KIND_OF[Offer], _frames.pack(frame))
        return None

    def _can_send(self, length: int) -> bool:
        if length > MAX_IN_SLOT and _place(self._write_position, length)[1] > self._ring:
            return False
        return self._slots > 1 and self._may_speak

    def _spend(self, amount: int) -> bool:
        if amount <= self._room:
            self._room -= amount
            return True
        if self.peer and not self._said_blocked:
            self._said_blocked = True
            self.queue(Blocked())
        return False

    def _packet(self, kind: int, body: Body) -> Packet:
        length, start = len(body), None
        if length > MAX_IN_SLOT:
            start, spent = _place(self._write_position, length)
            self._write_position = start + length
            self._ring -= spent
        self._slots -= 1
        header = HEADER.pack(kind, self._slots_owed, length, self._ring_owed, self._window_owed)
        if self._window_owed:
            self._window_spent -= self._window_owed
            self._peer_is_blocked = False
        self._slots_owed = self._ring_owed = self._window_owed = 0
        self._owes_packet = False
        return header, body, start

    # Silence

    def expire(self, now: float) -> float | None:
        """Pings a quiet peer. Returns when to call again, or None if the peer has fallen silent.

        The verdict counts from the ping, so an end that was itself stalled blames nobody.
        """
        ping_after = self._patience / 3 if self.peer else min(self._patience / 3, _HELLO_PATIENCE)
        if self._pinged_at is None:
            if now < self._quiet_since + ping_after:
                return self._quiet_since + ping_after
            self._pinged_at = now
            self.queue(Ping())
        verdict_at = self._pinged_at + self._patience * 2 / 3
        return verdict_at if now < verdict_at else None


def _advance(exchanges: _Exchanges, frame: Frame) -> None:
    subject = getattr(frame, "number", None)
    if subject is None and (subject := getattr(frame, "name", None)) is None:
        return
    if type(frame) not in _MAY_FOLLOW[exchanges.pop(subject, None)]:
        raise ProtocolError(f"a {type(frame).__name__} out of turn")
    if type(frame) in _MAY_FOLLOW:
        exchanges[subject] = type(frame)
