"""The two ends of one RMPP transfer. Each takes packets and the time, and returns packets.

The sender may send the segments up to the end of its window, which starts at 1. The receiver
acknowledges the highest segment that it has in order, and moves the window on. When no
acknowledgement brings progress in time, the sender goes back to the last acknowledged segment.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ibpy._errors import InvalidArgument
from ibpy._text import in_range
from ibpy.mad._errors import TransferError
from ibpy.mad._wire import HEADER, MAD_SIZE, RESPONSE, RMPP_DATA_OFFSET

VERSION = 1
DATA, ACK, STOP, ABORT = 1, 2, 3, 4
ACTIVE, FIRST, LAST = 1, 2, 4

WINDOW = 64
FIRST_WAIT, MAX_WAIT = 0.1, 2.0
"""Seconds that a sender waits for progress; the wait doubles with each resend."""
RESENDS = 8
MAX_SILENCE = 15.0
"""A receiver gives up after this many seconds without a segment: the sender has, by then."""

_RMPP_HEADER = struct.Struct(">BBBBII")
_NO_RESPONSE_TIME = 0x1F << 3
PAYLOAD_START = HEADER.size + _RMPP_HEADER.size


class Status(IntEnum):
    OUT_OF_RESOURCES = 1
    TOOK_TOO_LONG = 118
    INCONSISTENT_LENGTH = 119
    INCONSISTENT_FIRST_FLAG = 120
    BAD_TYPE = 121
    WINDOW_TOO_SMALL = 122
    SEGMENT_TOO_BIG = 123
    ILLEGAL_STATUS = 124
    UNSUPPORTED_VERSION = 125
    TOO_MANY_RETRIES = 126
    UNSPECIFIED = 127


_MEANINGS = {int(status): status.name.lower().replace("_", " ") for status in Status}


@dataclass(frozen=True, slots=True, kw_only=True)
class RmppLimits:
    """What an agent's own RMPP may use. A peer that wants more is sent STOP or ABORT."""

    size: int = 16 << 20
    """Bytes in one message, headers included."""
    seconds: float = 40.0
    """For one transfer, from start to finish."""
    transfers: int = 32
    """Under way at once, in each direction."""

    def __post_init__(self) -> None:
        in_range("size", self.size, MAD_SIZE, 2**30)
        in_range("transfers", self.transfers, 1, 4096)
        if not self.seconds > 0:
            raise InvalidArgument(f"seconds must be above 0, not {self.seconds}")


class Header(NamedTuple):
    version: int
    type: int
    flags: int
    status: int
    segment: int
    length: int
    """In an ACK, the new end of the window."""

    @classmethod
    def of(cls, packet: bytes) -> Header:
        return cls._make(_RMPP_HEADER.unpack_from(packet, HEADER.size))


def is_active(packet: bytes) -> bool:
    """Whether a MAD is part of a transfer. ibsim sets Active alone, on what is a plain MAD."""
    return (
        len(packet) >= PAYLOAD_START
        and packet[26] & ACTIVE != 0
        and packet[1] in RMPP_DATA_OFFSET
        and (packet[24] != 0 or packet[25] != 0)
    )


def with_header(
    message: bytes, type: int, flags: int = 0, segment: int = 0, length: int = 0, status: int = 0
) -> bytes:
    header = _RMPP_HEADER.pack(
        VERSION, type, _NO_RESPONSE_TIME | ACTIVE | flags, status, segment, length
    )
    return message[: HEADER.size] + header + message[PAYLOAD_START:]


def reversed_headers(packet: bytes) -> bytes:
    """A packet's headers as the other end of its transfer sends them."""
    return packet[:3] + bytes([packet[3] ^ RESPONSE]) + packet[4 : RMPP_DATA_OFFSET[packet[1]]]


def control(headers: bytes, type: int, segment: int = 0, window: int = 0, status: int = 0) -> bytes:
    return with_header(headers, type, 0, segment, window, status).ljust(MAD_SIZE, b"\0")


class _End:
    """What both ends share: the time limit, and the ways in which a transfer fails."""

    def __init__(self, headers: bytes, now: float, limits: RmppLimits) -> None:
        self.headers = headers
        """Those of the packets that this end sends."""
        self.finished = False
        self.error: TransferError | None = None
        self.deadline = self._give_up_at = now + limits.seconds

    def _fail(self, status: Status) -> list[bytes]:
        self.finished = True
        self.error = TransferError(f"the RMPP transfer failed: {_MEANINGS[status]}", status)
        type = STOP if status == Status.OUT_OF_RESOURCES else ABORT
        return [control(self.headers, type, status=status)]

    def _refuse(self, header: Header, expected_type: int) -> list[bytes] | None:
        """Ends the transfer unless `header` is a sound one of the expected type."""
        if header.version != VERSION:
            return self._fail(Status.UNSUPPORTED_VERSION)
        if header.type in (STOP, ABORT):
            meaning = _MEANINGS.get(header.status, f"status {header.status}")
            self.finished = True
            self.error = TransferError(
                f"the peer ended the RMPP transfer: {meaning}", header.status
            )
            return []
        if header.type != expected_type:
            return self._fail(Status.BAD_TYPE)
        return self._fail(Status.ILLEGAL_STATUS) if header.status else None


