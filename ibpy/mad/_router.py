"""Decides whom each MAD is for. It takes packets and the time, and does no I/O.

The kernel cannot cancel a request, and refuses a transaction ID that is still pending. So every
attempt goes out under a fresh wire ID. All attempts that a caller makes under one ID of its own
form an *exchange*, which lasts until it is answered: a response to any of them completes the
request that is live in the exchange, if there is one.

What the router wants done collects in `outbox` (packets to send) and `calls` (callbacks to run).
"""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from ibpy._errors import ClosedError, InvalidArgument, QueueFull, Timeout
from ibpy.mad import _rmpp
from ibpy.mad._errors import Drop, TransferError
from ibpy.mad._request import Handler, Request, Route
from ibpy.mad._transfers import Transfers
from ibpy.mad._transports.base import Incoming, Outgoing, Registration
from ibpy.mad._wire import (
    BASE_VERSION,
    HEADER,
    LOW_TID,
    OUI_CLASSES,
    OUI_FIELD,
    RESPONSE_METHODS,
    RMPP_DATA_OFFSET,
    Address,
    Mad,
    may_answer,
    response_method,
)

MAX_PENDING = 1024
HISTORY = 4096
"""How many wire IDs are remembered, to tell a late or repeated response from a stray one."""
GRACE = 10.0
"""The kernel is asked to let a response through for this many seconds after our own timeout."""

_WIRE_ID = slice(12, 16)
_LIMIT_STATUSES = _rmpp.Status.OUT_OF_RESOURCES, _rmpp.Status.TOOK_TOO_LONG


class _Exchange:
    __slots__ = ("answered", "key", "newest_wire_id", "request")

    def __init__(self, key: tuple[Route, int | None]) -> None:
        self.key = key
        self.request: Request | None = None
        self.answered = False
        self.newest_wire_id = b""


