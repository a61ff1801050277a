"""Routers without threads or clocks: one on a bench, or two joined by a bad wire."""

import heapq
import itertools
import random

from ibpy.mad import Address, Mad, RmppLimits, _rmpp
from ibpy.mad._request import Request, Route
from ibpy.mad._router import Router
from ibpy.mad._transports.base import Registration
from tests.mad.support import SA

CLIENT, SERVER = Address(2), Address(1)


def message(mad):
    packed = mad.pack()
    return _rmpp.with_header(packed, _rmpp.DATA) if mad.rmpp else packed.ljust(256, b"\0")


def answer(packet, data=b"", **changes):
    return message(Mad.unpack(packet).response(data)._replace(**changes))


class Bench:
    """A router with one SA agent, and a record of all that it delivered."""

    def __init__(self, methods=(), *, kernel_rmpp=False, unmatched=False, **limits):
        self.router = Router()
        self.now = 0.0
        self.ended, self.served, self.unmatched = [], [], []
        self.route = Route(
            Registration(*SA, frozenset(methods), kernel_rmpp=kernel_rmpp),
            handle=0,
            on_request=lambda mad, _: self.served.append(mad),
            on_unmatched=(lambda mad, _: self.unmatched.append(mad)) if unmatched else None,
            limits=RmppLimits(**limits),
        )
        self.router.add(self.route)

    def ask(self, mad, *, to=SERVER, timeout=1.0, retries=0):
        request = Request(
            self.route, message(mad), to, self.ended.append, mad.tid, timeout, retries
        )
        self.router.request(request, self.now)
        return request

    def send(self, mad, to=CLIENT):
        """Returns the list that will hold the transfer's outcome."""
        outcome = []
        self.router.send(self.route, message(mad), to, self.now, outcome.append)
        return outcome

    def sent(self):
        packets, self.router.outbox = self.router.outbox, []
        return [packet for _, packet, _, _ in packets]

    def receive(self, packet, source=SERVER, returned=False):
        self.router.receive((packet, source, returned), self.now)
        self._call()

    def wait(self, seconds):
        end = self.now + seconds
        while self.router.deadline <= end:
            self.now = max(self.now, self.router.deadline)
            self.router.expire(self.now)
        self.now = end
        self._call()

    @property
    def dropped(self):
        return {str(reason): count for reason, count in self.router.dropped.items() if count}

    def _call(self):
        calls, self.router.calls = self.router.calls, []
        for callback, arguments in calls:
            callback(*arguments)


class Wire:
    """Carries packets between two benches in simulated time. `log` holds all that were sent."""

    LATENCY = 1e-4

    def __init__(self, client, server, *, loss=0.0, duplication=0.0, reordering=0.0, seed=0):
        self.client, self.server = client, server
        self.chances = loss, duplication, reordering
        self.random = random.Random(seed)
        self.log = []
        self._travelling = []
        self._order = itertools.count()

    def run(self, until):
        while not until():
            self._collect(self.client, CLIENT, self.server)
            self._collect(self.server, SERVER, self.client)
            timers = min(self.client.router.deadline, self.server.router.deadline)
            arrival = self._travelling[0][0] if self._travelling else timers + 1
            assert min(timers, arrival) < 1e6, "nothing is left to happen"
            for bench in self.client, self.server:
                bench.wait(max(min(timers, arrival) - bench.now, 0) + 1e-9)
            if arrival <= timers:
                _, _, packet, source, bench = heapq.heappop(self._travelling)
                bench.receive(packet, source)

    def _collect(self, sender, source, receiver):
        loss, duplication, reordering = self.chances
        chance = self.random.random
        for packet in sender.sent():
            self.log.append((source, packet))
            for _ in range(0 if chance() < loss else 2 if chance() < duplication else 1):
                delay = self.LATENCY * (1 + 20 * chance() * (chance() < reordering))
                entry = sender.now + delay, next(self._order), packet, source, receiver
                heapq.heappush(self._travelling, entry)
