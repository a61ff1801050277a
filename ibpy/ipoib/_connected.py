"""Connected mode: listens, dials, and keeps at most one connection to each link address."""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from typing import Any

from ibpy import cm
from ibpy._errors import ClosedError
from ibpy.ipoib._addresses import LinkAddress
from ibpy.ipoib._connection import (
    MOST_QUEUES,
    RECEIVE_DEPTH,
    SEND_DEPTH,
    Connection,
    Hello,
    supersedes,
)
from ibpy.ipoib._context import FAILURES, Context, Listener
from ibpy.ipoib._datapath import MOST_INLINE, Hop, NetQueue
from ibpy.ipoib._dialling import CONNECT_SECONDS, Action, Dial, Dialler, SendOffer
from ibpy.ipoib._frames import HEADER_SIZE, Offer
from ibpy.ipoib._settings import CONNECTED_MTU, DEFAULT_PORT, MOST_CONNECTIONS, HostPort
from ibpy.ipoib._workers import Workers
from ibpy.verbs._internal import same_partition

_DIALS_AT_ONCE = 16
_OURSELVES = "that is this very interface"


class Connected:
    """Runs on the loop, except for `_set_up` and what calls it."""

    def __init__(
        self,
        context: Context,
        hello: Hello,
        host: str,
        listener: Listener,
        *,
        send_offer: Callable[[Offer, LinkAddress], None],
        reconsider: Callable[[LinkAddress], None],
    ) -> None:
        self._context, self._hello, self._listener = context, hello, listener
        self._send_offer, self._reconsider = send_offer, reconsider
        self.connections: dict[LinkAddress, Connection] = {}
        self._queues: dict[int, Connection] = {}
        self._queues_lock = threading.Lock()
        self._closed = False
        self._dialler = Dialler(hello.sender, context.settings.peers)
        self._dials = Workers("ibpy-dial", _DIALS_AT_ONCE)
        self._server = self._listen(host)
        self.listening_on = HostPort(*self._server.address[:2])
        # A peer cannot dial "any address", so an offer names the port's own.
        bound = ip_address(self.listening_on.host)
        offered = ip_address(host) if bound.is_unspecified else bound
        self._offer = Offer(hello.sender, offered, self.listening_on.port)
        self._acceptor = threading.Thread(target=self._accept, name="ibpy-accept", daemon=True)
        self._acceptor.start()
        self.tick(time.monotonic())

    def close(self) -> None:
        with self._queues_lock:
            self._closed = True
        self._server.close()
        self._acceptor.join()
        self._dials.close(wait=False)
        for connection in list(self._queues.values()):
            self._drop(connection)

    def hop(self, link: LinkAddress) -> Hop | None:
        connection = self.connections.get(link)
        return connection.hop if connection else None

    def connect(self, link: LinkAddress) -> bool:
        """Offers a connection if it is time to, and says whether one may soon be up."""
        if len(self.connections) < MOST_CONNECTIONS:
            self._perform(self._dialler.want(link, now=time.monotonic()))
        return self._dialler.is_connecting(link)

    def receive(self, offer: Offer) -> None:
        if offer.sender in self.connections or offer.sender == self._hello.sender:
            return
        if offer.asking and len(self.connections) >= MOST_CONNECTIONS:
            self._send_offer(Offer.declining(self._hello.sender), offer.sender)
        else:
            self._perform(self._dialler.receive(offer, now=time.monotonic()))

    def renew(self, link: LinkAddress) -> None:
        """Makes the next packet for `link` come to Python again."""
        if (connection := self.connections.get(link)) and connection.hop:
            connection.hop.closed = True
            connection.hop = Hop(connection.queue, CONNECTED_MTU)

    def disconnect(self, link: LinkAddress) -> None:
        if connection := self.connections.get(link):
            self._drop(connection, "the neighbour has gone")

    def tick(self, now: float) -> None:
        self._drop_abandoned(now)
        reached = {connection.peer for connection in list(self._queues.values()) if connection.peer}
        self._perform(self._dialler.expire(reached, now=now))

    def greeted(self, queue: NetQueue) -> None:
        self._context.loop.post(self._greeted, queue)

    def failed(self, queue: NetQueue, cause: str) -> None:
        if connection := self._queues.get(queue.number):
            self._context.loop.post(self._drop, connection, cause)

    # Making connections

    def _options(self, setup: Callable[[cm.Connection], None]) -> dict[str, Any]:
        datapath, settings = self._context.datapath, self._context.settings
        return {
            "setup": setup,
            "pd": datapath.pd,
            "send_cq": datapath.engine.send_cq,
            "recv_cq": datapath.engine.recv_cq,
            "max_send_wr": SEND_DEPTH,
            "max_recv_wr": RECEIVE_DEPTH,
            "max_inline_data": MOST_INLINE,
            "pkey": settings.pkey,
            "sl": settings.sl,
            "private_data": self._hello.pack(),
        }

    def _listen(self, host: str) -> cm.Listener:
        options = self._options(self._admit)
        if chosen := self._context.settings.listen:
            return cm.listen(chosen, **options)
        try:
            return cm.listen((host, DEFAULT_PORT), **options)
        except OSError as error:
            # For a wildcard address, rdma_cm says "not available" when it means "in use".
            if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                raise
        return cm.listen((host, 0), **options)  # another interface has the usual port

    def _admit(self, managed: cm.Connection) -> None:
        hello = Hello.unpack(managed.private_data)
        if hello is None:
            raise cm.Reject("this port is for IP links between nodes that run this version of ibpy")
        if hello.sender == self._hello.sender:
            raise cm.Reject(_OURSELVES)
        if not same_partition(hello.pkey, self._hello.pkey):
            raise cm.Reject(f"this interface is in partition {self._hello.pkey:#06x}")
        if len(self.connections) >= MOST_CONNECTIONS and hello.sender not in self.connections:
            raise cm.Reject(f"this interface has its {MOST_CONNECTIONS} connections")
        self._set_up(None, managed)

    def _set_up(self, dialled: HostPort | None, managed: cm.Connection) -> None:
        with self._queues_lock:
            if self._closed or len(self._queues) >= MOST_QUEUES:
                raise cm.Reject("this interface takes no more connections")
            queue = self._context.datapath.open_queue(managed.qp, HEADER_SIZE + CONNECTED_MTU, self)
            deadline = time.monotonic() + CONNECT_SECONDS
            self._queues[queue.number] = Connection(managed, queue, dialled, deadline)

    def _accept(self) -> None:
        with suppress(ClosedError):
            while True:
                self._context.loop.post(self._established, self._server.accept())

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, SendOffer):
                self._send_offer(replace(self._offer, asking=action.asking), action.to)
            elif isinstance(action, Dial):
                work, then = partial(self._dial, action.address), partial(self._dialled, action)
                self._context.loop.delegate(self._dials, work, then)
            else:
                self._reconsider(action.link)

    def _dial(self, address: HostPort) -> cm.Connection:
        options = self._options(partial(self._set_up, address))
        return cm.connect(address, timeout=CONNECT_SECONDS, **options)

    def _dialled(self, dial: Dial, outcome: Future[cm.Connection]) -> None:
        reached, failure = None, None
        self._drop_abandoned(time.monotonic())
        try:
            reached = self._established(outcome.result())
        except FAILURES as error:
            if isinstance(error, cm.Rejected) and error.reason == _OURSELVES:
                reached = self._hello.sender  # every node may be given the same list of peers
            else:
                failure = error
        if self._closed:
            return
        self._perform(self._dialler.dialled(dial, reached, now=time.monotonic()))
        if failure and self._dialler.failures(dial.address) == 1:
            self._context.log.info("cannot connect to %s yet: %s", dial.address, failure)

    # Bringing them up and down

    def _established(self, managed: cm.Connection) -> LinkAddress | None:
        connection = next((c for c in list(self._queues.values()) if c.managed is managed), None)
        hello = Hello.unpack(managed.private_data)
        if connection is None or hello is None:
            managed.close()
            return None
        connection.peer = hello.sender
        managed.on_disconnect(lambda _: self.failed(connection.queue, "the peer has disconnected"))
        if connection.dialled:
            self._greet(connection)
        self._bring_up(connection)
        return hello.sender

    def _greet(self, connection: Connection) -> None:
        try:
            connection.queue.grant_initial_credits()
        except FAILURES:
            self._drop(connection)

    def _greeted(self, queue: NetQueue) -> None:
        if connection := self._queues.get(queue.number):
            connection.greeted = True
            self._bring_up(connection)

    def _bring_up(self, connection: Connection) -> None:
        peer = connection.peer
        if not (peer and connection.greeted) or connection.queue.closed:
            return
        if old := self.connections.get(peer):
            wins = supersedes(connection, old, self._hello.sender, peer)
            self._drop(old if wins else connection)
            if not wins:
                return
        if not connection.dialled:
            self._greet(connection)
        if connection.queue.closed:
            return
        connection.hop = Hop(connection.queue, CONNECTED_MTU)
        self.connections[peer] = connection
        self._dialler.forget(peer)
        self._context.log.info("connected to %s through %s", peer, connection.managed.provider)
        self._reconsider(peer)
        self._listener.connected()

    def _drop_abandoned(self, now: float) -> None:
        for connection in list(self._queues.values()):
            if not connection.hop and (connection.managed.closed or now >= connection.deadline):
                self._drop(connection)

    def _drop(self, connection: Connection, cause: str | None = None) -> None:
        if not self._queues.pop(connection.queue.number, None):
            return
        connection.queue.closed = True
        connection.managed.close()
        self._context.datapath.close_queue(connection.queue)
        if connection.peer and self.connections.get(connection.peer) is connection:
            del self.connections[connection.peer]
            if cause:
                self._context.log.info("no longer connected to %s: %s", connection.peer, cause)
