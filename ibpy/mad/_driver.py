"""Runs a router on a transport: the lock, the clock, and the thread that receives."""

from __future__ import annotations

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Self

from ibpy._errors import ClosedError, Error
from ibpy._runtime import on_fork, start_thread
from ibpy.mad._request import Request, Route
from ibpy.mad._router import Router
from ibpy.mad._transports.base import Transport
from ibpy.mad._wire import Address

TICK = 0.025
"""Nothing can wake a thread that waits on ibsim, so this is how late a new timer may fire."""

_log = logging.getLogger("ibpy.mad")


class Driver:
    """Thread safe. Callbacks run on its thread, with no lock held."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.router = Router()
        self._lock = threading.Lock()
        self._routes: list[Route] = []
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._timer_numbers = itertools.count()
        self._failure: str | None = None
        """Why the port no longer works."""
        self._closed_message = f"MAD port {transport.name} is closed"
        self._holders = 0
        self.inherited = False
        """This process is a forked child, in which the thread does not exist."""
        self.after_callbacks: list[Callable[[], object]] = []
        """Run after each round of receiving, for those who handle their answers as a batch."""
        on_fork(self._disown)
        try:
            self.thread = start_thread(f"mad-{transport.name}", self._run)
        except Error:
            transport.close()
            raise

    def require_usable(self) -> None:
        if self._failure:
            raise ClosedError(self._failure)

    def require_other_thread(self) -> None:
        """Guards a blocking call, which the thread that delivers its answer cannot make."""
        if threading.get_ident() == self.thread.ident:
            raise RuntimeError("a callback cannot wait for a MAD; submit the request instead")

    def add(self, make_route: Callable[[], Route]) -> Route:
        self.require_usable()
        with self._lock:
            route = make_route()
            self.router.add(route)
            self._routes.append(route)
        return route

    def remove(self, route: Route) -> None:
        if self.inherited:
            return
        with self._lock:
            self._remove(route)

    def request(self, requests: Iterable[Request]) -> list[tuple[Request, Error]]:
        """Sends them together. Returns those that were refused, whose `done` is never called."""
        self.require_usable()
        refused = []
        with self._lock:
            now = time.monotonic()
            for request in requests:
                try:
                    self._require_open(request.route)
                    self.router.request(request, now)
                except Error as error:
                    refused.append((request, error))
            self._flush()
        return refused

    def cancel(self, request: Request) -> None:
        with self._lock:
            self.router.cancel(request)

    def send(
        self, route: Route, message: bytes, to: Address, done: Callable[[Exception | None], object]
    ) -> None:
        self.require_usable()
        with self._lock:
            self._require_open(route)
            transferring = self.router.send(route, message, to, time.monotonic(), done)
            error = self._flush()
        if not transferring:
            done(error)

    def call_at(self, when: float, callback: Callable[[], object]) -> None:
        with self._lock:
            heapq.heappush(self._timers, (when, next(self._timer_numbers), callback))

    def retain(self) -> Self:
        """The driver runs until each `retain` has had its `release`."""
        self.require_usable()
        with self._lock:
            self.require_usable()
            self._holders += 1
        return self

    def release(self) -> None:
        if self.inherited:
            return
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
            self._failure = self._failure or self._closed_message
        self.close()

    def close(self) -> None:
        if self.inherited:
            return
        self._failure = self._failure or self._closed_message
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def _disown(self) -> None:
        self.inherited = True
        self._failure = f"MAD port {self.transport.name} belongs to the parent process"

    def _require_open(self, route: Route) -> None:
        if route not in self._routes:
            raise ClosedError(f"this agent of MAD port {self.transport.name} is closed")

    def _remove(self, route: Route) -> None:
        if route in self._routes:
            self._routes.remove(route)
            self.router.remove(route, time.monotonic(), self._failure)
            self._flush()
            self.transport.unregister(route.handle)

    def _flush(self) -> OSError | None:
        error = None
        if packets := self.router.outbox:
            self.router.outbox = []
            for message, error in self.transport.send(packets):
                self.router.refused(message, error)
        return error

    def _run(self) -> None:
        try:
            while not self._failure:
                self._run_once()
        except OSError as error:
            self._failure = error.strerror
        finally:
            with self._lock:
                self._failure = self._failure or f"MAD port {self.transport.name} has failed"
                for route in self._routes.copy():
                    self._remove(route)
                self.transport.close()
            self._run_callbacks()

    def _run_once(self) -> None:
        router, timers = self.router, self._timers
        with self._lock:
            deadline = min(router.deadline, timers[0][0]) if timers else router.deadline
        wait = 0 if router.calls else min(max(deadline - time.monotonic(), 0), TICK)
        packets = self.transport.receive(wait)
        with self._lock:
            now = time.monotonic()
            for packet in packets:
                router.receive(packet, now)
            if now >= router.deadline:
                router.expire(now)
            while timers and now >= timers[0][0]:
                router.calls.append((heapq.heappop(timers)[2], ()))
            self._flush()
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        with self._lock:
            calls, self.router.calls = self.router.calls, []
        calls += [(callback, ()) for callback in self.after_callbacks.copy()]
        for callback, arguments in calls:
            try:
                callback(*arguments)
            except Exception:
                _log.exception("a callback on MAD port %s failed", self.transport.name)