class Router:
    def __init__(self) -> None:
        self.outbox: list[Outgoing] = []
        self.calls: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self.dropped = dict.fromkeys(Drop, 0)
        self.deadline = math.inf
        """`expire` has nothing to do before this time."""
        self._routes: dict[Route, Transfers] = {}
        self._live: dict[Request, _Exchange] = {}
        self._unanswered: dict[tuple[Route, int | None], _Exchange] = {}
        self._attempts: dict[bytes, tuple[_Exchange, float]] = {}
        self._history: deque[bytes] = deque()
        # Far from the small numbers that an agent which does its own matching is likely to use.
        self._next_wire_id = random.SystemRandom().randrange(1 << 30, 1 << 31)

    def check_free(self, registration: Registration) -> None:
        for method in registration.methods:
            if self._server(*registration[:2], method, registration.oui):
                raise InvalidArgument(
                    f"another agent already serves method {method:#04x} of class "
                    f"{registration.mgmt_class:#04x}, version {registration.class_version}"
                )

    def add(self, route: Route) -> None:
        def emit(packet: bytes, to: Address) -> None:
            self.outbox.append((route.handle, packet, to, 0))

        self._routes[route] = Transfers(emit, route.limits)

    def remove(self, route: Route, now: float, why: str | None = None) -> None:
        for request in [request for request in self._live if request.route is route]:
            self._fail(request, ClosedError(why or "the agent was closed"))
        self._routes.pop(route).abandon(now)

    # Sending

    def request(self, request: Request, now: float) -> None:
        if len(self._live) >= MAX_PENDING:
            raise QueueFull(f"{MAX_PENDING} MAD requests are pending on this port, the limit")
        exchange = self._unanswered.get(key := (request.route, request.tid))
        if exchange is None:
            exchange = _Exchange(key)
        elif exchange.request:
            raise InvalidArgument(f"transaction ID {request.tid} is pending; cancel it first")
        self._attempt(request, exchange, now)
        exchange.request = request
        self._live[request] = exchange
        if request.tid is not None:
            self._unanswered[key] = exchange

    def cancel(self, request: Request) -> None:
        if exchange := self._live.pop(request, None):
            exchange.request = None

    def send(
        self,
        route: Route,
        message: bytes,
        to: Address,
        now: float,
        done: Callable[[Exception | None], object],
    ) -> bool:
        """Sends a MAD as it is. True means that a transfer has begun, which will call `done`."""
        if self._is_ours_to_segment(route, message):
            transfers = self._routes[route]
            transfers.send(message, to, now, lambda error, _: self.calls.append((done, (error,))))
            self.deadline = min(self.deadline, transfers.deadline)
            return True
        awaits_response = route.on_unmatched and message[3] not in RESPONSE_METHODS
        self.outbox.append((route.handle, message, to, GRACE if awaits_response else 0))
        return False

    def refused(self, message: bytes, error: OSError) -> None:
        """The transport would not send this message."""
        if request := self._request_sent_as(message):
            self._fail(request, error)

    @staticmethod
    def _is_ours_to_segment(route: Route, message: bytes) -> bool:
        return not route.registration.kernel_rmpp and _rmpp.is_active(message)

    def _attempt(self, request: Request, exchange: _Exchange, now: float) -> None:
        tid = self._next_wire_id.to_bytes(8)
        message, wire_id = request.message[:8] + tid + request.message[16:], tid[4:]
        if self._is_ours_to_segment(request.route, message):
            transfers = self._routes[request.route]
            transfers.send(message, request.to, now, partial(self._request_sent, message))
            request.deadline = math.inf
            self.deadline = min(self.deadline, transfers.deadline)
        else:
            self._await_response(request, message, now)
        self._next_wire_id = self._next_wire_id + 1 & LOW_TID
        exchange.newest_wire_id = wire_id
        self._attempts[wire_id] = exchange, now
        while len(self._history) >= HISTORY:
            self._forget(self._history.popleft())
        self._history.append(wire_id)

    def _await_response(self, request: Request, packet: bytes, now: float) -> None:
        self.outbox.append((request.route.handle, packet, request.to, request.timeout + GRACE))
        request.deadline = deadline = now + request.timeout
        if deadline < self.deadline:
            self.deadline = deadline

    def _request_sent(self, message: bytes, error: TransferError | None, now: float) -> None:
        if not (request := self._request_sent_as(message)):
            return
        if error:
            self._fail(request, error)
        else:  # This ACK turns the direction of the transfer round.
            headers = message[: RMPP_DATA_OFFSET[message[1]]]
            self._await_response(request, _rmpp.control(headers, _rmpp.ACK, 0, 1), now)

    def _forget(self, wire_id: bytes) -> None:
        exchange, _ = self._attempts[wire_id]
        newest = exchange.newest_wire_id == wire_id
        if newest and exchange.request:
            self._history.append(wire_id)
            return
        del self._attempts[wire_id]
        if newest and not exchange.answered:
            self._unanswered.pop(exchange.key, None)

    def _request_sent_as(self, message: bytes) -> Request | None:
        """The live request whose newest attempt is this message."""
        wire_id = message[_WIRE_ID]
        if message[3] in RESPONSE_METHODS or wire_id not in self._attempts:
            return None
        exchange, _ = self._attempts[wire_id]
        return exchange.request if exchange.newest_wire_id == wire_id else None

    # Timeouts

    def expire(self, now: float) -> None:
        for transfers in self._routes.values():
            transfers.expire(now)
        for request in [request for request in self._live if now >= request.deadline]:
            self._retry(request, now, "did not answer in time")
        waiting: list[Request | Transfers] = [*self._live, *self._routes.values()]
        self.deadline = min((item.deadline for item in waiting), default=math.inf)

    def _retry(self, request: Request, now: float, why: str) -> None:
        if not request.retries:
            self._fail(request, Timeout(f"{request.to} {why}"))
            return
        request.retries -= 1
        try:
            self._attempt(request, self._live[request], now)
        except QueueFull as error:
            self._fail(request, error)

    def _fail(self, request: Request, error: Exception) -> None:
        self.cancel(request)
        request.error = error
        self.calls.append((request.done, (request,)))

    # Receiving

    def receive(self, packet: Incoming, now: float) -> None:
        message, source, returned = packet
        if len(message) < HEADER.size or message[0] != BASE_VERSION:
            self.dropped[Drop.MALFORMED] += 1
        elif returned:
            if request := self._request_sent_as(message):
                self._retry(request, now, "cannot be reached")
        elif reason := self._dispatch(message, source, now):
            self.dropped[reason] += 1

    def _dispatch(self, message: bytes, source: Address, now: float) -> Drop | None:
        if is_segment := _rmpp.is_active(message):
            for transfers in self._routes.values():
                if resumed := transfers.resume(message, source, now):
                    self.deadline = min(self.deadline, transfers.deadline)
                    return None if resumed is True else resumed
        if message[3] in RESPONSE_METHODS:
            return self._receive_response(message, source, is_segment, now)
        oui = int.from_bytes(message[OUI_FIELD]) if message[1] in OUI_CLASSES else 0
        route = self._server(message[1], message[2], message[3], oui)
        if route and route.on_request:
            return self._hand_over(route, route.on_request, message, source, now)
        return Drop.NO_AGENT

    def _server(self, mgmt_class: int, version: int, method: int, oui: int) -> Route | None:
        for route in self._routes:
            served = route.registration
            if (*served[:2], served.oui) == (mgmt_class, version, oui) and method in served.methods:
                return route
        return None

    def _receive_response(
        self, message: bytes, source: Address, is_segment: bool, now: float
    ) -> Drop | None:
        match = self._match(message, source)
        if not isinstance(match, Request):
            for route in self._routes:
                if route.on_unmatched and route.registration[:2] == (message[1], message[2]):
                    return self._hand_over(route, route.on_unmatched, message, source, now)
            return match
        if is_segment and not match.route.registration.kernel_rmpp:
            return self._receive_segments(match, message, source, now)
        match.by_rmpp = is_segment
        self._complete(match, message, now)
        return None

    def _match(self, message: bytes, source: Address) -> Request | Drop:
        attempt = self._attempts.get(message[_WIRE_ID])
        if attempt is None:
            return Drop.NO_REQUEST
        exchange = attempt[0]
        request = exchange.request
        if request is None:
            return Drop.DUPLICATE if exchange.answered else Drop.LATE
        if not may_answer(source, request.to):
            return Drop.WRONG_SOURCE
        if message[1] != request.message[1] or message[2] != request.message[2]:
            return Drop.WRONG_CLASS
        if message[3] != response_method(request.message[3]):
            return Drop.WRONG_METHOD
        return request

    def _complete(self, request: Request, response: bytes, now: float) -> None:
        exchange = self._live.pop(request)
        exchange.request, exchange.answered = None, True
        self._unanswered.pop(exchange.key, None)
        request.response = response
        request.round_trip = now - self._attempts[response[_WIRE_ID]][1]
        self.calls.append((request.done, (request,)))

    def _receive_segments(
        self, request: Request, first: bytes, source: Address, now: float
    ) -> Drop | None:
        """The transfer has time limits of its own, so the request's clock stops meanwhile."""

        def done(result: bytes | TransferError, now: float) -> None:
            if not isinstance(result, bytes):
                if request in self._live:
                    self._fail(request, result)
            elif isinstance(live := self._match(result, source), Request):
                live.by_rmpp = True
                self._complete(live, result, now)
            else:
                self.dropped[live] += 1

        transfers = self._routes[request.route]
        if reason := transfers.accept(first, source, now, done):
            return reason
        request.deadline = now + request.route.limits.seconds + request.timeout
        self.deadline = min(self.deadline, transfers.deadline)
        return None

    def _hand_over(
        self, route: Route, handler: Handler, message: bytes, source: Address, now: float
    ) -> Drop | None:
        """Gives an unsolicited message to an agent, once it is whole."""

        def done(result: bytes | TransferError, _: float) -> None:
            if isinstance(result, bytes):
                self.calls.append((handler, (Mad.unpack(result, rmpp=by_rmpp), source)))
            else:
                over_limit = result.status in _LIMIT_STATUSES
                self.dropped[Drop.OVER_LIMIT if over_limit else Drop.MALFORMED] += 1

        by_rmpp = _rmpp.is_active(message)
        if not by_rmpp or route.registration.kernel_rmpp:
            done(message, now)
            return None
        transfers = self._routes[route]
        reason = transfers.accept(message, source, now, done)
        self.deadline = min(self.deadline, transfers.deadline)
        return reason
