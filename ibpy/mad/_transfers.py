"""All the RMPP transfers of one agent: which packet belongs to which, and how many there may be."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from ibpy._errors import QueueFull
from ibpy.mad import _rmpp
from ibpy.mad._errors import Drop, TransferError
from ibpy.mad._rmpp import Receiver, RmppLimits, Sender
from ibpy.mad._wire import LOW_TID, RESPONSE, RMPP_DATA_OFFSET, Address, port_of

FINISHED_SECONDS, FINISHED_COUNT = 10.0, 256
"""How long, and how many, received transfers are kept to repeat their last ACK."""


class _Sending(NamedTuple):
    end: Sender
    peer: Address
    done: Callable[[TransferError | None, float], None]


class _Receiving(NamedTuple):
    end: Receiver
    peer: Address
    done: Callable[[bytes | TransferError, float], None]


def _key(packet: bytes, source: Address) -> Hashable:
    """Names the transfer of an arriving packet. A response bit means that the ID is ours."""
    tid = int.from_bytes(packet[8:16])
    return port_of(source), source.qpn, packet[3], tid & LOW_TID if packet[3] & RESPONSE else tid


class Transfers:
    """Packets leave through `emit`. A transfer's `done` is called once, with the time."""

    def __init__(self, emit: Callable[[bytes, Address], None], limits: RmppLimits) -> None:
        self._emit = emit
        self._limits = limits
        self._sending: dict[Hashable, _Sending] = {}
        self._receiving: dict[Hashable, _Receiving] = {}
        self._finished: dict[Hashable, tuple[Receiver, float]] = {}

    @property
    def deadline(self) -> float:
        return min((transfer.end.deadline for transfer in self._all()), default=math.inf)

    def send(
        self,
        message: bytes,
        to: Address,
        now: float,
        done: Callable[[TransferError | None, float], None],
    ) -> None:
        sender = Sender(message, now, self._limits)
        key = _key(_rmpp.reversed_headers(sender.headers), to)
        if key in self._sending:
            raise QueueFull(f"a message with this transaction ID is still on its way to {to}")
        if len(self._sending) >= self._limits.transfers:
            raise QueueFull(f"{len(self._sending)} RMPP transfers are being sent, the limit")
        self._sending[key] = _Sending(sender, to, done)
        self._after_sender(key, sender.start(now), now)

    def resume(self, packet: bytes, source: Address, now: float) -> Drop | bool:
        """Feeds a packet to its transfer. False means that it has none."""
        key = _key(packet, source)
        type = _rmpp.Header.of(packet).type
        if type != _rmpp.DATA and key in self._sending:
            self._after_sender(key, self._sending[key].end.receive(packet, now), now)
        elif type == _rmpp.ACK:
            # A long request and its response share their key, so an ACK of the one can trail
            # into the other. Segment 0 is the ACK that turns the direction round.
            is_known = key in self._receiving or key in self._finished
            return is_known and (_rmpp.Header.of(packet).segment == 0 or Drop.DUPLICATE)
        elif key in self._receiving:
            self._after_receiver(key, self._receiving[key].end.receive(packet, now), now)
        elif key in self._finished and now < self._finished[key][1]:
            self._emit_all(self._finished[key][0].receive(packet, now), source)
            return Drop.DUPLICATE
        else:
            return False
        return True

    def accept(
        self,
        packet: bytes,
        source: Address,
        now: float,
        done: Callable[[bytes | TransferError, float], None],
    ) -> Drop | None:
        """Starts to receive a message that somebody wants."""
        header = _rmpp.Header.of(packet)
        if len(packet) < RMPP_DATA_OFFSET[packet[1]]:
            return Drop.MALFORMED
        is_first = header.segment == 1 or header.flags & _rmpp.FIRST
        if header.type in (_rmpp.ACK, _rmpp.STOP, _rmpp.ABORT) or not is_first:
            return Drop.NO_REQUEST
        if len(self._receiving) >= self._limits.transfers:
            status = _rmpp.Status.OUT_OF_RESOURCES
            self._emit(
                _rmpp.control(_rmpp.reversed_headers(packet), _rmpp.STOP, status=status), source
            )
            return Drop.OVER_LIMIT
        key, receiver = _key(packet, source), Receiver(packet, now, self._limits)
        self._receiving[key] = _Receiving(receiver, source, done)
        self._after_receiver(key, receiver.receive(packet, now), now)
        return None

    def expire(self, now: float) -> None:
        for key, sending in list(self._sending.items()):
            if now >= sending.end.deadline:
                self._after_sender(key, sending.end.expire(now), now)
        for key, receiving in list(self._receiving.items()):
            if now >= receiving.end.deadline:
                self._after_receiver(key, receiving.end.expire(now), now)

    def abandon(self, now: float) -> None:
        """Tells every peer that its transfer is over."""
        error = TransferError("the agent was closed", _rmpp.Status.UNSPECIFIED)
        transfers = self._all()
        self._sending, self._receiving = {}, {}
        for end, peer, done in transfers:
            self._emit(_rmpp.control(end.headers, _rmpp.ABORT, status=error.status), peer)
            done(error, now)

    def _all(self) -> list[_Sending | _Receiving]:
        return [*self._sending.values(), *self._receiving.values()]

    def _emit_all(self, packets: Iterable[bytes], to: Address) -> None:
        for packet in packets:
            self._emit(packet, to)

    def _after_sender(self, key: Hashable, packets: list[bytes], now: float) -> None:
        sender, peer, done = self._sending[key]
        self._emit_all(packets, peer)
        if sender.finished:
            del self._sending[key]
            done(sender.error, now)

    def _after_receiver(self, key: Hashable, packets: list[bytes], now: float) -> None:
        receiver, peer, done = self._receiving[key]
        self._emit_all(packets, peer)
        if receiver.finished:
            del self._receiving[key]
            message = receiver.take()
            if not receiver.error:
                self._finished[key] = receiver, now + FINISHED_SECONDS
                if len(self._finished) > FINISHED_COUNT:
                    del self._finished[next(iter(self._finished))]
            done(receiver.error or message, now)