class Sender(_End):
    def __init__(self, message: bytes, now: float, limits: RmppLimits) -> None:
        offset = RMPP_DATA_OFFSET[message[1]]
        super().__init__(message[:offset].ljust(offset, b"\0"), now, limits)
        self._data = message[offset:]
        self._step = MAD_SIZE - offset
        self._count = max(1, -(-len(self._data) // self._step))
        self._acknowledged = self._sent = self._resends = 0
        self._window_end = 1

    def start(self, now: float) -> list[bytes]:
        return self._fill_window(now)

    def receive(self, packet: bytes, now: float) -> list[bytes]:
        header = Header.of(packet)
        if (refusal := self._refuse(header, ACK)) is not None:
            return refusal
        segment, window_end = header.segment, header.length
        if window_end < segment:
            return self._fail(Status.WINDOW_TOO_SMALL)
        if segment > min(self._count, self._window_end):
            return self._fail(Status.SEGMENT_TOO_BIG)
        stale = segment < self._acknowledged or window_end < self._window_end
        if stale or (segment, window_end) == (self._acknowledged, self._window_end):
            return []
        self._acknowledged, self._window_end, self._resends = segment, window_end, 0
        self._sent = max(self._sent, segment)
        self.finished = segment == self._count
        return self._fill_window(now)

    def expire(self, now: float) -> list[bytes]:
        if now >= self._give_up_at:
            return self._fail(Status.TOOK_TOO_LONG)
        if self._resends == RESENDS:
            return self._fail(Status.TOO_MANY_RETRIES)
        self._resends += 1
        self._sent = self._acknowledged
        return self._fill_window(now)

    def _fill_window(self, now: float) -> list[bytes]:
        wait = min(FIRST_WAIT * 2**self._resends, MAX_WAIT)
        self.deadline = min(now + wait, self._give_up_at)
        first, self._sent = self._sent + 1, min(self._window_end, self._count)
        return [self._segment(number) for number in range(first, self._sent + 1)]

    def _segment(self, number: int) -> bytes:
        data = self._data[(number - 1) * self._step : number * self._step]
        class_header = len(self.headers) - PAYLOAD_START
        flags = length = 0
        if number == self._count:
            flags, length = LAST, class_header + len(data)
        if number == 1:
            flags, length = flags | FIRST, class_header * self._count + len(self._data)
        return with_header(self.headers + data, DATA, flags, number, length).ljust(MAD_SIZE, b"\0")


class Receiver(_End):
    def __init__(self, first: bytes, now: float, limits: RmppLimits) -> None:
        super().__init__(reversed_headers(first), now, limits)
        self._offset = len(self.headers)
        self._limit = limits.size
        self._message = bytearray(first[: self._offset])
        self._early: dict[int, bytes] = {}
        self._received = 0
        self._window_end = 1

    def take(self) -> bytes:
        """The whole message, once the transfer has finished without an error."""
        message, self._message = bytes(self._message), bytearray()
        self._early.clear()
        return message

    def receive(self, packet: bytes, now: float) -> list[bytes]:
        """After the last segment, this goes on acknowledging it, since that ACK may be lost."""
        header = Header.of(packet)
        if self.finished:
            return [self._ack()] if header.type == DATA and not self.error else []
        if (refusal := self._refuse(header, DATA)) is not None:
            return refusal
        if bool(header.flags & FIRST) != (header.segment == 1):
            return self._fail(Status.INCONSISTENT_FIRST_FLAG)
        if header.segment == 1 and self._announced_size(header) > self._limit:
            return self._fail(Status.OUT_OF_RESOURCES)
        if header.segment > self._window_end:
            return []
        if header.segment <= self._received:
            return [self._ack()]
        self.deadline = min(now + MAX_SILENCE, self._give_up_at)
        self._early[header.segment] = packet
        return self._append_in_order()

    def expire(self, now: float) -> list[bytes]:
        return self._fail(Status.TOOK_TOO_LONG)

    def _announced_size(self, first: Header) -> int:
        segments = -(-first.length // (MAD_SIZE - PAYLOAD_START))
        return self._offset + first.length - segments * (self._offset - PAYLOAD_START)

    def _append_in_order(self) -> list[bytes]:
        while not self.finished and (packet := self._early.pop(self._received + 1, None)):
            header = Header.of(packet)
            end = PAYLOAD_START + header.length if header.flags & LAST else MAD_SIZE
            if not self._offset <= end <= min(len(packet), MAD_SIZE):
                return self._fail(Status.INCONSISTENT_LENGTH)
            if len(self._message) + end - self._offset > self._limit:
                return self._fail(Status.OUT_OF_RESOURCES)
            self._message += packet[self._offset : end]
            self._received += 1
            self.finished = bool(header.flags & LAST)
        if self._received == self._window_end:
            self._window_end += WINDOW
        elif not self.finished:
            return []
        return [self._ack()]

    def _ack(self) -> bytes:
        return control(self.headers, ACK, self._received, self._window_end)
